"""Applies a function to whole matrices that lie in shards. Each is worked on by one rank, so the result
does not depend on how it was divided."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ostro.parallel.layout import Shard
from ostro.runtime.world import World

ELEMENTS_AT_ONCE = 2**27  # on any rank, in its parts and in the matrices that it works on


class _Place(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    def of(self, whole: Tensor) -> Tensor:
        return whole[self.top : self.bottom, self.left : self.right]


class _Matrix(NamedTuple):
    shard: Shard
    owner: int
    holders: dict[int, _Place]
    senders: dict[int, _Place]  # one holder of each place that the owner lacks


class WholeMatrices:
    def __init__(self, shards: list[Shard], world: World) -> None:
        self.world, self._matrices = world, list[_Matrix]()
        columns = [shard.columns or range(shard.shape[1]) for shard in shards]
        mine = [[s.rows.start, s.rows.stop, c.start, c.stop] if s.rows else None for s, c in zip(shards, columns)]
        load = [0] * world.size
        for shard, places in zip(shards, zip(*world.gather(mine))):
            holders = {rank: _Place(*place) for rank, place in enumerate(places) if place}
            owner = min(holders, key=load.__getitem__)
            load[owner] += math.prod(shard.shape) * min(shard.shape)
            lacking = {place: rank for rank, place in holders.items() if place != holders[owner]}
            self._matrices.append(_Matrix(shard, owner, holders, {rank: place for place, rank in lacking.items()}))
        self._groups = list(self._in_groups())

    def apply(
        self, part: Callable[[int], Tensor], function: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Given this rank's part of each matrix by its number, yield its part of each result."""
        me = self.world.rank
        for group in self._groups:
            parts = {n: part(n) for n, matrix in group.items() if me in matrix.holders}
            wholes = {n: parts[n].new_empty(matrix.shard.shape) for n, matrix in group.items() if matrix.owner == me}
            for n, whole in wholes.items():
                group[n].holders[me].of(whole).copy_(parts[n])
            if any(matrix.senders for matrix in group.values()):
                outgoing = [(group[n].owner, parts[n]) for n in parts if me in group[n].senders]
                self._exchange(outgoing, [(r, p.of(wholes[n])) for n in wholes for r, p in group[n].senders.items()])
            results = {n: function(wholes.pop(n)) for n in list(wholes)}
            outgoing = [(rank, place.of(results[n])) for n in results for rank, place in group[n].holders.items()]
            self._exchange(outgoing, [(group[n].owner, parts[n]) for n in parts])
            yield from parts.items()

    def _in_groups(self) -> Iterator[dict[int, _Matrix]]:
        group: dict[int, _Matrix] = {}
        sizes = [0] * self.world.size
        for number, matrix in enumerate(self._matrices):
            group[number] = matrix
            sizes[matrix.owner] += math.prod(matrix.shard.shape)
            for rank, place in matrix.holders.items():
                sizes[rank] += (place.bottom - place.top) * (place.right - place.left)
            if max(sizes) >= ELEMENTS_AT_ONCE or number == len(self._matrices) - 1:
                yield group
                group, sizes = {}, [0] * self.world.size

    def _exchange(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> None:
        """Send tensors to ranks, and fill others from ranks. Between two ranks the order is kept."""
        (sent, sent_sizes), (filled, filled_sizes) = self._by_rank(outgoing), self._by_rank(incoming)
        if self.world.size > 1:
            nothing = self._matrices[0].shard.weight.new_empty(0)
            flat, received = torch.cat([nothing, *(t.flatten() for t in sent)]), nothing.new_empty(sum(filled_sizes))
            dist.all_to_all_single(received, flat, filled_sizes, sent_sizes)
            sent = list(received.split([tensor.numel() for tensor in filled]))
        for tensor, values in zip(filled, sent):
            tensor.copy_(values.reshape(tensor.shape))

    def _by_rank(self, pairs: list[tuple[int, Tensor]]) -> tuple[list[Tensor], list[int]]:
        sizes = [0] * self.world.size
        for rank, tensor in pairs:
            sizes[rank] += tensor.numel()
        return [tensor for _, tensor in sorted(pairs, key=lambda pair: pair[0])], sizes
