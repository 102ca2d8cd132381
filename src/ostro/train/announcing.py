"""What is said, and put on record, when a launch begins and when it ends."""

import logging
import shlex
from contextlib import suppress

from ostro.errors import OstroError, RankFailure, RunError
from ostro.model import cost
from ostro.runs.folder import RunFolder, Superseded, describe_link
from ostro.runs.launches import launch_of, setup_differences
from ostro.runtime.utilisation import peak_of
from ostro.train.failures import cause_of
from ostro.train.guard import Diverged
from ostro.train.restoring import describe_launch
from ostro.train.result import TrainResult
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")
_PARALLEL_DEGREES = ("replicas", "tensor", "pipeline", "expert", "context")


def announce_start(run: RunFolder, trainer: Trainer) -> None:
    recipe = run.recipe
    step = trainer.state.step
    launch = describe_launch(trainer)
    fingerprint = trainer.fingerprint()
    peak = peak_of(launch["hardware"], trainer.device, trainer.model.precision)  # on all ranks at once, as they train
    if not trainer.world.is_main:
        return
    if previous := launch_of(run, step):
        for change in setup_differences(previous, launch):
            log.warning("The set-up differs from the last launch's, so the bits may too (%s).", change)
    if patched := launch.get("patched"):
        log.warning("This script has replaced %s, which a resume, a replay and an export will not know.", patched[0])
    run.record_event("start", step, fingerprint=fingerprint, **launch, **peak)
    tokens = sum(stream.size for stream in trainer.batches.streams)
    log.info(
        f"{'Resuming' if previous else 'Starting'} {run.path} at step {step} of {trainer.steps}.\n"
        f"{cost.describe_parameters(recipe.model)}; {tokens:,} tokens of data; {recipe.train.batch_size} x "
        f"{recipe.data.seq_len} tokens a step, in micro-batches of {recipe.train.micro_batch_size}.\n"
        f"{launch['hardware']}, {recipe.train.precision}{', compiled' if recipe.runtime.compile else ''}; "
        f"{trainer.world.size} process(es) of {recipe.runtime.threads} thread(s); shard: {launch['shard']}"
        f"; reduce: {launch['reduce']}"
        f"{''.join(f'; {key}: {launch[key]}' for key in _PARALLEL_DEGREES if launch[key] > 1)}.\n"
        f"Kernels: {', '.join(f'{operation} {name}' for operation, name in launch['kernels'].items())}."
    )
    if previous and run.metadata["lineage"]:  # a fork that has just begun has said so
        log.info("It is a fork of %s.", "; that is a fork of ".join(map(describe_link, run.metadata["lineage"][::-1])))
    if recipe.runtime.compile:
        log.info("The first step compiles, which can take a minute or two.")


def announce_end(run: RunFolder, trainer: Trainer, reason: str, signalled: bool) -> TrainResult:
    """A launch that had nothing to do leaves no event, unless the one before it died too soon to."""
    step = trainer.state.step
    finished = reason == "finished"
    ledger = trainer.batches.timeline.after(step)
    fingerprint = trainer.fingerprint()
    last, results = None, []
    if trainer.world.is_main:
        if run.status() in ("start", "failure"):
            run.record_event("finish" if finished else "stop", step, reason=reason)
        elif finished:
            log.info("This run had finished already. To train anew, choose another run_dir.")
        last = run.metrics.last()
        results = list(run.evals)
    return TrainResult(
        run_dir=str(run.path),
        step=step,
        steps=trainer.steps,
        finished=finished,
        reason=reason,
        tokens=ledger.tokens,
        flops=ledger.flops,
        fingerprint=fingerprint,
        loss=last["loss"] if last and last["step"] == step else None,
        validation={line["name"]: line["loss"] for line in results if line["task"] == "validation"},
        sample=next((line["text"] for line in results if line["task"] == "sample" and line["step"] == step), None),
        report=None,
        signalled=signalled,
    )


def announce_failure(run: RunFolder, trainer: Trainer, error: OstroError | OSError) -> OstroError:
    """Returns the error to raise."""
    message = str(error)
    if isinstance(error, OSError):
        message = f"Cannot write {error.filename or run.path}: {error.strerror}. Mend that, and run the command again."
    elif isinstance(error, Diverged):
        first_bad = trainer.state.step - max(0, trainer.state.guard.strikes - 1)
        if trainer.state.loss_scale is not None:
            message += " In fp16 the cause may be an overflow, which bf16 avoids."
        message += f"\nTo see what happened: ostro replay {shlex.quote(str(run.path))} --step {first_bad}"
    if trainer.world.is_main:
        with suppress(OSError, Superseded):
            run.record_event("failure", trainer.state.step, error=message, **cause_of(error))
    if isinstance(error, RankFailure):
        return error
    return type(error)(message) if isinstance(error, OstroError) else RunError(message)
