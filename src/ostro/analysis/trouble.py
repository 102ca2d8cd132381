"""Reads a run's metrics for whether a step is in trouble, when that began, and what was healthy. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from ostro.runs.journal import Record

WINDOW = 16  # steps whose median loss is the level
RECENT = 64  # healthy steps that the noise and the usual gradient norm are taken from
MIN_PAST = 8
ASSUMED_NOISE = 0.15  # of one step's loss, where there are too few to measure it
NORM_FACTOR = 10
NO_TARGETS = "no targets"  # such a step's loss of 0 is no measurement
PASSED_OVER = ("listed in guard.skip_steps", "passed over after a rollback", NO_TARGETS)


@dataclass(frozen=True)
class Trouble:
    symptom: str  # of the last step
    onset: int
    healthy: list[Record]  # the lines before the onset, of steps that were learned from
    level: float | None  # the best of their losses' running median
    noise: float  # the standard deviation of one step's loss
    peak_lr: float  # around the onset

    @property
    def loss(self) -> float:
        """To be shown: the level of a short past has an allowance for chance in it."""
        return min(self.level or math.inf, median(line["loss"] for line in self.healthy[-WINDOW:]))

    @property
    def norm(self) -> float:
        return median(line["grad_norm"] for line in self.healthy[-RECENT:])

    @property
    def lr(self) -> float:
        return median(line["lr"] for line in self.healthy[-8 * RECENT :])

    @property
    def margin(self) -> float:
        """By which one batch's loss must differ from the usual, to stand out."""
        return max(0.3, 4 * self.noise)


def find_trouble(lines: Sequence[Record], fresh_starts: Sequence[int]) -> Trouble | None:
    """Of the last line. `fresh_starts` are the steps at which the data changes on purpose.

    The onset is the start of the stretch, ending at that line, whose losses exceed the best level before them by the
    most in sum, less a slack for each step: a CUSUM chart.
    """
    last = lines[-1]
    since = max((step for step in fresh_starts if last["step"] - step >= RECENT), default=0)
    lines = [*(line for line in lines[:-1] if line["step"] >= since and line.get("skipped") not in PASSED_OVER), last]
    losses = [value_of(line, "loss") for line in lines]
    medians = [median(losses[max(0, stop - WINDOW) : stop]) for stop in range(1, len(lines))]
    noise = _noise(losses[: medians.index(min(medians)) + 1] if medians else [])
    # A median of a few steps may be low by chance.
    doubts = (2 * noise * (min(count, WINDOW) ** -0.5 - WINDOW**-0.5) for count in range(1, len(lines)))
    levels = list(accumulate((value + doubt for value, doubt in zip(medians, doubts)), min, initial=math.inf))

    slack, alarm = max(0.1, 1.5 * noise), max(0.5, 4 * noise)
    excesses = [
        math.inf if _is_broken(line) else loss - level - slack for line, loss, level in zip(lines, losses, levels)
    ]
    sums = list(accumulate(max(-alarm, min(excess, alarm)) for excess in reversed(excesses)))
    is_high = excesses[-1] >= alarm or (max(sums) >= alarm and median(excesses[-5:]) > 0)
    first = len(lines) - 1 - (sums.index(max(sums)) if is_high else 0)

    healthy = [line for line in lines[:first] if not line.get("skipped")]
    norms = [line["grad_norm"] for line in healthy[-RECENT:]]
    if not math.isfinite(losses[-1]):
        symptom = "the loss is not finite"
    elif not math.isfinite(value_of(last, "grad_norm")):
        symptom = "the gradient is not finite"
    elif is_high or last.get("skipped") in ("outlying loss", "stalled loss"):
        symptom = "the loss is high"
    elif last.get("skipped") == "outlying gradient norm" or _is_far_above(last["grad_norm"], norms):
        symptom = "the gradient norm is high"
    else:
        return None
    peak_lr = max(line["lr"] for line in lines[max(0, first - 4) : first + 3])
    return Trouble(symptom, lines[first]["step"], healthy, levels[first] if healthy else None, noise, peak_lr)


def value_of(line: Record, key: str) -> float:
    """Infinite for one that was not finite, which JSON stores as null."""
    return line[key] if line[key] is not None and math.isfinite(line[key]) else math.inf


def _is_broken(line: Record) -> bool:
    """An overflow of the loss scale is routine."""
    return math.isinf(value_of(line, "loss") + value_of(line, "grad_norm")) and (
        line.get("skipped") != "loss scale overflow"
    )


def _is_far_above(norm: float, earlier: list[float]) -> bool:
    return len(earlier) >= MIN_PAST and norm > NORM_FACTOR * median(earlier)


def _noise(losses: list[float]) -> float:
    """From the differences between neighbours, which leave a trend out."""
    changes = [later - earlier for earlier, later in pairwise(filter(math.isfinite, losses[-RECENT:]))]
    if len(changes) < MIN_PAST:
        return ASSUMED_NOISE
    trend = median(changes)
    return 1.4826 * median(abs(change - trend) for change in changes) / math.sqrt(2)
