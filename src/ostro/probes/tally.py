"""Merges statistics over micro-batches and ranks, each value as it declares."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ostro.ops.portable.scope import natively
from ostro.probes.statistics import STATISTICS, Max, Mean, Merged
from ostro.runtime.world import World

Key = tuple[str, str, str]  # kind of tensor, module or parameter, statistic
Cells = dict[str, tuple[str, Any, float]]  # value's name -> (how it merges, total, weight)


class Tally:
    """Values stay on their device until `finish`."""

    def __init__(self) -> None:
        self._cells: dict[Key, Cells] = {}

    def add(self, kind: str, name: str, statistics: list[str], x: Tensor) -> None:
        if x.numel():
            for statistic in statistics:
                cells: Cells = {}
                with natively():
                    parts = STATISTICS[statistic].measure(x)
                for label, part in parts.items():
                    value = part.value if isinstance(part.value, Tensor) else torch.from_numpy(np.array(part.value))
                    value = value.double() if value.is_floating_point() else value.long()
                    weight = part.weight if isinstance(part, Mean) else 0
                    cells[label] = ("max" if isinstance(part, Max) else "sum", value * (weight or 1), weight)
                _merge(self._cells, (kind, name, statistic), cells, torch.maximum)

    def finish(self, world: World) -> dict[str, Any]:
        """On the main rank: kind -> name -> statistic -> its record. Histograms are also summed over layers, as `*`."""
        mine = [
            [key, {label: [how, total.tolist(), weight] for label, (how, total, weight) in cells.items()}]
            for key, cells in self._cells.items()
        ]
        self._cells = {}
        merged: dict[Key, Cells] = {}
        for (kind, name, statistic), listed in (entry for rank in world.gather_on_main(mine) for entry in rank):
            cells = {label: (how, np.array(total), weight) for label, (how, total, weight) in listed.items()}
            every_layer = re.sub(r"\.\d+", ".*", name) if statistic == "histogram" else name
            for each in dict.fromkeys([name, every_layer]):
                _merge(merged, (kind, each, statistic), cells, np.maximum)
        records: dict[str, Any] = {}
        with np.errstate(all="ignore"):
            for (kind, name, statistic), cells in merged.items():
                values: Merged = {
                    label: total / weight if weight else total for label, (_, total, weight) in cells.items()
                }
                record = {
                    label: np.asarray(value).tolist() for label, value in STATISTICS[statistic].finish(values).items()
                }
                records.setdefault(kind, {}).setdefault(name, {})[statistic] = record
        return records


def _merge(into: dict[Key, Cells], key: Key, cells: Cells, maximum: Any) -> None:
    held = into.setdefault(key, {})
    for label, (how, total, weight) in cells.items():
        if label in held:
            _, earlier, earlier_weight = held[label]
            total = maximum(earlier, total) if how == "max" else earlier + total
            weight = earlier_weight + weight
        held[label] = how, total, weight
