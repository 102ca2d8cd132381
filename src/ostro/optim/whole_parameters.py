"""Gathers sharded parameters, each on one owner rank, so that work on them does not depend on the sharding."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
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
    own: _Place | None  # this rank's part
    delegates: dict[int, _Place]  # one holder of each place: the owner, or the nearest to it
    copies: tuple[int, ...]  # the ranks that hold the same place as this one


_Group = dict[int, _Whole]


class GatheredParameters:
    """Moves parameters between their shards and their owner ranks.

    An owner exchanges each place with one of its holders, which broadcasts the result to the others. So no buffer grows
    with the number of copies.

    Parameters are known by their indices in the list of shards. Neighbours may form batches, with one owner each.
    """

    def __init__(
        self, shards: list[Shard], world: World, on_one_rank: bool = False, batch_sizes: list[int] | None = None
    ) -> None:
        self.world = world
        edges = accumulate(batch_sizes or [1] * len(shards), initial=0)
        self._batches = {start: range(start, stop) for start, stop in pairwise(edges)}
        self._groups: list[_Group] = [{}]
        self._copy_groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {tuple(range(world.size)): None}
        load, sizes = [0] * world.size, [0] * world.size
        for index, places in enumerate(zip(*places_of_all(shards, world))):
            shard, holders = shards[index], defaultdict(list)
            for rank, place in enumerate(places):
                if place:
                    holders[_Place(*place)].append(rank)
            if index in self._batches:
                owner = 0 if on_one_rank else min(sorted(chain(*holders.values())), key=load.__getitem__)
                if max(sizes) >= ELEMENTS_AT_ONCE:
                    self._groups.append({})
                    sizes = [0] * world.size
            load[owner] += math.prod(shard.shape) * min(shard.shape)
            sizes[owner] += math.prod(shard.shape)
            delegates = {}
            for place, ranks in holders.items():
                delegates[min(ranks, key=lambda rank: abs(rank - owner))] = place
                size = place.of(torch.empty(shard.shape, device="meta")).numel()
                for rank in ranks:
                    sizes[rank] += size
                if ranks[1:] and tuple(ranks) not in self._copy_groups:
                    copies = self._copy_groups[tuple(ranks)] = dist.new_group(ranks)
                    if world.rank in ranks:
                        world.ready(copies, shard.weight.device.type)
            own = _Place(*places[world.rank]) if places[world.rank] else None
            self._groups[-1][index] = _Whole(shard, owner, own, delegates, tuple(holders[own]) if own else ())
        self.owned = [index for group in self._groups for index in group if group[index].owner == world.rank]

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
        return {index: part(index) for index, whole in group.items() if whole.own}

    def _gather(self, group: _Group, parts: dict[int, Tensor]) -> dict[int, Tensor]:
        me = self.world.rank
        wholes = {n: each.shard.weight.new_empty(each.shard.shape) for n, each in group.items() if each.owner == me}
        self._exchange(group, self._own_places(group, parts), self._delegates_places(group, wholes))
        return wholes

    def _scatter(self, group: _Group, wholes: dict[int, Tensor], parts: dict[int, Tensor]) -> None:
        self._exchange(group, self._delegates_places(group, wholes), self._own_places(group, parts))
        for index, part in parts.items():
            whole = group[index]
            if whole.copies[1:]:
                delegate = next(rank for rank, place in whole.delegates.items() if place == whole.own)
                dist.broadcast(flat := part.contiguous(), delegate, self._copy_groups[whole.copies])
                part.copy_(flat)

    def _own_places(self, group: _Group, parts: dict[int, Tensor]) -> list[tuple[int, Tensor]]:
        return [(group[index].owner, parts[index]) for index in parts if self.world.rank in group[index].delegates]

    def _delegates_places(self, group: _Group, wholes: dict[int, Tensor]) -> list[tuple[int, Tensor]]:
        return [(rank, place.of(wholes[n])) for n in sorted(wholes) for rank, place in group[n].delegates.items()]

    def _exchange(self, group: _Group, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> None:
        """Send tensors to ranks, and fill others from ranks. Between two ranks the order is kept."""
        (sent, sent_sizes), (filled, filled_sizes) = self._by_rank(outgoing), self._by_rank(incoming)
        if any(whole.delegates.keys() != {whole.owner} for whole in group.values()):
            nothing = next(iter(group.values())).shard.weight.new_empty(0)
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


def places_of_all(shards: list[Shard], world: World) -> list[list[list[int] | None]]:
    """Return the rows and columns that each rank holds of each parameter."""
    return world.gather(list(map(_place_of, shards)))


def _place_of(shard: Shard) -> list[int] | None:
    spans = [shard.rows] if shard.columns is None else [shard.rows, shard.columns]
    return [edge for span in spans for edge in (span.start, span.stop)] if shard.rows else None
