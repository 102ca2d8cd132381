"""How a fork goes on with its parent's data: first what is unread of the parent's epoch, mixed with any new files."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from ostro.data.epochs import Extent, OpenEpoch
from ostro.data.order import Mixture, Window, epoch_keys, windows_in
from ostro.seeds import derive_seed


class SourceOrder(BaseModel):
    label: int  # with the seed, decides the source's own epochs
    inherited: list[OpenEpoch] = []  # which are read side by side, and end together
    until: int = 0  # the draw at which they end, and the source's own epochs begin

    @property
    def first(self) -> int:
        return self.until - sum(epoch.left for epoch in self.inherited)

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture([(0, [epoch.left for epoch in self.inherited])])

    def inherited_windows(self, source: int, draws: range) -> list[Window]:
        epochs, counts = self.mixture.draws(range(draws.start - self.first, draws.stop - self.first)).T
        starts, targets = np.empty((2, len(draws)), np.int64)
        for epoch in set(epochs.tolist()):
            rows = epochs == epoch
            starts[rows], targets[rows] = self.inherited[epoch].windows(counts[rows])
        return [Window(source, *row) for row in zip(starts.tolist(), targets.tolist(), epochs.tolist())]


class Order(BaseModel):
    """What a fork records of its data order. It is fixed when the fork begins."""

    sources: list[SourceOrder]
    dormant: list[OpenEpoch] = []  # of files that were left out, for a later fork that takes them back
    seen: dict[str, float] = {}  # by file: the share that was trained on in windows that can no longer be avoided

    @classmethod
    def plain(cls, sources: int) -> "Order":
        """That of a run that is no fork."""
        return cls(sources=[SourceOrder(label=index) for index in range(sources)])


@dataclass(frozen=True)
class Reading:
    """What decides the windows of a run's sources."""

    seed: int
    seq_len: int
    layouts: list[list[Extent]]
    draws: list[int] = field(default_factory=list)  # of a fork: how many it will take from each source, if known


@dataclass(frozen=True)
class Continuation:
    order: Order
    draws: list[int]  # at which each source goes on
    repeated: list[float]  # the share of each source that will be read although it has been seen


def continue_order(
    parent: Reading, order: Order, draws: list[int], fork: Reading, step: int, edited: dict[str, str]
) -> Continuation:
    """`draws` are the parent's at `step`. `edited` maps a file to the one that had its name in the parent."""
    twins = find_twins(parent, fork)
    begun = [_open_epochs(parent, index, source, draws[index]) for index, source in enumerate(order.sources)]
    history = _Pool([*(epoch for epochs in begun for epoch in epochs), *order.dormant])
    pool = _Pool([*(e for index, epochs in enumerate(begun) if index not in twins for e in epochs), *order.dormant])
    sources = []
    firsts = []
    repeated = []
    seen = dict(order.seen)
    for index, (layout, twin) in enumerate(zip(fork.layouts, twins)):
        if twin is not None:
            sources.append(order.sources[twin])
            firsts.append(draws[twin])
            repeated.append(0.0)
            continue
        label = derive_seed("fork", step, index)
        epochs, fresh = pool.claim(layout, fork.seq_len)
        recut = [place for place, epoch in enumerate(epochs) if epoch.seq_len != fork.seq_len]
        seen_before = [(epochs[place].seen, extent) for place in recut for extent in epochs[place].extents]
        for place in recut:
            epochs[place] = _recut(epochs[place], fork, derive_seed(label, place))
        if fork.seed != parent.seed:
            epochs = [_reshuffled(epoch, derive_seed(fork.seed, label, place)) for place, epoch in enumerate(epochs)]
        shares = []
        for extent in fresh:
            earlier = extent._replace(file=edited[extent.file], tokens=0) if extent.file in edited else extent
            shares.append(1 - (1 - order.seen.get(earlier.file, 0)) * history.unseen(earlier))
            if shares[-1]:
                seen[extent.file] = shares[-1]
        tokens = sum(extent.length for extent in layout)
        sources.append(_source_order(fork, label, epochs, fresh, tokens))
        firsts.append(sources[-1].first)
        is_short = not fork.draws or fork.draws[index] > sources[-1].until - firsts[-1]
        repeats = [*zip(shares, fresh), *(seen_before if is_short else ())]
        repeated.append(sum(share * extent.length for share, extent in repeats) / tokens)
    read_anew = {file for file, share in seen.items() if share != order.seen.get(file)}
    return Continuation(Order(sources=sources, dormant=list(pool.rest(read_anew)), seen=seen), firsts, repeated)


def find_twins(parent: Reading, fork: Reading) -> list[int | None]:
    """For each of the fork's sources, the parent's source with the same files, seed and sequence length."""
    free = list(range(len(parent.layouts))) if (parent.seed, parent.seq_len) == (fork.seed, fork.seq_len) else []
    twins = []
    for layout in fork.layouts:
        twin = next((index for index in free if parent.layouts[index] == layout), None)
        twins.append(twin)
        if twin is not None:
            free.remove(twin)
    return twins


