"""One launch of a run on one rank: restores it, attaches the observers to the loop, and stops cleanly."""

import logging
import shlex
import signal
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ostro.analysis.comparison import launch_of, setup_differences
from ostro.analysis.restoring import describe_launch, restore
from ostro.api.keeping import Keeper
from ostro.api.models import open_model
from ostro.api.observers import Evaluator, Recorder
from ostro.api.training import TrainResult
from ostro.errors import OstroError, RunError
from ostro.model import cost
from ostro.model.weights import initial_weights
from ostro.parallel.launch import on_stop_signals
from ostro.parallel.world import World
from ostro.progress import LogReporter
from ostro.runs.folder import RunFolder
from ostro.train.guard import Diverged
from ostro.train.loop import train_steps
from ostro.train.trainer import Trainer, open_trainer

log = logging.getLogger("ostro")


def run_session(world: World, folder: str, stop_at: int | None, began: float) -> dict[str, Any]:
    run = RunFolder(folder)
    # Where machines do not share the cache, each builds its own here.
    batches = run.batches(None if world.leads else LogReporter())
    world.barrier()
    stop = _Stop(stop_at, began, run.recipe.runtime.time_limit_minutes)
    with on_stop_signals(stop.on_signal), open_trainer(run.recipe, batches, world) as trainer:
        evaluator, keeper = Evaluator(run, trainer), Keeper(run, trainer)
        try:
            _start(run, trainer, keeper)
            return asdict(_train(run, trainer, keeper, evaluator, stop))
        except (OstroError, OSError) as error:
            if isinstance(error, Diverged) or world.size == 1:  # only then is every rank sure to finish the save
                keeper.finish()
            message = _explain(error, run, trainer)
            if world.leads:
                with suppress(OSError):
                    run.record_event("failure", trainer.state.step, error=message)
            raise (type(error) if isinstance(error, OstroError) else RunError)(message) from None


class _Stop:
    """The reasons to save and exit before the last step."""

    def __init__(self, stop_at: int | None, began: float, minutes: float | None) -> None:
        self.stop_at, self.deadline, self.signalled = stop_at, minutes and began + 60 * minutes, False

    def on_signal(self, number: int) -> None:
        if self.signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signalled = True

    def reason(self, trainer: Trainer) -> str | None:
        """The same on every rank."""
        signalled, late = trainer.world.any(self.signalled, bool(self.deadline and time.time() > self.deadline))
        if trainer.state.step >= trainer.steps:
            return "finished"
        if self.stop_at is not None and trainer.state.step >= self.stop_at:
            return "stop-at"
        return "signal" if signalled else "time limit" if late else None


def _start(run: RunFolder, trainer: Trainer, keeper: Keeper) -> None:
    recipe, resumed = run.recipe, keeper.resume()
    if not resumed:
        if recipe.fork:
            restore(trainer, RunFolder(recipe.fork.parent).checkpoints.exactly(recipe.fork.step or 0))
            if not run.facts["lineage"][-1]["same_data"]:
                trainer.state.guard.forget_history()
        elif recipe.model.start_from:
            trainer.begin(open_model(recipe.model.start_from).weights)
        else:
            trainer.begin(initial_weights(recipe.model.architecture, recipe.seed))
        keeper.cut_journals()
        keeper.save()


def _announce(run: RunFolder, trainer: Trainer) -> None:
    recipe, step, launch, fingerprint = (
        run.recipe,
        trainer.state.step,
        describe_launch(trainer),
        trainer.fingerprint(),
    )
    if not trainer.world.leads:
        return
    if previous := launch_of(run, step):
        for change in setup_differences(previous, launch):
            log.warning("The set-up differs from the last launch's, so the bits may too (%s).", change)
    run.record_event("start", step, fingerprint=fingerprint, **launch)
    log.info(
        "%s %s at step %d of %d: %s parameters, %s tokens of data, %d x %d tokens a step in micro-batches of %d.",
        *("Resuming" if previous else "Starting", run.path, step, trainer.steps, f"{cost.parameters(recipe.model):,}"),
        *(f"{sum(ring.size for ring in trainer.batches.rings):,}", recipe.train.batch_size, recipe.data.seq_len),
        recipe.train.micro_batch_size,
    )
    log.info(
        "%s, %s%s, %d process(es) of %d thread(s), shard: %s.",
        *(launch["hardware"], recipe.train.precision, ", compiled" if recipe.runtime.compile else ""),
        *(trainer.world.size, recipe.runtime.threads, launch["shard"]),
    )


def _train(run: RunFolder, trainer: Trainer, keeper: Keeper, evaluator: Evaluator, stop: _Stop) -> TrainResult:
    reason = stop.reason(trainer)
    if reason is None:
        _announce(run, trainer)
        recorder = Recorder(run, trainer)
        for record in train_steps(trainer, keeper.rewind, evaluator.probing):
            recorder.observe(record)
            if record.diverged:
                continue
            evaluator.observe(record)
            reason = stop.reason(trainer)
            keeper.observe(record, leaving=reason is not None)
            if reason:
                break
        keeper.finish()
        if trainer.world.leads:
            run.record_event("finish" if reason == "finished" else "stop", trainer.state.step, reason=reason)
    keeper.finish()
    return _result(run, trainer, reason or "finished")


def _result(run: RunFolder, trainer: Trainer, reason: str) -> TrainResult:
    ledger, loss, validation, sample = trainer.batches.timeline.after(trainer.state.step), None, {}, None
    if trainer.world.leads:
        loss = (run.metrics.last() or {}).get("loss")
        validation = {line["name"]: line["loss"] for line in run.evals if line["task"] == "validation"}
        sample = next(
            (line["text"] for line in run.evals if line["task"] == "sample" and line["step"] == ledger.step), None
        )
    return TrainResult(
        run_dir=str(run.path),
        step=ledger.step,
        steps=trainer.steps,
        finished=reason == "finished",
        reason=reason,
        tokens=ledger.tokens,
        flops=ledger.flops,
        fingerprint=trainer.fingerprint(),
        loss=loss,
        validation=validation,
        sample=sample,
    )


def _explain(error: Exception, run: RunFolder, trainer: Trainer) -> str:
    if isinstance(error, OSError):
        return f"Cannot write {error.filename or run.path}: {error.strerror}. Mend that, and run the command again."
    if isinstance(error, Diverged):
        first_bad = trainer.state.step - trainer.state.guard.strikes + 1
        return f"{error}\nTo see what happened: ostro replay {shlex.quote(str(run.path))} --step {first_bad}"
    return str(error)
