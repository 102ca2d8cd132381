"""Attention by libraries that are installed beside torch, each told to make its backward pass repeat.

A function here imports its library and returns the `Kernel`.
"""

from typing import Any

import torch
from torch import Tensor

from ostro.ops.attention import (
    AttentionMask,
    Kernel,
    Mask,
    Settings,
    flags_unless_causal,
    none_if_causal,
    opaque,
    or_sdpa,
)


def _is_low(q: Tensor, settings: Settings) -> bool:
    return q.dtype != torch.float32


def _flags_for_documents(mask: Mask, rows: int, settings: Settings) -> AttentionMask:
    """Make document masks dense, which sends them to SDPA.

    FlashAttention knows windows only, so the plan keeps it from document masks.
    """
    return (flags_unless_causal if mask.documents else none_if_causal)(mask, rows, settings)


def flash3() -> Kernel:
    """Load FlashAttention 3, for Hopper. The compiler can trace its public function."""
    from flash_attn_interface import flash_attn_func

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, settings: Settings) -> Tensor:
        window = (-1, -1) if mask is None or mask.window is None else (mask.window - 1, 0)
        options = {"window_size": window, "softcap": settings.cap or 0.0, "deterministic": True}
        return flash_attn_func(q, k, v, softmax_scale=settings.scale, causal=True, **options)

    return Kernel(or_sdpa(attend, _is_low), _flags_for_documents)


def flash4() -> Kernel:
    """Load FlashAttention 4. The compiler cannot trace it, so this calls its two passes, as torch's adapter does."""
    from flash_attn.cute.interface import _flash_attn_bwd, _flash_attn_fwd

    def options(_: Tensor | None, window: int | None, scale: float, cap: float | None) -> dict[str, Any]:
        band = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        return {"softmax_scale": scale, "causal": True, "softcap": cap or 0.0, **band}

    def forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        out, normalisers = _flash_attn_fwd(q, k, v, return_lse=True, **options(*settings))[:2]
        return out.contiguous(), normalisers.contiguous()

    def backward(d_out: Tensor, out: Tensor, normalisers: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        found = _flash_attn_bwd(*inputs[:3], out, d_out, normalisers, deterministic=True, **options(*inputs[3:]))
        return tuple(each.contiguous() for each in found)

    return Kernel(or_sdpa(opaque("flash4", forward, backward), _is_low), _flags_for_documents)


def cudnn() -> Kernel:
    """Load cuDNN's frontend, which has the deterministic backward pass that torch's SDPA does not ask for."""
    import cudnn.sdpa.fwd.torch_op  # noqa: F401  (registers the operators)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: None, settings: Settings) -> Tensor:
        return _CuDNN.apply(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), settings.scale).transpose(1, 2)

    return Kernel(or_sdpa(attend, lambda q, settings: _is_low(q, settings) and not settings.cap), flags_unless_causal)


class _CuDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        out, normalisers = torch.ops.cudnn.sdpa_fwd(q, k, v, scale, is_causal=True, return_lse=True)
        ctx.save_for_backward(q, k, v, out, normalisers)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        saved = *ctx.saved_tensors, ctx.scale
        return *torch.ops.cudnn.sdpa_bwd(outer[0], *saved, is_causal=True, is_deterministic=True), None
