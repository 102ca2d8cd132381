"""Readers of tables: CSV and TSV as spreadsheets write them, Parquet and Arrow."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ostro.data.formats import flaw
from ostro.data.readers.records import MAX_RECORD, METADATA, PART, Document, Records, named
from ostro.errors import InputError

_ROWS = 128  # of Parquet or Arrow at a time


def read_table(reader: Records) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD)
    head = [line for _, line in islice(reader.lines(), 30)]
    if not "".join(head).strip():
        return
    above, delimiter, names = _find_header(reader, head)
    column = names.index(reader.field or "")
    if reader.file.is_strict and names.count(names[column]) > 1:
        raise InputError(f"{reader.file.name} has two columns named {names[column]!r}. Rename one.")
    width = len(names)
    lines = (line for _, line in islice(reader.lines(), above + 1, None))
    quoting: Any = csv.QUOTE_NONE if reader.source.quoted is False else csv.QUOTE_MINIMAL
    reader.spaced = width > 1 and all(name.startswith(" ") for name in names[1:])
    skip_spaces = reader.spaced and not reader.file.lenient
    header = [name.lstrip(" ") for name in names] if skip_spaces else names
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=skip_spaces)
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
        elif row != header:  # files joined with `cat` repeat their header
            yield from reader.accept_row(number, names, row, column)


def _swallows_rows(row: list[str]) -> bool:
    """Return whether the lines of one row would be rows like one another, were quotes just text."""
    shapes = [[cell.isdigit() for cell in line.split("\t")] for line in "\t".join(row).split("\n")]
    return len(row) > 1 and len(shapes) > 1 and all(len(each) == len(row) and each == shapes[0] for each in shapes)


def _find_header(reader: Records, head: list[str]) -> tuple[int, str, list[str]]:
    """Return the lines above the header, the delimiter and the columns' names.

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
        found = next(filter(None, (named(names, wanted) for wanted in reader.header_names)), None)
        # A title has fewer cells than the header; a line below one that has as many is data.
        earlier = [sum(map(bool, cells)) for _, other, cells in splits[:index] if other == delimiter]
        if found and max(earlier, default=0) < max(2, len(names)):
            reader.field = found
            return above, delimiter, names
    if problem := flaw(head[0]):
        raise InputError(f"{reader.file.name}, line 1: {problem[1]}.")
    above, delimiter, names = max(splits[: len(delimiters)], key=lambda split: len(split[2]))
    is_header = any(METADATA.fullmatch(name.strip()) for name in names)
    rows = [cells for below, other, cells in splits if below > above and other == delimiter]
    sample = {name: " ".join(row[place] for row in rows if place < len(row)) for place, name in enumerate(names)}
    reader.choose_field(names, names if is_header else [], f"line {above + 1}", sample)
    return above, delimiter, names


def read_columns(reader: Records) -> Iterator[Document]:
    import pyarrow

    try:
        with reader.binary() as stream:
            schema, read = _open_columns(reader.file.format, stream)
            if reader.takes_records:
                rows = (row for batch in read(None) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield from reader.accept_object(number, {key: _present(cell) for key, cell in row.items()}, "row")
            else:
                path = _text_path(reader, schema)
                cells = (cell.as_py() for batch in read([".".join(path)]) for cell in _column(batch, path))
                for number, value in enumerate(cells, 1):
                    yield from reader.accept(number, value, "row")
    except pyarrow.ArrowException as error:
        raise InputError(f"{reader.file.name} is damaged, or is not {reader.file.format}: {error}") from None


def _open_columns(kind: str, stream: Any) -> tuple[Any, Callable[[list[str] | None], Iterator[Any]]]:
    """Return a table's schema, and a function that yields small batches with at least the columns that it is given."""
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=PART, pre_buffer=False)
        return table.schema_arrow, lambda columns: table.iter_batches(_ROWS, columns=columns, use_threads=False)
    if stream.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = table = pyarrow.ipc.open_stream(stream)
    return table.schema, lambda _: (each.slice(row, _ROWS) for each in batches for row in range(0, len(each), _ROWS))


def _present(value: Any) -> Any:
    """Drop the null keys of nested objects. A column of objects gives each the keys of all the others."""
    if isinstance(value, dict):
        return {key: _present(item) for key, item in value.items() if item is not None}
    return list(map(_present, value)) if isinstance(value, list) else value


def _text_path(reader: Records, schema: Any) -> list[str]:
    """Return the text's column, and the fields within it."""
    texts = [column.name for column in schema if "string" in str(column.type) and not column.type.num_fields]
    level = _example(schema)
    field = reader.choose_field(schema.names, texts, "row 1", level)
    path = []
    while (last := named(level, field)) is None:
        outer, _, field = field.partition(".")
        path.append(named(level, outer) or outer)
        level = level[path[-1]]
    if not path and schema.names.count(last) > 1:
        raise InputError(f"{reader.file.name} has two columns named {last!r}. Rename one.")
    return [*path, last]


def _example(fields: Any) -> dict[str, Any]:
    """Return a record with the schema's shape. Bytes count as a list: they too may be the documents."""
    import pyarrow.types

    example: dict[str, Any] = {}
    for field in fields:
        if pyarrow.types.is_struct(field.type):
            example[field.name] = _example(field.type)
        else:
            example[field.name] = [] if field.type.num_fields or "binary" in str(field.type) else ""
    return example


def _column(batch: Any, path: list[str]) -> Any:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]  # unlike `field`, it keeps the outer nulls
    return column
