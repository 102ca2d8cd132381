"""Finds validation text in the training data by its tokens, whatever the names and the forms of the files.

A leak is a document, of either side, all of whose lines the other side has. It is also a shared passage of 127 tokens
or more, unless that is boilerplate. Shorter passages are found by chance. Conversations are compared only whole, since
they may share a long system prompt.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ostro.data.order import Ints
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import TokenStream
from ostro.progress import Progress

BLOCK = 64  # tokens. Each block of the training data is looked up among all such spans of the validation data.
MAX_RECURRENCES = 8  # of a passage, beyond which it is boilerplate, unless it is most of its validation document
MIN_LINE = 8  # tokens, for a line to be a leak by itself, within a training document
MAX_INDEXED = 2**24  # tokens of a validation set that passages are looked for in
CHUNK = 2**22  # tokens at a time
_WEIGHTS = np.random.Philox(key=0).random_raw(BLOCK).view(np.int64) | 1  # of a hash, whose sums wrap
_WORD, _SIGN, _BREAK, _SIGN_AND_BREAK = range(4)  # kinds of token


@dataclass(frozen=True)
class Leaks:
    spans: list[Ints]  # for each training stream, the [start, stop] of each leak, in rising order and apart
    shares: dict[str, float]  # of each validation set's tokens, that which was found


def find_leaks(train: list[TokenStream], validation: dict[str, TokenStream], tokenizer: Tokenizer) -> Leaks:
    found: list[list[Ints]] = [[np.empty((0, 2), np.int64)] for _ in train]
    shares = {}
    kinds = _kinds_of_token(tokenizer) if validation else np.empty(0, np.int8)
    progress = Progress("looking for validation text", len(validation) * len(train), quiet=True)
    done = 0
    for name, stream in validation.items():
        index, places = _Index(stream, kinds), []
        for source, spans in zip(train, found):
            for ours, theirs in (index.lines_in(source), index.passages_in(source)):
                spans.append(ours)
                places.append(theirs)
            progress.update(done := done + 1)
        shares[name] = length_of(merged(places)) / stream.size
    return Leaks(list(map(merged, found)), shares)


def merged(spans: list[Ints]) -> Ints:
    """Join the spans [n, 2] that overlap or touch."""
    joined = np.concatenate(spans)
    starts, stops = np.sort(joined[:, 0]), np.sort(joined[:, 1])
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return np.stack([np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])], 1)


def length_of(spans: Ints) -> int:
    return int(np.diff(spans).sum())


def _kinds_of_token(tokenizer: Tokenizer) -> NDArray[np.int8]:
    def kind(text: str) -> int:
        if "\n" in text:
            return _SIGN_AND_BREAK if text.strip() else _BREAK
        return _SIGN if text.isascii() and text and not any(map(str.isalnum, text)) else _WORD

    texts = tokenizer.backend.decode_batch([[token] for token in range(tokenizer.size)], skip_special_tokens=False)
    kinds = np.array(list(map(kind, texts)), np.int8)
    kinds[[tokenizer.eos_id, *tokenizer.prefix]] = _BREAK
    return kinds


class _Lines(NamedTuple):
    hashes: Ints
    spans: Ints  # with the breaks that follow
    documents: Ints


def _lines(stream: TokenStream, kinds: NDArray[np.int8], start: int, stop: int, firsts: Ints) -> _Lines:
    """Hash the lines of a span, in which documents begin at `firsts`. A conversation counts as one line.

    Some tokenizers have one token for a line's last sign and its break, so that sign is left out of the hash.
    """
    tokens = stream.read(start, stop - start)
    kind = np.zeros(len(tokens), np.int8) if stream.is_chat else kinds.take(tokens, mode="clip")
    is_text = kind < _BREAK
    begins = is_text & np.append(True, ~is_text[:-1])
    begins[firsts - start] |= is_text[firsts - start]
    places = np.flatnonzero(begins)
    if not len(places):
        return _Lines(places, places.reshape(0, 2), places)
    documents = np.searchsorted(firsts - start, places, "right")
    edges = np.concatenate([[0], firsts - start, [len(tokens)]])
    opens, closes = np.diff(documents, prepend=-1) > 0, np.diff(documents, append=len(edges)) > 0
    spans = [np.where(opens, edges[documents], places), np.where(closes, edges[documents + 1], np.roll(places, -1))]
    counts = is_text & ~((kind == _SIGN) & (np.append(kind[1:], _BREAK) == _BREAK))
    blocks, within = np.divmod(np.arange(len(tokens)) - places[np.cumsum(begins) - 1], BLOCK)
    hashes = np.add.reduceat((tokens + 1) * counts * _WEIGHTS[within] * (2 * blocks + 1), places)
    return _Lines(hashes, start + np.stack(spans, 1), start + edges[documents])


def _chunks(stream: TokenStream) -> list[tuple[int, int, Ints]]:
    """Cut a stream between documents, where it can be. Return each start and stop, and the documents' starts within."""
    firsts, chunks, start = np.append(stream.document_starts(), stream.size), [], 0
    while start < stream.size:
        low, high = np.searchsorted(firsts, [start, start + CHUNK + 1])
        stop = int(firsts[high - 1]) if firsts[high - 1] > start else start + CHUNK
        chunks.append((start, stop, firsts[low:high][firsts[low:high] < stop]))
        start = stop
    return chunks


