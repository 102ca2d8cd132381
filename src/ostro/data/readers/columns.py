"""Parquet and Arrow."""

from collections.abc import Iterator
from typing import Any

from ostro.data.readers.records import PART, Document, Records, named
from ostro.errors import InputError


def read_columns(reader: Records) -> Iterator[Document]:
    import pyarrow
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with reader.binary() as stream:
            if reader.takes_records:
                rows = (row for batch in _whole_batches(reader, stream) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield from reader.accept_object(number, {key: _present(cell) for key, cell in row.items()}, "row")
                return
            if reader.file.format == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=PART, pre_buffer=False)
                path = _text_path(reader, table.schema_arrow)
                batches = table.iter_batches(256, columns=[".".join(path)], use_threads=False)
            elif stream.peek(6).startswith(b"ARROW1"):
                table = pyarrow.ipc.open_file(stream)
                path = _text_path(reader, table.schema)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
                path = _text_path(reader, batches.schema)
            cells = (cell.as_py() for batch in batches for cell in _column(batch, path))
            for number, value in enumerate(cells, 1):
                yield from reader.accept(number, value, "row")
    except pyarrow.ArrowException as error:
        raise InputError(f"{reader.file.name} is damaged, or is not {reader.file.format}: {error}") from None


def _whole_batches(reader: Records, stream: Any) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if reader.file.format == "parquet":
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=PART, pre_buffer=False)
        return table.iter_batches(64, use_threads=False)
    if stream.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
    return (batch.slice(start, 64) for batch in batches for start in range(0, len(batch), 64))


def _present(value: Any) -> Any:
    """A column of objects gives each the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: _present(item) for key, item in value.items() if item is not None}
    return list(map(_present, value)) if isinstance(value, list) else value


def _text_path(reader: Records, schema: Any) -> list[str]:
    """The text's column, and the fields within it."""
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
    """A record with the schema's shape. Bytes count as a list: they too may be the documents."""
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
