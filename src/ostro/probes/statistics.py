"""What a statistic is, and the built-in ones.

A statistic measures one tensor [rows, features] at a time, and says how each of its values merges
with those of other micro-batches and ranks. Rows are tokens, or the rows of a parameter's shard.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ostro.bins import BINS, DROPPED_BITS
from ostro.model.experts import entropy

NEAR_ZERO = 1e-3
_LOW_PRECISIONS = {"fp16": torch.finfo(torch.float16), "bf16": torch.finfo(torch.bfloat16)}


@dataclass(frozen=True)
class Sum:
    """A value that is merged by addition. Integers stay exact."""

    value: Tensor | float


@dataclass(frozen=True)
class Max:
    """A value that is merged by taking the largest."""

    value: Tensor | float


@dataclass(frozen=True)
class Mean:
    """A value that is merged as a mean, weighted by how many things each part is the mean of."""

    value: Tensor | float
    weight: float


Merged = dict[str, NDArray[Any]]
Measure = Callable[[Tensor], dict[str, Sum | Max | Mean]]
Finish = Callable[[Merged], dict[str, Any]]


@dataclass(frozen=True)
class Statistic:
    measure: Measure
    finish: Finish  # from the merged values to what is recorded


STATISTICS: dict[str, Statistic] = {}


def statistic(name: str, finish: Finish = dict) -> Callable[[Measure], Measure]:
    """Make a function available to recipes under `name`."""

    def register(measure: Measure) -> Measure:
        STATISTICS[name] = Statistic(measure, finish)
        return measure

    return register


def _finish_moments(merged: Merged) -> dict[str, Any]:
    return {
        "count": merged["count"],
        "mean": merged["mean"],
        "rms": np.sqrt(merged["squares"] / merged["count"]),
        "norm": np.sqrt(merged["squares"]),
        "min": -merged["negated_min"],
        "max": merged["max"],
    }


@statistic("moments", _finish_moments)
def moments(x: Tensor) -> dict[str, Sum | Max | Mean]:
    x = x.float()
    low, high = x.aminmax()
    return {
        "count": Sum(x.numel()),
        "mean": Mean(x.sum(1).double().sum() / x.numel(), x.numel()),
        "squares": Sum(torch.linalg.vector_norm(x, dim=1).double().square().sum()),
        "negated_min": Max(-low),
        "max": Max(high),
    }


def _finish_histogram(merged: Merged) -> dict[str, Any]:
    (bins,) = merged["counts"].nonzero()
    return {"bins": bins, "counts": merged["counts"][bins]}


@statistic("histogram", _finish_histogram)
def histogram(x: Tensor) -> dict[str, Sum | Max | Mean]:
    bits = x.float().reshape(-1).view(torch.int32)
    return {"counts": Sum(torch.bincount((bits >> DROPPED_BITS).bitwise_and_(BINS - 1), minlength=BINS))}


def _finish_units(merged: Merged) -> dict[str, Any]:
    return {"dead": (merged["peaks"] < NEAR_ZERO).mean(), "near_zero": merged["near_zero"] / merged["count"]}


@statistic("units", _finish_units)
def units(x: Tensor) -> dict[str, Sum | Max | Mean]:
    """Measure the share of features that are near zero on every row (dead units), and of values that are."""
    size = x.abs()
    return {"peaks": Max(size.amax(0)), "near_zero": Sum((size < NEAR_ZERO).count_nonzero()), "count": Sum(x.numel())}


def _finish_load(merged: Merged) -> dict[str, Any]:
    tokens = merged["tokens"]
    return {"tokens": tokens, "max_load": tokens.max() / tokens.mean(), "dead": (tokens == 0).sum()}


@statistic("expert_load", _finish_load)
def expert_load(x: Tensor) -> dict[str, Sum | Max | Mean]:
    """Count the tokens that each expert was given, from a router's output."""
    return {"tokens": Sum((x != 0).sum(0))}


@statistic("router_entropy")
def router_entropy(x: Tensor) -> dict[str, Sum | Max | Mean]:
    """Measure the entropy of a router's scores, taken as shares of their row."""
    size = x.float().abs()
    return {"mean": Mean(entropy(size / size.sum(1, keepdim=True).clamp(min=1e-30)).double().mean(), len(x))}


def _finish_range(merged: Merged) -> dict[str, Any]:
    peak = float(merged["peak"])
    record = {"non_finite": merged["non_finite"]}
    for name, limits in _LOW_PRECISIONS.items():
        record[f"{name}_headroom"] = np.array(math.log2(limits.max) - math.log2(peak) if peak else math.inf)
        record[f"{name}_underflow"] = merged[f"{name}_small"] / merged["count"]
    return record


@statistic("range", _finish_range)
def float_range(x: Tensor) -> dict[str, Sum | Max | Mean]:
    """Measure the doublings left before overflow, and the share of non-zero values below the normal range."""
    size = x.float().abs()
    zeros = size.numel() - size.count_nonzero()
    small = {
        f"{name}_small": Sum((size < limits.tiny).count_nonzero() - zeros) for name, limits in _LOW_PRECISIONS.items()
    }
    non_finite = size.numel() - (size < math.inf).count_nonzero()
    return {"peak": Max(size.max()), "non_finite": Sum(non_finite), "count": Sum(x.numel()), **small}
