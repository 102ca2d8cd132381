"""Work on every parameter in a few operators: rows of equal width are taken together, as one matrix."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

CPU_STACK = 2**18  # elements, which stay in a core's cache
# On a GPU each operator costs the host more than the device, so tensors of one shape make a fixed number of stacks,
# whatever the depth. That bounds the temporaries too, and the embedding's stacks are views and not copies.
GPU_STACKS = 3
MIN_GPU_STACK = 2**21


class Piece(NamedTuple):
    """Some rows of one tensor in a list."""

    tensor: int
    rows: range

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        whole = tensors[self.tensor]
        return whole if len(self.rows) == len(whole) else whole[self.rows.start : self.rows.stop]


class Stack(NamedTuple):
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def parts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [piece.of(tensors) for piece in self.pieces]

    def matrix(self, tensors: Sequence[Tensor]) -> Tensor:
        """[rows, width], to be read only: it may be a view."""
        parts = self.parts(tensors)
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined if joined.dim() == 2 else joined.view(len(joined), -1)


def stacks_of(tensors: Sequence[Tensor], rows: Sequence[range]) -> list[Stack]:
    """Cover the given rows of each tensor. A tensor's pieces follow each other, in order."""
    by_shape: dict[tuple[int, ...], list[Piece]] = defaultdict(list)
    for index, (tensor, wanted) in enumerate(zip(tensors, rows, strict=True)):
        if wanted and tensor.numel():
            by_shape[(0 if tensor.is_cpu else len(tensor), *tensor.shape[1:])].append(Piece(index, wanted))
    stacks = []
    for (_, *row_shape), wholes in by_shape.items():
        width = math.prod(row_shape)
        total = sum(len(whole.rows) for whole in wholes)
        if tensors[0].is_cpu:
            height = max(1, CPU_STACK // width)
        else:
            height = max(-(-total // GPU_STACKS), MIN_GPU_STACK // width)
        stacks += _packed(wholes, height)
    return stacks


def _packed(wholes: list[Piece], height: int) -> list[Stack]:
    """Only what is taller than `height` is cut, so a stack may be up to twice that."""
    stacks: dict[int, list[Piece]] = defaultdict(list)
    passed = 0
    for index, rows in wholes:
        for start in range(0, len(rows), height):
            piece = Piece(index, rows[start : start + height])
            stacks[passed // height].append(piece)
            passed += len(piece.rows)
    return [Stack(pieces) for pieces in stacks.values()]
