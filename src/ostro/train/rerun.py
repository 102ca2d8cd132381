"""Takes a run's steps again from a checkpoint: to compare them with the record, or to try a lower learning rate."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from ostro.config.recipe import ResolvedOptim
from ostro.files import to_json
from ostro.ops.arithmetic import arithmetic
from ostro.progress import Progress
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.train.restoring import restore
from ostro.train.state import Rollback, StepRecord
from ostro.train.trainer import Trainer

# A skipped step leaves the fingerprint as it was, so its other figures are compared too.
COMPARED = ("tokens_checksum", "lr", "loss", "grad_norm", "fingerprint", "tokens", "flops")
log = logging.getLogger("ostro")
MAX_TRIALS, TRIAL_RATIO = 8, 4
MIN_LENGTH = 3  # times `guard.history`: a shorter trial favours a rate that is too high
PAST_THE_BEST = 0.02  # nats
AS_GOOD = 0.1  # nats; over a short span a lower rate gains about this much only by damping the noise


def first_difference(record: StepRecord, line: Record | None) -> str | None:
    """Compare a step with its line in metrics.jsonl, and return the first recorded key whose value differs."""
    found = json.loads(to_json(record.line()))
    return next((key for key in COMPARED if line and key in line and line[key] != found[key]), None)


def steps_up_to(trainer: Trainer, last: int, label: str) -> Iterator[int]:
    """Yield the number of each step that the caller is to take next, with a progress bar."""
    progress = Progress(label, last, trainer.state.step, quiet=True)
    for step in range(trainer.state.step + 1, last + 1):
        yield step
        progress.update(step)


def rollbacks_of(run: RunFolder) -> list[Rollback]:
    """List a run's rollbacks, a fork's after those that it inherited."""
    own = {event["attempt"]: event["rollback"] for event in run.events if event["event"] == "rollback"}
    return [Rollback(**each) for each in (*run.metadata.inherited_rollbacks, *map(own.__getitem__, sorted(own)))]


def rollbacks_for(run: RunFolder, lines: Iterable[Record]) -> list[Rollback]:
    """List the rollbacks that bear on some steps. A checkpoint knows only of those before it was saved."""
    return rollbacks_of(run)[: max((line.get("attempt", 0) for line in lines), default=0)]


class RateTrial(NamedTuple):
    lr_factor: float
    last_step: int
    loss: float  # near its end; infinite if it diverged


def needs_search(trainer: Trainer, plan: Rollback) -> bool:
    """Tell whether to search for a rollback's learning rate: the run has not yet been healthy at the peak."""
    if trainer.recipe.guard.lr_factor != "auto" or plan.lr_factor == 1:
        return False
    return plan.anchor == trainer.batches.timeline.origin.step or share_reached(trainer.recipe.optim, plan.anchor) < 1


def search_rate(
    trainer: Trainer, checkpoint: Checkpoint, rollbacks: list[Rollback]
) -> tuple[Rollback, list[RateTrial]]:
    """Try lower learning rates, and return the last of the `rollbacks` with a better factor, and the trials.

    A learning rate that still climbs passes its best value long before the loss rises, so the divergence does not tell
    how far to go down. A trial is judged by its losses alone, which every rank has exactly, so the choice is a function
    of the recipe.

    The checkpoint is at or before the anchor. The trainer's state is lost. Every rank must call it.
    """
    *earlier, plan = rollbacks
    end = min(trainer.steps, max(plan.diverged_at, plan.anchor + MIN_LENGTH * trainer.recipe.guard.history))
    log.warning("The learning rate seems too high. Trying lower ones on steps %d to %d.", plan.anchor + 1, end)
    trials: list[RateTrial] = []
    for number in range(MAX_TRIALS):
        tried = plan.model_copy(update={"lr_factor": plan.lr_factor / TRIAL_RATIO**number})
        restore(trainer, checkpoint, [*earlier, tried])
        trials.append(trial := _try(trainer, tried.lr_factor, end))
        outcome = f"a loss of {trial.loss:.3f}" if math.isfinite(trial.loss) else f"diverged at step {trial.last_step}"
        log.info("With the learning rate times %.3g: %s.", trial.lr_factor, outcome)
        if trial.loss > min(each.loss for each in trials) + PAST_THE_BEST:
            break
    if (chosen := best_trial(trials)) is None:  # so the rate may not be the cause
        return plan, trials
    # The highest rate that the trial had becomes the schedule's peak, which is thus never one that was not tried.
    factor = chosen.lr_factor * (share_reached(trainer.recipe.optim, end) or 1.0)
    return plan.model_copy(update={"lr_factor": factor}), trials


def best_trial(trials: list[RateTrial]) -> RateTrial | None:
    """Return the trial with the highest learning rate, of those that are about as good as any."""
    lowest = min(each.loss for each in trials)
    return max(each for each in trials if each.loss <= lowest + AS_GOOD) if math.isfinite(lowest) else None


def share_reached(optim: ResolvedOptim, step: int) -> float:
    """Return the highest learning rate up to a step, as a share of the peak."""
    done = max(0, step - optim.warmup_from)
    warmup = optim.warmup_steps
    share = min(1.0, done / warmup) if warmup else 1.0
    if isinstance(points := optim.schedule, list) and (peak := max(value for _, value in points)):
        so_far = [arithmetic().interpolate(step, points), *(value for at, value in points if at <= step)]
        share *= max(so_far) / peak
    return share


def _try(trainer: Trainer, factor: float, end: int) -> RateTrial:
    for step in steps_up_to(trainer, end, f"trying the learning rate times {factor:.3g}"):
        if trainer.step().diverged:
            return RateTrial(factor, step, math.inf)
    losses = trainer.state.guard.losses[-trainer.guard.window :]
    return RateTrial(factor, end, fmean(losses) if losses else math.inf)
