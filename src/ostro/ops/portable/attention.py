"""Attention in memory that is linear in the length: a block of queries meets all the keys that it may see, and the
backward pass recomputes the scores.

A hidden key adds an exact zero, so the bits do not depend on the form of the mask, or on which heads a rank has.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ostro.ops.attention import AttentionMask, Kernel, Mask, Settings, flags_unless_causal, none_if_plain
from ostro.ops.plan import MAX_DENSE
from ostro.ops.portable import functions
from ostro.ops.portable.functions import natively, refusal
from ostro.ops.portable.layers import require_fp32, survivor_factor
from ostro.ops.portable.sums import factor_bits, fixed_rounder, narrowed, on_grid, snapped, total

QUERIES = 128  # in a block. It decides the order in which the keys' gradients are added.
SCORES = {"cpu": 2**19, "cuda": 2**26}  # at a time, which does not decide the bits
# Weights of up to 1 are summed on the first grid. Normalised, they sum to 1, so however many keys there are, their
# products with the values need no more than the other two numbers of bits and one to spare.
TOTAL_BITS, WEIGHT_BITS, VALUE_BITS = 32, 29, 23


@dataclass(frozen=True)
class _Settings:
    scale: float
    cap: float | None = None
    dropout: float = 0.0
    past: int | None = None  # query i sees the keys up to past + i; None is all
    first: Tensor | None = None  # the first key that each query sees [B or 1, T], never falling along T
    mask: Tensor | None = None  # flags or a bias, which broadcast to [B, H, T, keys]
    share: int = 0  # of the heads, which tensor parallelism gives this rank


def _attend_under(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, given: Settings) -> Tensor:
    flags = mask if isinstance(mask, Tensor) else None
    first = mask.first if isinstance(mask, Mask) else None
    # Flags other than the model's own may let a query see later keys.
    past = k.shape[1] - q.shape[1] if flags is None else None
    settings = _Settings(given.scale, given.cap, given.dropout, past, first, flags, given.share)
    return _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), settings).transpose(1, 2)


def _dense_if_short(mask: Mask, rows: int, settings: Settings) -> AttentionMask:
    return (flags_unless_causal if mask.first.shape[1] <= MAX_DENSE else none_if_plain)(mask, rows, settings)


KERNEL = Kernel(_attend_under, _dense_if_short)


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.requires_grad:
        raise refusal("scaled_dot_product_attention with a mask that is learned")
    if not q.dim() == k.dim() == v.dim() <= 4:
        raise refusal(f"scaled_dot_product_attention on tensors of {q.dim()}, {k.dim()} and {v.dim()} dimensions")
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    settings = _Settings(scale, None, dropout_p, 0 if is_causal else None, None, attn_mask)
    added = 4 - q.dim()
    q, k, v = (each[(None,) * added] for each in (q, k, v))
    rows = max(len(q), len(k), len(v))
    key_heads = max(k.shape[1], v.shape[1])
    q = q.expand(rows, max(q.shape[1], key_heads), -1, -1)
    k, v = (each.expand(rows, key_heads, -1, -1) for each in (k, v))
    return _attend(q, k, v, settings)[(0,) * added]


def _attend(q: Tensor, k: Tensor, v: Tensor, settings: _Settings) -> Tensor:
    require_fp32("Attention", q, k, v)
    key = functions.next_key(q.device) if settings.dropout else 0
    return _Attention.apply(q, k, v, settings, key)


class _Tile(NamedTuple):
    """One tile of the scores.

    Heads that share keys are stacked: tensors are [rows, key heads, group x queries, ...].
    """

    rows: slice
    heads: slice
    queries: slice
    keys: slice

    def of_queries(self, x: Tensor) -> Tensor:
        """Take this tile's queries from a tensor [B, key heads, group, T, size]."""
        return x[self.rows, self.heads, :, self.queries].flatten(2, 3)

    def of_keys(self, x: Tensor) -> Tensor:
        """Take this tile's keys from a tensor [B, key heads, keys, size]."""
        return x[self.rows, self.heads, self.keys]

    def store(self, x: Tensor, values: Tensor) -> None:
        x[self.rows, self.heads, :, self.queries] = values.unflatten(2, (x.shape[2], -1))


