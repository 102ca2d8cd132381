"""Fills the token cache: one thread reads and writes while the tokenizer works on every core."""

import hashlib
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ostro.data.cache import CacheEntry, token_folder
from ostro.data.cache_folder import building
from ostro.data.integrity import write_checksums
from ostro.data.long_documents import PIECE, pieces
from ostro.data.readers import Reader
from ostro.data.readers.records import Document
from ostro.data.reporter import Reporter, Silent
from ostro.data.tokenizer import Tokenizer
from ostro.errors import OstroError, RunError
from ostro.files import digest, file_digest, sync

log = logging.getLogger("ostro")
# Shards end at places that depend on the file alone, so that any two builds write the same bytes.
SHARD_CHARACTERS = 2**28
SHARD_DOCUMENTS = 2**20
BATCH_CHARACTERS = 2**22
BATCH_PIECES = 2**13
_SYNCED_FROM = 2**20  # tokens; smaller shards are quicker to check and rebuild than to sync


class _Piece(NamedTuple):
    entry: CacheEntry
    text: str
    drop: int
    record: int
    split: str
    opens: bool  # it begins a document


class _ShardEnd(NamedTuple):
    entry: CacheEntry
    finished: Reader | None  # set at the end of the file


def build(entries: list[CacheEntry], tokenizer: Tokenizer, reporter: Reporter) -> None:
    """Complete every entry that is not."""
    if all(entry.index.complete for entry in entries):
        return
    owner = digest([entry.key for entry in entries])[:16]
    with building(token_folder(tokenizer), owner, reporter), ExitStack() as files:
        for entry in entries:
            entry.reload()  # another process may have built it while this one waited
        missing = list({entry.key: entry for entry in entries if not entry.index.complete}.values())
        advance = reporter.task("tokenizing", sum(entry.file.size for entry in missing))
        writers: dict[str, _ShardWriter] = {}
        for item, ids in _tokenized(_items(missing, tokenizer, advance), tokenizer):
            if isinstance(item, _ShardEnd):
                _publish(item, writers)
                files.close()
                continue
            if item.split not in writers:
                number = len(item.entry.index.shards)
                writers[item.split] = _ShardWriter(item.entry, number, item.split, owner, tokenizer, files)
            writers[item.split].add(item, ids)
    for entry in entries:
        if not entry.index.complete:  # a second file with the same content as one just built
            entry.reload()


def rebuild_shard(entry: CacheEntry, number: int, split: str, is_damaged: Callable[[], bool]) -> None:
    """Tokenize one shard's documents again. Any thread of any rank may call this; the first does the work."""
    shard, file, tokenizer = entry.shard_path(number, split), entry.file, entry.tokenizer
    counts = [sum(documents for _, documents in each.values()) for each in entry.index.shards]
    try:
        with building(token_folder(tokenizer), entry.key, Silent()), ExitStack() as files:
            if not is_damaged():
                return
            log.warning("%s in the token cache is damaged. Building it again from %s.", shard, file.name)
            if file_digest(file.path) != file.digest:
                raise RunError(f"{file.name} has changed. Put the old file back.")
            documents = islice(Reader(file, entry.source), sum(counts[:number]), sum(counts[: number + 1]))
            wanted = (piece for each in documents for piece in _pieces(entry, each, tokenizer) if piece.split == split)
            writer = _ShardWriter(entry, number, split, entry.key, tokenizer, files)
            for piece, ids in _tokenized(wanted, tokenizer):
                assert isinstance(piece, _Piece)
                writer.add(piece, ids)
            if [writer.count + 1, len(writer.starts)] != entry.index.shards[number][split]:  # with the last EOS
                raise RunError(f"{file.name} now gives other tokens. Delete {entry.index_path}.")
            writer.close()
    except (OstroError, OSError) as error:
        raise RunError(f"{shard} in the token cache is damaged, and cannot be built again. {error}") from None


def _is_held_out(text: str, share: float) -> bool:
    """By the text alone, so that copies of a document all fall on one side."""
    drawn = hashlib.blake2b(text[:PIECE].encode(), digest_size=8).digest()
    return int.from_bytes(drawn, "little") < share * 2**64


