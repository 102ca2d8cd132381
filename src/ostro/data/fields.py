"""The records of the data as they are in its files, for an objective's numbers and for rewards."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostro.config.data import Source
from ostro.data.batches import excerpts_of
from ostro.data.cache import reading_key
from ostro.data.corpus import Corpus
from ostro.data.order import SequenceRef
from ostro.data.readers import Reader
from ostro.data.readers.conversations import PROMPTS
from ostro.data.readers.records import MISSING, Document, value_at
from ostro.data.sources import File
from ostro.data.storage import cache_home
from ostro.data.tokens import TokenStream
from ostro.errors import InputError
from ostro.files import digest, replacing

_WITH_FIELDS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow")
_FLAGS = {"true": 1, "false": 0}


class RecordFields:
    """Gives some fields of a record, or with no `names` all. Each file is read once, into a table in the cache."""

    def __init__(self, corpus: Corpus, names: Sequence[str] = ()) -> None:
        self.names = list(names)
        sources = (*corpus.validation_sources, *corpus.train)
        self._files = {file.name: (file, each.source) for each in sources for file in each.files}
        self._table = cache(self._read_table)

    def record(self, file: str, number: int | None) -> dict[str, Any]:
        numbers, texts = self._table(file)
        found = texts[int(np.searchsorted(numbers, number or 0))].as_py()
        return json.loads(found)

    def numbers(self, rows: Sequence[tuple[TokenStream, SequenceRef]], length: int) -> dict[str, NDArray[np.float32]]:
        """Return each field [rows, length] of the record that each target is from."""
        values = np.zeros((len(self.names), len(rows), 1 + length), np.float32)
        for row, (stream, window) in enumerate(rows):
            for file, record, places, _ in excerpts_of(stream, window):
                own = np.array(self._numbers_in(self.record(file, record), file, record))[:, None]
                values[:, row, np.s_[:] if stream.records_are else np.s_[places.start : places.stop]] = own
        return dict(zip(self.names, values[:, :, 1:].copy()))

    def check(self, corpus: Corpus) -> None:
        """Read every training file, so that a record without its numbers is refused before a launch."""
        for source in corpus.train:
            for file in source.files:
                numbers, texts = self._table(file.name)
                if self.names and source.source.on_error == "stop":  # otherwise it may be one that is skipped anyway
                    for number, text in zip(numbers.tolist(), texts):
                        self._numbers_in(json.loads(text.as_py()), file.name, number)

    def _numbers_in(self, record: dict[str, Any], file: str, number: int | None) -> list[float]:
        found = [_number(record.get(name)) for name in self.names]
        if lacking := [name for name, value in zip(self.names, found) if math.isnan(value)]:
            raise InputError(f"{file}, record {number}: the objective needs a number in {lacking[0]!r}.")
        return found

    def _read_table(self, name: str) -> tuple[NDArray[np.int64], Any]:
        """Return the records' numbers, and the JSON of each."""
        import pyarrow as pa

        file, source = self._files[name]
        if file.format not in _WITH_FIELDS:
            raise InputError(f"The objective reads the fields of records, and {name} has none. Use JSON Lines.")
        path = cache_home() / "fields-v1" / f"{digest([reading_key(file, source), self.names])[:32]}.arrow"
        try:
            table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        except (OSError, pa.ArrowException):
            numbers, texts = zip(*rows) if (rows := list(_rows(file, source, self.names))) else ((), ())
            table = pa.table([pa.array(numbers, pa.int64()), pa.array(texts, pa.large_string())], ["record", "json"])
            with suppress(OSError):  # a read-only cache
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
                    writer.write(table)
        return table["record"].to_numpy(), table["json"]


def _rows(file: File, source: Source, names: list[str]) -> Iterator[tuple[int, str]]:
    last = None
    for number, record in _FieldReader(file, source, names):
        if number == last:
            raise InputError(f"{file.name}, line {number}: several records begin here. Give each a line of its own.")
        last = number
        yield number, json.dumps(record, default=str)


class _FieldReader(Reader):
    takes_records = True

    def __init__(self, file: File, source: Source, names: list[str]) -> None:
        super().__init__(file, source)
        self.names = names

    @property
    def header_names(self) -> list[str]:
        return self.names or self.source.prompts or list(PROMPTS)

    def choose_field(self, names: list[str], texts: list[str], place: str, sample: dict[str, Any]) -> str:
        return names[0]

    def accept_row(self, number: int, names: list[str], row: list[str], column: int) -> list[Document]:
        return self.accept_object(number, dict(zip(map(str.strip, names), row)), "line")

    def accept_object(self, number: int, record: Any, unit: str) -> list[Document]:
        record = record if isinstance(record, dict) else {"prompt": record}
        chosen = {name: value for name in self.names if (value := value_at(record, name)) is not MISSING}
        return [Document(number, chosen if self.names else record)]


def _number(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(_FLAGS.get(str(value).strip().lower(), value))) <= np.finfo(np.float32).max:
            return number
    return math.nan
