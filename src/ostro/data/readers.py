"""Reads the documents of one file, in bounded memory. What is broken is named, never guessed at."""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from ostro.config.data import Source
from ostro.data.locate import File
from ostro.data.streams import flaw, open_bytes, open_text
from ostro.errors import InputError

MAX_RECORD = 2**28  # characters that must be held at once; a text file that is one document has no limit
PART = 2**20
_USUAL = ("text", "content")
_METADATA = re.compile(r"(.*[_ -])?(id|uuid|url|source|date|timestamp|lang|language|label|split|type)", re.I)


class Document(NamedTuple):
    record: int  # its first line in a text, JSON Lines or CSV file, else its row or item; from 1
    parts: Iterable[str]


class Reader:
    """Iterates over a file's documents, and counts the records that were none."""

    def __init__(self, file: File, source: Source) -> None:
        self.file, self.source = file, source
        self.field: str | None = source.field
        self.skipped = self.empty = 0
        self.first_problem: str | None = None
        self._line, self._guessed = 0, False
        self._raw: io.BufferedReader | None = None

    @property
    def position(self) -> int:
        """About how many of the file's bytes have been read."""
        return 0 if self._raw is None else self.file.size if self._raw.closed else self._raw.tell()

    def __iter__(self) -> Iterator[Document]:
        if self.file.size:
            with self._explained():
                yield from _READERS[self.file.format](self)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{self.file.name}, line {self._line + 1} or soon after: {error}. Check the source's `encoding`; "
                "UTF-16 with no byte-order mark is utf-16-le or utf-16-be."
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(
                f"{self.file.name}, line {self._line + 1} or soon after: the file is cut off or damaged "
                f"({error}). Fetch or write it again."
            ) from None

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        with open_text(self.file.path, self.source.encoding) as (stream, self._raw):
            yield stream

    @contextmanager
    def binary(self) -> Iterator[io.BufferedReader]:
        with open_bytes(self.file.path) as (stream, self._raw):
            yield stream

    def lines(self) -> Iterator[tuple[int, str]]:
        """Only \\n ends a line; U+2028 and its kin are text."""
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
        """The document in a record's value, if there is one."""
        if not isinstance(value, str):
            found = "null" if value is None else f"of type {type(value).__name__}"
            self.reject(f"{unit} {number}", f"the field {self.field!r} is {found}, not text")
        elif problem := flaw(value, raw):
            self.reject(f"{unit} {number + raw * value.count(chr(10), 0, problem[0])}", problem[1])
        elif not value:
            self.empty += 1
        else:
            return [Document(number, (value,))]
        return []

    def accept_object(self, number: int, record: Any, unit: str) -> list[Document]:
        if isinstance(record, str):
            return self.accept(number, record, unit)
        if not isinstance(record, dict):
            self.reject(f"{unit} {number}", f"expected an object, and found a {type(record).__name__}")
            return []
        if self.field is None or (self._guessed and (_named(record, "text") or _named(record, "content"))):
            # A list may hold the documents, and a null may be text elsewhere: then no other field is obvious.
            murky = any(value is None or isinstance(value, list) for value in record.values())
            if self._guessed:
                raise InputError(
                    f"{self.file.name}, {unit} {number}: the fields are {_listed(record)}, but earlier records had "
                    f"only {self.field!r}. Name the right one as the source's `field`."
                )
            texts = [name for name, value in record.items() if isinstance(value, str) and not murky]
            self._guessed = self.choose_field(list(record), texts, f"{unit} {number}").strip().lower() not in _USUAL
        key = self.field if self.field in record else _named(record, self.field or "")
        if key is None:
            self.reject(f"{unit} {number}", f"no field {self.field!r} among {_listed(record)} (see `field`)")
            return []
        return self.accept(number, record[key], unit)

    def choose_field(self, names: list[str], texts: list[str], place: str) -> str:
        """The field that was asked for, or else `text`, `content`, or the only text that is not metadata."""
        plausible = [name for name in texts if not _METADATA.fullmatch(name)]
        only = plausible[0] if len(plausible) == 1 else None
        found = _named(names, self.field) if self.field else _named(names, "text") or _named(names, "content") or only
        if found is None:
            wanted = f"there is no field {self.field!r}" if self.field else "no field is plainly the text"
            raise InputError(
                f"{self.file.name}, {place}: {wanted}. The fields are {_listed(names)}. "
                "Name the right one as the source's `field`, such as data.train.field=NAME."
            )
        self.field = found
        return found