class _Scores:
    """The scores of queries [B, key heads, group, T, head] and keys [B, key heads, keys, head], a tile at a time."""

    def __init__(self, q: Tensor, k: Tensor, settings: _Settings, key: int) -> None:
        self.settings = settings
        self.key = key
        self.shape = (*q.shape[:4], k.shape[2])
        self.scaled = q * settings.scale
        left, right = factor_bits(q.shape[4])
        self.q, self.k = on_grid(self.scaled, 4, left), on_grid(k, 3, right)
        self.places = torch.arange(max(self.shape[3:]) + (settings.past or 0), device=q.device)

    def tiles(self) -> Iterator[_Tile]:
        rows, heads, group, length, keys = self.shape
        settings = self.settings
        earliest = [0] * length if settings.first is None else settings.first.amin(0).tolist()
        for start in range(0, length, QUERIES):
            stop = min(start + QUERIES, length)
            seen = slice(earliest[start], keys if settings.past is None else min(keys, settings.past + stop))
            count = max(1, SCORES[self.q.device.type] // (group * (stop - start) * (seen.stop - seen.start)))
            height = max(1, count // heads)
            for row in range(0, rows, height):
                for head in range(0, heads, count):
                    yield _Tile(slice(row, row + height), slice(head, head + count), slice(start, stop), seen)

    def of(self, tile: _Tile) -> tuple[Tensor, Tensor | None]:
        """Return a tile's masked scores, and the tanh of a soft cap."""
        scores = (tile.of_queries(self.q) @ tile.of_keys(self.k).mT).float()
        tanh = None
        if (cap := self.settings.cap) is not None:
            tanh = functions.tanh(functions.divide(scores, cap))
            scores = tanh * cap
        self._mask(scores.unflatten(2, (self.shape[2], -1)), tile)
        return scores, tanh

    def _mask(self, scores: Tensor, tile: _Tile) -> None:
        settings = self.settings
        keys = self.places[tile.keys]
        if settings.past is not None:
            near = max(0, settings.past + tile.queries.start - tile.keys.start)
            scores[..., near:].masked_fill_(keys[near:] > self.places[tile.queries, None] + settings.past, -math.inf)
        if settings.first is not None:
            first = settings.first.expand(self.shape[0], -1)[tile.rows, None, None, tile.queries, None]
            scores.masked_fill_(keys < first, -math.inf)
        if settings.mask is not None:
            rows, heads, group, *sizes = self.shape
            whole = settings.mask.expand(rows, heads * group, *sizes).unflatten(1, (heads, group))
            mask = whole[tile.rows, tile.heads, :, tile.queries, tile.keys]
            if mask.dtype == torch.bool:
                scores.masked_fill_(~mask, -math.inf)
            else:
                scores.add_(mask)

    def kept(self, tile: _Tile) -> Tensor:
        """Draw a tile's dropout mask, from each weight's row, head in the unsharded model, query and key."""
        rows, heads, group, _, keys = self.shape
        device = self.q.device
        numbers = (torch.arange(heads * group, device=device) + self.settings.share * heads * group).view(heads, group)
        streams = torch.arange(rows, device=device)[tile.rows, None, None] * 2**32 + numbers[tile.heads]
        starts = functions.mixed(streams.mul_(functions.STRIDE).add_(self.key))[..., None, None]
        steps = (self.places[tile.queries, None] * keys + self.places[tile.keys]).mul_(functions.STRIDE)
        return functions.below(functions.mixed(starts + steps), 1 - self.settings.dropout).flatten(2, 3)


class _Attention(torch.autograd.Function):
    """Attention with exact sums, on tensors [B, H, T, head]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: _Settings, key: int) -> Tensor:
        with natively():
            grouped = q.unflatten(1, (k.shape[1], -1))
            scores = _Scores(grouped, k, settings, key)
            values = on_grid(v, 2, VALUE_BITS)
            result = q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
            out = result.unflatten(1, grouped.shape[1:3])
            peaks, shares = q.new_empty(2, *grouped.shape[:4], 1)
            for tile in scores.tiles():
                raw, _ = scores.of(tile)
                peak = raw.amax(3, keepdim=True).clamp_(min=torch.finfo(raw.dtype).min)  # a query may see no key
                weights = snapped(functions.exp(raw.sub_(peak)), fixed_rounder(TOTAL_BITS))
                share = functions.reciprocal(weights.sum(3, keepdim=True).clamp_(min=1))
                weights.mul_(share).add_(fixed_rounder(WEIGHT_BITS)).sub_(fixed_rounder(WEIGHT_BITS))
                if settings.dropout:
                    weights.mul_(scores.kept(tile))
                tile.store(out, narrowed(weights @ tile.of_keys(values)))
                tile.store(peaks, peak)
                tile.store(shares, share)
            if settings.dropout:
                out.mul_(survivor_factor(settings.dropout))
        ctx.save_for_backward(q, k, v, result, peaks, shares)
        ctx.settings = settings
        ctx.key = key
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, peaks, shares = ctx.saved_tensors
        settings = ctx.settings
        with natively():
            q, out, d_out = (each.unflatten(1, (k.shape[1], -1)) for each in (q, out, outer[0]))
            scores = _Scores(q, k, settings, ctx.key)
            expected = narrowed(total(d_out * out, [4]))
            if settings.dropout:
                d_out = d_out * survivor_factor(settings.dropout)
            by_size, by_key, by_query = map(factor_bits, (v.shape[3], k.shape[2], q.shape[2] * QUERIES))
            d_outs = on_grid(d_out, 4, by_size[0])
            values = on_grid(v, 3, by_size[1])
            keys = on_grid(k, 2, by_key[1])
            d_q = torch.empty_like(q)
            d_k = torch.zeros_like(k)
            d_v = torch.zeros_like(v)
            for tile in scores.tiles():
                raw, tanh = scores.of(tile)
                weights = functions.exp(raw.sub_(tile.of_queries(peaks))).mul_(tile.of_queries(shares))
                d_scores = (tile.of_queries(d_outs) @ tile.of_keys(values).mT).float()
                used = weights
                if settings.dropout:
                    kept = scores.kept(tile).float()
                    d_scores = d_scores.mul_(kept)
                    used = weights * kept
                d_scores.sub_(tile.of_queries(expected)).mul_(weights)
                if tanh is not None:
                    d_scores.mul_(1 - tanh.mul_(tanh))
                tile.store(d_q, narrowed(on_grid(d_scores, 3, by_key[0]) @ tile.of_keys(keys)))
                for sums, left, right in ((d_v, used, d_out), (d_k, d_scores, scores.scaled)):
                    exact = on_grid(left, 2, by_query[0]).mT @ on_grid(tile.of_queries(right), 2, by_query[1])
                    tile.of_keys(sums).add_(exact.float())
            return d_q.mul_(settings.scale).flatten(1, 2), d_k, d_v, None, None