def _pieces(entry: CacheEntry, document: Document, tokenizer: Tokenizer) -> Iterator[_Piece]:
    split = ""
    for text, drop in pieces(document.parts, tokenizer):
        opens = not split
        split = split or ("held" if entry.held_share and _is_held_out(text, entry.held_share) else "train")
        yield _Piece(entry, text, drop, document.record, split, opens)


def _items(
    entries: list[CacheEntry], tokenizer: Tokenizer, advance: Callable[[int], None]
) -> Iterator[_Piece | _ShardEnd]:
    passed = 0
    for entry in entries:
        reader, characters, documents = Reader(entry.file, entry.source), 0, 0
        for document in islice(reader, entry.index.documents, None):
            for piece in _pieces(entry, document, tokenizer):
                yield piece
                characters += len(piece.text)
                if not piece.opens or documents % 256 == 0:
                    advance(passed + min(reader.position, entry.file.size - 1))
            documents += 1
            if characters >= SHARD_CHARACTERS or documents >= SHARD_DOCUMENTS:
                yield _ShardEnd(entry, None)
                characters = documents = 0
        yield _ShardEnd(entry, reader)
        passed += entry.file.size
        advance(passed)


def _batches(items: Iterable[_Piece | _ShardEnd]) -> Iterator[list[_Piece | _ShardEnd]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += len(item.text) if isinstance(item, _Piece) else 0
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch


def _tokenized(
    items: Iterable[_Piece | _ShardEnd], tokenizer: Tokenizer
) -> Iterator[tuple[_Piece | _ShardEnd, list[int]]]:
    def encode(batch: list[_Piece | _ShardEnd]) -> Iterator[tuple[_Piece | _ShardEnd, list[int]]]:
        return zip(batch, tokenizer.encode_batch([getattr(item, "text", "") for item in batch]))

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(encode, [])
        for batch in _batches(items):
            ready, ahead = ahead, pool.submit(encode, batch)
            yield from ready.result()
        yield from ahead.result()


class _ShardWriter:
    def __init__(
        self, entry: CacheEntry, number: int, split: str, owner: str, tokenizer: Tokenizer, files: ExitStack
    ) -> None:
        self.entry, self.tokenizer = entry, tokenizer
        self.path = entry.shard_path(number, split)
        self.checksums, self.seed = entry.checksums_path(number, split), entry.checksum_seed(number, split)
        # Named for the lock's owner, so that a build overwrites what its killed predecessor left.
        self.scratch = Path(f"{self.path}.{owner}.tmp")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.scratch.unlink(missing_ok=True)
        files.callback(self.scratch.unlink, missing_ok=True)
        self.file = files.enter_context(self.scratch.open("wb", 2**20))
        self.code, self.count = "H" if entry.dtype == "<u2" else "I", 0
        self.starts, self.records = array("q"), array("q")

    def add(self, piece: _Piece, ids: list[int]) -> None:
        if piece.opens:
            self._write([self.tokenizer.eos_id] if self.starts else [])
            self.starts.append(self.count)
            self.records.append(piece.record)
            self._write(self.tokenizer.prefix)
        self._write(ids[piece.drop :] if piece.drop else ids)

    def close(self) -> list[int]:
        self._write([self.tokenizer.eos_id])
        self.file.write(bytes(self.entry.table_offset(self.count) - self.file.tell()))
        self.file.write(self.starts + self.records)
        self.file.close()
        if self.count >= _SYNCED_FROM:
            sync(self.scratch)
        write_checksums(self.scratch, self.checksums, self.seed)
        self.scratch.replace(self.path)
        return [self.count, len(self.starts)]

    def _write(self, ids: list[int]) -> None:
        self.file.write(array(self.code, ids))
        self.count += len(ids)


def _publish(end: _ShardEnd, writers: dict[str, _ShardWriter]) -> None:
    index = end.entry.index
    if writers:
        index.shards.append({split: writers.pop(split).close() for split in sorted(writers)})
    if (reader := end.finished) is not None:
        index.complete, index.text_field = True, reader.field
        index.skipped, index.empty, index.first_problem = reader.skipped, reader.empty, reader.first_problem
    end.entry.save(durable=False)  # an unreadable index only means building again
