"""Packs whole documents into sequences.

The plan follows from the documents' lengths alone, so every epoch has as many sequences. Each epoch deals the
documents of one length to that length's slots in a new order, and reads the sequences in a new order.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ostro.data.order import Ints, SequenceRef, Span, epoch_keys, permute_all
from ostro.data.tokens import SECOND, TokenStream

_MAX_TRIED_PAIRS = 64  # for the end of a sequence, before the best so far is taken


class Packing:
    """The plan that packs a stream's documents into sequences of `seq_len` + 1 tokens, the last only a target.

    An item is a document, or a piece of a text that is too long for one sequence. A conversation that is too long is
    left out. Items are numbered by length, and then by their place in the stream.

    A preference pair or a prompt has a sequence to itself. Each side of a pair must fit one, and a prompt leave room.
    """

    def __init__(self, stream: TokenStream, seq_len: int) -> None:
        self.room = seq_len + 1
        starts = stream.document_starts()
        lengths = np.diff(starts, append=stream.size)
        self.documents = len(starts)
        needed = lengths + (stream.records_are == "prompts")
        if stream.records_are == "pairs":
            firsts = np.flatnonzero(stream.mask(0, stream.size, SECOND)) - starts
            needed = np.maximum(firsts, lengths - firsts)
        self.too_long: Ints = starts[needed > self.room]  # where each such document begins
        self.longest = int(needed.max(initial=0))
        if not stream.is_chat:
            starts, lengths = _in_pieces(starts, lengths, seq_len)
            needed = lengths
        usable = np.flatnonzero((needed > 1) & (needed <= self.room))
        order = usable[np.argsort(lengths[usable], kind="stable")]
        self.starts: Ints = starts[order]  # of the items
        self.lengths, counts = np.unique(lengths[order], return_counts=True)
        self.groups: Ints = np.append(0, counts.cumsum())  # the first item of each length, and the end
        # Sequence q has slots[edges[q]:edges[q + 1]]. A slot is numbered as the items are, and takes any of its length.
        alone = np.arange(len(order)), np.arange(len(order) + 1)
        self.slots, self.edges = (
            alone if stream.records_are else _plan(self.lengths.tolist(), counts.tolist(), self.room)
        )
        self.sequences = len(self.edges) - 1
        self.fill = int(self.lengths @ counts) / max(1, self.sequences * self.room)

    def windows(self, seed: int, label: int, source: int, draws: Ints) -> list[SequenceRef]:
        """Return a source's `draws`-th sequences. With the seed, `label` decides its epochs."""
        epochs, places = np.divmod(draws, self.sequences)
        deals, shuffles = np.array([epoch_keys(seed, label, epoch) for epoch in epochs.tolist()], np.int64).T
        return self.sequences_at(source, permute_all(places, self.sequences, shuffles), deals)

    def sequences_at(self, source: int, numbers: Ints, deals: Ints) -> list[SequenceRef]:
        """Fill the plan's numbered sequences, each with the items that its key in `deals` assigns to its slots."""
        counts = self.edges[numbers + 1] - self.edges[numbers]
        slots = np.concatenate([self.slots[self.edges[number] : self.edges[number + 1]] for number in numbers])
        group = np.searchsorted(self.groups, slots, side="right") - 1
        first = self.groups[group]
        lengths = self.lengths[group]
        items = first + permute_all(slots - first, self.groups[group + 1] - first, deals.repeat(counts) ^ lengths)
        spans = list(map(Span, self.starts[items].tolist(), lengths.tolist()))
        rows = (tuple(spans[start:stop]) for start, stop in pairwise([0, *counts.cumsum().tolist()]))
        return [SequenceRef(source, row[0].start, sum(span.length for span in row) - 1, None, row) for row in rows]


def _in_pieces(starts: Ints, lengths: Ints, seq_len: int) -> tuple[Ints, Ints]:
    """Cut long documents into pieces. Each begins with the last token of the one before, so no target is lost."""
    counts = -(-(lengths - 1) // seq_len)
    passed = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * seq_len
    return starts.repeat(counts) + passed, np.minimum(seq_len + 1, lengths.repeat(counts) - passed)


def _plan(lengths: list[int], counts: list[int], room: int) -> tuple[Ints, Ints]:
    """Return the slots of all sequences, end to end, and the edges between the sequences."""
    unused = dict(zip(lengths, np.cumsum([0, *counts]).tolist()))  # the first such slot of each length
    slots = [np.empty(0, np.int64)]
    sizes = [np.zeros(1, np.int64)]
    for pattern, repeats in _patterns(dict(zip(lengths, counts)), room):
        firsts: list[int] = []
        for length, count in pattern.items():
            firsts += range(unused[length], unused[length] + count * repeats, repeats)
            unused[length] += count * repeats
        slots.append(np.add.outer(np.arange(repeats), firsts).ravel())
        sizes.append(np.full(repeats, len(firsts)))
    return np.concatenate(slots), np.concatenate(sizes).cumsum()


def _patterns(left: dict[int, int], room: int) -> Iterator[tuple[Counter[int], int]]:
    """Yield packing patterns: how many items of each length a sequence takes, and how many sequences do so.

    Working on the histogram, the time grows with the distinct lengths and not with the documents.
    """
    available = sorted(left)

    def take(length: int, count: int) -> None:
        left[length] -= count
        if count and not left[length]:
            del available[bisect_left(available, length)]

    while available:
        pattern: Counter[int] = Counter()
        free = room
        chosen = [(available[-1], 1)]
        while chosen:
            for length, count in chosen:
                take(length, count)
                pattern[length] += count
                free -= length * count
            chosen = _next_items(available, left, free)
        more = min(left[length] // count for length, count in pattern.items())
        for length, count in pattern.items():
            take(length, count * more)
        yield pattern, 1 + more


def _next_items(available: list[int], left: dict[int, int], free: int) -> list[tuple[int, int]]:
    """Choose (length, count) pairs: the longest that fits, or near the end the one or two that leave least room."""
    fitting = bisect_right(available, free)
    if not fitting:
        return []
    longest = available[fitting - 1]
    if free > 2 * longest:
        return [(longest, min(left[longest], (free - 1) // longest - 1))]
    best = [(longest, 1)]
    filled = longest
    top = bisect_right(available, free - available[0])
    for first in reversed(available[max(0, top - _MAX_TRIED_PAIRS) : top]):
        if filled == free:
            break
        second = available[bisect_right(available, free - first) - 1]
        if first + second > filled and (first != second or left[first] > 1):
            best = [(first, 1), (second, 1)]
            filled = first + second
    return best
