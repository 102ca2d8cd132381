"""The gradient noise scale of McCandlish et al. (2018), from the gradients of parts of one batch.

A mean gradient over n targets has an expected squared norm of `signal + noise / n`. The parts give that for small n
and the step for a large one. Each part's gradient is summed by the run's own reducer, so every layout serves.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from ostro.config.recipe import settled
from ostro.runs.journal import Record
from ostro.train.trainer import Trainer

KIND = "gradient_noise"
SMOOTHED_OVER = 10  # probes


class PartGradient(NamedTuple):
    targets: int
    norm: float  # of its mean gradient


def part_gradients(trainer: Trainer, step: int, parts: int) -> list[PartGradient]:
    """In passes whose gradients the step then overwrites. Empty if the step has one micro-batch."""
    windows = trainer.batches.windows(step)
    size = settled(trainer.recipe.train.micro_batch_size)
    count = len(windows) // size
    counts = trainer.targets(windows)
    parts = min(parts, count)
    if parts < 2:
        return []
    found = []
    for first, stop in pairwise(count * part // parts for part in range(parts + 1)):
        if targets := sum(counts[first * size : stop * size]):
            assigned = [(first + index, real) for index, real in trainer.layout.data.accumulation_steps(stop - first)]
            trainer.backpropagate(step, windows, assigned=assigned)
            norm = trainer.gradient_norm(trainer.sums.gradient_norms().tolist())
            found.append(PartGradient(targets, norm * sum(counts) / targets))
    return found


def noise_record(parts: list[PartGradient], grad_norm: float, earlier: Iterable[Record]) -> dict[str, Any]:
    """The entry for a line of probes, given the `earlier` lines. Empty if there is nothing to estimate from."""
    if len(parts) < 2:
        return {}
    targets = sum(part.targets for part in parts)
    spread = math.fsum(part.targets * part.norm * part.norm for part in parts) - targets * grad_norm * grad_norm
    if not math.isfinite(spread):
        return {}
    noise = spread / (len(parts) - 1)
    values: dict[str, Any] = {"signal": grad_norm * grad_norm - noise / targets, "noise": noise}
    recent = [*(line[KIND]["model"]["noise_scale"] for line in earlier if KIND in line), values][-SMOOTHED_OVER:]
    return {KIND: {"model": {"noise_scale": values | {"latest": _ratio([values]), "smoothed": _ratio(recent)}}}}


def _ratio(estimates: list[dict[str, float]]) -> float | None:
    """Both terms are unbiased and their ratio is not, so they are averaged apart. A signal may come out negative."""
    signal, noise = (math.fsum(each[key] for each in estimates) for key in ("signal", "noise"))
    return noise / signal if signal > 0 else None
