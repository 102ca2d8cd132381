"""Sums over all parameters that do not depend on the sharding, because they are sums of integers."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ostro.parallel.layout import PIECE, Shard, pieces
from ostro.parallel.world import World
from ostro.seeds import derive_seed


def gradient_norms(shards: list[Shard], world: World) -> Tensor:
    """Each parameter's gradient norm; infinite if any element is not finite.

    Squares are rounded to integers against a power of two taken from the parameter's largest element,
    and as large as an int64 sum allows.
    """
    device = shards[0].weight.device
    mine = [(index, shard.gradient) for index, shard in enumerate(shards) if shard.counted and shard.rows]
    extremes = torch.zeros(len(shards), 2, device=device)
    for index, gradient in mine:
        torch.aminmax(gradient, out=(extremes[index, 0], extremes[index, 1]))
    peaks = world.combine(extremes.abs().nan_to_num(math.inf, math.inf).amax(1), "max")

    powers = _room(tuple(shard.shape for shard in shards), device) - peaks.nan_to_num(posinf=0).frexp()[1]
    scales = ((powers.clamp(max=126) + 127) << 23).view(torch.float32)  # 2 to those powers, exactly
    totals = torch.zeros(len(shards), dtype=torch.int64, device=device)
    for index, gradient in mine:
        total, scale = totals[index], scales[index]
        for piece in pieces(gradient):
            total += (piece * scale).square_().round_().long().sum()
    return (world.combine(totals).double().sqrt() / scales).where(peaks.isfinite(), math.inf)


@cache
def _room(shapes: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """The bits that an element may have, if the sum of all the squares is to fit."""
    return torch.tensor([(62 - math.prod(shape).bit_length()) // 2 for shape in shapes], dtype=torch.int32).to(device)


def fingerprint(shards: list[Shard], world: World) -> str:
    """A checksum of all weights: each row's bits, summed, times an odd number drawn from (name, row)."""
    total = torch.zeros((), dtype=torch.int64, device=shards[0].weight.device)
    for shard in shards:
        if shard.counted and shard.rows:
            bits = shard.weight.view(torch.int32).view(len(shard.rows), -1)
            at_once = max(1, PIECE[bits.device.type] // bits.shape[1])
            sums = torch.cat([rows.sum(1, dtype=torch.int64) for rows in bits.split(at_once)])
            total += (sums * _multipliers(shard.name, shard.rows, bits.device)).sum()  # wraps, on purpose
    return f"{sum(world.gather(int(total))) % 2**64:016x}"


@cache
def _multipliers(name: str, rows: range, device: torch.device) -> Tensor:
    drawn = np.random.Philox(key=derive_seed("fingerprint", name)).random_raw(rows.stop)[rows.start :]
    return torch.from_numpy(drawn.view(np.int64) | 1).to(device)
