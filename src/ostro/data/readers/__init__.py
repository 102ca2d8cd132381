"""Reads the documents of one file, in bounded memory. What is broken is named, never guessed at."""

from collections.abc import Callable, Iterator

from ostro.data.formats import UNPACKING_ERRORS
from ostro.data.readers.records import Document, Records
from ostro.data.readers.tables import read_columns, read_table
from ostro.data.readers.text import read_json, read_text, read_with_plugin
from ostro.errors import InputError

_READERS: dict[str, Callable[[Records], Iterator[Document]]] = {
    "text": read_text,
    "jsonl": read_json,
    "json": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": read_columns,
    "arrow": read_columns,
}


class Reader(Records):
    def __iter__(self) -> Iterator[Document]:
        if self.file.format == "tokens":
            raise InputError(f"{self.file.name} holds tokens, and text is needed here.")
        try:
            if self.file.size:
                yield from _READERS.get(self.file.format, read_with_plugin)(self)
        except UnicodeError as error:
            raise InputError(
                f"{self.file.name}, line {self._line + 1} or soon after: {error}. Check the source's `encoding`; "
                "UTF-16 with no byte-order mark is utf-16-le or utf-16-be."
            ) from None
        except UNPACKING_ERRORS as error:
            raise InputError(
                f"{self.file.name}, line {self._line + 1} or soon after: the file is cut off or damaged "
                f"({error}). Fetch or write it again."
            ) from None
