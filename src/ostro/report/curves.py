"""A run's curves, and the bands that seeds make. Long ones are thinned to their extremes, so no spike is lost."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.config.timeline import Timeline
from ostro.runs.journal import Record

BUCKETS = 1000
Floats = NDArray[np.float64]
_TOTALS = ("step", "tokens", "flops")
_PLOTTED = ("loss", "lr", "grad_norm", "tokens_per_second")


class Curve(NamedTuple):
    steps: Floats
    values: Floats


def thinned(values: Floats) -> NDArray[np.intp]:
    """The places of the ends, and of each bucket's lowest and highest value. What is not finite is highest."""
    if len(values) <= 2 * BUCKETS:
        return np.arange(len(values))
    size = -(-len(values) // BUCKETS)
    rows = np.pad(values, (0, -len(values) % size), mode="edge").reshape(-1, size)
    lowest = np.nan_to_num(rows, nan=np.inf).argmin(1)
    highest = np.nan_to_num(rows, nan=-np.inf).argmax(1)
    picks = np.stack([lowest, highest, np.isnan(rows).argmax(1)]) + np.arange(len(rows)) * size
    return np.unique(np.append(picks, [0, len(values) - 1]).clip(max=len(values) - 1))


@dataclass(frozen=True)
class Axes:
    """Where a step lies by each of the page's four measures."""

    timeline: Timeline
    tokens: Floats  # and the time, at the run's origin and after each step on record
    time: Floats

    def at(self, steps: Any) -> dict[str, list[float]]:
        """A step that was abandoned may lie beyond the record, where time goes on at its mean pace."""
        ledgers = [self.timeline.after(int(step)) for step in steps]
        tokens = np.array([ledger.tokens for ledger in ledgers], np.float64)
        pace = (self.time[-1] - self.time[0]) / (self.tokens[-1] - self.tokens[0] or 1)
        return {
            "step": [ledger.step for ledger in ledgers],
            "tokens": tokens.tolist(),
            "flops": [float(ledger.flops) for ledger in ledgers],
            "time": (np.interp(tokens, self.tokens, self.time) + (tokens - self.tokens[-1]).clip(0) * pace).tolist(),
        }

    def series(self, steps: Any, values: Any) -> dict[str, Any]:
        values = np.asarray(values, np.float64)
        kept = thinned(values)
        return self.at(np.asarray(steps)[kept]) | {"y": values[kept].tolist()}


@dataclass(frozen=True)
class History:
    """All that a run's steps measured."""

    axes: Axes
    totals: dict[str, Floats]
    measures: dict[str, dict[str, Curve]]  # under "curves", "sources" and "evaluations"

    def plotted(self) -> dict[str, Any]:
        return self.each(lambda _, __, curve: self.axes.series(*curve))

    def each(self, draw: Callable[[str, str, Curve], Any]) -> dict[str, Any]:
        return {
            kind: {name: draw(kind, name, curve) for name, curve in curves.items()}
            for kind, curves in self.measures.items()
        }


def read_history(timeline: Timeline, metrics: Iterable[Record], evals: Iterable[Record], began: float) -> History:
    """`began` is the time that a fork's ancestors took."""
    rows = []
    sources = defaultdict(list)
    measured = defaultdict(list)
    for line in metrics:
        if line.get("targets") == 0:  # its loss of 0 is no measurement
            line = line | {"loss": None, "grad_norm": None}
        rows.append([line[key] for key in (*_TOTALS, *_PLOTTED)])
        for name, loss in line.get("source_losses", {}).items():
            sources[name].append((line["step"], loss))
    for line in evals:
        for key, value in line.items():
            value = np.nan if value is None and key == "loss" else value
            if isinstance(value, float) and line["task"] != "validation":
                measured[f"{line['name']}: {key}"].append((line["step"], value))
            elif isinstance(value, float) and key == "loss":
                measured[f"validation ({line['name']})"].append((line["step"], value))
    table = np.array(rows, np.float64).reshape(-1, len(_TOTALS) + len(_PLOTTED))
    columns = dict(zip((*_TOTALS, *_PLOTTED), table.T))
    tokens = np.append(timeline.origin.tokens, columns["tokens"])
    time = began + np.append(0, np.cumsum(np.diff(tokens) / columns["tokens_per_second"]))
    measures = {"curves": {key: Curve(columns["step"], columns[key]) for key in _PLOTTED}}
    for kind, found in (("sources", sources), ("evaluations", measured)):
        measures[kind] = {name: Curve(*np.array(points, np.float64).T) for name, points in found.items()}
    return History(Axes(timeline, tokens, time), {key: columns[key] for key in _TOTALS}, measures)


def band(histories: list[History]) -> dict[str, Any]:
    """The mean, lowest and highest of runs that differ in their seeds, over those that have reached each step."""
    longest = max(histories, key=lambda history: len(history.totals["step"]))

    def draw(kind: str, name: str, _: Curve) -> dict[str, Any]:
        curves = [each.measures[kind][name] for each in histories if name in each.measures[kind]]
        steps, places = np.unique(np.concatenate([curve.steps for curve in curves]), return_inverse=True)
        values = np.concatenate([curve.values for curve in curves])
        low, high = np.full(len(steps), np.inf), np.full(len(steps), -np.inf)
        with np.errstate(invalid="ignore"):  # a step that is not finite in one seed is a gap in the band
            np.minimum.at(low, places, values)
            np.maximum.at(high, places, values)
        mean = np.bincount(places, values, len(steps)) / np.bincount(places, minlength=len(steps))
        kept = np.union1d(thinned(low), thinned(high))
        parts = {"y": mean, "low": low, "high": high}
        return longest.axes.at(steps[kept]) | {key: part[kept].tolist() for key, part in parts.items()}

    return longest.each(draw)
