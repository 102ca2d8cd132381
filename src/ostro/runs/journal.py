"""A JSON Lines file that is appended to, and cut back when a run goes back. Each line ends in its checksum."""

import logging
import os
import re
import zlib
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # twice as fast as the standard library's, which a long run's report needs

from ostro.errors import InputError
from ostro.files import naming, sync, to_json

log = logging.getLogger("ostro")
Record = dict[str, Any]
_CRC_KEY = b', "crc": "'
_CRC_LENGTH = len(_CRC_KEY + b'01234567"}')
# The checksum leaves the speed out, so that the lines of two runs with the same bits differ in nothing else.
_SPEED = re.compile(rb'"tokens_per_second": [\d.e+-]+')


class Journal:
    """An append-only JSON Lines file of records, each with a `step` and the given `keys`.

    A last line with no end and no checksum is a write that was cut short or is under way, and does not count.
    Blank lines are passed over, and a line with no checksum is taken as it is.
    """

    def __init__(self, path: Path, keys: Iterable[str] = (), before_write: Callable[[], None] = lambda: None) -> None:
        self._before_write = before_write
        self.path = path
        self._keys = frozenset(keys)
        self.on_append: Callable[[Record], None] | None = None
        self.on_cut: Callable[[int], None] | None = None

    def append(self, *records: Record) -> None:
        self._before_write()
        bodies = [to_json(record).encode().removesuffix(b"}") for record in records]
        length = self.path.stat().st_size if self.path.exists() else 0
        try:
            with naming(self.path), self.path.open("ab") as file:
                file.write(b"".join(body + _ending(body) + b"\n" for body in bodies))
        except OSError:
            with suppress(OSError):  # half a line would spoil the next one
                os.truncate(self.path, length)
            raise
        if self.on_append:
            for record in records:
                self.on_append(record)

    def sync(self) -> None:
        if self.path.exists():
            sync(self.path)

    def __iter__(self) -> Iterator[Record]:
        return starmap(self._parse, self._numbered())

    def undamaged(self) -> Iterator[Record]:
        return self.parse(self._lines())

    def parse(self, lines: Iterable[bytes]) -> Iterator[Record]:
        """Yield the undamaged records of some lines of such a journal."""
        return filter(None, map(self._record, lines))

    def last(self) -> Record | None:
        return next(starmap(self._parse, deque(self._numbered(), maxlen=1)), None)

    def tail(self, count: int) -> list[Record]:
        """Return the last few undamaged records, in a time that does not grow with the file."""
        return self._tail(lambda records: len(records) >= count)[-count:]

    def tail_from(self, step: int) -> list[Record]:
        """Return the undamaged records from a step on, or from somewhat before it, reading from the file's end."""
        return self._tail(lambda records: bool(records) and records[0]["step"] <= step)

    def at(self, step: int) -> Record | None:
        """Find a step's first undamaged record by bisection, in a journal that has its steps in order."""
        if not self.path.exists():
            return None
        with self.path.open("rb") as file:

            def first_from(place: int) -> Record:
                file.seek(place)
                if place:
                    file.readline()
                return next(filter(None, map(self._record, file)), {"step": step + 1})

            places = range(file.seek(0, os.SEEK_END))
            found = first_from(bisect_left(places, step, key=lambda place: first_from(place)["step"]))
        return found if found["step"] == step else None

    def _tail(self, are_enough: Callable[[list[Record]], bool]) -> list[Record]:
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            length = 2**12
            while True:
                start = file.seek(max(0, size - length))
                lines = file.read(size - start).split(b"\n")[1 if start else 0 : -1]
                records = list(filter(None, map(self._record, lines)))
                if are_enough(records) or not start:
                    return records
                length *= 8

    def cut_after(self, step: int | None) -> None:
        """Drop the records from the first one past `step` on, and any unfinished line."""
        self._before_write()
        length = 0
        for number, line in enumerate(self._lines(), 1):
            if step is not None and line.strip():
                if (record := self._record(line)) is None:  # it may not cost the lines after it
                    log.warning("%s", self._damage(number))
                elif record["step"] > step:
                    break
            length += len(line)
        if self.path.exists():
            with naming(self.path), self.path.open("r+b") as file:
                file.truncate(length)
                if length:  # in case the last line's end was lost or damaged
                    file.seek(length - 1)
                    if file.read(1) != b"\n":
                        file.seek(length - 1)
                        file.write(b"\n")
        if step is not None and self.on_cut:
            self.on_cut(step)

    def _parse(self, number: int, line: bytes) -> Record:
        if (record := self._record(line)) is None:
            raise InputError(self._damage(number))
        return record

    def _damage(self, number: int) -> str:
        return f"{self.path}, line {number}, is damaged or was edited. Restore or remove that line."

    def _record(self, line: bytes) -> Record | None:
        line = line.rstrip().removeprefix(b"\xef\xbb\xbf")
        if _has_wrong_checksum(line):
            return None
        try:
            record = from_json(line)
        except ValueError:
            return None
        if not isinstance(record, dict) or not isinstance(record.get("step"), int) or not record.keys() >= self._keys:
            return None
        record.pop("crc", None)
        return record

    def _numbered(self) -> Iterator[tuple[int, bytes]]:
        return ((number, line) for number, line in enumerate(self._lines(), 1) if not line.isspace())

    def _lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb", buffering=2**20) as file:  # a line of probes is long
                for line in file:
                    if line.endswith(b"\n"):
                        yield line
                    elif _is_sealed(line[:-1]):  # whole, but for the byte that ends it
                        yield line[:-1] + b"\n"
                    elif _CRC_KEY in line[: len(_CRC_KEY) - _CRC_LENGTH]:  # which no write that was cut short has
                        yield line + b"\n"


def _ending(body: bytes) -> bytes:
    return b'%b%08x"}' % (_CRC_KEY, zlib.crc32(_SPEED.sub(b"", body)))


def _has_wrong_checksum(line: bytes) -> bool:
    """Tell a wrong checksum from none: a line with none matches its right ending in neither key nor value."""
    found = line[-_CRC_LENGTH:]
    right = _ending(line[:-_CRC_LENGTH])
    return found != right and (found.startswith(_CRC_KEY) or found.endswith(right[len(_CRC_KEY) :]))


def _is_sealed(line: bytes) -> bool:
    return line[-_CRC_LENGTH:] == _ending(line[:-_CRC_LENGTH])
