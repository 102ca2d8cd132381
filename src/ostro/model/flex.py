"""Flex attention: soft caps, windows and document masks in one fused kernel, which skips masked tiles.

It has a backward pass on a GPU only. That pass uses no atomic additions, so its bits repeat.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

TILE = 128  # queries, and keys
_kernel = torch.compile(flex_attention, dynamic=False)  # for blocks that are not compiled themselves


class FlexMask(NamedTuple):
    """A mask under which each query sees the keys from some first one up to itself."""

    first: Tensor  # [B, T], never falling along T
    mask: BlockMask

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score if cap is None else cap * torch.tanh(score / cap)

        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = _kernel(q, k, v, score_mod, self.mask, scale, enable_gqa=q.shape[1] != k.shape[1])
        return cast(Tensor, out).transpose(1, 2)


def flex_mask(first: Tensor) -> FlexMask:
    """Which tiles are empty, partly masked or whole follows from their corners, with no T x T mask formed."""

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[row, query])

    length = first.shape[1]
    starts = torch.arange(0, length, TILE, device=first.device)
    earliest, latest = first[:, None, starts, None], first[:, None, (starts + TILE).clamp(max=length) - 1, None]
    touched = (starts <= starts[:, None]) & (starts + TILE > earliest)
    whole = (starts < starts[:, None]) & (starts >= latest)
    lists = *_listed(touched & ~whole), *_listed(whole)
    return FlexMask(
        first, BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=TILE, mask_mod=sees, seq_lengths=(length, length))
    )


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of tiles, how many are chosen, and their columns first."""
    return chosen.sum(-1, dtype=torch.int32), chosen.int().argsort(dim=-1, descending=True, stable=True).int()
