"""Attention on tensors [B, T, heads, head size]: the mask, the reference, and torch's fused kernel (SDPA).

A back end is a `Kernel`, with a line in `ops.plan`. Scores and softmax are fp32 in all of them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor


class Mask(NamedTuple):
    """An attention mask: each query sees the keys from some first one up to itself. The queries are the last keys."""

    first: Tensor  # [B or 1, T], never falling along T
    keys: int
    window: int | None = None  # if that hides any key
    documents: bool = False  # whether `first` also follows the starts of documents
    tiles: Any = None  # what a back end has worked out from the rest, once for all layers

    @property
    def is_causal(self) -> bool:
        return self.keys == self.first.shape[1] and not self.window and not self.documents


# What a layer is handed: a `Mask`, its flags [B or 1, 1, T, keys], or None for plain causal attention.
AttentionMask: TypeAlias = Mask | Tensor | None


class Settings(NamedTuple):
    scale: float
    cap: float | None = None
    dropout: float = 0.0
    share: int = 0  # which part of the heads these are, under tensor parallelism


def none_if_causal(mask: Mask, rows: int, settings: Settings) -> AttentionMask:
    return None if mask.is_causal else mask


def flags_unless_causal(mask: Mask, rows: int, settings: Settings) -> AttentionMask:
    return None if mask.is_causal else dense_mask(mask.first, mask.keys)


def none_if_plain(mask: Mask, rows: int, settings: Settings) -> AttentionMask:
    """Leave to SDPA the layers that it does with no mask."""
    return None if mask.is_causal and not settings.cap else mask


class Kernel(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, Any, Settings], Tensor]  # (q, k, v, what `prepare` gave, settings)
    prepare: Callable[[Mask, int, Settings], AttentionMask] = none_if_causal  # (mask, B, settings), once in a pass


def dense_mask(first: Tensor, keys: int) -> Tensor:
    """Build the boolean mask [B or 1, 1, T, keys] from each query's first visible key."""
    places = torch.arange(keys, device=first.device)
    return ((places >= first[:, :, None]) & (places <= places[keys - first.shape[1] :, None]))[:, None]


def scores(q: Tensor, k: Tensor, mask: AttentionMask, settings: Settings) -> Tensor:
    """Return what goes into the softmax [B, H, T, keys]."""
    raw = q.transpose(1, 2).float() @ _for_each_query_head(k, q).float().mT * settings.scale
    if settings.cap is not None:
        raw = settings.cap * torch.tanh(raw / settings.cap)
    if mask is None:
        mask = torch.ones(raw.shape[-2:], dtype=torch.bool, device=q.device).tril()
    elif isinstance(mask, Mask):
        mask = dense_mask(mask.first, k.shape[1])
    return raw.masked_fill(~mask, -math.inf)


def reference(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, settings: Settings) -> Tensor:
    weights = F.dropout(scores(q, k, mask, settings).softmax(-1), settings.dropout).to(v.dtype)
    return (weights @ _for_each_query_head(v, q)).transpose(1, 2)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, settings: Settings) -> Tensor:
    if settings.cap is not None:  # the fused kernel cannot cap
        return reference(q, k, v, mask, settings)
    if q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # Of the fused kernels only flash takes grouped-query attention (GQA), and it takes neither a mask nor fp32.
        k, v = (_for_each_query_head(shared, q).transpose(1, 2) for shared in (k, v))
    # No casts here: the fused kernels accumulate in fp32, and fp32 inputs would turn flash off.
    return F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=dense_mask(mask.first, mask.keys) if isinstance(mask, Mask) else mask,
        dropout_p=settings.dropout,
        is_causal=mask is None,
        scale=settings.scale,
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)


def _for_each_query_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared.transpose(1, 2).repeat_interleave(q.shape[2] // shared.shape[2], 1)


def or_sdpa(attend: Callable[..., Tensor], takes: Callable[[Tensor, Settings], object]) -> Callable[..., Tensor]:
    """Leave to SDPA the calls that no plan foresees, such as a plug-in's with flags or shapes of its own."""

    def either(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, settings: Settings) -> Tensor:
        is_alike = k.shape == v.shape == (*q.shape[:2], k.shape[2], q.shape[3]) and q.dtype == k.dtype == v.dtype
        fits_mask = mask is None or (isinstance(mask, Mask) and mask.first.shape[1] == q.shape[1])
        is_usual = is_alike and fits_mask and q.shape[2] % k.shape[2] == 0 and not settings.dropout
        return (attend if is_usual and takes(q, settings) else sdpa)(q, k, v, mask, settings)

    return either


REFERENCE = Kernel(reference, flags_unless_causal)
SDPA = Kernel(sdpa, flags_unless_causal)

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? first, int? window, float scale, float? cap"


def opaque(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """Make a `Kernel.attend` of two passes that the compiler cannot look into.

    `forward(q, k, v, first, window, scale, cap)` returns the output and the fp32 log-normalisers [B, H, T].
    `backward(d_out, out, normalisers, q, ...)` returns the gradients of q, k and v. All results are contiguous.
    """
    passes = (
        torch.library.custom_op(f"ostro::{name}", forward, mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)"),
        torch.library.custom_op(
            f"ostro::{name}_backward",
            backward,
            mutates_args=(),
            schema=f"(Tensor d_out, Tensor out, Tensor normalisers, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
        ),
    )
    passes[0].register_fake(lambda q, *_: (q.new_empty(q.shape), empty_normalisers(q)))
    passes[1].register_fake(lambda *given: tuple(each.new_empty(each.shape) for each in given[3:6]))

    class Attention(torch.autograd.Function):
        """Outside a compiled graph it calls the passes as they are, since an operator's call imports the compiler."""

        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, *settings: Any) -> Tensor:
            out, normalisers = (passes[0] if torch.compiler.is_compiling() else forward)(q, k, v, first, *settings)
            ctx.save_for_backward(out, normalisers, q, k, v, first)
            ctx.settings = settings
            return out

        @staticmethod
        def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
            run = passes[1] if torch.compiler.is_compiling() else backward
            return *run(outer[0], *ctx.saved_tensors, *ctx.settings), None, None, None, None

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, settings: Settings) -> Tensor:
        first, window = (None, None) if mask is None else (mask.first, mask.window)
        return Attention.apply(q, k, v, first, window, settings.scale, settings.cap)

    return attend


def empty_normalisers(q: Tensor) -> Tensor:
    return q.new_empty(len(q), q.shape[2], q.shape[1], dtype=torch.float32)
