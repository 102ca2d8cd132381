"""Sums over all parameters that do not depend on the sharding, because they are sums of integers."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ostro.parallel.layout import PIECE, Shard, pieces
from ostro.parallel.world import World
from ostro.seeds import derive_seed


def gradient_norms(shards: list[Shard], world: World) -> list[float]:
    """Each parameter's gradient norm; infinite if any element is not finite.

    Squares are rounded to integers against a power of two taken from the parameter's largest element,
    and as large as an int64 sum allows.
    """
    device = shards[0].weight.device
    peaks = torch.zeros(len(shards), 2, device=device)
    for index, shard in enumerate(shards):
        if shard.counted and shard.rows:
            peaks[index] = torch.stack(shard.gradient.aminmax())
    largest = world.reduce(peaks.abs().nan_to_num(math.inf, math.inf).amax(1), "max").tolist()

    totals, scales = torch.zeros(len(shards), dtype=torch.int64, device=device), []
    for index, (shard, peak) in enumerate(zip(shards, largest)):
        room = (62 - math.prod(shard.shape).bit_length()) // 2
        scales.append(2.0 ** min(room - math.frexp(peak)[1], 126))
        if shard.counted and math.isfinite(peak):
            for piece in pieces(shard.gradient):
                totals[index] += (piece * scales[-1]).square_().round_().long().sum()
    return [
        math.sqrt(total) / scale if math.isfinite(peak) else math.inf
        for total, scale, peak in zip(world.reduce(totals).tolist(), scales, largest)
    ]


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
