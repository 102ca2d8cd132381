"""What a replay finds in a run's probes and metrics."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import median
from typing import Any, Literal, NamedTuple

from ostro.probes.records import scale_in
from ostro.runs.journal import Record

MAX_SHOWN = 5
WINDOW = 16  # steps whose median loss is the level
RECENT = 64  # healthy steps that the noise and the usual gradient norm are taken from
MIN_PAST = 8
ASSUMED_NOISE = 0.15  # of one step's loss, where there are too few to measure it
NORM_FACTOR = 10
NO_TARGETS = "no targets"  # such a step's loss of 0 is no measurement
PASSED_OVER = ("listed in guard.skip_steps", "passed over after a rollback", NO_TARGETS)


class Growth(NamedTuple):
    name: str
    value: float
    usual: float


def furthest(seen: Record, usual: list[Record], kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    """List the tensors whose root mean square is furthest, by ratio, from its median in earlier probes."""
    found = []
    for kind in kinds:
        for name, statistics in seen.get(kind, {}).items():
            earlier = [rms for line in usual if (rms := _moment(line, kind, name, "rms")) and math.isfinite(rms)]
            if earlier and "moments" in statistics:
                value = _moment(seen, kind, name, "rms")
                typical = median(earlier)
                distance = abs(math.log(value / typical)) if 0 < value < math.inf else math.inf
                found.append((distance, {"name": name, "kind": kind, "value": value, "usual": typical}))
    finite = [pair for pair in found if math.isfinite(pair[0])]  # what is not finite has been named already
    return [entry for _, entry in sorted(finite or found, key=lambda pair: -pair[0])[:MAX_SHOWN]]


def weights_ratio(seen: Record, usual: list[Record]) -> float | None:
    """Return the ratio of the norm of all the weights to its value in the last healthy probe."""
    now, *earlier = (
        math.hypot(*(_moment(line, "weight", name, "norm") or 0.0 for name in line.get("weight", {})))
        for line in (seen, *usual[-1:])
    )
    return now / earlier[0] if earlier and earlier[0] else None


def is_out_of_range(seen: Record) -> bool:
    """Return whether some value is so large that its square overflows fp32."""
    tensors = [each for kind in ("activation", "activation_gradient") for each in seen.get(kind, {}).values()]
    return any(abs(each["moments"][key]) > 2.0**63 for each in tensors if "moments" in each for key in ("min", "max"))


def largest(seen: Record, usual: list[Record], pattern: str, key: str) -> Growth | None:
    """Return a moment's largest value among the activations whose names match, now and in healthy probes."""

    def peak(line: Record) -> tuple[float, str] | None:
        names = [name for name in line.get("activation", {}) if re.fullmatch(pattern, name)]
        values = [(_moment(line, "activation", name, key), name) for name in names]
        return max((pair for pair in values if pair[0] is not None and math.isfinite(pair[0])), default=None)

    now = peak(seen)
    earlier = [found[0] for found in map(peak, usual) if found]
    return Growth(now[1], now[0], median(earlier)) if now and earlier else None


def _moment(line: Record, kind: str, name: str, key: str) -> Any:
    value = line.get(kind, {}).get(name, {}).get("moments", {}).get(key)
    return value and value / scale_in(line, kind)


@dataclass(frozen=True)
class Trouble:
    """A step's symptom, when the trouble began, and the healthy past before that."""

    symptom: str  # of the last step
    onset: int
    healthy: list[Record]  # the lines before the onset, of steps that were learned from
    level: float | None  # the best of their losses' running median
    noise: float  # the standard deviation of one step's loss
    peak_lr: float  # around the onset

    @property
    def loss(self) -> float:
        """The healthy loss, for display. The `level` of a short past has an allowance for chance in it."""
        return min(self.level or math.inf, median(line["loss"] for line in self.healthy[-WINDOW:]))

    @property
    def norm(self) -> float:
        return median(line["grad_norm"] for line in self.healthy[-RECENT:])

    @property
    def lr(self) -> float:
        return median(line["lr"] for line in self.healthy[-8 * RECENT :])

    @property
    def margin(self) -> float:
        """The amount by which one batch's loss must differ from the usual, to stand out."""
        return max(0.3, 4 * self.noise)


