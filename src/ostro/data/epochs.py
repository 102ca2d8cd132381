"""An epoch that a run left unfinished, and the windows of it that a fork has still to read.

It keeps the cuts and the order that it began with, and names its text by the files' contents, so it does not matter
where a fork lists them. Every map from a draw to a token is a Feistel network or is monotone, and can be inverted.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ostro.data.corpus import Tokenized
from ostro.data.order import Ints, permute_all, unpermute_all, windows_in
from ostro.progress import Progress

MAX_BLOCKS = 1024
MIN_BLOCK_SIZE = 4096


class Extent(NamedTuple):
    """A stretch of one file's tokens, and where it lies in a stream."""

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
    """The files of a source's stream, in order."""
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


class OpenEpoch(BaseModel):
    """The files that a fork keeps are read as one stream, closed over the gaps that the others leave."""

    number: int  # the epochs before it
    tokens: int  # in the stream that it began on
    seq_len: int
    offset: int  # of its first cut
    shuffles: list[tuple[int, int]]  # a key, and the windows read under it; each shuffles what the last left
    extents: list[Extent]  # the text that is still its own, in the order of that stream
    stretches: list[tuple[int, int]] = []  # the start and length of that text in the fork's stream
    blocks: list[int] = []  # with gaps: the windows that hold any text, before each block of unread ones and in all
    avoided: "OpenEpoch | None" = None  # of another length, over that stream. A window with text it has read is empty.

    @property
    def seen(self) -> float:
        """The share of its text that has been trained on."""
        passed = 1.0 if self.number else 1 - self._unread / windows_in(self.tokens, self.seq_len)
        if not self.avoided:
            return passed
        touched = 1 + (self.seq_len - 1) / self.avoided.seq_len  # of its windows, by one of these
        return self.avoided.seen + passed * (1 - self.avoided.seen) ** touched

    @property
    def left(self) -> int:
        """The windows that are still to be read."""
        return self.blocks[-1] if self.blocks else self._unread

    def changed(self, **values: object) -> "OpenEpoch":
        """Unlike `model_copy`, this leaves what is cached behind."""
        kept = {
            name: getattr(self, name)
            for name in ("number", "tokens", "seq_len", "offset", "shuffles", "extents", "avoided")
        }
        return OpenEpoch.model_validate(kept | values)

    def indexed(self) -> "OpenEpoch":
        """Ready to be read. With gaps, that takes one pass over the unread windows, to count the empty ones."""
        if sum(extent.length for extent in self.extents) == self.tokens and not self.avoided:
            return self
        blocks = [0]
        count = math.ceil(self._unread / self._block_size)
        progress = Progress("finding the text that the parent has not seen", count, quiet=True)
        for block in range(count):
            blocks.append(blocks[-1] + len(self._filled(block)))
            progress.update(block + 1)
        return self.changed(stretches=self.stretches, blocks=blocks)

    def after(self, draws: int) -> "OpenEpoch":
        """As it stands when `draws` more of its windows have been read."""
        key, read = self.shuffles[-1]
        if draws:
            read += self._places(np.array([draws - 1])).item() + 1
        return self.changed(shuffles=[*self.shuffles[:-1], (key, read)])

    def windows(self, draws: Ints) -> tuple[Ints, Ints]:
        """Their starts in the closed stream, and their targets."""
        return self._cut(self._places(draws))

    def windows_with(self, targets: Ints) -> Ints:
        """The numbers of the windows, in the order of their cuts, with these places of the closed stream as targets.

        Places and numbers both count on past the ends, as the stream goes round.
        """
        starts, lengths, ends = self._edges
        laps, places = np.divmod(targets, ends[-1])
        extent = np.searchsorted(ends, places, side="right")
        at_first = laps * self.tokens + starts[extent] + places - ends[extent] + lengths[extent]
        laps, passed = np.divmod(at_first - self.offset - 1, self.tokens)
        return laps * windows_in(self.tokens, self.seq_len) + passed // self.seq_len

    def targets_of(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Where each such window's targets start and stop in the closed stream."""
        laps, numbers = np.divmod(numbers, windows_in(self.tokens, self.seq_len))
        firsts = numbers * self.seq_len
        first_targets = laps * self.tokens + self.offset + firsts + 1
        stops = first_targets + np.minimum(self.seq_len, self.tokens - firsts)
        return self._kept_before(first_targets), self._kept_before(stops)

    def draws_of(self, numbers: Ints) -> Ints:
        """At which each such window is read. Negative for those that have been read already."""
        places = self._among_unread(numbers)
        if not self.blocks:
            return places
        blocks = places // self._block_size
        for block in set(blocks[places >= 0].tolist()):
            rows = blocks == block
            places[rows] = self.blocks[block] + np.searchsorted(self._recently_filled(block), places[rows])
        return places

    def _among_unread(self, numbers: Ints) -> Ints:
        """Return each window's place among those that are unread, or a negative number."""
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
        """Among the unread windows, of which the empty ones are passed over."""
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
        """From places in the first stream to places in the closed one. Both may go round more than once."""
        starts, lengths, ends = self._edges
        laps, places = np.divmod(places, self.tokens)
        extent = (np.searchsorted(starts, places, side="right") - 1).clip(0)
        return laps * ends[-1] + ends[extent] - lengths[extent] + (places - starts[extent]).clip(0, lengths[extent])

    @cached_property
    def _edges(self) -> tuple[Ints, Ints, Ints]:
        starts, lengths = np.array([(extent.place, extent.length) for extent in self.extents]).T
        return starts, lengths, lengths.cumsum()
