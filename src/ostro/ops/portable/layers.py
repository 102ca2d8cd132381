"""The layers that torch would take apart in one way on a CPU, in another on a GPU, and in a third next year.

They are replaced whole, above autograd. Under tensor parallelism they finish their sums across the ranks.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ostro.ops.linear import joined
from ostro.ops.portable import draws, functions
from ostro.ops.portable.scope import natively, refusal
from ostro.ops.portable.sums import ALONE, Peers, matmul, narrowed, product, total

_ROW_PEERS = ContextVar("row_peers", default=ALONE)


def require_fp32(what: str, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dtype != torch.float32:
            raise refusal(f"{what} in {tensor.dtype}")


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, input_peers: Peers = ALONE, output_peers: Peers = ALONE
) -> Tensor:
    """The peers hold the rest of the weight's inputs, or of its outputs."""
    require_fp32("linear", x, weight, bias)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _Linear.apply(rows, torch.atleast_2d(weight), bias, input_peers, output_peers)
    return y.view(*x.shape[:-1], *weight.shape[:-1])


def joined_linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    return linear(x, joined(weights), bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: Peers, outputs: Peers) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.outputs = outputs
        with natively():
            y = product(x, weight.T, inputs)
            return y if bias is None else y.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (d_y,) = outer
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        with natively():
            d_x = product(d_y, weight, ctx.outputs) if wanted[0] else None
            d_weight = matmul(d_y.T, x) if wanted[1] else None
            d_bias = narrowed(total(d_y, [0]))[0] if wanted[2] else None
        return d_x, d_weight, d_bias, None, None


@contextmanager
def rows_shared_with(peers: Peers) -> Iterator[None]:
    """Within this, a norm's parameters get their gradient over all the peers' rows on the first, and zero elsewhere."""
    token = _ROW_PEERS.set(peers)
    try:
        yield
    finally:
        _ROW_PEERS.reset(token)


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _norm(x, shape, weight, bias, eps, centred=True)


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return _norm(x, shape, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, centred=False)


def _norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> Tensor:
    require_fp32("A norm", x, weight, bias)
    if list(x.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"A norm over {list(shape)} was given a tensor of the shape {list(x.shape)}")
    weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
    return _Norm.apply(x.reshape(-1, math.prod(shape)), weight, bias, eps, centred).view(x.shape)


def _row_means(x: Tensor) -> Tensor:
    return narrowed(functions.divide(total(x, [1]), x.shape[1]))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        with natively():
            if centred:
                x = x - _row_means(x)
            factor = functions.rsqrt(_row_means(x * x).add_(eps))
            normal = x * factor
            y = normal.clone() if weight is None else normal * weight
            if bias is not None:
                y.add_(bias)
        ctx.save_for_backward(normal, factor, weight)
        ctx.centred = centred
        ctx.peers = _ROW_PEERS.get()
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (d_y,) = outer
        normal, factor, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad

        def over_rows(terms: Tensor) -> Tensor:
            sums = narrowed(total(terms, [0], ctx.peers))[0]
            return sums.zero_() if ctx.peers.index else sums

        with natively():
            d_normal = d_y if weight is None else d_y * weight
            d_x = d_normal - normal * _row_means(d_normal * normal)
            if ctx.centred:
                d_x.sub_(_row_means(d_normal))
            d_weight = over_rows(d_y * normal) if wanted[1] else None
            return d_x.mul_(factor), d_weight, over_rows(d_y) if wanted[2] else None, None, None


def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train or not p:
        return x
    with natively():
        kept = draws.below(draws.integers(draws.next_key(x.device), x.shape, x.device), 1 - p)
        factors = kept.to(x.dtype).mul_(survivor_factor(p))
    return x * factors


def dropout_(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(dropout(x, p, train)) if train and p else x


def survivor_factor(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """As a matmul with the shifted inputs."""
    if x.dim() == 2:
        return conv1d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    x = F.pad(x, (padding[0], padding[0]))
    taps = weight.shape[2]
    span = x.shape[2] - dilation[0] * (taps - 1)
    shifted = torch.stack([x[..., tap * dilation[0] :][..., : span : stride[0]] for tap in range(taps)], 2)
    columns = shifted.unflatten(1, (groups, -1)).permute(1, 2, 3, 0, 4)  # [groups, channels, taps, B, T]
    y = torch.bmm(weight.reshape(groups, len(weight) // groups, -1), columns.flatten(1, 2).flatten(2))
    y = y.view(len(weight), len(x), -1).transpose(0, 1).contiguous()
    return y if bias is None else y + bias[:, None]
