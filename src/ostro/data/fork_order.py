"""A fork's data order, which goes on with the text that its ancestors have not read.

`continue_order` plans it, and `Order` is what the fork stores. Every map from a draw to a token is a Feistel network
or is monotone, and can be inverted.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ostro.data.corpus import Tokenized
from ostro.data.order import Ints, Mixture, SequenceRef, epoch_keys, permute_all, unpermute_all, windows_in
from ostro.progress import Progress
from ostro.seeds import derive_seed

MAX_BLOCKS = 1024
MIN_BLOCK_SIZE = 4096


class Extent(NamedTuple):
    """A span of one file's tokens, and where it lies in a stream."""

    file: str  # the hash of its content
    tokens: int  # in the whole file, which tells two ways of reading it apart
    start: int
    stop: int
    place: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def overlap(self, other: "Extent") -> range:
        if (self.file, self.tokens) != (other.file, other.tokens):
            return range(0)
        return range(max(self.start, other.start), min(self.stop, other.stop))

    def within(self, span: range) -> "Extent":
        return self._replace(start=span.start, stop=span.stop, place=self.place + span.start - self.start)

    def without(self, span: range) -> list["Extent"]:
        return [self.within(side) for side in (range(self.start, span.start), range(span.stop, self.stop)) if side]


def layout_of(source: Tokenized) -> list[Extent]:
    """Return the files of a source's stream, in order."""
    contents = {file.name: file.digest[:16] for file in source.files}
    wholes: Counter[str] = Counter()
    for part in source.stream.parts:
        wholes[part.origin] += part.tokens.count
    extents = []
    place = 0
    passed: Counter[str] = Counter()
    for name, parts in groupby(source.stream.parts, lambda part: part.origin):
        length = sum(len(part.span) for part in parts)
        extents.append(Extent(contents[name], wholes[name], passed[name], passed[name] + length, place))
        passed[name] += length
        place += length
    return extents


