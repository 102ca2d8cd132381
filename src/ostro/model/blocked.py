"""Attention under a window, a document mask or a soft cap on a CPU, in memory that is linear in the length.

It is FlashAttention's method (Dao et al. 2022) in plain operators: a block of queries meets one tile of keys at a
time, masked tiles are skipped, and the backward pass recomputes the scores from each query's log-normaliser.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

QUERIES, KEYS = 128, 512  # in a tile. They decide the order of sums, and so the bits.


class BlockedMask(NamedTuple):
    """A mask under which each query sees the keys from some first one up to itself."""

    first: Tensor  # [B or 1, T], never falling along T

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        first = self.first.expand(len(q), -1)
        return _Attention.apply(q.float(), k.float(), v.float(), first, scale, cap).to(q.dtype)


class _Block:
    """Some queries of one row. Heads that share keys are stacked: [key heads, group x queries, ...]."""

    def __init__(self, row: int, queries: slice, first: Tensor, key_shape: torch.Size) -> None:
        self.row = row
        self.queries = queries
        self.first = first[row, queries]
        self.key_heads = key_shape[2]
        self.last = torch.arange(queries.start, queries.stop) + (key_shape[1] - first.shape[1])

    def of(self, x: Tensor) -> Tensor:
        """From [B, T, H, size]."""
        return x[self.row, self.queries].transpose(0, 1).reshape(self.key_heads, -1, x.shape[3])

    def store(self, x: Tensor, values: Tensor) -> None:
        x[self.row, self.queries] = values.view(x.shape[2], -1, x.shape[3]).transpose(0, 1)

    def tiles(self) -> Iterator[slice]:
        """Backwards from the diagonal, so that every query sees a key in the first."""
        earliest = int(self.first[0])
        for stop in range(int(self.last[-1]) + 1, earliest, -KEYS):
            yield slice(max(earliest, stop - KEYS), stop)

    def tile_of(self, x: Tensor, keys: slice) -> Tensor:
        return x[self.row, keys].transpose(0, 1)

    def mask(self, scores: Tensor, keys: slice) -> Tensor:
        if keys.start < self.first[-1] or keys.stop - 1 > self.last[0]:
            places = torch.arange(keys.start, keys.stop)
            hidden = (places < self.first[:, None]) | (places > self.last[:, None])
            scores.view(-1, *hidden.shape).masked_fill_(hidden, -math.inf)
        return scores


def _blocks(first: Tensor, k: Tensor) -> Iterator[_Block]:
    rows, length = first.shape
    for row in range(rows):
        for start in range(0, length, QUERIES):
            yield _Block(row, slice(start, min(start + QUERIES, length)), first, k.shape)


def _scores(scaled_queries: Tensor, keys: Tensor, cap: float | None) -> Tensor:
    scores = scaled_queries @ keys.mT
    return scores if cap is None else scores.div_(cap).tanh_().mul_(cap)


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    """The output [B, T, H, head] and the log-normalisers [B, T, H, 1]."""
    out, normalisers = _forward_outputs(q)
    for block in _blocks(first, k):
        queries = block.of(q) * scale
        peak = queries.new_full((*queries.shape[:2], 1), -math.inf)
        total, mixed = torch.zeros_like(peak), torch.zeros_like(queries)
        for keys in block.tiles():
            scores = block.mask(_scores(queries, block.tile_of(k, keys), cap), keys)
            earlier = peak
            peak = torch.maximum(peak, scores.amax(2, keepdim=True))
            weights, fading = scores.sub_(peak).exp_(), (earlier - peak).exp_()
            total.mul_(fading).add_(weights.sum(2, keepdim=True))
            mixed.mul_(fading).add_(weights @ block.tile_of(v, keys))
        block.store(out, mixed / total)
        block.store(normalisers, peak + total.log())
    return out, normalisers


def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    out: Tensor,
    normalisers: Tensor,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = _backward_outputs(d_out, q, k, v)
    for block in _blocks(first, k):
        queries = block.of(q) * scale
        d_mixed = block.of(d_out)
        normaliser = block.of(normalisers)
        expected = (d_mixed * block.of(out)).sum(2, keepdim=True)
        d_queries = torch.zeros_like(queries)
        for keys in block.tiles():
            scores = _scores(queries, block.tile_of(k, keys), cap)
            d_scores = (d_mixed @ block.tile_of(v, keys).mT).sub_(expected)
            if cap is not None:
                d_scores.mul_((scores / cap).square_().neg_().add_(1))
            weights = block.mask(scores, keys).sub_(normaliser).exp_()
            d_scores.mul_(weights)
            block.tile_of(d_v, keys).add_(weights.mT @ d_mixed)
            block.tile_of(d_k, keys).add_(d_scores.mT @ queries)
            d_queries.add_(d_scores @ block.tile_of(k, keys))
        block.store(d_q, d_queries * scale)
    return d_q, d_k, d_v


def _forward_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(*q.shape[:3], 1)


def _backward_outputs(_: Tensor, q: Tensor, k: Tensor, v: Tensor, *__: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)


# The loops depend on the mask's values, so the compiler is shown each pass as one operator.
_opaque_forward = torch.library.custom_op("ostro::blocked_attention", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("ostro::blocked_attention_backward", _backward, mutates_args=())
_opaque_forward.register_fake(_forward_outputs)
_opaque_backward.register_fake(_backward_outputs)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor, scale: float, cap: float | None) -> Tensor:
        forward = _opaque_forward if torch.compiler.is_compiling() else _forward
        out, normalisers = forward(q, k, v, first, scale, cap)
        ctx.save_for_backward(q, k, v, first, out, normalisers)
        ctx.settings = scale, cap
        return out

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        backward = _opaque_backward if torch.compiler.is_compiling() else _backward
        return *backward(outer[0], *ctx.saved_tensors, *ctx.settings), None, None, None