def _named(names: Iterable[str], wanted: str) -> str | None:
    """`wanted` itself, or the one name that differs from it only in letter case or outer spaces."""
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 30)) or "none"


def _read_text(reader: Reader) -> Iterator[Document]:
    if reader.source.split_by == "file":
        yield from _read_whole(reader)
        return
    held: list[str] = []
    first = length = 0
    for number, line in chain(reader.lines(), [(0, "\n")]):
        if not line.isspace():
            first, length = (first, length + len(line)) if held else (number, len(line))
            reader.limit(first, length)
            held.append(line)
        if held and (line.isspace() or reader.source.split_by == "line"):
            yield from reader.accept(first, "".join(held).removesuffix("\n"), raw=True)
            held = []


def _read_whole(reader: Reader) -> Iterator[Document]:
    """Checked in a first pass, so that a broken file is refused or skipped whole."""

    def parts() -> Iterator[str]:
        with reader.text() as stream:
            yield from iter(lambda: stream.read(PART), "")

    line, blank = 1, True
    for part in parts():
        if problem := flaw(part):
            reader.reject(f"line {line + part.count(chr(10), 0, problem[0])}", problem[1])
            return
        line, blank = line + part.count("\n"), blank and part.isspace()
    if not blank:
        yield Document(1, parts())


def _read_json_lines(reader: Reader) -> Iterator[Document]:
    for number, line in reader.lines():
        if line.isspace():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))  # files joined with `cat` keep their marks
        except (ValueError, RecursionError) as error:
            cause = f"not JSON ({getattr(error, 'msg', error)}, column {getattr(error, 'colno', 1)})"
            reader.reject(f"line {number}", problem[1] if (problem := flaw(line)) else cause)
        else:
            yield from reader.accept_object(number, record, "line")


def _read_json(reader: Reader) -> Iterator[Document]:
    """By content: many a `.json` is JSON Lines, and some `.jsonl` are arrays or spread over lines."""
    with reader.text() as stream:
        head = stream.read(4096).lstrip()
        spread = re.match(r"\[\s*([{\"\]]|$)|\{\s*\n", head) is not None
    if not spread:
        yield from _read_json_lines(reader)
        return
    with reader.text() as stream:
        for number, record in enumerate(_json_values(reader, stream, head.startswith("[")), 1):
            yield from reader.accept_object(number, record, "item")


