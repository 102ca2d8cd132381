"""Flex attention: soft caps, windows and document masks in one fused kernel, which skips masked tiles.

It has a backward pass on a GPU only. That pass uses no atomic additions, so its bits repeat.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ostro.ops.attention import AttentionMask, Kernel, Mask, Settings, none_if_plain, sdpa
from ostro.ops.compiling import compile_untimed

TILE = 128  # queries, and keys, in the mask
# By head size, for 16-bit numbers on Hopper. Tiles decide the order of sums, and torch's choice changes with its
# releases. These are what 2.13 chooses; no others have been timed.
_BACKWARD = {"BLOCK_M1": 64, "BLOCK_N1": 128, "BLOCK_M2": 128, "BLOCK_N2": 64, "bwd_num_stages": 3, "bwd_num_warps": 8}
HOPPER_TILES = {
    64: {"BLOCK_M": 128, "BLOCK_N": 128, "fwd_num_stages": 3, "fwd_num_warps": 4} | _BACKWARD,
    128: {"BLOCK_M": 128, "BLOCK_N": 64, "fwd_num_stages": 3, "fwd_num_warps": 8} | _BACKWARD,
}
_kernel = compile_untimed(flex_attention, fullgraph=False)  # for blocks that are not compiled themselves


def _is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, settings: Settings) -> Tensor:
    if not isinstance(mask, Mask) or mask.keys != k.shape[1]:
        return sdpa(q, k, v, mask, settings)
    cap = settings.cap

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if cap is None else cap * torch.tanh(score / cap)

    block_mask, is_hopper = mask.tiles
    pinned = HOPPER_TILES.get(q.shape[3]) if is_hopper and q.dtype != torch.float32 else None
    options: Any = pinned and dict(pinned)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = _kernel(q, k, v, score_mod, block_mask, settings.scale, q.shape[1] != k.shape[1], kernel_options=options)
    return cast(Tensor, out).transpose(1, 2)


def _with_tiles(mask: Mask, rows: int, settings: Settings) -> Mask:
    return mask._replace(tiles=(block_mask_of(mask.first.expand(rows, -1).contiguous()), _is_hopper()))


def _with_tiles_unless_plain(mask: Mask, rows: int, settings: Settings) -> Mask | None:
    return None if none_if_plain(mask, rows, settings) is None else _with_tiles(mask, rows, settings)


def block_mask_of(first: Tensor) -> BlockMask:
    """Build flex attention's `BlockMask` from each query's first visible key.

    Whether a tile is empty, partly masked or full follows from its corners, so no T x T mask is formed.
    """

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[row, query])

    length = first.shape[1]
    starts = torch.arange(0, length, TILE, device=first.device)
    earliest, latest = first[:, None, starts, None], first[:, None, (starts + TILE).clamp(max=length) - 1, None]
    touched = (starts <= starts[:, None]) & (starts + TILE > earliest)
    whole = (starts < starts[:, None]) & (starts >= latest)
    lists = *_listed(touched & ~whole), *_listed(whole)
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=TILE, mask_mod=sees, seq_lengths=(length, length))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each row of tiles, how many are chosen, and all the columns with the chosen ones first."""
    return chosen.sum(-1, dtype=torch.int32), chosen.int().argsort(dim=-1, descending=True, stable=True).int()


KERNEL = Kernel(_attend, _with_tiles)
MASKS_ONLY = Kernel(_attend, _with_tiles_unless_plain)
