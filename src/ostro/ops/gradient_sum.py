"""Adds a micro-batch's gradient to the step's: in fp32, or on the integer grid of `reduce: exact`.

Both back ends give the same bits.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ostro.ops.compiling import as_rows, call_for_any_rows, compiled
from ostro.torch_private import each

CPU_CHUNK = 2**16  # elements, whose temporaries stay in a core's cache


def peaks_of(tensors: list[Tensor]) -> Tensor:
    """Return the largest magnitude in each tensor; NaN if it has one."""
    if tensors[0].is_cpu:  # where the norm's kernel takes ten times as long
        return torch.stack([extreme for tensor in tensors for extreme in tensor.aminmax()]).abs().view(-1, 2).amax(1)
    return torch.stack(each.norm(tensors, math.inf))


def _on_grid(values: Tensor, steps_per_unit: Tensor | float) -> Tensor:
    return (values.float() * steps_per_unit).round_().long()


class GradientSum:
    """Gradient accumulation in plain operators: the reference."""

    def add(self, total: Tensor, term: Tensor) -> None:
        total.add_(term)

    def add_on_grid(self, total: Tensor, terms: Tensor, steps_per_unit: float) -> None:
        """Round each row of `terms` [n, size] to the grid, and add it to the integers `total` [size]."""
        size = CPU_CHUNK if total.is_cpu else len(total)
        for term in terms:
            for some, values in zip(total.split(size), term.split(size)):
                some.add_(_on_grid(values, steps_per_unit))

    def add_and_find_peaks(self, totals: Sequence[Tensor], terms: list[Tensor], steps_per_unit: float) -> Tensor:
        """Add each gradient to its flat total, on the grid, and return the largest magnitude in each."""
        for total, term in zip(totals, terms):
            self.add_on_grid(total, term.reshape(1, -1), steps_per_unit)
        return peaks_of(terms).float()


def _add(total: Tensor, term: Tensor) -> None:
    total.add_(term)


def _add_all(total: Tensor, terms: Tensor, steps_per_unit: Tensor) -> None:
    total.add_(_on_grid(terms, steps_per_unit).sum(0))


def _add_with_row_peaks(total: Tensor, term: Tensor, steps_per_unit: Tensor) -> Tensor:
    total.add_(_on_grid(term, steps_per_unit))
    return term.float().abs().amax(1)


class Compiled(GradientSum):
    """Compiled gradient accumulation, in one pass over memory for each gradient."""

    def add(self, total: Tensor, term: Tensor) -> None:
        if total.is_cpu and term.dtype != total.dtype:  # where torch would first make a widened copy
            call_for_any_rows(_add, as_rows(total), as_rows(term.contiguous()))
        else:
            total.add_(term)

    def add_on_grid(self, total: Tensor, terms: Tensor, steps_per_unit: float) -> None:
        compiled(_add_all, dynamic=True)(total, terms, total.new_full((), steps_per_unit, dtype=torch.float32))

    def add_and_find_peaks(self, totals: Sequence[Tensor], terms: list[Tensor], steps_per_unit: float) -> Tensor:
        factor = totals[0].new_full((), steps_per_unit, dtype=torch.float32)
        rows = [as_rows(term.contiguous()) for term in terms]
        return peaks_of(
            [
                call_for_any_rows(_add_with_row_peaks, total.view(each.shape), each, factor)
                for total, each in zip(totals, rows)
            ]
        )


REFERENCE, COMPILED = GradientSum(), Compiled()