def _json_values(reader: Reader, stream: IO[str], in_array: bool) -> Iterator[Any]:
    """The items of an array, or values that follow one another, with only one in memory."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    text, at, line = stream.read(PART), 0, 1
    at = text.index("[") + 1 if in_array else 0
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        if in_array and text.startswith("]", at):
            at, in_array = at + 1, False
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            stuck_at, cause = getattr(error, "pos", at), getattr(error, "msg", str(error))
            may_go_on = stuck_at > len(text) - 16 or cause.startswith("Unterminated")
            more = stream.read(max(PART, len(text) - at)) if may_go_on else ""
            if not more and at == len(text) and not in_array:
                return
            if not more:
                where = line + text.count("\n", 0, stuck_at)
                raise InputError(f"{reader.file.name}, line {where}: not JSON, or cut off ({cause}).") from None
            line += text.count("\n", 0, at)
            reader.limit(line, len(text) - at)
            text, at = text[at:] + more, 0
        else:
            yield value


def _read_table(reader: Reader) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD)
    head = [line for _, line in islice(reader.lines(), 30)]
    if not "".join(head).strip():
        return
    above, delimiter, names = _find_header(reader, head)
    column, width = names.index(reader.field or ""), len(names)
    lines = (line for _, line in islice(reader.lines(), above + 1, None))
    quoting: Any = csv.QUOTE_NONE if reader.source.quoted is False else csv.QUOTE_MINIMAL
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    while True:
        number = above + 2 + rows.line_num
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:  # rows cannot be told apart after this, so it is never skipped
            raise InputError(
                f"{reader.file.name}, line {number}: a quote is out of place or never closed ({error}). "
                "Quote the cell and double the quotes in it, or set `quoted: false` if quotes here are just text."
            ) from None
        if not any(cell.strip() for cell in row):
            continue
        if reader.source.quoted is None and delimiter == "\t" and _swallows_rows(row):
            raise InputError(
                f"{reader.file.name}, line {number}: a quote here seems to swallow the rows after it. Set the "
                "source's `quoted` to false if quotes are just text, or to true if they do enclose cells."
            )
        if not max(place for place, name in enumerate(names) if name) < len(row) <= width:
            cause = f"{len(row)} cells where the header has {width}; a cell with {delimiter!r} needs quotes"
            reader.reject(f"line {number}", cause)
        elif row != names:  # files joined with `cat` repeat their header
            yield from reader.accept(number, row[column], raw=True)


def _swallows_rows(row: list[str]) -> bool:
    """Whether the lines of one row would be rows like one another, were quotes just text."""
    shapes = [[cell.isdigit() for cell in line.split("\t")] for line in "\t".join(row).split("\n")]
    return len(row) > 1 and len(shapes) > 1 and all(len(each) == len(row) and each == shapes[0] for each in shapes)


def _find_header(reader: Reader, head: list[str]) -> tuple[int, str, list[str]]:
    """The lines above the header, the delimiter and the columns' names.

    The header is the first line that names the text column. Guessing any further could take a row of
    data for it, and drop that row.
    """
    delimiters = "\t,;|" if reader.file.format == "tsv" else ",;\t|"
    splits = [
        (above, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for above, line in enumerate(head)
        for delimiter in delimiters
        if line.strip()
    ]
    for index, (above, delimiter, names) in enumerate(splits):
        found = next(
            filter(None, (_named(names, wanted) for wanted in ([reader.field] if reader.field else _USUAL))), None
        )
        # A title has fewer cells than the header; a line below one that has as many is data.
        earlier = [sum(map(bool, cells)) for _, other, cells in splits[:index] if other == delimiter]
        if found and max(earlier, default=0) < max(2, len(names)):
            reader.field = found
            return above, delimiter, names
    if problem := flaw(head[0]):
        raise InputError(f"{reader.file.name}, line 1: {problem[1]}.")
    above, delimiter, names = max(splits[: len(delimiters)], key=lambda split: len(split[2]))
    is_header = any(_METADATA.fullmatch(name) for name in names)
    reader.choose_field(names, names if is_header else [], f"line {above + 1}")
    return above, delimiter, names


def _read_columns(reader: Reader) -> Iterator[Document]:
    import pyarrow
    import pyarrow.ipc
    import pyarrow.parquet

    def text_column(schema: Any) -> str:
        texts = [column.name for column in schema if "string" in str(column.type) and not column.type.num_fields]
        return reader.choose_field(schema.names, texts, "row 1")

    try:
        with reader.binary() as stream:
            if reader.file.format == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=PART, pre_buffer=False)
                name = text_column(table.schema_arrow)
                batches = table.iter_batches(256, columns=[name], use_threads=False)
            elif stream.peek(6).startswith(b"ARROW1"):
                table = pyarrow.ipc.open_file(stream)
                name, batches = (text_column(table.schema), map(table.get_batch, range(table.num_record_batches)))
            else:
                batches = pyarrow.ipc.open_stream(stream)
                name = text_column(batches.schema)
            cells = (cell.as_py() for batch in batches for cell in batch.column(name))
            for number, value in enumerate(cells, 1):
                yield from reader.accept(number, value, "row")
    except pyarrow.ArrowException as error:
        raise InputError(f"{reader.file.name} is damaged, or is not {reader.file.format}: {error}") from None


_READERS: dict[str, Callable[[Reader], Iterator[Document]]] = {
    "text": _read_text,
    "jsonl": _read_json,
    "json": _read_json,
    "csv": _read_table,
    "tsv": _read_table,
    "parquet": _read_columns,
    "arrow": _read_columns,
}
