"""A JSON Lines file that is appended to, and cut back when a run goes back."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import starmap
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # twice as fast as the standard library's, which a long run's report needs

from ostro.errors import InputError
from ostro.files import sync, to_json

Record = dict[str, Any]


class Journal:
    """A last line with no end is a write that was cut short, or is still under way, and does not count."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.on_append: Callable[[Record], None] | None = None
        self.on_cut: Callable[[int], None] | None = None

    def append(self, *records: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("".join(to_json(record) + "\n" for record in records))
        if self.on_append:
            for record in records:
                self.on_append(record)

    def sync(self) -> None:
        if self.path.exists():
            sync(self.path)

    def __iter__(self) -> Iterator[Record]:
        return starmap(self._parse, enumerate(self._lines(), 1))

    def last(self) -> Record | None:
        return next(starmap(self._parse, deque(enumerate(self._lines(), 1), maxlen=1)), None)

    def cut_after(self, step: int | None) -> None:
        """Drop the records from the first one past `step` on, and any unfinished line."""
        length = 0
        for line in self._lines():
            try:
                if step is not None and from_json(line)["step"] > step:
                    break
            except ValueError:
                pass  # left for whoever reads it to report; it may not cost the lines after it
            length += len(line)
        if self.path.exists():
            os.truncate(self.path, length)
        if step is not None and self.on_cut:
            self.on_cut(step)

    def _parse(self, number: int, line: bytes) -> Record:
        try:
            return from_json(line)
        except ValueError:
            raise InputError(f"{self.path}, line {number}, is damaged. Mend or remove that line.") from None

    def _lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb", buffering=2**20) as file:  # a line of probes is long
                yield from (line for line in file if line.endswith(b"\n"))
