"""The token cache: one entry for each (file content, way of reading it, tokenizer, held-out share).

An entry is an index, KEY.json, and shards. Shard N is KEY.N.train and KEY.N.held, each holding tokens,
zeros up to a multiple of 8 bytes, int64 document starts, and int64 record numbers. The index is replaced
after each shard, so a killed build goes on from the last one.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from ostro.config.data import Source
from ostro.data.home import cache_home
from ostro.data.locate import File
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import Column, Part
from ostro.errors import InputError
from ostro.files import digest, read_json, write_json

FORMAT = 1
SPLITS = ("train", "held")


@dataclass
class Index:
    format: int = FORMAT
    complete: bool = False
    shards: list[dict[str, list[int]]] = field(default_factory=list)  # split -> [tokens, documents]
    text_field: str | None = None
    skipped: int = 0
    empty: int = 0
    first_problem: str | None = None

    @property
    def documents(self) -> int:
        return sum(documents for shard in self.shards for _, documents in shard.values())


def reading_key(file: File, source: Source) -> str:
    """Names the documents that a file yields, wherever it lies."""
    options = [source.field, source.split_by, source.quoted, source.encoding, source.on_error]
    return digest([file.digest, file.format, *options])


def token_folder(tokenizer: Tokenizer) -> Path:
    return cache_home() / f"tokens-v{FORMAT}" / tokenizer.digest[:16]


class Entry:
    def __init__(self, file: File, source: Source, tokenizer: Tokenizer, held_share: float) -> None:
        self.file, self.source, self.held_share = file, source, held_share
        self.key = digest([reading_key(file, source), held_share])[:32]
        self.folder = token_folder(tokenizer) / self.key[:2]
        self.dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
        self.reload()

    def reload(self) -> None:
        """Read the index, and forget any shard that is missing or of the wrong size, with those after it."""
        try:
            self.index = Index(**read_json(self.folder / f"{self.key}.json"))
        except (InputError, TypeError):
            self.index = Index()
        for number, shard in enumerate(self.index.shards):
            if not all(self._is_whole(number, split, *counts) for split, counts in shard.items()):
                self.index = Index(shards=self.index.shards[:number])
                break

    def save(self, durable: bool) -> None:
        write_json(self.folder / f"{self.key}.json", asdict(self.index), durable)

    def shard_path(self, number: int, split: str) -> Path:
        return self.folder / f"{self.key}.{number}.{split}"

    def table_offset(self, tokens: int) -> int:
        return -(-tokens * np.dtype(self.dtype).itemsize // 8) * 8

    def parts(self, split: str) -> list[Part]:
        return [self._part(n, split, *shard[split]) for n, shard in enumerate(self.index.shards) if split in shard]

    def _part(self, number: int, split: str, tokens: int, documents: int) -> Part:
        path, table = self.shard_path(number, split), self.table_offset(tokens)
        return Part(
            self.file.name,
            Column(path, self.dtype, 0, tokens),
            range(tokens),
            starts=Column(path, "<i8", table, documents),
            records=Column(path, "<i8", table + 8 * documents, documents),
        )

    def _is_whole(self, number: int, split: str, tokens: int, documents: int) -> bool:
        try:
            return self.shard_path(number, split).stat().st_size == self.table_offset(tokens) + 16 * documents
        except OSError:
            return False
