"""Gathers sharded parameters, each on one owner rank, so that work on them does not depend on the sharding."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ostro.parallel.layout import Shard
from ostro.runtime.world import World

ELEMENTS_AT_ONCE = 2**27  # on any rank, in its parts and in the parameters that it owns


class _Place(NamedTuple):
    top: int
    bottom: int
    left: int | None = None
    right: int | None = None

    def of(self, whole: Tensor) -> Tensor:
        rows = whole[self.top : self.bottom]
        return rows if self.left is None else rows[:, self.left : self.right]


class _Whole(NamedTuple):
    shard: Shard
    owner: int
    holders: dict[int, _Place]
    senders: dict[int, _Place]  # one holder of each place that the owner lacks


_Group = dict[int, _Whole]


class GatheredParameters:
    """Moves parameters between their shards and their owner ranks.

    Parameters are known by their indices in the list of shards. Neighbours may form batches, with one owner each.
    """

    def __init__(
        self, shards: list[Shard], world: World, on_one_rank: bool = False, batch_sizes: list[int] | None = None
    ) -> None:
        self.world = world
        edges = accumulate(batch_sizes or [1] * len(shards), initial=0)
        self._batches = {start: range(start, stop) for start, stop in pairwise(edges)}
        self._wholes = list[_Whole]()
        load = [0] * world.size
        for shard, places in zip(shards, zip(*world.gather(list(map(_place_of, shards))))):
            holders = {rank: _Place(*place) for rank, place in enumerate(places) if place}
            if len(self._wholes) in self._batches:
                owner = 0 if on_one_rank else min(holders, key=load.__getitem__)
            load[owner] += math.prod(shard.shape) * min(shard.shape)
            lacking = {place: rank for rank, place in holders.items() if place != holders.get(owner)}
            self._wholes.append(_Whole(shard, owner, holders, {rank: place for place, rank in lacking.items()}))
        self.owned = [index for index, whole in enumerate(self._wholes) if whole.owner == world.rank]
        self._groups = list(self._in_groups())

    def apply(
        self, part: Callable[[int], Tensor], function: Callable[[int, list[Tensor]], Sequence[Tensor]]
    ) -> Iterator[tuple[int, Tensor]]:
        """Gather each parameter from the ranks' parts, apply a function, and yield this rank's part of the result.

        The function is given each batch's first index and its unsharded parameters.
        """
        for group in self._groups:
            parts = self._parts(group, part)
            wholes = self._gather(group, parts)
            for first in sorted(wholes.keys() & self._batches.keys()):
                batch = self._batches[first]
                wholes |= zip(batch, function(first, [wholes[index] for index in batch]))
            self._scatter(group, wholes, parts)
            yield from parts.items()

    def gather(self, part: Callable[[int], Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Given this rank's part of each parameter, yield those that it owns, unsharded."""
        for group in self._groups:
            yield from self._gather(group, self._parts(group, part)).items()

    def scatter(self, wholes: dict[int, Tensor], parts: list[Tensor]) -> None:
        """Fill this rank's part of each parameter from its owner's unsharded tensor."""
        for group in self._groups:
            own = {index: wholes[index] for index in group if index in wholes}
            self._scatter(group, own, self._parts(group, parts.__getitem__))

    def _parts(self, group: _Group, part: Callable[[int], Tensor]) -> dict[int, Tensor]:
        return {index: part(index) for index, whole in group.items() if self.world.rank in whole.holders}

    def _gather(self, group: _Group, parts: dict[int, Tensor]) -> dict[int, Tensor]:
        me = self.world.rank
        wholes = {n: each.shard.weight.new_empty(each.shard.shape) for n, each in group.items() if each.owner == me}
        for index in wholes.keys() & parts.keys():
            group[index].holders[me].of(wholes[index]).copy_(parts[index])
        if any(whole.senders for whole in group.values()):
            outgoing = [(group[n].owner, parts[n]) for n in parts if me in group[n].senders]
            self._exchange(outgoing, [(r, p.of(wholes[n])) for n in wholes for r, p in group[n].senders.items()])
        return wholes

    def _scatter(self, group: _Group, wholes: dict[int, Tensor], parts: dict[int, Tensor]) -> None:
        outgoing = [(rank, place.of(wholes[n])) for n in wholes for rank, place in group[n].holders.items()]
        self._exchange(outgoing, [(group[n].owner, parts[n]) for n in parts])

    def _in_groups(self) -> Iterator[_Group]:
        group: _Group = {}
        sizes = [0] * self.world.size
        for index, whole in enumerate(self._wholes):
            group[index] = whole
            shape = whole.shard.shape
            sizes[whole.owner] += math.prod(shape)
            for rank, (top, bottom, left, right) in whole.holders.items():
                sizes[rank] += (bottom - top) * (right - (left or 0) if right else math.prod(shape[1:]))
            if (max(sizes) >= ELEMENTS_AT_ONCE and index + 1 in self._batches) or index == len(self._wholes) - 1:
                yield group
                group = {}
                sizes = [0] * self.world.size

    def _exchange(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> None:
        """Send tensors to ranks, and fill others from ranks. Between two ranks the order is kept."""
        (sent, sent_sizes), (filled, filled_sizes) = self._by_rank(outgoing), self._by_rank(incoming)
        if self.world.size > 1:
            nothing = self._wholes[0].shard.weight.new_empty(0)
            flat = torch.cat([nothing, *(t.flatten() for t in sent)])
            received = nothing.new_empty(sum(filled_sizes))
            dist.all_to_all_single(received, flat, filled_sizes, sent_sizes)
            sent = list(received.split([tensor.numel() for tensor in filled]))
        for tensor, values in zip(filled, sent):
            tensor.copy_(values.reshape(tensor.shape))

    def _by_rank(self, pairs: list[tuple[int, Tensor]]) -> tuple[list[Tensor], list[int]]:
        sizes = [0] * self.world.size
        for rank, tensor in pairs:
            sizes[rank] += tensor.numel()
        return [tensor for _, tensor in sorted(pairs, key=lambda pair: pair[0])], sizes


def _place_of(shard: Shard) -> list[int] | None:
    spans = [shard.rows] if shard.columns is None else [shard.rows, shard.columns]
    return [edge for span in spans for edge in (span.start, span.stop)] if shard.rows else None
