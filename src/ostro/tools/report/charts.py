"""The report's curves, histograms and heat maps."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.bins import BINS, bin_edge
from ostro.config.timeline import Timeline
from ostro.probes.records import scale_in
from ostro.runs.journal import Record

BUCKETS = 1000
Floats = NDArray[np.float64]
_TOTALS = ("step", "tokens", "flops")
_PLOTTED = ("loss", "lr", "grad_norm", "tokens_per_second")
_UNLOGGED = {*_TOTALS, *_PLOTTED, "flops_non_embedding", "targets", "attempt"}
STEADY = 0.1  # a heat map whose values differ by less than this share would only colour their noise

SMALLEST = 2.0**-14  # sizes below this have no place on the axis, and are told as one share
_PER_SIGN = BINS // 2
_FIRST_NON_FINITE = BINS // 2 - 4

MAX_COLUMNS = 150
MAX_FRAMES = 40
_PARAMETER_TITLES = {
    "update": "Update over weight",
    "gradient": "Gradient, RMS",
    "first_moment": "Adam's first moment, RMS",
    "second_moment": "Adam's second moment, RMS",
}
_HEADROOM = "Residual stream: doublings left in fp16"
ENTROPY = "Router's entropy, in nats"
_LESS_IS_WORSE = (_HEADROOM, ENTROPY)
_TITLES = {
    ("activation", "", "moments", "rms"): "Residual stream, RMS",
    ("activation", "", "range", "fp16_headroom"): _HEADROOM,
    ("activation", "attention.attend", "moments", "max"): "Largest attention logit",
    ("activation", "mlp.activation", "units", "dead"): "Share of dead MLP units",
    ("activation", "mlp.activation", "units", "near_zero"): "Share of gates near zero",
    ("activation_gradient", "", "moments", "rms"): "Residual stream's gradient, RMS",
}
# Of the built-in statistics, only these values get a map of their own; a user's, of modules' outputs, all do.
_SHOWN = {
    "moments": ("rms",),
    "units": ("dead",),
    "range": (),
    "histogram": (),
    "expert_load": (),
    "router_entropy": (),
}
_EXPERT_TITLES = {
    "max_load": "Busiest expert's load over the mean",
    "dead": "Experts with no token",
    "entropy": ENTROPY,
}


class Curve(NamedTuple):
    steps: Floats
    values: Floats


def thinned(values: Floats) -> NDArray[np.intp]:
    """Downsample a curve to the indices of its ends and of each bucket's extremes. What is not finite is highest."""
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
    """A run's four x-axes: steps, tokens, FLOPs and time."""

    timeline: Timeline
    tokens: Floats  # and the time, at the run's origin and after each step on record
    time: Floats

    def at(self, steps: Any) -> dict[str, list[float]]:
        """Place steps on each axis. An abandoned one may lie beyond the record, where time goes on at its mean pace."""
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
    measures: dict[str, dict[str, Curve]]  # under "curves", "sources", "evaluations" and "logged"

    def plotted(self) -> dict[str, Any]:
        return self.each(lambda _, __, curve: self.axes.series(*curve))

    def each(self, draw: Callable[[str, str, Curve], Any]) -> dict[str, Any]:
        return {
            kind: {name: draw(kind, name, curve) for name, curve in curves.items()}
            for kind, curves in self.measures.items()
        }