def _all_of_a_document(documents: Ints, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return ~np.isin(documents, documents[~flags])


class _Index:
    """A searchable validation set. Its searches return spans of the training stream, and spans of this one."""

    def __init__(self, stream: TokenStream, kinds: NDArray[np.int8]) -> None:
        self.stream = stream
        self.kinds = kinds
        self.lines = _Lines(*map(np.concatenate, zip(*(_lines(stream, kinds, *each) for each in _chunks(stream)))))
        self.known = np.unique(self.lines.hashes)

    def lines_in(self, source: TokenStream) -> tuple[Ints, Ints]:
        hashes, spans, are_whole = [], [], []
        for chunk in _chunks(source):
            lines = _lines(source, self.kinds, *chunk)
            is_known = _look_up(self.known, lines.hashes)[1]
            is_whole = _all_of_a_document(lines.documents, is_known)
            counts = is_whole | (is_known & (np.diff(lines.spans)[:, 0] > MIN_LINE))
            hashes.append(lines.hashes[counts])
            spans.append(lines.spans[counts])
            are_whole.append(is_whole[counts])
        found, own = np.concatenate(hashes), self.lines
        is_short = np.diff(own.spans)[:, 0] <= MIN_LINE
        is_covered = _all_of_a_document(own.documents, is_short | np.isin(own.hashes, found))
        leaks = np.concatenate(are_whole) | np.isin(found, own.hashes[is_covered])
        return np.concatenate(spans)[leaks], own.spans[np.isin(own.hashes, found[leaks])]

    @cached_property
    def _blocks(self) -> tuple[Ints, Ints, Ints]:
        """The tokens, the sorted hashes of all spans of a block's length, and where each first begins."""
        tokens = _padded(self.stream, 0, min(self.stream.size, MAX_INDEXED), -1)
        return tokens, *np.unique(sliding_window_view(tokens, BLOCK) @ _WEIGHTS, return_index=True)

    def passages_in(self, source: TokenStream) -> tuple[Ints, Ints]:
        found = [np.empty((4, 0), np.int64)]
        for start in range(0, 0 if source.is_chat or self.stream.is_chat else source.size, CHUNK):
            own, hashes, places = self._blocks
            tokens = _padded(source, start, min(start + CHUNK, source.size), -2)
            blocks = tokens[BLOCK : len(tokens) // BLOCK * BLOCK - BLOCK].reshape(-1, BLOCK)
            numbers, is_known = _look_up(hashes, blocks @ _WEIGHTS)
            ours, theirs = BLOCK * (np.flatnonzero(is_known) + 1), places[numbers[is_known]]
            around = np.arange(-BLOCK, 2 * BLOCK)
            same = tokens[ours[:, None] + around] == own.take(theirs[:, None] + around, mode="clip")
            before, length = (same[:, way].cumprod(1).sum(1) for way in (np.s_[BLOCK - 1 :: -1], np.s_[BLOCK:]))
            table = np.stack([start + ours - BLOCK - before, theirs - BLOCK - before, before + length, theirs - BLOCK])
            found.append(table[:, length >= BLOCK])
        ours, theirs, lengths, places = np.concatenate(found, 1)
        spans = [np.stack([first, first + lengths], 1) for first in (ours, theirs)]
        leaks = (np.bincount(places // BLOCK)[places // BLOCK] <= MAX_RECURRENCES) | self._is_covered(spans[1], places)
        return spans[0][leaks], spans[1][leaks]

    def _is_covered(self, spans: Ints, places: Ints) -> NDArray[np.bool_]:
        """Tell for each place whether the spans cover nine tenths of its document."""
        edges, joined = np.append(self.stream.document_starts(), self.stream.size), merged([spans])
        totals = np.cumsum(np.append(0, np.diff(joined)))
        before = np.interp(edges, joined.ravel(), totals.repeat(2)[1:-1]) if len(joined) else 0 * edges
        return (np.diff(before) >= 0.9 * np.diff(edges))[np.searchsorted(edges, places, "right") - 1]


def _padded(stream: TokenStream, start: int, stop: int, filler: int) -> Ints:
    """Read a span with a block more on either side, which past the stream's ends is `filler`."""
    first, last = max(0, start - BLOCK), min(stream.size, stop + BLOCK)
    return np.pad(
        stream.read(first, last - first), (first - start + BLOCK, stop + BLOCK - last), constant_values=filler
    )


def _look_up(known: Ints, values: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Return each value's place in a sorted array, and whether it is there."""
    places = np.searchsorted(known, values).clip(max=len(known) - 1)
    return places, known[places] == values if len(known) else np.zeros(len(values), np.bool_)
