"""The guard against loss spikes and divergence, and the ways in which a launch fails. Imports no torch.

The guard decides from numbers that are the same on every rank. A strike is a step with an outlying loss, or with a loss
or gradient that is not finite; enough in a row are a divergence. So is a stall: a level (the recent mean loss) that
stays well above its own best. The level uses only operations whose result IEEE 754 fixes, so it is alike on every
machine.
"""

import math
from contextlib import suppress
from itertools import islice, pairwise, takewhile
from statistics import fmean, median
from typing import Any

from ostro.config.recipe import GuardSection
from ostro.errors import RankFailure, RunError
from ostro.ops.arithmetic import arithmetic
from ostro.runs.folder import RunFolder, Superseded
from ostro.train.state import GuardState, Rollback

MIN_WINDOW = 8
RECOVERY = 0.1  # the share of its rise that a loss must give back in half a history
MIN_HISTORY = 8
STALLED = "stalled loss"
BEYOND_THE_SUM = "gradient beyond the range of the exact sum"
BACKOFF = 0.5  # of the learning rate under `lr_factor: auto`, unless a search finds a better factor
MAX_PASSED_OVER = 0.25  # of a run's steps; beyond that, the run is no longer what was asked for


class Guard:
    """Decides which steps to skip and when to roll back. At the steps in `fresh_starts` the data changes on purpose."""

    def __init__(self, settings: GuardSection, steps: range, fresh_starts: list[int], loss_falls: bool = True) -> None:
        """Unless the `loss_falls` in a healthy run, as it need not in RL, only what is not finite counts."""
        self._loss_falls = loss_falls
        self.settings = settings
        self.steps = steps
        self.fresh_starts = fresh_starts
        self.window = max(MIN_WINDOW, settings.history // 4)  # the steps whose mean loss is the level
        self._chooses_rate = settings.enabled and settings.lr_factor == "auto"
        self._watches_level = self._chooses_rate and settings.stall_margin > 0

    def begin_step(self, state: GuardState, step: int) -> None:
        if step in self.fresh_starts:
            state.forget_history()

    def check_bad_batch(self, state: GuardState, step: int, loss: float, norm: float) -> None:
        """After a rollback, note whether the batch that diverged also spikes on the restored weights."""
        if self._chooses_rate and any(each.diverged_at == step for each in state.rollbacks):
            margin = self.settings.loss_margin
            losses = state.losses
            is_outlying = bool(losses) and loss > max(self._ceiling(losses, margin), losses[-1] + margin)
            state.bad_batch_at = step if is_outlying or not math.isfinite(loss + norm) else 0

    def passes_over(self, state: GuardState, step: int) -> str | None:
        """Return why a step's data is not to be learned from, or None."""
        spans = [span if isinstance(span, tuple) else (span, span) for span in self.settings.skip_steps]
        if any(first <= step <= last for first, last in spans):
            return "listed in guard.skip_steps"
        if any(each.passed_from <= step <= each.diverged_at for each in state.rollbacks):
            return "passed over after a rollback"
        return None

    def judge(self, state: GuardState, step: int, loss: float, norm: float) -> str | None:
        """Return why to skip the step, or None. A bad loss or a non-finite gradient is also a strike."""
        if not math.isfinite(loss) or not math.isfinite(norm):
            state.strikes += 1
            return "non-finite gradient" if math.isfinite(loss) else "non-finite loss"
        if not self._loss_falls:
            state.strikes = 0
            return None
        if self.settings.enabled and loss > self._loss_ceiling(state):
            state.strikes += 1
            return "outlying loss"
        log_norm = arithmetic().log(max(norm, 1e-30))
        recent = self.settings.history
        margin = arithmetic().log(self.settings.norm_factor)
        outlying = len(state.log_norms) >= recent // 2 and log_norm > self._ceiling(state.log_norms, margin)
        # A norm that is as large on the next batch too is the weights' doing, and only an update can mend those.
        skips = outlying and not state.norm_was_outlying and self.settings.enabled
        state.strikes = 0
        state.norm_was_outlying = outlying
        state.losses, state.log_norms = [*state.losses, loss][-recent:], [*state.log_norms, log_norm][-recent:]
        if self._watches_level:
            self._follow_level(state, step)
        if self._has_stalled(state):
            return STALLED
        return "outlying gradient norm" if skips else None

    def _follow_level(self, state: GuardState, step: int) -> None:
        """Update the best level, and the count of steps well above it, once the step's loss is in the history."""
        if len(state.losses) < self.window:
            return
        level = fmean(state.losses[-self.window :])
        state.best_level = level if state.best_level is None else min(level, state.best_level)
        margin = max(self.settings.stall_margin, self.settings.sigmas * _noise(state.losses) / math.sqrt(self.window))
        rise = level - state.best_level
        state.high_steps = state.high_steps + 1 if rise > margin else 0
        if rise <= margin / 4:
            state.near_best_at = step

    def _has_stalled(self, state: GuardState) -> bool:
        """Tell whether the level has been high for a full history, and is not on its way back, as after a spike."""
        if not self._watches_level or state.best_level is None or state.high_steps < self.settings.history:
            return False
        half = len(state.losses) // 2
        earlier, later = fmean(state.losses[:half]), fmean(state.losses[half:])
        return earlier - later < RECOVERY * (earlier - state.best_level)

    def _loss_ceiling(self, state: GuardState) -> float:
        """Return the loss above which a step is an outlier.

        Once the history is full the ceiling never rises, so a loss that creeps up is caught too.
        """
        if len(state.losses) < MIN_HISTORY:
            return 2 * max(state.losses, default=math.inf) + self.settings.loss_margin
        ceiling = min(self._ceiling(state.losses, self.settings.loss_margin), state.lowest_ceiling or math.inf)
        if len(state.losses) == self.settings.history:
            state.lowest_ceiling = ceiling
        return ceiling

    def _ceiling(self, values: list[float], margin: float) -> float:
        middle = median(values)
        deviation = 1.4826 * median(abs(value - middle) for value in values)  # sigma, were they normal
        return middle + max(self.settings.sigmas * deviation, margin)

    def has_diverged(self, state: GuardState, step: int) -> bool:
        if not self.settings.enabled:
            return state.strikes > 0
        ends_badly = step == self.steps[-1] and state.strikes > 1
        return state.strikes >= self.settings.patience or ends_badly or self._has_stalled(state)

    def onset(self, state: GuardState, step: int) -> int:
        """Return the step where the divergence that ends at `step` began.

        A rise is followed only as far as anchors are kept.
        """
        if not self._has_risen(state):
            return step - state.strikes + 1
        furthest = step - max(self.settings.anchor_every // 2, 2 * self.settings.history) + 1
        return max(state.near_best_at - self.window + 1, furthest, self.steps[0])

    def _has_risen(self, state: GuardState) -> bool:
        """Tell whether the loss has risen over steps that were learned from, which a few bad batches cannot explain."""
        return self._watches_level and state.high_steps > 0

    def plan_rollback(self, state: GuardState, step: int, symptom: str | None) -> Rollback:
        """Plan the way back from a divergence, or raise `Diverged` where there is none."""
        settings = self.settings
        first_bad = self.onset(state, step)
        tries = self._tries([*(each.diverged_at for each in state.rollbacks), step])
        # Each try reaches further back, in steps that were learned from: the harm may be older than it looked.
        learned = (each for each in range(first_bad - 1, self.steps[0] - 1, -1) if not self.passes_over(state, each))
        passed_from = min(islice(learned, settings.lookback * 4**tries), default=first_bad)
        anchor = max(self.steps[0] - 1, (passed_from - 1) // settings.anchor_every * settings.anchor_every)
        factor = self._factor(state, tries)
        lower_rate_failed = tries > 0 and state.rollbacks[-1].lr_factor < 1
        if self._has_risen(state) or (self._chooses_rate and factor < 1 and not lower_rate_failed):
            passed_from = step + 1 - state.strikes  # no data is given up while the learning rate may explain it
        plan = Rollback(diverged_at=step, anchor=anchor, passed_from=passed_from, lr_factor=factor)
        if obstacle := self._obstacle([*state.rollbacks, plan], tries):
            advice = "Lower optim.lr or lengthen optim.warmup_steps"
            if symptom == BEYOND_THE_SUM:
                advice = "Scale the loss down, or set parallel.reduce=ordered"
            elif not self._chooses_rate:
                advice += ", or let the guard lower it (guard.enabled=true guard.lr_factor=auto)"
            elif symptom == STALLED:
                advice += ", or set guard.stall_margin=0 if the loss is meant to rise"
            raise Diverged(
                f"Training diverged at step {first_bad} ({symptom}), and {obstacle}. {advice}, in a new run or a fork "
                "of an earlier checkpoint."
            )
        return plan

    def _factor(self, state: GuardState, tries: int) -> float:
        """Choose a rollback's factor for the learning rate.

        The learning rate is at fault if the loss rose, or if a divergence recurs after one whose batch was sound.
        """
        if self.settings.lr_factor != "auto":
            return self.settings.lr_factor
        recurs = tries > 0 and state.bad_batch_at != state.rollbacks[-1].diverged_at
        return BACKOFF if recurs or self._has_risen(state) else 1.0

    def _tries(self, divergences: list[int]) -> int:
        """Count the rollbacks in a row that have led straight to the next divergence."""
        gaps = [later - earlier for earlier, later in pairwise(divergences)]
        return len(list(takewhile(lambda gap: gap < self.settings.anchor_every, reversed(gaps))))

    def _obstacle(self, rollbacks: list[Rollback], tries: int) -> str | None:
        if not self.settings.enabled:
            return "the guard is off"
        if tries >= self.settings.max_rollbacks:
            return f"{tries} rollback(s) did not cure it (guard.max_rollbacks)"
        passed = {step for each in rollbacks for step in range(each.passed_from, each.diverged_at + 1)}
        if len(passed) > MAX_PASSED_OVER * self.steps[-1]:
            return f"rolling back would pass over more than {MAX_PASSED_OVER:.0%} of the run's steps"
        return None

    def check_ending(self, state: GuardState, validation_loss: float, vocabulary: int) -> None:
        """Raise `Diverged` if the final validation loss is absurd: no later step can tell what the last updates did."""
        absurd = 2 * max([arithmetic().log(vocabulary), *state.losses]) + self.settings.loss_margin
        if self.settings.enabled and not validation_loss <= (absurd if self._loss_falls else math.inf):
            raise Diverged(
                f"Training diverged in its last steps: the validation loss is {validation_loss:.3g}. Lower optim.lr."
            )


def describe_rollback(plan: Rollback, symptom: str | None) -> str:
    text = f"Diverged at step {plan.diverged_at} ({symptom}). Going back to step {plan.anchor}"
    if plan.passed_from <= plan.diverged_at:
        text += f", and passing over the data of steps {plan.passed_from} to {plan.diverged_at}"
    return f"{text}." if plan.lr_factor == 1 else f"{text}, with the learning rate times {plan.lr_factor:.3g}."


def lr_factor(state: GuardState, step: int) -> float:
    return math.prod(each.lr_factor for each in state.rollbacks if each.anchor < step)


def attempt_of(state: GuardState, step: int) -> int:
    """Return the number of the last rollback that bears on a step, or 0 if none does."""
    return max((number for number, each in enumerate(state.rollbacks, 1) if each.anchor < step), default=0)


def _noise(losses: list[float]) -> float:
    """Estimate the standard deviation of one step's loss. Differences between neighbours leave a trend out of it."""
    squares = [(later - earlier) * (later - earlier) for earlier, later in pairwise(losses)]
    return math.sqrt(math.fsum(squares) / (2 * len(squares)))


class Diverged(RunError):
    """Training has diverged beyond a rollback's help. Raised on every rank together."""


class Corrupted(RunError):
    """A computation did not repeat bit for bit. Raised on every rank together."""


def cause_of(error: Exception) -> dict[str, Any]:
    if isinstance(error, RankFailure):
        return {"cause": error.cause, "rank": error.rank}
    if isinstance(error, Diverged):
        return {"cause": "divergence"}
    return {"cause": "corruption" if isinstance(error, Corrupted) else "error"}


def record_failure(run: RunFolder, error: Exception) -> bool:
    """Record a failure that the main rank could not record itself, for a restart to be decided from.

    Return False if it had, or if the launch had not got to its start.
    """
    with suppress(OSError, Superseded):
        if (run.last_status_event() or {}).get("event") == "start":
            run.events.cut_after(None)
            run.record_event("failure", run.last_step(), error=str(error), **cause_of(error))
            return True
    return False
