"""Checks on token files as they are read: block checksums for the cache's, and the date for other tools'."""

import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ostro.data.mapping import forget_maps, mapped
from ostro.errors import RunError
from ostro.files import replacing

BLOCK = 2**12  # a page, so that checking reads nothing more from the disk
_CHECKSUM = struct.Struct("<I")


class CheckedFile(Protocol):
    def read(self, start: int, stop: int) -> bytes:
        """Bytes that are known to be right."""

    def unchecked(self) -> memoryview: ...


def write_checksums(shard: Path, target: Path, seed: int) -> None:
    """A little-endian CRC-32 for each block. The seed ties them to one shard, so that no other passes for it."""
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
        """Not the inode, which a mounted bucket may number anew."""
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
