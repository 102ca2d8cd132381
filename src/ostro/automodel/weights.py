"""A model's fresh weights as a `WeightSource`. The host holds one block of them at a time, or all that is in none."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from ostro.automodel.initialisation import draw
from ostro.automodel.model import AutoModel
from ostro.automodel.stock import build_stock
from ostro.model.weights import WeightSource, state_of


def unit_of(name: str) -> str:
    """Its block, or nothing."""
    return ".".join(name.split(".")[:2]) if name.startswith("blocks.") else ""


def by_unit(names: Iterable[str]) -> dict[str, list[str]]:
    units = defaultdict(list)
    for name in names:
        units[unit_of(name)].append(name)
    return units


def fresh_weights(model: AutoModel, seed: int) -> WeightSource:
    stock = build_stock(model.values)
    units = by_unit(state_of(model))
    buffers = dict(model.named_buffers())
    drawn: dict[str, Tensor] = {}  # of one unit, and the buffers so far, which are asked for last

    @lru_cache(maxsize=1)
    def visit(unit: str) -> None:
        for name in drawn.keys() - buffers.keys():
            del drawn[name]
        values = draw(stock, model.values, [model.stock_name(name) for name in units[unit]], seed)
        drawn.update(zip(units[unit], map(torch.atleast_1d, values.values())))

    def read(name: str, rows: range) -> Tensor:
        if name not in drawn:
            visit(unit_of(name))
        return drawn[name][rows.start : rows.stop]

    return read
