"""Standard errors of a task's metrics, and differences that are paired by seed or by item."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
PER_ITEM = "per_item"  # in a task's result: a dictionary of each item's scores
WEIGHTS = {"loss": "targets", "bits_per_byte": "bytes"}  # what a metric is a mean over, if its items say
Items = list[dict[str, Any]]


@dataclass(frozen=True)
class PairedDifference:
    mean: float
    interval: tuple[float, float] | None  # 95%, by Student's t; one pair has none
    pairs: int

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


def is_lower_better(metric: str) -> bool:
    """Guess a metric's direction from its name, which in a group of lm-eval's is `member/metric,filter`."""
    abbreviated = r"(\b|_)(ter|wer|cer|ppl|nll|mse|mae|kl)(\b|_)"
    return bool(re.search(f"loss|perplexity|bits_per|error|brier|{abbreviated}", metric.rpartition("/")[2]))


def standard_errors(items: Items) -> dict[str, float]:
    metrics = [key for key in items[0] if key not in WEIGHTS.values()] if items[1:] else []
    return {f"{key}_stderr": _standard_error(_mean_and_parts(items, key)[1]) for key in metrics}


def paired_difference(ours: Items, theirs: Items, metric: str) -> PairedDifference:
    """Subtract one mean from another over the same items. A weighted mean's error is by the delta method."""
    from scipy.special import stdtrit

    (mean, parts), (other, other_parts) = _mean_and_parts(ours, metric), _mean_and_parts(theirs, metric)
    if len(parts) == 1:
        return PairedDifference(mean - other, None, 1)
    reach = float(stdtrit(len(parts) - 1, (1 + CONFIDENCE) / 2)) * _standard_error(parts - other_parts)
    return PairedDifference(mean - other, (mean - other - reach, mean - other + reach), len(parts))


def _mean_and_parts(items: Items, metric: str) -> tuple[float, NDArray[np.float64]]:
    """Return a metric's mean, and each item's part in that mean's error."""
    values = np.array([each[metric] for each in items], np.float64)
    weights = np.array([each.get(WEIGHTS.get(metric, ""), 1) for each in items], np.float64)
    shares = weights / (weights.sum() or 1)
    mean = math.fsum(shares * values)
    return mean, shares * (values - mean)


def _standard_error(parts: NDArray[np.float64]) -> float:
    return math.sqrt(math.fsum(parts * parts) * len(parts) / (len(parts) - 1))
