"""Token files, mapped into memory, and the one long stream that a list of them makes."""

import bisect
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostro.errors import RunError


@dataclass(frozen=True)
class Column:
    """An array somewhere in a file."""

    path: Path
    dtype: str
    offset: int
    count: int
    version: str = ""  # tells a replaced file from the one that may still be mapped

    def array(self) -> NDArray[Any]:
        try:
            return np.frombuffer(_mapped(self.path, self.version), self.dtype, self.count, self.offset)
        except (OSError, ValueError) as error:
            raise RunError(f"{self.path} has gone or changed since it was opened ({error}).") from None


@lru_cache(maxsize=128)  # every mapping holds a file descriptor
def _mapped(path: Path, version: str) -> mmap.mmap:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)  # reading ahead would fetch megabytes for each sequence
    return mapping


@dataclass(frozen=True)
class Part:
    """A stretch of one token file, with the table of its documents if it has one."""

    origin: str  # the user's file
    tokens: Column
    span: range
    starts: Column | None = None  # where each document begins
    start_unit: int = 1  # starts are counted in this many to a token
    records: Column | None = None  # each document's record number; by default its place, from 1
    delimiter: int | None = None  # with no table: the token that each document begins with

    @property
    def documents(self) -> int | None:
        return None if self.starts is None else len(self._begun(self.span))

    def beginnings(self, span: range) -> list[int]:
        """The documents' first tokens within `span`."""
        if self.starts is None:
            found = np.flatnonzero(self.tokens.array()[span.start : span.stop] == self.delimiter) + span.start
            return found.tolist()
        begun = self._begun(span)
        return (self.starts.array()[begun.start : begun.stop] // self.start_unit).tolist()

    def record_at(self, place: int) -> int | None:
        if self.starts is None:
            return None
        index = self._begun(range(place + 1)).stop - 1
        return index + 1 if self.records is None else int(self.records.array()[index])

    def _begun(self, span: range) -> range:
        assert self.starts is not None
        if span.start == 0 and span.stop == self.tokens.count:
            return range(self.starts.count)
        starts = self.starts.array()  # bisect, because NumPy would copy a table that is not aligned
        return range(*(bisect.bisect_left(starts, edge * self.start_unit) for edge in (span.start, span.stop)))


class Ring:
    """Parts laid end to end, the last joined to the first."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = [part for part in parts if part.span]
        self._edges = [0, *accumulate(len(part.span) for part in self.parts)]
        self.size = self._edges[-1]

    @property
    def documents(self) -> int | None:
        """None where a file has no table of them."""
        counts = [part.documents for part in self.parts]
        return None if None in counts else sum(filter(None, counts))

    def stretches(self, start: int, length: int) -> Iterator[tuple[Part, range]]:
        while length > 0:
            start %= self.size
            index = bisect.bisect_right(self._edges, start) - 1
            span = self.parts[index].span[start - self._edges[index] :][:length]
            yield self.parts[index], span
            start, length = start + len(span), length - len(span)

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        found = [part.tokens.array()[span.start : span.stop] for part, span in self.stretches(start, length)]
        return np.concatenate(found, dtype=np.int64)

    def beginnings(self, start: int, length: int) -> list[int]:
        """Where documents begin, counted from `start`."""
        places, passed = [], 0
        for part, span in self.stretches(start, length):
            places += [passed + place - span.start for place in part.beginnings(span)]
            passed += len(span)
        return places

    def section(self, start: int, length: int) -> "Ring":
        return Ring([replace(part, span=span) for part, span in self.stretches(start, length)])
