"""What all formats share: which field is the text, and what becomes of a broken record."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, NamedTuple

from ostro.config.data import Source
from ostro.data.formats import flaw, open_bytes, open_text
from ostro.data.sources import File
from ostro.errors import InputError

MAX_RECORD = 2**28  # characters that must be held at once; a text file that is one document has no limit
PART = 2**20
USUAL = ("text", "content")
METADATA = re.compile(r"(.*[_ -])?(id|uuid|url|source|date|timestamp|lang|language|label|split|type)", re.I)
# These are never taken for the text either, but beside one of them no other field is plainly the text.
LABELS = re.compile(
    r"(.*[_ -])?(labels|domain|category|class|topic|tag|genre|sentiment|score|rating|license|author|name|filename"
    r"|path|file|hash|sha\d*|md5|key|link|uri|time|dump|subset)",
    re.I,
)
MISSING = object()


class Document(NamedTuple):
    record: int  # its first line in a text, JSON Lines or CSV file, else its row or item; from 1
    parts: Iterable[str]


class Records:
    """Opens a file for a format's reader, turns its records into documents, and counts those that were none."""

    takes_records = False  # whether it needs all of a row's columns, and not only the text's

    def __init__(self, file: File, source: Source) -> None:
        self.file = file
        self.source = source
        self.field: str | None = source.field
        self.skipped = self.empty = 0
        self.spaced = False  # a table in which a space follows each delimiter
        self.first_problem: str | None = None
        self.remarks: set[str] = set()
        self.ends, self.inner = set[str](), set[str]()  # control tokens at the end of trained turns, and within them
        self._line = 0
        self._guessed = False
        self._raw: io.BufferedReader | None = None

    @property
    def position(self) -> int:
        """The approximate number of the file's bytes that have been read."""
        return 0 if self._raw is None else self.file.size if self._raw.closed else self._raw.tell()

    @property
    def header_names(self) -> list[str]:
        """The column names that mark a table's header: it is the first line with one of them."""
        return [self.field] if self.field else list(USUAL)

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        with open_text(self.file.path, self.source.encoding) as (stream, self._raw):
            yield stream

    @contextmanager
    def binary(self) -> Iterator[io.BufferedReader]:
        with open_bytes(self.file.path) as (stream, self._raw):
            yield stream

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield numbered lines. Only \\n ends one; U+2028 and its kin are text."""
        with self.text() as stream:
            for self._line, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
                self.limit(self._line, len(line))
                yield self._line, line

    def limit(self, number: int, length: int) -> None:
        if length > MAX_RECORD:
            raise InputError(
                f"{self.file.name}, line {number}: a record may have {MAX_RECORD:,} characters, and this one "
                "has more. Split it, or save it as a text file, which may be of any size."
            )

    def reject(self, place: str, cause: str) -> None:
        problem = f"{self.file.name}, {place}: {cause}"
        if self.source.on_error == "stop":
            raise InputError(f"{problem}. Mend it, or set the source's `on_error: skip`.")
        self.skipped += 1
        self.first_problem = self.first_problem or problem

    def accept(self, number: int, value: Any, unit: str = "line", raw: bool = False) -> list[Document]:
        """Return the document in a record's value, if there is one."""
        if isinstance(value, dict):
            inner = listed(_paths({self.field or "": value}))
            self.reject(f"{unit} {number}", f"the field {self.field!r} is not text, but holds {inner} (see `field`)")
        elif not isinstance(value, str):
            found = "null" if value is None else f"of type {type(value).__name__}"
            self.reject(f"{unit} {number}", f"the field {self.field!r} is {found}, not text")
        elif problem := flaw(value, raw):
            position, cause = problem
            lines_before = value.count("\n", 0, position) if raw else 0
            self.reject(f"{unit} {number + lines_before}", cause)
        elif not value:
            self.empty += 1
        else:
            return [Document(number, (value,))]
        return []

    def accept_row(self, number: int, names: list[str], row: list[str], column: int) -> list[Document]:
        return self.accept(number, row[column], raw=True)

    def accept_object(self, number: int, record: Any, unit: str) -> list[Document]:
        if isinstance(record, str):
            return self.accept(number, record, unit)
        if not isinstance(record, dict):
            self.reject(f"{unit} {number}", f"expected an object, and found a {type(record).__name__}")
            return []
        if self.field is None or (self._guessed and (named(record, "text") or named(record, "content"))):
            # A list may hold the documents, and a null may be text elsewhere: then no other field is obvious.
            murky = any(value is None or isinstance(value, list) for value in record.values())
            if self._guessed:
                raise InputError(
                    f"{self.file.name}, {unit} {number}: the fields are {listed(record)}, but earlier records had "
                    f"only {self.field!r}. Name the right one as the source's `field`."
                )
            texts = [name for name, value in record.items() if isinstance(value, str) and not murky]
            self._guessed = not is_usual(self.choose_field(list(record), texts, f"{unit} {number}", record))
        if (value := value_at(record, self.field or "")) is MISSING:
            self.reject(f"{unit} {number}", f"no field {self.field!r} among {listed(_paths(record))} (see `field`)")
            return []
        return self.accept(number, value, unit)

    def choose_field(self, names: list[str], texts: list[str], place: str, sample: dict[str, Any]) -> str:
        """Choose the text field: the one asked for, or else `text`, `content`, or the only one that can be the text.

        `sample` is a record, or stands for one: a list or an object in it may be where the documents are.
        """
        if self.field:
            nested = self.field if value_at(sample, self.field) is not MISSING else None
            found = named(names, self.field) or nested
        else:
            found = named(names, "text") or named(names, "content") or self._only_text(texts, sample)
        if found is None:
            wanted = f"there is no field {self.field!r}" if self.field else "no field is plainly the text"
            raise InputError(
                f"{self.file.name}, {place}: {wanted}. The fields are {listed(_paths(sample))}. "
                "Name the right one: data.train.field=NAME in a recipe, or --field NAME to eval, trace and verify. "
                "To train on conversations, name the source's `prompt` and `completion`, or set its `chat: true`."
            )
        self.field = found
        return found

    def _only_text(self, texts: list[str], sample: dict[str, Any]) -> str | None:
        if self.file.lenient:
            plausible = [name for name in texts if not METADATA.fullmatch(name)]
            return plausible[0] if len(plausible) == 1 else None
        plausible = [name for name in texts if name.strip() and not METADATA.fullmatch(name.strip())]
        if len(plausible) != 1 or any(isinstance(value, list | dict) for value in sample.values()):
            return None
        name = plausible[0]
        return None if LABELS.fullmatch(name.strip()) or _looks_non_text(sample[name]) else name


def is_usual(field: str) -> bool:
    return field.strip().lower() in USUAL


def value_at(record: dict[str, Any], field: str) -> Any:
    """Return a field's value, where `data.text` is a field of that name, or else `text` within `data`."""
    if field in record:
        return record[field]
    if (key := named(record, field)) is not None:
        return record[key]
    outer, dot, inner = field.partition(".")
    key = named(record, outer) if dot else None
    return value_at(record[key], inner) if key is not None and isinstance(record[key], dict) else MISSING


def _looks_non_text(text: str) -> bool:
    """Return whether a value looks like numbers, dates or booleans: it has characters, and not one word."""
    without = re.sub(r"\d[eT][-+]?\d|\dZ|\b(nan|inf|n/?a|null|none|true|false)\b", "", text, flags=re.I)
    return bool(text.strip()) and not any(character.isalpha() for character in without)


def _paths(record: dict[str, Any], depth: int = 3) -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and value and depth:
            yield from (f"{name}.{inner}" for inner in _paths(value, depth - 1))
        else:
            yield name


def named(names: Iterable[str], wanted: str) -> str | None:
    """Return `wanted` itself, or the one name that differs from it only in letter case or outer spaces."""
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 30)) or "none"
