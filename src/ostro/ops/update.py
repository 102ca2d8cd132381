"""The optimizer's kernels: AdamW on rows of fp32 weights, the sums over those rows, and Muon's orthogonalisation.

A back end is a subclass of `Update`. No element's bits depend on which other rows a rank has.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostro.ops.arithmetic import arithmetic
from ostro.ops.compiling import as_rows, call_for_any_rows
from ostro.torch_private import each, fused_adamw_

CPU_STACK = 2**18  # elements, which stay in a core's cache
# On a GPU each operator costs the host more than the device, so tensors of one shape make a fixed number of stacks,
# whatever the depth. That bounds the temporaries too, and the embedding's stacks are views and not copies.
GPU_STACKS = 3
MIN_GPU_STACK = 2**21
LANES = 64  # a multiple of every device's vector length
# A quintic that is steep at zero. It leaves singular values between about 0.7 and 1.2, which is as good as 1.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


class Piece(NamedTuple):
    """Some rows of one tensor in a list."""

    tensor: int
    rows: range

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        whole = tensors[self.tensor]
        return whole if len(self.rows) == len(whole) else whole[self.rows.start : self.rows.stop]


class Stack(NamedTuple):
    """Rows of one width from several tensors, which one operator works on together."""

    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def parts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [piece.of(tensors) for piece in self.pieces]

    def matrix(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join the pieces into [rows, width], to be read only: it may be a view."""
        parts = self.parts(tensors)
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined if joined.dim() == 2 else joined.view(len(joined), -1)


