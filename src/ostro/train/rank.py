"""One launch of a run on one rank: restores it, attaches the observers to the loop, and stops cleanly."""

import logging
import signal
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict
from typing import Any

from ostro.errors import OstroError
from ostro.model.weights import initial_weights
from ostro.progress import LogReporter, if_slow
from ostro.runs.folder import RunFolder
from ostro.runs.trackers.tracking import tracking
from ostro.runtime.launch import on_stop_signals
from ostro.runtime.world import World
from ostro.setup.models import open_model
from ostro.train.announcing import announce_end, announce_failure, announce_start, check_memory
from ostro.train.checkpointing import CheckpointManager
from ostro.train.guard import Diverged
from ostro.train.loop import train_steps
from ostro.train.observers import Evaluator, Recorder
from ostro.train.profiling import Profiler
from ostro.train.restoring import restore
from ostro.train.trainer import Trainer, open_trainer

log = logging.getLogger("ostro")
SAVE_TIMEOUT = 10  # seconds that a failing rank gives a save under way


def run_rank(world: World, folder: str, stop_at: int | None, began: float, profile: bool = False) -> dict[str, Any]:
    run = RunFolder(folder)
    # Where machines do not share the cache, each builds its own here.
    batches = run.batches(None if world.is_main else LogReporter())
    with if_slow("Waiting for the other ranks to open the data.", 10):
        world.barrier()
    check_memory(run.recipe, world)
    stop = _Stop(stop_at, began, run.recipe.runtime.time_limit_minutes)
    with (
        on_stop_signals(stop.on_signal),
        open_trainer(run.recipe, batches, world) as trainer,
        tracking(run) if world.is_main else nullcontext(),
    ):
        evaluator, keeper = Evaluator(run, trainer), CheckpointManager(run, trainer)
        try:
            if keeper.resume():
                evaluator.catch_up()
            else:
                with if_slow("Setting up the weights, and saving them."):
                    _begin(run, trainer, keeper)
            reason = stop.reason(trainer) or _train(run, trainer, keeper, evaluator, stop, profile)
            keeper.finish()
            if reason == "finished":
                evaluator.check_ending()
            return asdict(announce_end(run, trainer, reason, *world.any(stop.signalled)))
        except Exception as error:
            with suppress(Exception):  # a save is sure to end only if every rank is here
                keeper.finish(None if isinstance(error, Diverged) or world.size == 1 else SAVE_TIMEOUT)
            if not isinstance(error, OstroError | OSError):
                raise
            explained = announce_failure(run, trainer, error)
            if isinstance(error, Diverged):
                world.barrier()  # the first rank to fail ends the others, and the leader is still writing
            raise explained from None


class _Stop:
    """The reasons to save and exit before the last step."""

    def __init__(self, stop_at: int | None, began: float, minutes: float | None) -> None:
        self.stop_at, self.deadline, self.signalled = stop_at, minutes and began + 60 * minutes, False

    def on_signal(self, number: int) -> None:
        if self.signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signalled:  # from a thread, since the signal may have come in the middle of a message
            words = "Asked to stop: saving after this step. Ctrl-C again exits without saving."
            threading.Thread(target=log.info, args=[words], daemon=True).start()
        self.signalled = True

    def reason(self, trainer: Trainer) -> str | None:
        """The same on every rank."""
        signalled, late = trainer.world.any(self.signalled, bool(self.deadline and time.time() > self.deadline))
        if trainer.state.step >= trainer.steps:
            return "finished"
        if self.stop_at is not None and trainer.state.step >= self.stop_at:
            return "stop-at"
        return "signal" if signalled else "time limit" if late else None


def _begin(run: RunFolder, trainer: Trainer, keeper: CheckpointManager) -> None:
    recipe = run.recipe
    if recipe.fork:
        restore(trainer, RunFolder(recipe.fork.parent).checkpoints.exactly(recipe.fork.step or 0))
        if not run.metadata["lineage"][-1]["same_data"]:
            trainer.state.guard.forget_history()
    elif recipe.model.start_from:
        trainer.begin(open_model(recipe.model.start_from, checked=True).weights)
    else:
        trainer.begin(initial_weights(recipe.model.architecture, recipe.seed))
    keeper.cut_journals()
    keeper.save()
    keeper.finish()  # so that a run with steps on record always has a checkpoint


def _train(
    run: RunFolder, trainer: Trainer, keeper: CheckpointManager, evaluator: Evaluator, stop: _Stop, profile: bool
) -> str:
    """Returns why it stopped."""
    announce_start(run, trainer)
    recorder = Recorder(run, trainer)
    with Profiler(run, trainer, stop.stop_at) if profile else nullcontext() as profiler:
        for record in train_steps(trainer, keeper.rewind, evaluator.prober.step):
            recorder.observe(record)
            if profiler:
                profiler.observe(record)
            if not record.diverged:
                reason = stop.reason(trainer)
                keeper.observe(record, leaving=reason is not None)  # first: an evaluation may be long, or fail
                if reason not in ("signal", "time limit"):
                    evaluator.evaluate()
                if reason:
                    return reason
    return "finished"
