"""Reads a token file from end to end, a chunk at a time, and finds texts in it."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.data.integrity import BLOCK, ChecksummedFile
from ostro.data.order import Ints, ranges
from ostro.data.search.patterns import FEW, Patterns
from ostro.data.search.sieve import Sieve
from ostro.data.search.spelling import Spelling, has_symbol
from ostro.data.tokens import Column, FileSpan

CHUNK = 2**19  # tokens
MAX_HITS = 2**16  # that are gathered before they are handed on


class Hits(NamedTuple):
    """Occurrences of texts, each with the tokens that hold any of its bytes."""

    texts: Ints
    starts: Ints
    stops: Ints
    records: Ints  # 0 where the file has no table of its documents


class Scanner:
    def __init__(self, texts: list[str], spelling: Spelling) -> None:
        readings = list(map(spelling.patterns, texts))
        numbered = [(number, pattern) for number, each in enumerate(readings) for pattern in each]
        patterns = [pattern for _, pattern in numbered]
        self.spelling = spelling
        self.unspelled = [number for number, each in enumerate(readings) if not each]
        self.with_unknown = {number for number, each in enumerate(readings) if each and has_symbol(each[0])}
        self._texts = np.array([number for number, _ in numbered], np.int64)
        self._lengths = np.array(list(map(len, patterns)), np.int64)
        self._reach = int(self._lengths.max(initial=1))  # in tokens, of which each has at least one byte
        self._patterns = Patterns(patterns)
        self._sieves = [Sieve(pattern, spelling) for pattern in patterns] if len(patterns) <= FEW else []

    def scan(self, part: FileSpan, advance: Callable[[int], None]) -> Iterator[Hits]:
        """All of the part's token file, in order. `advance` is told of the tokens that are passed."""
        count = part.tokens.count
        size = max(CHUNK, 4 * self._reach)
        found: list[Ints] = []
        gathered = 0
        for first in range(0, count, size):
            hits = self._find(_read_through(part.tokens, first, min(count, first + size + self._reach)))
            if len(hits := hits[hits[:, 0] < size]):
                hits[:, :2] += first
                found.append(_with_records(part, np.unique(hits, axis=0)))
                gathered += len(found[-1])
            advance(min(size, count - first))
            if gathered and (gathered >= MAX_HITS or first + size >= count):
                starts, stops, texts, records = np.concatenate(found).T
                yield Hits(texts, starts, stops, records)
                found = []
                gathered = 0

    def _find(self, tokens: NDArray[Any]) -> Ints:
        """[occurrences, 3]: the start, the stop and the text."""
        places = self._worth_spelling(tokens)
        if places is not None and not len(places):
            return np.empty((0, 3), np.int64)
        content, edges = self.spelling.spell(tokens if places is None else tokens[places])
        numbers, offsets = self._patterns.find(content)
        firsts = np.searchsorted(edges, offsets, "right") - 1
        lasts = np.searchsorted(edges, offsets + self._lengths[numbers]) - 1
        if places is None:
            return np.stack([firsts, lasts + 1, self._texts[numbers]], 1)
        unbroken = places[lasts] - places[firsts] == lasts - firsts
        return np.stack([places[firsts], places[lasts] + 1, self._texts[numbers]], 1)[unbroken]

    def _worth_spelling(self, tokens: NDArray[Any]) -> Ints | None:
        """The places of the tokens that may be part of a text. None stands for all."""
        if not self._sieves:
            return None
        found = np.sort(np.concatenate([sieve.candidates(tokens) for sieve in self._sieves]))
        if not len(found):
            return found
        stops = (found + self._reach).clip(max=len(tokens))
        return ranges(np.maximum(found - self._reach + 1, np.append(0, stops[:-1])), stops)[1]


def _with_records(part: FileSpan, hits: Ints) -> Ints:
    """Less those that span two documents, which a file with a table of them need not part by any token."""
    if part.starts is None:
        return np.pad(hits, ((0, 0), (0, 1)))
    starts, stops = hits[:, :2].T * part.start_unit
    before, edges = part.starts.between(int(starts[0]), int(stops.max()))
    begun = before + np.searchsorted(edges, starts, "right")
    records = part.records.read(int(begun[0]) - 1, int(begun[-1]))[begun - begun[0]] if part.records else begun
    return np.column_stack([hits, records])[begun == before + np.searchsorted(edges, stops)]


def _read_through(column: Column, start: int, stop: int) -> NDArray[Any]:
    """`column.read`, but not through its map, which does not read ahead and would keep every page in this process."""
    width = np.dtype(column.dtype).itemsize
    low, high = column.offset + start * width, column.offset + stop * width
    blocks = range(low // BLOCK, -(-high // BLOCK))
    column.read(0, 0)  # which notices a file that has been replaced or written to
    with suppress(OSError, ValueError), column.path.open("rb", buffering=0) as file:
        file.seek(blocks.start * BLOCK)
        content = memoryview(file.read(len(blocks) * BLOCK))
        if not isinstance(column.checked, ChecksummedFile) or _is_sound(column.checked, blocks, content):
            return np.frombuffer(content, column.dtype, stop - start, low % BLOCK)
    return column.read(start, stop)  # which builds a damaged shard again, or says what is wrong


def _is_sound(file: ChecksummedFile, blocks: range, content: memoryview) -> bool:
    expected = np.fromfile(file.checksums, "<u4", len(blocks), offset=4 * blocks.start).tolist()
    return expected == [zlib.crc32(content[at : at + BLOCK], file.seed) for at in range(0, len(content), BLOCK)]