def read_history(timeline: Timeline, metrics: Iterable[Record], evals: Iterable[Record], began: float) -> History:
    """Gather a run's metrics and evaluations into curves. `began` is the time that a fork's ancestors took."""
    rows = []
    sources = defaultdict(list)
    measured = defaultdict(list)
    logged = defaultdict(list)
    for line in metrics:
        if line.get("targets") == 0:  # its loss of 0 is no measurement
            line = line | {"loss": None, "grad_norm": None}
        rows.append([line[key] for key in (*_TOTALS, *_PLOTTED)])
        for key in line.keys() - _UNLOGGED:
            if isinstance(line[key], int | float | None) and not key.startswith("experts/"):
                logged[key].append((line["step"], line[key]))
        for name, loss in line.get("source_losses", {}).items():
            sources[name].append((line["step"], loss))
    for line in evals:
        for key, value in line.items():
            value = np.nan if value is None and key == "loss" else value
            if not isinstance(value, float) or key.endswith("_stderr"):
                continue
            if line["task"] == "validation" and key == "loss":
                measured[f"validation ({line['name']})"].append((line["step"], value))
            elif line["task"] != "validation" or key not in ("perplexity", "bits_per_byte"):
                measured[f"{line['name']}: {key}"].append((line["step"], value))
    table = np.array(rows, np.float64).reshape(-1, len(_TOTALS) + len(_PLOTTED))
    columns = dict(zip((*_TOTALS, *_PLOTTED), table.T))
    tokens = np.append(timeline.origin.tokens, columns["tokens"])
    time = began + np.append(0, np.cumsum(np.diff(tokens) / columns["tokens_per_second"]))
    measures = {"curves": {key: Curve(columns["step"], columns[key]) for key in _PLOTTED}}
    for kind, found in (("sources", sources), ("evaluations", measured), ("logged", dict(sorted(logged.items())))):
        measures[kind] = {name: Curve(*np.array(points, np.float64).T) for name, points in found.items()}
    return History(Axes(timeline, tokens, time), {key: columns[key] for key in _TOTALS}, measures)


def band(histories: list[History]) -> dict[str, Any]:
    """Return the mean, lowest and highest of runs that differ in their seeds, over those that reached each step."""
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


def densities(bins: list[int], counts: list[int]) -> dict[str, Any]:
    """Turn a probe's histogram into densities per octave, for an axis that is logarithmic on both sides of zero.

    There the four bins of an octave have unequal widths, from 0.32 of it down to 0.19. Their shares would make a saw of
    the smoothest distribution, so each is divided by its width.
    """
    total = sum(counts) or 1
    drawn = {}
    near_zero = 0
    non_finite = 0
    for index, count in zip(bins, counts):
        size = index % _PER_SIGN
        if size >= _FIRST_NON_FINITE:
            non_finite += count
        elif bin_edge(size) < SMALLEST:
            near_zero += count
        else:
            octaves = math.log2((5 + size % 4) / (4 + size % 4))
            drawn[index] = float(f"{count / total / octaves:.4g}")
    shares = {"near_zero": near_zero / total, "non_finite": non_finite / total}
    return {"bins": list(drawn), "densities": list(drawn.values()), **shares}


def heat_maps_of(probes: Iterable[Record]) -> dict[str, Any]:
    """Turn probes into layer-by-step heat maps, and histograms for a slider.

    It takes the probes of training, or those of the first validation set if there are no others.
    """
    maps: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    frames: dict[str, list[Any]] = defaultdict(list)
    spacing = defaultdict[str, int](lambda: 1)
    counts = defaultdict[str, int](int)
    names: dict[str, str | None] = {}
    for line in probes:
        phase = line["phase"]
        if line.get("name") != names.setdefault(phase, line.get("name")):
            continue
        for title, row, value in (*_activation_cells(line), *_parameter_cells(line)):
            maps[phase][title][row][line["step"]] = value
        # Evenly spaced frames and the latest, without knowing how many lines will come.
        if frames[phase] and (counts[phase] - 1) % spacing[phase]:
            frames[phase].pop()
        frames[phase].append(line)
        counts[phase] += 1
        if len(frames[phase]) > MAX_FRAMES:
            frames[phase] = frames[phase][::2]
            spacing[phase] = 2 * spacing[phase]
    phase = "train" if counts["train"] else "validation"
    drawn = [heat_map(title, rows) for title, rows in maps[phase].items()]
    return {
        "maps": [each for each in drawn if not _is_steady(each)],
        "steady": [[each["title"], f"{np.mean(each['values']):.3g}"] for each in drawn if _is_steady(each)],
        "frames": [frame for frame in map(_frame, frames[phase]) if frame["histograms"]],
    }


def _is_steady(drawn: dict[str, Any]) -> bool:
    values = np.array(drawn["values"])
    return bool(np.isfinite(values).all() and np.ptp(values) <= STEADY * np.abs(values).max())


@cache
def _layer_and_part(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"blocks\.(\d+)\.?(.*)", name)
    return (f"layer {match[1]}", match[2]) if match else (name.partition(".")[0], name)


