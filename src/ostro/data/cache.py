"""The token cache: one entry for each (file content, way of reading it, tokenizer, held-out share).

An entry is an index, KEY.json, and shards. Shard N is KEY.N.train and KEY.N.held, each holding tokens, zeros up to a
multiple of 8 bytes, int64 document starts, and int64 record numbers. One of conversations ends with a byte for each
token, whose lowest bit marks a target. Beside each, a `.crc` has the checksums of its blocks, and the index has one of
itself. The index is replaced after each shard, so a killed build goes on from the last one.

Format 1 has the same shards and no checksums. An entry that is taken over from it leaves its shards there.
"""

import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ostro.config.data import Source
from ostro.config.fields import is_plugin
from ostro.data.chat.encoding import ChatEncoder
from ostro.data.sources import File
from ostro.data.storage import cache_home, read_sealed, write_sealed
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import ChecksummedFile, Column, FileSpan, file_version
from ostro.errors import InputError
from ostro.files import digest
from ostro.plugins import registry

FORMAT = 2
SPLITS = ("train", "held")
Rebuild = Callable[["CacheEntry", int, str, Callable[[], bool]], None]


@dataclass
class Index:
    format: int = FORMAT
    complete: bool = False
    shards: list[dict[str, list[int]]] = field(default_factory=list)  # split -> [tokens, documents]
    text_field: str | None = None
    skipped: int = 0
    empty: int = 0
    first_problem: str | None = None
    shard_format: int = FORMAT  # names the folder in which the shards lie
    remarks: list[str] = field(default_factory=list)  # on what the chat template could not do
    ends: list[str] = field(default_factory=list)  # the tokens that end its trained turns

    @property
    def documents(self) -> int:
        return sum(documents for shard in self.shards for _, documents in shard.values())


def reading_key(file: File, source: Source) -> str:
    """Hash all that decides which documents a file yields, wherever it lies."""
    options: list[object] = [source.field, source.split_by, source.quoted, source.encoding, source.on_error]
    if is_plugin("reader", file.format):
        options += [source.format, registry.find("reader", file.format).sha256]
    if source.chat or source.special_tokens:
        options += [source.chat, source.prompts, source.completion, source.special_tokens]
    return digest([file.digest, file.format, *options, *filter(None, [source.dtype, source.ignore])])


def special_in(source: Source, tokenizer: Tokenizer) -> list[str]:
    """Return the special tokens that a source's text is searched for, without any that the model has no row for."""
    usable = [token for token in tokenizer.special_tokens if tokenizer.backend.token_to_id(token) < tokenizer.size]
    if not isinstance(source.special_tokens, list):
        return usable if source.special_tokens else []
    if unknown := [token for token in source.special_tokens if token not in usable]:
        raise InputError(
            f"{source.location} has {unknown[0]!r} in its `special_tokens`, which is no special token of the "
            "tokenizer. Add it to tokenizer.add_tokens."
        )
    return source.special_tokens


def token_folder(tokenizer: Tokenizer, version: int = FORMAT) -> Path:
    return cache_home() / f"tokens-v{version}" / tokenizer.digest[:16]


class CacheEntry:
    def __init__(
        self, file: File, source: Source, tokenizer: Tokenizer, held_share: float, chat: ChatEncoder | None = None
    ) -> None:
        self.file = file
        self.source = source
        self.tokenizer = tokenizer
        self.held_share = held_share
        self.chat = chat
        self.reading = digest([reading_key(file, source), held_share, *([chat.digest] if chat else [])])[:32]
        # Lenient reading accepts files that are otherwise refused, and their tokens must not reach a new run.
        self.key = digest([self.reading, "0.1"])[:32] if file.lenient else self.reading
        if file.is_strict and (chat or tokenizer.spells_special_tokens):  # which earlier rules tokenize otherwise
            self.key = digest([self.reading, file.rules])[:32]
        self.folder = token_folder(tokenizer) / self.key[:2]
        self.folder_v1 = token_folder(tokenizer, 1) / self.reading[:2]
        self.index_path = self.folder / f"{self.key}.json"
        self.dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
        self.reload()

    def reload(self) -> None:
        """Read the index, and forget any shard that is missing or of the wrong size, with those after it."""
        self.index = Index(**read_sealed(self.index_path) or {})
        if (intact := self.intact_shards()) < len(self.index.shards):
            self.index = Index(shards=self.index.shards[:intact] if self.index.shard_format == FORMAT else [])

    def intact_shards(self) -> int:
        """Count the leading shards that have the size which the index gives."""
        for number, shard in enumerate(self.index.shards):
            if not all(self._is_intact(number, split, *counts) for split, counts in shard.items()):
                return number
        return len(self.index.shards)

    def save(self) -> None:
        """Write the index. It need not be durable, since an unreadable one only means building again."""
        stored = {key: value for key, value in asdict(self.index).items() if value or key != "ends"}
        write_sealed(self.index_path, stored)

    def shard_path(self, number: int, split: str) -> Path:
        if self.index.shard_format == 1:
            return self.folder_v1 / f"{self.reading}.{number}.{split}"
        return self.folder / f"{self.key}.{number}.{split}"

    def checksums_path(self, number: int, split: str) -> Path:
        return self.folder / f"{self.key}.{number}.{split}.crc"

    def checksum_seed(self, number: int, split: str) -> int:
        return zlib.crc32(f"{self.tokenizer.digest} {self.key} {number} {split}".encode())

    def table_offset(self, tokens: int) -> int:
        return -(-tokens * np.dtype(self.dtype).itemsize // 8) * 8

    def shard_size(self, tokens: int, documents: int) -> int:
        return self.table_offset(tokens) + 16 * documents + (tokens if self.chat else 0)

    def parts(self, split: str, rebuild: Rebuild) -> list[FileSpan]:
        numbers = [number for number, shard in enumerate(self.index.shards) if split in shard]
        return [self._part(number, split, rebuild) for number in numbers]

    def _part(self, number: int, split: str, rebuild: Rebuild) -> FileSpan:
        tokens, documents = self.index.shards[number][split]
        path = self.shard_path(number, split)
        table = self.table_offset(tokens)
        version = file_version(path)
        checked = None
        if self.index.format == FORMAT:  # a read-only cache of format 1 cannot be given checksums
            size, seed = self.shard_size(tokens, documents), self.checksum_seed(number, split)
            mend = partial(rebuild, self, number, split)
            checked = ChecksummedFile(path, size, version, self.checksums_path(number, split), seed, mend)
        return FileSpan(
            self.file.name,
            Column(path, self.dtype, 0, tokens, version, checked),
            range(tokens),
            starts=Column(path, "<i8", table, documents, version, checked),
            records=Column(path, "<i8", table + 8 * documents, documents, version, checked),
            mask=Column(path, "u1", table + 16 * documents, tokens, version, checked) if self.chat else None,
            records_are=str(self.source.chat) if self.source.by_record else None,
        )

    def _is_intact(self, number: int, split: str, tokens: int, documents: int) -> bool:
        try:
            return self.shard_path(number, split).stat().st_size == self.shard_size(tokens, documents)
        except OSError:
            return False