def stacks_of(tensors: Sequence[Tensor], rows: Sequence[range]) -> list[Stack]:
    """Cover the given rows of each tensor with stacks. A tensor's pieces follow each other, in order."""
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
    """Pack pieces into stacks of about `height` rows. Only taller pieces are cut, so a stack may be twice that."""
    stacks: dict[int, list[Piece]] = defaultdict(list)
    passed = 0
    for index, rows in wholes:
        for start in range(0, len(rows), height):
            piece = Piece(index, rows[start : start + height])
            stacks[passed // height].append(piece)
            passed += len(piece.rows)
    return [Stack(pieces) for pieces in stacks.values()]


class Slot(NamedTuple):
    """Some rows of a parameter, with all that AdamW keeps of them."""

    weight: Tensor
    first: Tensor
    second: Tensor
    copy: Tensor | None  # in the precision of the passes
    kind: tuple[float, float]  # the factor of its learning rate, and its weight decay


class AdamStep(NamedTuple):
    number: int  # of the update, from 1
    lr: float
    gradient_factor: float
    betas: tuple[float, float]
    eps: float


def row_sums(weight: Tensor) -> Tensor:
    """Sum each row's bits as integers, for the fingerprint."""
    return weight.view(torch.int32).sum(1, dtype=torch.int64)


def _row_norms(gradient: Tensor) -> Tensor:
    return gradient.double().square().sum(1).sqrt().float()


def _adamw(
    weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor, copy: Tensor | None, scalars: Tensor
) -> Tensor | None:
    """Apply AdamW in place. Every operation rounds once, so a tensor's tail is rounded like its body.

    Only on a GPU does the compiler make one pass of this and the row sums. On a CPU they would cost it temporaries.
    """
    factor, beta1, rest1, beta2, rest2, correction, eps, decay, size = scalars.unbind()
    gradient = gradient * factor
    mean = first * beta1 + gradient * rest1
    square = second * beta2 + gradient * gradient * rest2
    updated = weight * decay - mean * size / (square.sqrt() * correction + eps)
    for tensor, value in ((first, mean), (second, square), (weight, updated), (copy, updated)):
        if tensor is not None:
            tensor.copy_(value)
    return None if weight.is_cpu else row_sums(updated)


class Update:
    """The reference: plain operators, a tensor at a time."""

    norms_by_rows = False  # whether the gradient norm is formed from `row_norms`, or from the elements
    batch_elements = 0  # Muon orthogonalises matrices of one shape together, up to so many elements

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots

    def adamw(self, gradients: list[Tensor], step: AdamStep) -> list[Tensor] | None:
        """Update the slots. Return their `row_sums` if their copies have been written too, and otherwise None."""
        kinds = list(dict.fromkeys(slot.kind for slot in self.slots))
        table = torch.tensor([self._scalars(step, *kind) for kind in kinds], dtype=torch.float32)
        device = gradients[0].device if gradients else table.device
        table = (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True)
        scalars = {kind: row.clone() for kind, row in zip(kinds, table)}
        found = []
        for (weight, first, second, copy, kind), gradient in zip(self.slots, gradients):
            matrices = [
                None if tensor is None else as_rows(tensor) for tensor in (weight, gradient, first, second, copy)
            ]
            sums = self._call(_adamw, *matrices, scalars[kind])
            found.append(self.row_sums(weight) if sums is None else sums)
        return found

    @staticmethod
    def _scalars(step: AdamStep, lr_factor: float, weight_decay: float) -> list[float]:
        (beta1, beta2), lr = step.betas, step.lr * lr_factor
        moments = beta1, 1 - beta1, beta2, 1 - beta2, 1 / math.sqrt(1 - beta2**step.number)
        return [step.gradient_factor, *moments, step.eps, 1 - lr * weight_decay, lr / (1 - beta1**step.number)]

    @staticmethod
    def _call(function: Callable[..., Any], *arguments: Tensor | None) -> Any:
        return function(*arguments)

    @classmethod
    def row_sums(cls, weight: Tensor) -> Tensor:
        return cls._call(row_sums, as_rows(weight))

    @classmethod
    def row_norms(cls, gradient: Tensor) -> Tensor:
        return cls._call(_row_norms, as_rows(gradient))

    @classmethod
    def orthogonalise(cls, matrices: Tensor, precision: torch.dtype) -> Tensor:
        """Return nearly U V' of the singular value decomposition of each of [n, rows, columns]."""
        can_lower = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if can_lower and not arithmetic().is_portable else torch.float32
        return torch.stack([_newton_schulz(_normalised(matrix), dtype) for matrix in matrices])


def _normalised(matrix: Tensor) -> Tensor:
    peak = matrix.abs().amax().clamp(min=1e-37)
    matrix = matrix / (peak / peak.frexp().mantissa)  # by a power of two, exactly; else tiny squares would vanish
    return matrix / matrix.norm().clamp(min=1e-30)


def _newton_schulz(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Orthogonalise a matrix or a batch of them, each with a norm of at most 1, by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ
    addmm = torch.addmm if x.dim() == 2 else torch.baddbmm
    tall = x.shape[-2] > x.shape[-1]
    x = (x.mT if tall else x).to(dtype)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = addmm(x, addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float()


class Compiled(Update):
    """Compiled AdamW, in two passes over memory.

    One is for the norm, and the other scales, updates, casts and sums the rows' bits.
    """

    norms_by_rows = True
    batch_elements = 2**24
    _call = staticmethod(call_for_any_rows)

    @classmethod
    def orthogonalise(cls, matrices: Tensor, precision: torch.dtype) -> Tensor:
        """Orthogonalise the matrices in one batch, in bf16 if the passes are."""
        norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float64)
        dtype = precision if precision == torch.bfloat16 else torch.float32
        return _newton_schulz(matrices / norms.float().clamp(min=1e-37), dtype)


class _Group(NamedTuple):
    """What one call of torch's kernel updates."""

    stack: Stack
    state: list[list[Tensor]]  # weights, first moments and second moments
    ragged: bool  # its tensors end in part of a vector
    kind: tuple[float, float]


class Fused(Update):
    """torch's fused AdamW.

    It rounds the tail of a tensor differently from its body, which would make the bits depend on where a shard ends. So
    it is only given full vectors: tensors with a tail go through a copy.
    """

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(slots)
        weights, firsts, seconds = ([getattr(slot, name) for slot in slots] for name in Slot._fields[:3])
        self._groups = []
        for kind in dict.fromkeys(slot.kind for slot in slots):
            rows = [range(len(slot.weight) if slot.kind == kind else 0) for slot in slots]
            for stack, ragged in product(stacks_of(weights, rows), (False, True)):
                some = Stack([piece for piece in stack.pieces if bool(piece.of(weights).numel() % LANES) == ragged])
                if some.pieces:
                    state = [some.parts(tensors) for tensors in (weights, firsts, seconds)]
                    if ragged:
                        state = [[tensor.view(-1) for tensor in tensors] for tensors in state]
                    self._groups.append(_Group(some, state, ragged, kind))

    def adamw(self, gradients: list[Tensor], step: AdamStep) -> None:
        count = gradients[0].new_full((), float(step.number)) if gradients else None
        beta1, beta2 = step.betas
        kernel = partial(fused_adamw_, beta1=beta1, beta2=beta2, eps=step.eps, amsgrad=False, maximize=False)
        for group in self._groups:
            parts, state = group.stack.parts(gradients), group.state
            if group.ragged:
                parts, *state = ([_padded_to_lanes(tensors)] for tensors in (parts, *state))
            weights, first, second = state
            own = {"lr": step.lr * group.kind[0], "weight_decay": group.kind[1]}
            kernel(weights, each.mul(parts, step.gradient_factor), first, second, [], [count] * len(weights), **own)
            if group.ragged:
                for tensors, (padded,) in zip(group.state, state):
                    sizes = [len(tensor) for tensor in tensors]
                    each.copy_(tensors, padded[: sum(sizes)].split(sizes))


def _padded_to_lanes(tensors: list[Tensor]) -> Tensor:
    lacking = -sum(tensor.numel() for tensor in tensors) % LANES
    return torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_zeros(lacking)])