class PartialEpoch(BaseModel):
    """The unread part of a parent run's epoch, without the files that the fork dropped.

    The files that are kept form the closed stream, which has no gaps where the others were. The epoch keeps the cuts
    and the order that it began with, and names its text by the files' contents, so it does not matter where a fork
    lists them.
    """

    number: int  # the epochs before it
    tokens: int  # in the stream that it began on
    seq_len: int
    offset: int  # of its first cut
    shuffles: list[tuple[int, int]]  # a key, and the sequences read under it; each shuffles what the last left
    extents: list[Extent]  # the text that is still its own, in the order of that stream
    stretches: list[tuple[int, int]] = []  # the start and length of that text in the fork's stream
    blocks: list[int] = []  # with gaps: the sequences with any text, before each block of unread ones and in all
    # An epoch of another length, over that stream. A sequence with text that it has read is empty.
    avoided: "PartialEpoch | None" = None

    @property
    def seen(self) -> float:
        """The share of its text that has been trained on."""
        passed = 1.0 if self.number else 1 - self._unread / windows_in(self.tokens, self.seq_len)
        if not self.avoided:
            return passed
        touched = 1 + (self.seq_len - 1) / self.avoided.seq_len  # of its sequences, by one of these
        return self.avoided.seen + passed * (1 - self.avoided.seen) ** touched

    @property
    def left(self) -> int:
        """The number of sequences that are still to be read."""
        return self.blocks[-1] if self.blocks else self._unread

    def changed(self, **values: object) -> "PartialEpoch":
        """Return a copy with some values replaced. Unlike `model_copy`, this drops what is cached."""
        kept = {name: getattr(self, name) for name in PartialEpoch.model_fields if name not in ("stretches", "blocks")}
        return PartialEpoch.model_validate(kept | values)

    def indexed(self) -> "PartialEpoch":
        """Return the epoch ready to be read. With gaps, that takes one pass to count the empty unread sequences."""
        if sum(extent.length for extent in self.extents) == self.tokens and not self.avoided:
            return self
        blocks = [0]
        count = math.ceil(self._unread / self._block_size)
        progress = Progress("finding the text that the parent has not seen", count, quiet=True)
        for block in range(count):
            blocks.append(blocks[-1] + len(self._filled(block)))
            progress.update(block + 1)
        return self.changed(stretches=self.stretches, blocks=blocks)

    def after(self, draws: int) -> "PartialEpoch":
        """Return the epoch as it stands once `draws` more of its sequences have been read."""
        key, read = self.shuffles[-1]
        if draws:
            read += self._places(np.array([draws - 1])).item() + 1
        return self.changed(shuffles=[*self.shuffles[:-1], (key, read)])

    def windows(self, draws: Ints) -> tuple[Ints, Ints]:
        """Return the start in the closed stream, and the number of targets, of the sequence at each draw."""
        return self._cut(self._places(draws))

    def windows_with(self, targets: Ints) -> Ints:
        """Return the numbers, in the order of their cuts, of the sequences with these closed-stream places as targets.

        Places and numbers both count on past the ends, as the stream goes round.
        """
        starts, lengths, ends = self._edges
        laps, places = np.divmod(targets, ends[-1])
        extent = np.searchsorted(ends, places, side="right")
        at_first = laps * self.tokens + starts[extent] + places - ends[extent] + lengths[extent]
        laps, passed = np.divmod(at_first - self.offset - 1, self.tokens)
        return laps * windows_in(self.tokens, self.seq_len) + passed // self.seq_len

    def targets_of(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Return where each numbered sequence's targets start and stop in the closed stream."""
        laps, numbers = np.divmod(numbers, windows_in(self.tokens, self.seq_len))
        firsts = numbers * self.seq_len
        first_targets = laps * self.tokens + self.offset + firsts + 1
        stops = first_targets + np.minimum(self.seq_len, self.tokens - firsts)
        return self._kept_before(first_targets), self._kept_before(stops)

    def draws_of(self, numbers: Ints) -> Ints:
        """Return the draw at which each numbered sequence is read, or a negative number if it has been read."""
        places = self._among_unread(numbers)
        if not self.blocks:
            return places
        blocks = places // self._block_size
        for block in set(blocks[places >= 0].tolist()):
            rows = blocks == block
            places[rows] = self.blocks[block] + np.searchsorted(self._recently_filled(block), places[rows])
        return places

    def _among_unread(self, numbers: Ints) -> Ints:
        """Return each sequence's place among those that are unread, or a negative number."""
        size = windows_in(self.tokens, self.seq_len)
        places = np.where(self._are_avoided(numbers % size), -1, numbers % size)
        for key, read in self.shuffles:
            places[places >= 0] = unpermute_all(places[places >= 0], size, key) - read
            size -= read
        return places

    def _are_avoided(self, numbers: Ints) -> NDArray[np.bool_]:
        found = np.zeros(len(numbers), np.bool_)
        if self.avoided:
            firsts = self.offset + numbers * self.seq_len + 1
            lasts = firsts + np.minimum(self.seq_len, self.tokens - numbers * self.seq_len) - 1
            theirs, their_lasts = self.avoided.windows_with(firsts), self.avoided.windows_with(lasts)
            while len(rows := np.flatnonzero(~found & (theirs <= their_lasts))):
                found[rows] = self.avoided._among_unread(theirs[rows]) < 0
                theirs += 1
        return found

    @property
    def _unread(self) -> int:
        return windows_in(self.tokens, self.seq_len) - sum(read for _, read in self.shuffles)

    @property
    def _block_size(self) -> int:
        return max(MIN_BLOCK_SIZE, math.ceil(self._unread / MAX_BLOCKS))

    def _places(self, draws: Ints) -> Ints:
        """Map draws to places among the unread sequences, skipping the empty ones."""
        if not self.blocks:
            return draws
        places = np.empty_like(draws)
        blocks = np.searchsorted(self.blocks, draws, side="right") - 1
        for block in set(blocks.tolist()):
            places[blocks == block] = self._recently_filled(block)[draws[blocks == block] - self.blocks[block]]
        return places

    def _filled(self, block: int) -> Ints:
        places = np.arange(block * self._block_size, min((block + 1) * self._block_size, self._unread))
        return places[self._cut(places)[1] > 0]

    @cached_property
    def _recently_filled(self) -> Callable[[int], Ints]:
        return lru_cache(maxsize=2)(self._filled)

    def _cut(self, places: Ints) -> tuple[Ints, Ints]:
        size = self._unread
        for key, read in reversed(self.shuffles):
            size += read
            places = permute_all(places + read, size, key)
        starts, stops = self.targets_of(places)
        return (starts - 1) % self._edges[2][-1], np.where(self._are_avoided(places), 0, stops - starts)

    def _kept_before(self, places: Ints) -> Ints:
        """Map places in the original stream to places in the closed one. Both may go round more than once."""
        starts, lengths, ends = self._edges
        laps, places = np.divmod(places, self.tokens)
        extent = (np.searchsorted(starts, places, side="right") - 1).clip(0)
        return laps * ends[-1] + ends[extent] - lengths[extent] + (places - starts[extent]).clip(0, lengths[extent])

    @cached_property
    def _edges(self) -> tuple[Ints, Ints, Ints]:
        starts, lengths = np.array([(extent.place, extent.length) for extent in self.extents]).T
        return starts, lengths, lengths.cumsum()


class SourceOrder(BaseModel):
    label: int  # with the seed, decides the source's own epochs
    inherited: list[PartialEpoch] = []  # which are read side by side, and end together
    until: int = 0  # the draw at which they end, and the source's own epochs begin

    @property
    def first(self) -> int:
        return self.until - sum(epoch.left for epoch in self.inherited)

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture([(0, [epoch.left for epoch in self.inherited])])

    def inherited_windows(self, source: int, draws: range) -> list[SequenceRef]:
        epochs, counts = self.mixture.draws(range(draws.start - self.first, draws.stop - self.first)).T
        starts, targets = np.empty((2, len(draws)), np.int64)
        for epoch in set(epochs.tolist()):
            rows = epochs == epoch
            starts[rows], targets[rows] = self.inherited[epoch].windows(counts[rows])
        return [SequenceRef(source, *row) for row in zip(starts.tolist(), targets.tolist(), epochs.tolist())]


class Order(BaseModel):
    """What a fork records of its data order. It is fixed when the fork begins."""

    sources: list[SourceOrder]
    dormant: list[PartialEpoch] = []  # of files that were left out, for a later fork that takes them back
    seen: dict[str, float] = {}  # by file: the share that was trained on in sequences that can no longer be avoided

    @classmethod
    def plain(cls, sources: int) -> "Order":
        """Return the order of a run that is not a fork."""
        return cls(sources=[SourceOrder(label=index) for index in range(sources)])


@dataclass(frozen=True)
class Reading:
    """What decides the sequences of a run's sources."""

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
    """Plan a fork's order: first the unread part of the parent's epochs, mixed with any new files.

    `draws` are the parent's at `step`. `edited` maps a file to the one that had its name in the parent.
    """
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
    """Match each of the fork's sources to the parent's with the same files, seed and sequence length, if any."""
    free = list(range(len(parent.layouts))) if (parent.seed, parent.seq_len) == (fork.seed, fork.seq_len) else []
    twins = []
    for layout in fork.layouts:
        twin = next((index for index in free if parent.layouts[index] == layout), None)
        twins.append(twin)
        if twin is not None:
            free.remove(twin)
    return twins


def _open_epochs(run: Reading, index: int, source: SourceOrder, draws: int) -> list[PartialEpoch]:
    """Return the epochs that a source is in after `draws`.

    An epoch that has just ended still counts, so that new files are read before any is read again.
    """
    if source.inherited and draws <= source.until:
        counts = source.mixture.counts(draws - source.first)
        return [epoch.after(count) for epoch, count in zip(source.inherited, counts)]
    if not (layout := run.layouts[index]):
        return []
    count = windows_in(sum(extent.length for extent in layout), run.seq_len)
    number = max(0, draws - 1) // count
    return [_epoch_over(layout, run, source.label, number, read=draws - number * count)]


def _epoch_over(extents: list[Extent], run: Reading, label: int, number: int, read: int) -> PartialEpoch:
    placed = []
    tokens = 0
    for extent in extents:
        placed.append(extent._replace(place=tokens))
        tokens += extent.length
    offset, key = epoch_keys(run.seed, label, number)
    return PartialEpoch(
        number=number,
        tokens=tokens,
        seq_len=run.seq_len,
        offset=offset % tokens,
        shuffles=[(key, read)],
        extents=placed,
        stretches=_stretches(extents),
    )


def _recut(epoch: PartialEpoch, fork: Reading, label: int) -> PartialEpoch:
    """Cut an epoch's text to another length, and keep the sequences of which it has read nothing."""
    return _epoch_over(epoch.extents, fork, label, 0, read=0).changed(avoided=epoch, stretches=epoch.stretches)


def _reshuffled(epoch: PartialEpoch, key: int) -> PartialEpoch:
    return epoch.changed(shuffles=[*epoch.shuffles, (key, 0)], stretches=epoch.stretches)


def _source_order(
    fork: Reading, label: int, epochs: list[PartialEpoch], fresh: list[Extent], tokens: int
) -> SourceOrder:
    if not epochs:
        return SourceOrder(label=label)
    if fresh:
        epochs = [*epochs, _epoch_over(fresh, fork, label, 0, read=0)]
    until = (max(epoch.number for epoch in epochs) + 1) * windows_in(tokens, fork.seq_len)
    return SourceOrder(label=label, inherited=[epoch.indexed() for epoch in epochs], until=until)


def _stretches(extents: list[Extent]) -> list[tuple[int, int]]:
    """Return the start and length of each run of neighbours."""
    found: list[tuple[int, int]] = []
    for extent in extents:
        if found and sum(found[-1]) == extent.place:
            found[-1] = found[-1][0], found[-1][1] + extent.length
        else:
            found.append((extent.place, extent.length))
    return found


class _Pool:
    """The text of open epochs, by file. The fork's sources claim each token at most once."""

    def __init__(self, epochs: list[PartialEpoch]) -> None:
        self.epochs = epochs
        self.free: dict[str, list[tuple[int, Extent]]] = defaultdict(list)
        for index, epoch in enumerate(epochs):
            for extent in epoch.extents:
                self.free[extent.file].append((index, extent))

    def unseen(self, wanted: Extent) -> float:
        """Return the share of an extent that no epoch has read. A file read another way may overlap anywhere."""
        unseen = 1.0
        for index, held in self.free[wanted.file]:
            overlap = len(held.overlap(wanted)) / wanted.length if held.tokens == wanted.tokens else 1
            unseen *= 1 - self.epochs[index].seen * overlap
        return unseen

    def claim(self, layout: list[Extent], seq_len: int) -> tuple[list[PartialEpoch], list[Extent]]:
        """Return the epochs that the layout goes on with, and the parts of it that are in none."""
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
        """Return whether an epoch can go on at this length. After a full epoch, no sequence of another is unseen."""
        return self.epochs[index].seq_len == seq_len or not self.epochs[index].number

    def rest(self, but: set[str]) -> Iterator[PartialEpoch]:
        """Yield the epochs' unclaimed text, without the files in `but`."""
        extents = defaultdict(list)
        for file, entries in self.free.items():
            if file not in but:
                for index, extent in entries:
                    extents[index].append(extent)
        for index in sorted(extents):
            yield self.epochs[index].changed(extents=sorted(extents[index], key=lambda extent: extent.place))


@dataclass(frozen=True)
class ParentState:
    """The parent at the step of the fork. Each list has an item for each source."""

    reading: Reading
    order: Order
    draws: list[int]
    sizes: list[int]  # the sequences in an epoch
    packed: list[bool]


def continue_with_packing(
    past: ParentState, fork: Reading, packed: list[bool], step: int, edited: dict[str, str]
) -> Continuation:
    """Plan a fork's order where some sources are packed as whole documents. The rest go by `continue_order`.

    A packed source's sequences follow from all of its documents, so it goes on where it was only if it is the same in
    every way. Any other begins a new epoch, and the share of it that has been seen is recorded.
    """
    (were_packed, were_streams), (are_packed, are_streams) = _packed_and_not(past.packed), _packed_and_not(packed)
    matches = find_twins(_only(past.reading, were_packed), _only(fork, are_packed))
    twins = {index: were_packed[twin] for index, twin in zip(are_packed, matches) if twin is not None}
    seen = _seen(past, [index for index in were_packed if index not in twins.values()])
    order = Order(sources=[past.order.sources[index] for index in were_streams], dormant=past.order.dormant, seen=seen)
    draws = [past.draws[index] for index in were_streams]
    streams = continue_order(_only(past.reading, were_streams), order, draws, _only(fork, are_streams), step, edited)
    found = dict(zip(are_streams, zip(streams.order.sources, streams.draws, streams.repeated)))
    found |= {index: (past.order.sources[twin], past.draws[twin], 0.0) for index, twin in twins.items()}
    seen = _seen(past, list(range(len(past.packed))))
    for index, layout in enumerate(fork.layouts):
        if index not in found:
            found[index] = SourceOrder(label=derive_seed("packed fork", step, index)), 0, _share(layout, seen, edited)
    sources, firsts, repeated = (list(column) for column in zip(*(found[index] for index in range(len(packed)))))
    return Continuation(streams.order.model_copy(update={"sources": sources}), firsts, repeated)


def _packed_and_not(packed: list[bool]) -> tuple[list[int], list[int]]:
    return [n for n, each in enumerate(packed) if each], [n for n, each in enumerate(packed) if not each]


def _only(reading: Reading, sources: list[int]) -> Reading:
    draws = [reading.draws[index] for index in sources if reading.draws]
    return replace(reading, layouts=[reading.layouts[index] for index in sources], draws=draws)


def _seen(past: ParentState, sources: list[int]) -> dict[str, float]:
    """Return each file's share that has been seen: what was on record, and what these sources have read."""
    seen = dict(past.order.seen)
    for index in sources:
        unread = 1 - min(1.0, max(0, past.draws[index]) / past.sizes[index])
        for file in {extent.file for extent in past.reading.layouts[index]}:
            seen[file] = 1 - (1 - seen.get(file, 0)) * unread
    return seen


def _share(layout: list[Extent], seen: dict[str, float], edited: dict[str, str]) -> float:
    tokens = sum(seen.get(edited.get(extent.file, extent.file), 0) * extent.length for extent in layout)
    return tokens / sum(extent.length for extent in layout)
