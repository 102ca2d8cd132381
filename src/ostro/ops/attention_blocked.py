"""Attention under a window, a document mask or a soft cap on a CPU, in memory that is linear in the length.

It is FlashAttention's method (Dao et al. 2022) in plain operators: a block of queries meets one tile of keys at a
time, masked tiles are skipped, and the backward pass recomputes the scores from each query's log-normaliser.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ostro.ops import attention
from ostro.ops.attention import AttentionMask, Kernel, Mask, Settings
from ostro.ops.plan import MAX_DENSE

QUERIES, KEYS = 128, 512  # in a tile. They decide the order of sums, and so the bits.


class _Block:
    """Some queries of one row. Heads that share keys are stacked: [key heads, group x queries, ...]."""

    def __init__(self, row: int, queries: slice, first: Tensor, key_shape: torch.Size) -> None:
        self.row = row
        self.queries = queries
        self.first = first[row, queries]
        self.key_heads = key_shape[2]
        self.last = torch.arange(queries.start, queries.stop) + (key_shape[1] - first.shape[1])

    def of(self, x: Tensor) -> Tensor:
        """Take this block's queries from a tensor [B, T, H, size]."""
        return x[self.row, self.queries].transpose(0, 1).reshape(self.key_heads, -1, x.shape[3])

    def store(self, x: Tensor, values: Tensor) -> None:
        x[self.row, self.queries] = values.view(x.shape[2], -1, x.shape[3]).transpose(0, 1)

    def tiles(self) -> Iterator[slice]:
        """Yield the tiles of keys backwards from the diagonal, so that every query sees a key in the first."""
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
    first, length = first.expand(len(k), -1), first.shape[1]
    for row in range(len(k)):
        for start in range(0, length, QUERIES):
            yield _Block(row, slice(start, min(start + QUERIES, length)), first, k.shape)


def _scores(scaled_queries: Tensor, keys: Tensor, cap: float | None) -> Tensor:
    scores = scaled_queries @ keys.mT
    return scores if cap is None else scores.div_(cap).tanh_().mul_(cap)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, window: int | None, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    out, normalisers = q.new_empty(q.shape), attention.empty_normalisers(q)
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
        block.store(normalisers.mT[..., None], peak + total.log())
    return out, normalisers


def _backward(
    d_out: Tensor,
    out: Tensor,
    normalisers: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for block in _blocks(first, k):
        queries = block.of(q) * scale
        d_mixed = block.of(d_out)
        normaliser = block.of(normalisers.mT[..., None])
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


_in_tiles = attention.opaque("blocked_attention", _forward, _backward)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, settings: Settings) -> Tensor:
    if not isinstance(mask, Mask) or not q.is_cpu or settings.dropout:
        return attention.sdpa(q, k, v, mask, settings)
    return _in_tiles(q.float(), k.float(), v.float(), mask, settings).to(q.dtype)


def _dense_if_short(mask: Mask, rows: int, settings: Settings) -> AttentionMask:
    is_dense = mask.first.shape[1] <= MAX_DENSE or not mask.first.is_cpu or settings.dropout
    return (attention.flags_unless_causal if is_dense else attention.none_if_plain)(mask, rows, settings)


KERNEL = Kernel(_attend, attention.none_if_plain)
ANY_SHAPE = Kernel(_attend, _dense_if_short)  # for evaluation and generation, on any device
