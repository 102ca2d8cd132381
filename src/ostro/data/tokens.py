"""Token files, memory-mapped, and the one long stream that a list of them makes.

Every read is checked: by block checksums for the cache's files, and by size and date for other tools'.
"""

import bisect
import ctypes
import errno
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostro.errors import RunError
from ostro.files import replacing

TARGET, SECOND = 1, 2  # bits of a mask. The second marks where the rejected side of a pair begins.
MAX_MAPS = 2**15  # half of Linux's usual vm.max_map_count

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value

BLOCK = 2**12  # a page, so that checking reads nothing more from the disk
_CHECKSUM = struct.Struct("<I")

_SCAN_CHUNK = 2**24  # tokens at a time, where a file has no table of its documents


@dataclass(frozen=True)
class Column:
    """An array somewhere in a file. Any number of threads may read it."""

    path: Path
    dtype: str
    offset: int
    count: int
    version: str = ""  # tells a replaced file from the one that may still be mapped
    checked: "ChecksummedFile | WatchedFile | None" = field(default=None, compare=False)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Read a range of values, checked for damage."""
        if self.checked is None:
            return self.array()[start:stop]
        width = np.dtype(self.dtype).itemsize
        try:
            content = self.checked.read(self.offset + start * width, self.offset + stop * width)
        except OSError as error:
            raise self._gone(error) from None
        return np.frombuffer(content, self.dtype)

    def array(self) -> NDArray[Any]:
        """Return all the values, with no block checked. What is trained on or shown comes from `read`."""
        try:
            content = self.checked.unchecked() if self.checked else mapped(self.path, self.version)
            return np.frombuffer(content, self.dtype, self.count, self.offset)
        except (OSError, ValueError) as error:
            raise self._gone(error) from None

    def between(self, low: int, high: int) -> tuple[int, list[int]]:
        """Search a sorted column. Return the place of the first value in [low, high), and all those values.

        The search reads unchecked values. Its answer is right if the checked values around it agree.
        """
        for _ in range(3):
            values = self.array()  # bisect, because NumPy would copy a table that is not aligned
            first = bisect.bisect_left(values, low)
            last = bisect.bisect_left(values, high, first)
            start = max(first - 1, 0)
            stop = min(last + 1, self.count)
            around = self.read(start, stop).tolist()
            if (bisect.bisect_left(around, low), bisect.bisect_left(around, high)) == (first - start, last - start):
                return first, around[first - start : last - start]
        raise RunError(f"{self.path} is damaged: its documents are out of order. Write it again.")

    def _gone(self, error: Exception) -> RunError:
        return RunError(f"{self.path} has gone or changed since it was opened ({error}).")


@dataclass(frozen=True)
class FileSpan:
    """A span of one token file, with the table of its documents if it has one."""

    origin: str  # the user's file
    tokens: Column
    span: range
    starts: Column | None = None  # where each document begins
    start_unit: int = 1  # starts are counted in this many to a token
    records: Column | None = None  # each document's record number; by default its place, from 1
    delimiter: int | None = None  # with no table: the token that each document begins with
    delimiter_ends: bool = False  # or that each ends with
    mask: Column | None = None  # of conversations: `TARGET` and `SECOND` for each token
    records_are: str | None = None  # "pairs" or "prompts", if a sequence holds one

    @property
    def documents(self) -> int | None:
        if self.starts is None:
            return None
        if len(self.span) == self.tokens.count:
            return self.starts.count
        return self._begun_before(self.span.stop) - self._begun_before(self.span.start)

    def beginnings(self, span: range) -> list[int]:
        """Return where documents begin within `span`."""
        if self.starts is None:
            shift = 1 if self.delimiter_ends else 0
            start = max(span.start - shift, 0)
            found = np.flatnonzero(self.tokens.read(start, span.stop - shift) == self.delimiter) + start + shift
            return ([0] if span.start < shift else []) + found.tolist()
        _, starts = self.starts.between(span.start * self.start_unit, span.stop * self.start_unit)
        return [start // self.start_unit for start in starts]

    def all_beginnings(self) -> NDArray[np.int64]:
        """Return `beginnings` of the whole span, without a Python object for each."""
        if self.starts is None:
            chunks = (self.span[first : first + _SCAN_CHUNK] for first in range(0, len(self.span), _SCAN_CHUNK))
            return np.concatenate([np.array(self.beginnings(chunk), np.int64) for chunk in chunks])
        table = self.starts.read(self._begun_before(self.span.start), self._begun_before(self.span.stop))
        return table.astype(np.int64) // self.start_unit

    def record_at(self, place: int) -> int | None:
        if self.starts is None:
            return None
        begun = self._begun_before(place + 1)
        return begun if self.records is None else int(self.records.read(begun - 1, begun)[0])

    def _begun_before(self, place: int) -> int:
        assert self.starts is not None
        return self.starts.between(place * self.start_unit, place * self.start_unit)[0]


class TokenStream:
    """File spans laid end to end as one circular stream of tokens."""

    def __init__(self, parts: list[FileSpan]) -> None:
        self.parts = [part for part in parts if part.span]
        self._edges = [0, *accumulate(len(part.span) for part in self.parts)]
        self.size = self._edges[-1]

    @property
    def documents(self) -> int | None:
        """The number of documents, or None if a file has no table of them."""
        counts = [part.documents for part in self.parts]
        return None if None in counts else sum(filter(None, counts))

    @property
    def is_chat(self) -> bool:
        return bool(self.parts) and self.parts[0].mask is not None

    @property
    def records_are(self) -> str | None:
        return self.parts[0].records_are if self.parts else None

    def stretches(self, start: int, length: int) -> Iterator[tuple[FileSpan, range]]:
        while length > 0:
            start %= self.size
            index = bisect.bisect_right(self._edges, start) - 1
            span = self.parts[index].span[start - self._edges[index] :][:length]
            yield self.parts[index], span
            start = start + len(span)
            length = length - len(span)

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        found = [part.tokens.read(span.start, span.stop) for part, span in self.stretches(start, length)]
        return np.concatenate(found, dtype=np.int64)

    def mask(self, start: int, length: int, bit: int = TARGET) -> NDArray[np.bool_]:
        """Return whether each token is a target, or has another bit, in a stream of conversations."""
        found = [part.mask.read(span.start, span.stop) for part, span in self.stretches(start, length) if part.mask]
        return np.concatenate(found) & bit != 0

    def document_starts(self) -> NDArray[np.int64]:
        """Return every document's start, in rising order.

        A part that begins within a document counts as beginning one.
        """
        found = [part.all_beginnings() + (edge - part.span.start) for part, edge in zip(self.parts, self._edges)]
        starts = np.sort(np.concatenate([np.array(self._edges, np.int64), *found]), kind="stable")
        return starts[:-1][np.diff(starts) > 0]

    def beginnings(self, start: int, length: int) -> list[int]:
        """Return where documents begin, counted from `start`."""
        places = []
        passed = 0
        for part, span in self.stretches(start, length):
            places += [passed + place - span.start for place in part.beginnings(span)]
            passed += len(span)
        return places

    def section(self, start: int, length: int) -> "TokenStream":
        return TokenStream([replace(part, span=span) for part, span in self.stretches(start, length)])


def write_checksums(shard: Path, target: Path, seed: int) -> None:
    """Write a little-endian CRC-32 for each block. The seed ties them to one shard, so that no other passes for it."""
    with replacing(target, durable=False) as scratch, scratch.open("wb") as out, shard.open("rb", 2**20) as file:
        while block := file.read(BLOCK):
            out.write(_CHECKSUM.pack(zlib.crc32(block, seed)))


@dataclass(frozen=True)
class ChecksummedFile:
    """A shard of the cache. Every read checks the blocks that it touches, and a shard that fails is built again."""

    path: Path
    size: int
    version: str
    checksums: Path
    seed: int
    rebuild: Callable[[Callable[[], bool]], None]  # given a test of whether it is still needed

    def read(self, start: int, stop: int) -> bytes:
        if (found := self._verified(start, stop)) is not None:
            return found

        def is_damaged() -> bool:
            forget_maps()  # another process or thread may have replaced the file
            return self._verified(start, stop) is None

        if is_damaged():
            self.rebuild(is_damaged)
            forget_maps()
        for _ in range(2):
            if (found := self._verified(start, stop)) is not None:
                return found
            forget_maps()  # another thread may have been mapping the old file just then
        raise RunError(f"{self.path} fails its checksum even after it was built again. Check the disk.")

    def unchecked(self) -> memoryview:
        self.read(0, 0)  # which rebuilds a shard that is missing or cut off
        return mapped(self.path, self.version)

    def _verified(self, start: int, stop: int) -> bytes | None:
        first, last = start // BLOCK, -(-stop // BLOCK)
        with suppress(FileNotFoundError, struct.error):
            content = mapped(self.path, self.version)
            if len(content) != self.size:
                return None
            expected = struct.unpack_from(f"<{last - first}I", mapped(self.checksums, self.version), 4 * first)
            blocks = bytes(content[first * BLOCK : last * BLOCK])  # a copy: what is checked is what is returned
            for place, checksum in zip(range(0, len(blocks), BLOCK), expected):
                if zlib.crc32(blocks[place : place + BLOCK], self.seed) != checksum:
                    return None
            return blocks[start - first * BLOCK : stop - first * BLOCK]
        return None


class WatchedFile:
    """A file that is mapped where it lies. It has no checksums, so nobody may write to it while it is open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = file_version(path)
        self._opened = self._size_and_date()

    def _size_and_date(self) -> tuple[int, int]:
        """Return the size and mtime, and not the inode, which a mounted bucket may number anew."""
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self.unchecked()[start:stop])

    def unchecked(self) -> memoryview:
        if self._size_and_date() != self._opened:
            raise RunError(
                f"{self.path} has been written to since it was opened. Launch the run again: "
                "it checks the file's whole content, and goes on if that is the same."
            )
        return mapped(self.path, self.version)


def file_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


@lru_cache(maxsize=MAX_MAPS)
def mapped(path: Path, version: str) -> memoryview:
    """Memory-map a file, read-only. `version` tells a replaced file from the one that may still be mapped.

    The map holds no file descriptor, so thousands of shards can stay mapped. Before Python 3.13, each `mmap.mmap` keeps
    one open, and a process often may have only 1,024.
    """
    try:
        return _map(path)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
    forget_maps()  # the process is out of maps or of address space
    return _map(path)


def forget_maps() -> None:
    """Drop the cached maps. Each is unmapped once no array uses it, so other threads may go on reading."""
    mapped.cache_clear()


def _map(path: Path) -> memoryview:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return memoryview(b"")
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    _libc.madvise(address, size, mmap.MADV_RANDOM)  # reading ahead would fetch megabytes for each sequence
    memory = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit, when a prefetch thread may still be reading.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()