def _activation_cells(line: Record) -> Iterator[tuple[str, str, float | None]]:
    for kind in ("activation", "activation_gradient"):
        for name, statistics in line.get(kind, {}).items():
            layer, part = _layer_and_part(name)
            for statistic, values in statistics.items():
                for key, value in values.items():
                    title = _TITLES.get((kind, part, statistic, key))
                    shown = () if part == "attention.attend" and statistic in _SHOWN else _SHOWN.get(statistic, values)
                    if not title and key in shown:
                        of_what = "" if kind == "activation" else " of the gradient"
                        title = f"{part or 'block'}: {statistic} {key}{of_what}"
                    if title and not isinstance(value, list):
                        yield title, layer, value / scale_in(line, kind) if value and key == "rms" else value


def _parameter_cells(line: Record) -> Iterator[tuple[str, str, float | None]]:
    """Yield the heat maps' cells for one probe, with each layer's parameters taken together."""
    sums: dict[str, dict[str, list[float]]] = {}
    for kind in ("weight", *_PARAMETER_TITLES):
        sums[kind] = defaultdict(lambda: [0.0, 0.0])
        for name, statistics in line.get(kind, {}).items():
            if moments := statistics.get("moments"):
                total = sums[kind][_layer_and_part(name)[0]]
                total[0] += math.nan if moments["norm"] is None else moments["norm"] ** 2
                total[1] += moments["count"]
    for kind, title in _PARAMETER_TITLES.items():
        for layer, (squares, count) in sums[kind].items():
            against = sums["weight"][layer][0] if kind == "update" else count
            yield title, layer, math.sqrt(squares / against) if against else None


def heat_map(title: str, rows: dict[str, dict[int, float | None]], averages: bool = False) -> dict[str, Any]:
    """Build one heat map. A column for several steps shows the most alarming: a gap, if any is not finite.

    What is measured at every step is mostly one batch's noise, so such a map `averages` over fewer columns.
    """
    steps = sorted({step for row in rows.values() for step in row})
    order = sorted(rows, key=lambda row: (row != "embedding", not row.startswith("layer"), len(row), row))
    grid = np.array([[rows[row].get(step) for step in steps] for row in order], np.float64)
    firsts = np.arange(0, len(steps), -(-len(steps) // (MAX_FRAMES if averages else MAX_COLUMNS)))
    if averages:
        grid = np.add.reduceat(grid, firsts, 1) / np.diff(firsts, append=len(steps))
    else:
        grid = (np.minimum if title in _LESS_IS_WORSE else np.maximum).reduceat(grid, firsts, 1)
    values = [[float(f"{value:.4g}") for value in row] for row in grid]
    return {"title": title, "rows": order, "steps": [steps[first] for first in firsts], "values": values}


def _frame(line: Record) -> dict[str, Any]:
    found = {name: each["histogram"] for name, each in line.get("activation", {}).items() if "histogram" in each}
    drawn = {name: densities(each["bins"], each["counts"]) for name, each in found.items()}
    return {"step": line["step"], "histograms": drawn}


def expert_maps(metrics: Iterable[Record], probes: Iterable[Record]) -> list[dict[str, Any]]:
    """Build a mixture's heat maps: each layer's balance at every step, and each expert's load at the last probe."""
    maps: dict[str, dict[str, dict[int, float | None]]] = {key: defaultdict(dict) for key in _EXPERT_TITLES}
    for line in metrics:
        for key, value in line.items():
            if match := re.fullmatch(r"experts/(\d+)/(max_load|dead|entropy)", key):
                maps[match[2]][f"layer {match[1]}"][line["step"]] = value
    drawn = [heat_map(_EXPERT_TITLES[key], rows, averages=True) for key, rows in maps.items() if rows]
    return [*drawn, *_last_loads(probes)]


def _last_loads(probes: Iterable[Record]) -> list[dict[str, Any]]:
    step = 0
    loads = dict[int, list[int]]()
    for line in probes:
        found = {
            int(match[1]): statistics["expert_load"]["tokens"]
            for name, statistics in line.get("activation", {}).items()
            if "expert_load" in statistics and (match := re.fullmatch(r"blocks\.(\d+)\.mlp\.router", name))
        }
        if found:
            step = line["step"]
            loads = dict(sorted(found.items()))
    if not loads:
        return []
    values = [[round(count * len(load) / max(1, sum(load)), 3) for count in load] for load in loads.values()]
    title = f"Each expert's load over the mean, at step {step:,}"
    rows = [f"layer {layer}" for layer in loads]
    return [{"title": title, "rows": rows, "across": "expert", "steps": list(range(len(values[0]))), "values": values}]
