"""Sums over all parameters that do not depend on the sharding, because they are sums of integers."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ostro.ops.gradient_sum import peaks_of
from ostro.ops.update import Update, row_sums, stacks_of
from ostro.parallel.layout import Shard
from ostro.runtime.world import World
from ostro.seeds import derive_seed


class ParameterSums:
    """Gradient norms and the weights' fingerprint. Each rank goes over the rows that it counts, in stacks."""

    def __init__(self, shards: list[Shard], world: World, kernel: type[Update] = Update) -> None:
        self.kernel = kernel
        self.shards = shards
        self.world = world
        self._device = shards[0].weight.device
        self._stacks = stacks_of([shard.weight for shard in shards], [shard.counted_places for shard in shards])
        self._heights = [stack.rows for stack in self._stacks]

        # The stacks' rows, laid end to end, hold each counted shard in one span.
        self._order = list(dict.fromkeys(piece.tensor for stack in self._stacks for piece in stack.pieces))
        counted = [shards[index] for index in self._order]
        heights = np.array([len(shard.counted) for shard in counted], np.int64)
        places = np.full(len(shards), len(counted))
        places[self._order] = range(len(counted))
        self._places = self._on_device(places)
        self._shard_of_row = self._on_device(np.repeat(np.array(self._order, np.int64), heights))
        self._edges = self._on_device(np.concatenate([[0], heights.cumsum()]))
        self._multipliers = self._on_device(np.concatenate([heights[:0], *map(_multipliers, counted)]))
        # The bits that an element may have, if the sum of all the squares is to fit.
        room = [(62 - math.prod(shard.shape).bit_length()) // 2 for shard in shards]
        self._room = self._on_device(np.array(room, np.int32))

    def gradient_norms(self) -> Tensor:
        """Return each parameter's gradient norm, which is infinite if any element is not finite.

        Squares are rounded to integers against a power of two taken from the parameter's largest element, and as large
        as an int64 sum allows. A kernel may first reduce each row to its norm, which saves a pass.
        """
        gradients = [shard.gradient for shard in self.shards]
        counted = [self.shards[index].counted_part(gradients[index]) for index in self._order]
        if by_rows := self.kernel.norms_by_rows and bool(counted):
            counted = list(map(self.kernel.row_norms, counted))
        own = self._by_shard(peaks_of(counted)) if counted else torch.zeros(len(self.shards), device=self._device)
        peaks = self.world.combine(own.nan_to_num(math.inf, math.inf), "max")
        powers = self._room - peaks.nan_to_num(posinf=0).frexp()[1]
        scales = ((powers.clamp(max=126) + 127) << 23).view(torch.float32)  # 2 to those powers, exactly

        matrices = [torch.cat(counted)[:, None]] if by_rows else (stack.matrix(gradients) for stack in self._stacks)
        row_scales = scales[self._shard_of_row, None]
        squares = [self._edges[:1]]  # a zero
        for matrix, scale in zip(matrices, [row_scales] if by_rows else row_scales.split(self._heights)):
            squares.append((matrix * scale).square_().round_().sum(1, dtype=torch.int64))
        totals = self._by_shard(torch.cat(squares).cumsum(0)[self._edges].diff())  # exact even where it wraps
        return (self.world.combine(totals).double().sqrt() / scales).where(peaks.isfinite(), math.inf)

    def fingerprint(
        self, buffers: int = 0, weights: list[Tensor] | None = None, known: dict[str, Tensor] | None = None
    ) -> str:
        """Checksum all weights: each row's bits, summed, times an odd number drawn from (name, row).

        The checksum of the `buffers` is added. Other `weights` may stand in for the shards' own. `known` are the row
        sums that an update has just found, by name.
        """
        weights = weights or [shard.weight for shard in self.shards]
        if known:
            sums = [
                shard.counted_part(known[shard.name] if shard.name in known else self.kernel.row_sums(shard.weight))
                for shard in map(self.shards.__getitem__, self._order)
            ]
        else:
            sums = [row_sums(stack.matrix(weights)) for stack in self._stacks]
        total = (torch.cat([self._edges[:0], *sums]) * self._multipliers).sum()  # wraps, on purpose
        return f"{(int(self.world.combine(total)) + buffers) % 2**64:016x}"

    def _by_shard(self, values: Tensor) -> Tensor:
        """Spread a value for each counted shard over all the shards, with zero for the others."""
        return torch.cat([values, values.new_zeros(1)])[self._places]

    def _on_device(self, values: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _multipliers(shard: Shard) -> NDArray[np.int64]:
    drawn = np.random.Philox(key=derive_seed("fingerprint", shard.name)).random_raw(shard.counted.stop)
    return drawn[shard.counted.start :].view(np.int64) | 1
