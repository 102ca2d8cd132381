"""Runs eagerly what a GPU would compile. `codegen.py` checks what the compiler makes of it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex


def _uncompiled(function: Any = None, **_: Any) -> Any:
    return _uncompiled if function is None else function


def _listed_keys(counts: Tensor, columns: Tensor, tiles: tuple[int, int], queries: Tensor, keys: Tensor) -> Tensor:
    """Whether a block mask's list for each query holds each key's tile [B, H, T, keys]."""
    places = torch.arange(columns.shape[-1], device=columns.device)
    listed = ((columns[..., None] == places) & (places < counts[..., None])[..., None]).any(-2)
    return listed[:, :, queries // tiles[0], keys // tiles[1]]


def dense_flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel_options: Any = None,
) -> Tensor:
    """As in the kernel, a tile that is not listed is skipped, and the mask is not asked about one listed as full."""
    if enable_gqa:
        k, v = (shared.repeat_interleave(q.shape[1] // k.shape[1], 1) for shared in (k, v))
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
    rows, heads, queries, keys = (torch.arange(size, device=q.device) for size in scores.shape)
    places = rows[:, None, None, None], heads[:, None, None], queries[:, None], keys
    if score_mod is not None:
        scores = score_mod(scores, *places)
    if block_mask is not None:
        where = block_mask.BLOCK_SIZE, *places[2:]
        seen = _listed_keys(block_mask.kv_num_blocks, block_mask.kv_indices, *where) & block_mask.mask_mod(*places)
        if block_mask.full_kv_num_blocks is not None:
            seen = seen | _listed_keys(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, *where)
        scores = scores.masked_fill(~seen, -math.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def install() -> None:
    torch.compile = _uncompiled  # type: ignore[assignment]
    torch._dynamo.decorators.mark_unbacked = lambda *_, **__: None
    flex.flex_attention = dense_flex_attention  # type: ignore[assignment]