def _open_epochs(run: Reading, index: int, source: SourceOrder, draws: int) -> list[OpenEpoch]:
    """An epoch that has just ended still counts, so that new files are read before any is read again."""
    if source.inherited and draws <= source.until:
        counts = source.mixture.counts(draws - source.first)
        return [epoch.after(count) for epoch, count in zip(source.inherited, counts)]
    if not (layout := run.layouts[index]):
        return []
    count = windows_in(sum(extent.length for extent in layout), run.seq_len)
    number = max(0, draws - 1) // count
    return [_epoch_over(layout, run, source.label, number, read=draws - number * count)]


def _epoch_over(extents: list[Extent], run: Reading, label: int, number: int, read: int) -> OpenEpoch:
    placed = []
    tokens = 0
    for extent in extents:
        placed.append(extent._replace(place=tokens))
        tokens += extent.length
    offset, key = epoch_keys(run.seed, label, number)
    return OpenEpoch(
        number=number,
        tokens=tokens,
        seq_len=run.seq_len,
        offset=offset % tokens,
        shuffles=[(key, read)],
        extents=placed,
        stretches=_stretches(extents),
    )


def _recut(epoch: OpenEpoch, fork: Reading, label: int) -> OpenEpoch:
    """Cut an epoch's text to another length, and keep the windows of which it has read nothing."""
    return _epoch_over(epoch.extents, fork, label, 0, read=0).changed(avoided=epoch, stretches=epoch.stretches)


def _reshuffled(epoch: OpenEpoch, key: int) -> OpenEpoch:
    return epoch.changed(shuffles=[*epoch.shuffles, (key, 0)], stretches=epoch.stretches)


def _source_order(fork: Reading, label: int, epochs: list[OpenEpoch], fresh: list[Extent], tokens: int) -> SourceOrder:
    if not epochs:
        return SourceOrder(label=label)
    if fresh:
        epochs = [*epochs, _epoch_over(fresh, fork, label, 0, read=0)]
    until = (max(epoch.number for epoch in epochs) + 1) * windows_in(tokens, fork.seq_len)
    return SourceOrder(label=label, inherited=[epoch.indexed() for epoch in epochs], until=until)


def _stretches(extents: list[Extent]) -> list[tuple[int, int]]:
    """The start and length of each run of neighbours."""
    found: list[tuple[int, int]] = []
    for extent in extents:
        if found and sum(found[-1]) == extent.place:
            found[-1] = found[-1][0], found[-1][1] + extent.length
        else:
            found.append((extent.place, extent.length))
    return found


class _Pool:
    """The text of open epochs, by file. The fork's sources claim each token at most once."""

    def __init__(self, epochs: list[OpenEpoch]) -> None:
        self.epochs = epochs
        self.free: dict[str, list[tuple[int, Extent]]] = defaultdict(list)
        for index, epoch in enumerate(epochs):
            for extent in epoch.extents:
                self.free[extent.file].append((index, extent))

    def unseen(self, wanted: Extent) -> float:
        """The share of it that no epoch has read. A file that was read in another way may overlap anywhere."""
        unseen = 1.0
        for index, held in self.free[wanted.file]:
            overlap = len(held.overlap(wanted)) / wanted.length if held.tokens == wanted.tokens else 1
            unseen *= 1 - self.epochs[index].seen * overlap
        return unseen

    def claim(self, layout: list[Extent], seq_len: int) -> tuple[list[OpenEpoch], list[Extent]]:
        """The epochs that the layout goes on with, and the parts of it that are in none."""
        pairs: dict[int, list[tuple[Extent, Extent]]] = defaultdict(list)
        fresh = []
        waiting = layout[::-1]
        while waiting:
            wanted = waiting.pop()
            free = self.free[wanted.file]
            usable = (entry for entry in free if self._goes_on(entry[0], seq_len) and entry[1].overlap(wanted))
            if (entry := next(usable, None)) is None:
                fresh.append(wanted)
                continue
            index, held = entry
            span = held.overlap(wanted)
            pairs[index].append((held.within(span), wanted.within(span)))
            free.remove(entry)
            free += [(index, rest) for rest in held.without(span)]
            waiting += wanted.without(span)
        epochs = []
        for index in sorted(pairs):
            theirs, ours = zip(*sorted(pairs[index], key=lambda pair: pair[0].place))
            epochs.append(self.epochs[index].changed(extents=theirs, stretches=_stretches(list(ours))))
        return epochs, fresh

    def _goes_on(self, index: int, seq_len: int) -> bool:
        """After a whole epoch, no window of another length is unseen."""
        return self.epochs[index].seq_len == seq_len or not self.epochs[index].number

    def rest(self, but: set[str]) -> Iterator[OpenEpoch]:
        """What nobody has claimed, but for some files."""
        extents = defaultdict(list)
        for file, entries in self.free.items():
            if file not in but:
                for index, extent in entries:
                    extents[index].append(extent)
        for index in sorted(extents):
            yield self.epochs[index].changed(extents=sorted(extents[index], key=lambda extent: extent.place))
