"""Parquet and Arrow."""

from collections.abc import Iterator
from typing import Any

from ostro.data.readers.records import PART, Document, Records
from ostro.errors import InputError


def read_columns(reader: Records) -> Iterator[Document]:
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
