"""Turns a run's probes into layer-by-step heat maps, and histograms for a slider."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from ostro.probes.records import scale_in
from ostro.report.histograms import densities
from ostro.runs.journal import Record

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


def heat_maps_of(probes: Iterable[Record]) -> dict[str, Any]:
    """Probes of training, or those of the first validation set if there are no others."""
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
        frames[phase].append(_frame(line))
        counts[phase] += 1
        if len(frames[phase]) > MAX_FRAMES:
            frames[phase] = frames[phase][::2]
            spacing[phase] = 2 * spacing[phase]
    phase = "train" if counts["train"] else "validation"
    return {
        "maps": [heat_map(title, rows) for title, rows in maps[phase].items()],
        "frames": [_as_drawn(frame) for frame in frames[phase] if frame["histograms"]],
    }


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
    """Each layer's parameters taken together."""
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


def heat_map(title: str, rows: dict[str, dict[int, float | None]]) -> dict[str, Any]:
    """A column that stands for several steps shows the most alarming of them: a gap, if any is not finite."""
    steps = sorted({step for row in rows.values() for step in row})
    order = sorted(rows, key=lambda row: (row != "embedding", not row.startswith("layer"), len(row), row))
    grid = np.array([[rows[row].get(step) for step in steps] for row in order], np.float64)
    firsts = np.arange(0, len(steps), -(-len(steps) // MAX_COLUMNS))
    grid = (np.minimum if title in _LESS_IS_WORSE else np.maximum).reduceat(grid, firsts, 1)
    values = [[float(f"{value:.4g}") for value in row] for row in grid]
    return {"title": title, "rows": order, "steps": [steps[first] for first in firsts], "values": values}


def _frame(line: Record) -> dict[str, Any]:
    named = line.get("activation", {}).items()
    return {
        "step": line["step"],
        "histograms": {name: each["histogram"] for name, each in named if "histogram" in each},
    }


def _as_drawn(frame: dict[str, Any]) -> dict[str, Any]:
    drawn = {name: densities(each["bins"], each["counts"]) for name, each in frame["histograms"].items()}
    return frame | {"histograms": drawn}
