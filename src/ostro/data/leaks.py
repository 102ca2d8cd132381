"""Finds validation text in the training data by its tokens, whatever the names and the forms of the files.

A leak is a document that is also a validation document, or a passage of 127 tokens or more that is in one. Shorter
passages are found by chance. One that recurs all over the training data, such as a licence, is no leak.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ostro.data.order import Ints
from ostro.data.reporter import Reporter
from ostro.data.tokens import TokenStream

BLOCK = 64  # tokens. Each block of the training data is looked up among all such stretches of the validation data.
MAX_RECURRENCES = 8
MAX_INDEXED = 2**24  # tokens of a validation set that passages are looked for in
CHUNK = 2**22  # tokens at a time
_WEIGHTS = np.random.Philox(key=0).random_raw(BLOCK).view(np.int64) | 1  # of a hash, whose sums wrap


@dataclass(frozen=True)
class Leaks:
    spans: list[Ints]  # for each training stream, the [start, stop] of each leak, in rising order and apart
    shares: dict[str, float]  # of each validation set's tokens, that which was found


def find_leaks(train: list[TokenStream], validation: dict[str, TokenStream], reporter: Reporter) -> Leaks:
    found: list[list[Ints]] = [[np.empty((0, 2), np.int64)] for _ in train]
    shares = {}
    advance, done = reporter.task("looking for validation text", len(validation) * len(train)), 0
    for name, stream in validation.items():
        index, places = _Index(stream), [np.empty((0, 2), np.int64)]
        for source, spans in zip(train, found):
            for ours, theirs, lengths in (*index.documents_in(source), *index.passages_in(source)):
                spans.append(np.stack([ours, ours + lengths], 1))
                places.append(np.stack([theirs, theirs + lengths], 1))
            advance(done := done + 1)
        shares[name] = int(np.diff(merged(places)).sum()) / stream.size
    return Leaks(list(map(merged, found)), shares)


def merged(spans: list[Ints]) -> Ints:
    """Join the spans [n, 2] that overlap or touch."""
    joined = np.concatenate(spans)
    starts, stops = np.sort(joined[:, 0]), np.sort(joined[:, 1])
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return np.stack([np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])], 1)


def _chunks(stream: TokenStream) -> Iterator[tuple[int, Ints, Ints]]:
    """Yield whole documents, some at a time: where they begin, their tokens, and their edges among those."""
    edges, first = np.append(stream.document_starts(), stream.size), 0
    while first < len(edges) - 1:
        last = int(np.searchsorted(edges, edges[first] + CHUNK, "right")) - 1
        if last > first:  # a longer document is found by its passages
            start = int(edges[first])
            yield start, stream.read(start, int(edges[last]) - start), edges[first : last + 1] - start
        first = max(last, first + 1)


def _hashes(tokens: Ints, edges: Ints) -> Ints:
    """Hash each document."""
    blocks, places = np.divmod(np.arange(len(tokens)) - edges[:-1].repeat(np.diff(edges)), BLOCK)
    return np.add.reduceat((tokens + 1) * _WEIGHTS[places] * (2 * blocks + 1), edges[:-1])


class _Index:
    """Its searches yield places in the training stream, places in this one, and lengths."""

    def __init__(self, stream: TokenStream) -> None:
        self.stream = stream
        self.documents: dict[int, tuple[int, int]] = {}
        for start, tokens, edges in _chunks(stream):
            for key, first, length in zip(*(each.tolist() for each in (_hashes(tokens, edges), edges, np.diff(edges)))):
                self.documents.setdefault(key, (start + first, length))
        self.keys = np.array(sorted(self.documents), np.int64)
        # Conversations may share a long system prompt, so they are compared only whole.
        self.tokens = _padded(stream, 0, 0 if stream.is_chat else min(stream.size, MAX_INDEXED), -1)
        self.hashes, self.places = np.unique(sliding_window_view(self.tokens, BLOCK) @ _WEIGHTS, return_index=True)

    def documents_in(self, source: TokenStream) -> Iterator[Ints]:
        found = []
        for start, tokens, edges in _chunks(source):
            hashes = _hashes(tokens, edges)
            for number in np.flatnonzero(_look_up(self.keys, hashes)[1]):
                theirs = self.documents[hashes[number]]
                if np.array_equal(self.stream.read(*theirs), tokens[edges[number] : edges[number + 1]]):
                    found.append((start + edges[number], *theirs))
        yield np.array(found, np.int64).reshape(-1, 3).T

    def passages_in(self, source: TokenStream) -> Iterator[Ints]:
        found = [np.empty((4, 0), np.int64)]
        for start in range(0, 0 if source.is_chat else source.size, CHUNK):
            tokens = _padded(source, start, min(start + CHUNK, source.size), -2)
            blocks = tokens[BLOCK : len(tokens) // BLOCK * BLOCK - BLOCK].reshape(-1, BLOCK)
            numbers, is_known = _look_up(self.hashes, blocks @ _WEIGHTS)
            ours, theirs = BLOCK * (np.flatnonzero(is_known) + 1), self.places[numbers[is_known]]
            around = np.arange(-BLOCK, 2 * BLOCK)
            same = tokens[ours[:, None] + around] == self.tokens.take(theirs[:, None] + around, mode="clip")
            before, length = (same[:, way].cumprod(1).sum(1) for way in (np.s_[BLOCK - 1 :: -1], np.s_[BLOCK:]))
            table = np.stack([start + ours - BLOCK - before, theirs - BLOCK - before, before + length, theirs // BLOCK])
            found.append(table[:, length >= BLOCK])
        table = np.concatenate(found, 1)
        yield table[:3, np.bincount(table[3])[table[3]] <= MAX_RECURRENCES]


def _padded(stream: TokenStream, start: int, stop: int, filler: int) -> Ints:
    """Read a stretch with a block more on either side, which past the stream's ends is `filler`."""
    first, last = max(0, start - BLOCK), min(stream.size, stop + BLOCK) if stop else 0
    tokens = stream.read(first, last - first) if stop else np.empty(0, np.int64)
    return np.pad(tokens, (first - start + BLOCK, stop + BLOCK - last), constant_values=filler)


def _look_up(known: Ints, values: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Return each value's place in a sorted array, and whether it is there."""
    places = np.searchsorted(known, values).clip(max=len(known) - 1)
    return places, known[places] == values if len(known) else np.zeros(len(values), np.bool_)
