"""Projections: one matmul for each matrix, one for several that read the same input, or the same in FP8.

A back end is a function `(x, weights, bias) -> y`, as if the weights lay one above another.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.torch_private import scaled_mm

Kernel = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def reference(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    return F.linear(x, joined(weights), bias)


def fused(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """Project like the reference, with no copy of weights that are neighbours in memory, and none kept of others."""
    if len(weights) == 1:
        return F.linear(x, weights[0], bias)
    return _Fused.apply(x.flatten(0, -2), bias, *weights).unflatten(0, x.shape[:-1])


@torch.library.custom_op("ostro::joined_matmul", mutates_args=())
def _joined_matmul(x: Tensor, weights: list[Tensor], bias: Tensor | None, transposed: bool) -> Tensor:
    """Multiply by stacked weights. As a custom op it sees if they are neighbours; the bits are alike either way."""
    first = weights[0]
    are_neighbours = all(
        one.data_ptr() + one.nbytes == other.data_ptr()
        and other.is_contiguous()
        and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
        for one, other in pairwise(weights)
    )
    if are_neighbours and first.is_contiguous():
        whole = first.as_strided((sum(map(len, weights)), first.shape[1]), first.stride())
    else:
        whole = torch.cat(weights)
    return F.linear(x, whole, bias) if transposed else x @ whole


@_joined_matmul.register_fake
def _(x: Tensor, weights: list[Tensor], bias: Tensor | None, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], sum(each.shape[0] for each in weights) if transposed else weights[0].shape[1])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        ctx.has_bias = bias is not None
        return _joined_matmul(x, list(weights), bias, True)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (d_y,), (x, *weights) = outer, ctx.saved_tensors
        d_weights = (d_y.T @ x).split([len(each) for each in weights])
        return _joined_matmul(d_y, weights, None, False), d_y.sum(0) if ctx.has_bias else None, *d_weights


# FP8. A tensor's scale comes from its own largest element in this micro-batch, so there is no state, and nothing
# depends on the ranks. It is a power of two, which compiled and eager code compute alike.
Scaled = tuple[Tensor, Tensor]  # FP8 numbers, and the unit that they count in
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16  # of every size in a scaled matmul


def _unit(x: Tensor, kind: torch.dtype) -> Tensor:
    """Return the least power of two in which `kind` can hold all of x; NaN if any of x is not finite."""
    peak = x.abs().amax().float()
    least = (peak.clamp(min=1e-25) / torch.finfo(kind).max).view(torch.int32)
    return ((least + 0x7FFFFF) & 0x7F800000).view(torch.float32).where(peak.isfinite(), torch.nan)


def _scaled(x: Tensor, unit: Tensor, kind: torch.dtype) -> Scaled:
    padded = F.pad(x, (0, -x.shape[1] % ALIGNMENT, 0, -len(x) % ALIGNMENT))
    return (padded.float() * (1 / unit)).to(kind), unit


def _transposed(x: Scaled) -> Scaled:
    return x[0].T.contiguous(), x[1]


def _tensor_cores(left: Scaled, right: Scaled, is_forward: bool) -> Tensor:
    """Multiply `left` by the transpose of `right`. Fast accumulation keeps too few bits for gradients."""
    return scaled_mm(left[0], right[0].T, left[1], right[1], out_dtype=torch.bfloat16, use_fast_accum=is_forward)


def _emulated(left: Scaled, right: Scaled, is_forward: bool) -> Tensor:
    """Emulate `_tensor_cores` on any device. FP8 numbers are exact in bf16, and so is scaling by a power of two."""
    return ((left[0].bfloat16() @ right[0].bfloat16().T).float() * left[1] * right[1]).bfloat16()


class _Fp8(torch.autograd.Function):
    """An FP8 linear layer, with inputs and weights in E4M3 and gradients in E5M2.

    The weights are rounded again going backward, and not kept.
    """

    @staticmethod
    def forward(ctx: Any, matmul: Callable[..., Tensor], x: Tensor, *weights: Tensor) -> Tensor:
        weight = joined(weights)
        weight_unit = _unit(weight, E4M3)
        inputs = _scaled(x, _unit(x, E4M3), E4M3)
        ctx.save_for_backward(*inputs, weight_unit, *weights)
        ctx.matmul = matmul
        return matmul(inputs, _scaled(weight, weight_unit, E4M3), True)[: len(x), : len(weight)]

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (d_y,), (x, x_unit, weight_unit, *weights) = outer, ctx.saved_tensors
        weight = joined(weights)
        gradient = _scaled(d_y.contiguous(), _unit(d_y, E5M2), E5M2)
        d_x = ctx.matmul(gradient, _transposed(_scaled(weight, weight_unit, E4M3)), False)
        d_weight = ctx.matmul(_transposed(gradient), _transposed((x, x_unit)), False)
        d_weights = d_weight[: len(weight), : weight.shape[1]].split([len(each) for each in weights])
        return None, d_x[: len(d_y), : weight.shape[1]], *d_weights


def _in_fp8(matmul: Callable[..., Tensor], x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    is_kept_wide = weights[0].dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
    if is_kept_wide or min(weights[0].shape) < ALIGNMENT // 2:  # a router or a gate, which would gain nothing
        return reference(x, weights, bias)
    y = _Fp8.apply(matmul, x.reshape(-1, x.shape[-1]).contiguous(), *weights).reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


fp8_reference = partial(_in_fp8, _emulated)
fp8 = partial(_in_fp8, _tensor_cores)