def find_trouble(lines: Sequence[Record], fresh_starts: Sequence[int]) -> Trouble | None:
    """Detect trouble at the last line, and its onset. `fresh_starts` are steps at which the data changes on purpose.

    The onset is the start of the span, ending at that line, whose losses exceed the best level before them by the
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
    usual_norm = median(line["grad_norm"] for line in healthy[-RECENT:]) if len(healthy) >= MIN_PAST else math.inf
    if not math.isfinite(losses[-1]):
        symptom = "the loss is not finite"
    elif not math.isfinite(value_of(last, "grad_norm")):
        symptom = "the gradient is not finite"
    elif is_high or last.get("skipped") in ("outlying loss", "stalled loss"):
        symptom = "the loss is high"
    elif last.get("skipped") == "outlying gradient norm" or last["grad_norm"] > NORM_FACTOR * usual_norm:
        symptom = "the gradient norm is high"
    else:
        return None
    peak_lr = max(line["lr"] for line in lines[max(0, first - 4) : first + 3])
    return Trouble(symptom, lines[first]["step"], healthy, levels[first] if healthy else None, noise, peak_lr)


def value_of(line: Record, key: str) -> float:
    """Read a metric, with infinity for one that was not finite, which JSON stores as null."""
    return line[key] if line[key] is not None and math.isfinite(line[key]) else math.inf


def _is_broken(line: Record) -> bool:
    """Return whether a step was not finite, other than by a routine overflow of the loss scale."""
    return math.isinf(value_of(line, "loss") + value_of(line, "grad_norm")) and (
        line.get("skipped") != "loss scale overflow"
    )


def _noise(losses: list[float]) -> float:
    """Estimate the loss's standard deviation from the differences between neighbours, which leave a trend out."""
    changes = [later - earlier for earlier, later in pairwise(filter(math.isfinite, losses[-RECENT:]))]
    if len(changes) < MIN_PAST:
        return ASSUMED_NOISE
    trend = median(changes)
    return 1.4826 * median(abs(change - trend) for change in changes) / math.sqrt(2)


class Score(NamedTuple):
    """The loss and gradient norm of some weights on a batch, or the mean over a few. What is not finite is infinite."""

    loss: float
    grad_norm: float


class Mismatch(NamedTuple):
    step: int
    kind: Literal["tokens", "set-up", "unexplained"]
    reason: str
    fingerprint: str  # that the replay gave


@dataclass
class ReplayFindings:
    """What a replay has measured. The other batches are a few of the healthy past, the same in every experiment."""

    step: int
    trouble: Trouble | None  # as the record has it
    has_own_code: bool  # a plug-in, a class of transformers, or a script's patch
    recorded: Score
    changes: dict[int, str]  # what the recipe changes at a step, in words
    mismatch: Mismatch | None = None
    trouble_recurs: bool = True  # in the replay
    first_non_finite: tuple[str, str] | None = None  # a module and a direction
    out_of_range: bool = False
    weights_ratio: float | None = None  # of their norm to a healthy one
    logits: Growth | None = None
    residual: Growth | None = None
    other_batches: Score | None = None  # under the step's own weights
    # These are under healthy weights: those after `healthy_step`.
    healthy_step: int | None = None
    healthy_other_batches: Score | None = None
    healthy_this_batch: Score | None = None
    odd_batches: dict[int, Score] = field(default_factory=dict)  # by step, from the onset on
    learned_from: list[int] = field(default_factory=list)  # those of them that were not skipped
    odd_documents: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # of the first of those, and of `step`
