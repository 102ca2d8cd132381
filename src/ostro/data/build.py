"""Tokenizes files, and trains tokenizers, into the cache.

One thread reads and writes while the tokenizer works on every core. Shards end at places that depend on the file
alone, so that any two builds write the same bytes. A trained tokenizer is kept with a checksum of its files.
"""

import hashlib
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ostro.config.data import DataSection, Source, TokenizerSection
from ostro.data.cache import CacheEntry, reading_key, special_in, token_folder
from ostro.data.chat.encoding import ChatEncoder, Encoded, Rendered
from ostro.data.pieces import PIECE, in_batches, pieces
from ostro.data.readers import Reader
from ostro.data.readers.conversations import reader_of, with_kind
from ostro.data.readers.records import Document
from ostro.data.sources import File, locate, training_sources
from ostro.data.storage import building, cache_home, read_sealed, remember, write_sealed
from ostro.data.tokenizer import Tokenizer, load_tokenizer, train_bpe
from ostro.data.tokens import write_checksums
from ostro.errors import InputError, OstroError, RunError
from ostro.files import digest, file_digest, sync
from ostro.progress import Progress, muted, note

log = logging.getLogger("ostro")

SHARD_CHARACTERS = 2**28
SHARD_DOCUMENTS = 2**20
BATCH_CHARACTERS = 2**22
_MIN_SYNCED_TOKENS = 2**20  # smaller shards are quicker to check and rebuild than to sync
_CHECKSUMS = "checksums.json"


class _Piece(NamedTuple):
    entry: CacheEntry
    text: str
    drop: int
    record: int
    split: str
    opens: bool  # it begins a document
    rendered: Rendered | None = None  # a conversation is always one piece


class _ShardEnd(NamedTuple):
    entry: CacheEntry
    finished: Reader | None  # set at the end of the file
    text: str = ""  # so that it keeps its place in a batch of pieces
    rendered: None = None


_Item = _Piece | _ShardEnd


def build(entries: list[CacheEntry], tokenizer: Tokenizer) -> None:
    """Tokenize the incomplete cache entries of one source."""
    if all(entry.index.complete for entry in entries):
        return
    owner = digest([entry.key for entry in entries])[:16]
    with building(token_folder(tokenizer), owner), ExitStack() as files:
        for entry in entries:
            entry.reload()  # another process may have built it while this one waited
        missing = list({entry.key: entry for entry in entries if not entry.index.complete}.values())
        advance = Progress("tokenizing", sum(entry.file.size for entry in missing), quiet=True).update
        writers: dict[str, _ShardWriter] = {}
        reading = _reading(entries[0])
        for item, tokens in _tokenized(_items(missing, reading, advance), reading, entries[0].chat):
            if isinstance(item, _ShardEnd):
                _publish(item, writers)
                files.close()
                continue
            if item.split not in writers:
                writers[item.split] = _ShardWriter(item.entry, len(item.entry.index.shards), item.split, owner, files)
            writers[item.split].add(item, *tokens)
    for entry in entries:
        if not entry.index.complete:  # a second file with the same content as one just built
            entry.reload()


def rebuild_shard(entry: CacheEntry, number: int, split: str, is_damaged: Callable[[], bool]) -> None:
    """Tokenize one shard's documents again. Any thread of any rank may call this; the first does the work."""
    shard = entry.shard_path(number, split)
    file = entry.file
    counts = [sum(documents for _, documents in each.values()) for each in entry.index.shards]
    try:
        with building(token_folder(entry.tokenizer), entry.key), ExitStack() as files:
            if not is_damaged():
                return
            log.warning("%s in the token cache is damaged. Building it again from %s.", shard, file.name)
            if file_digest(file.path) != file.digest:
                raise RunError(f"{file.name} has changed. Put the old file back.")
            reader = reader_of(file, entry.source, entry.chat)
            reading = _reading(entry)
            documents = islice(reader, sum(counts[:number]), sum(counts[: number + 1]))
            wanted = (piece for each in documents for piece in _pieces(entry, each, reading) if piece.split == split)
            writer = _ShardWriter(entry, number, split, entry.key, files)
            for piece, tokens in _tokenized(wanted, reading, entry.chat):
                assert isinstance(piece, _Piece)
                writer.add(piece, *tokens)
            if [writer.count + len(writer.ending), len(writer.starts)] != entry.index.shards[number][split]:
                raise RunError(f"{file.name} now gives other tokens. Delete {entry.index_path}.")
            writer.close()
    except (OstroError, OSError) as error:
        raise RunError(f"{shard} in the token cache is damaged, and cannot be built again. {error}") from None


def _reading(entry: CacheEntry) -> Tokenizer:
    """Return the tokenizer for the source's plain text."""
    special = [] if entry.chat else special_in(entry.source, entry.tokenizer)
    return entry.tokenizer.reading_as_tokens(special, entry.file.is_strict)


def _split_of(text: str, held_share: float) -> str:
    """Decide by a hash of the text whether a document is held out, so that its copies all fall on one side."""
    drawn = hashlib.blake2b(text[:PIECE].encode(), digest_size=8).digest()
    return "held" if int.from_bytes(drawn, "little") < held_share * 2**64 else "train"


def _pieces(entry: CacheEntry, document: Document, tokenizer: Tokenizer) -> Iterator[_Piece]:
    if isinstance(chat := document.parts, Rendered):
        yield _Piece(entry, chat.text, 0, document.record, _split_of(chat.key, entry.held_share), True, chat)
        return
    split = ""
    for text, drop in pieces(document.parts, tokenizer):
        opens = not split
        split = split or _split_of(text, entry.held_share)
        yield _Piece(entry, text, drop, document.record, split, opens)


def _items(entries: list[CacheEntry], tokenizer: Tokenizer, advance: Callable[[int], None]) -> Iterator[_Item]:
    passed = 0
    for entry in entries:
        reader = reader_of(entry.file, entry.source, entry.chat)
        characters = documents = 0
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


def _tokenized(
    items: Iterable[_Item], tokenizer: Tokenizer, chat: ChatEncoder | None
) -> Iterator[tuple[_Item, Encoded]]:
    """Pair each item with its tokens. A thread tokenizes one batch while the next is read."""

    def encode(batch: list[_Item]) -> Iterable[tuple[_Item, Encoded]]:
        if chat:
            return zip(batch, chat.encode_batch([item.rendered or Rendered("", []) for item in batch]))
        return zip(batch, ((ids, bytearray()) for ids in tokenizer.encode_batch([item.text for item in batch])))

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(encode, [])
        for batch in in_batches(items, lambda item: item.text, BATCH_CHARACTERS):
            ready = ahead
            ahead = pool.submit(encode, batch)
            yield from ready.result()
        yield from ahead.result()


class _ShardWriter:
    def __init__(self, entry: CacheEntry, number: int, split: str, owner: str, files: ExitStack) -> None:
        self.entry = entry
        self.path = entry.shard_path(number, split)
        self.checksums = entry.checksums_path(number, split)
        self.seed = entry.checksum_seed(number, split)
        # Named for the lock's owner, so that a build overwrites what its killed predecessor left.
        self.scratch = Path(f"{self.path}.{owner}.tmp")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.scratch.unlink(missing_ok=True)
        files.callback(self.scratch.unlink, missing_ok=True)
        self.file = files.enter_context(self.scratch.open("wb", 2**20))
        self.code = "H" if entry.dtype == "<u2" else "I"
        self.count = 0
        self.starts, self.records = array("q"), array("q")
        self.mask = bytearray()
        # A conversation has only what its template writes.
        self.prefix = [] if entry.chat else entry.tokenizer.prefix
        self.ending = [] if entry.chat else [entry.tokenizer.eos_id]

    def add(self, piece: _Piece, ids: list[int], mask: bytearray) -> None:
        if piece.opens:
            self._write(self.ending if self.starts else [])
            self.starts.append(self.count)
            self.records.append(piece.record)
            self._write(self.prefix)
        self._write(ids[piece.drop :] if piece.drop else ids)
        self.mask += mask

    def close(self) -> list[int]:
        self._write(self.ending)
        self.file.write(bytes(self.entry.table_offset(self.count) - self.file.tell()))
        self.file.write(self.starts + self.records)
        self.file.write(self.mask)
        self.file.close()
        if self.count >= _MIN_SYNCED_TOKENS:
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
        index.complete = True
        index.text_field = reader.field
        index.skipped = reader.skipped
        index.empty = reader.empty
        index.first_problem = reader.first_problem
        index.remarks = sorted(reader.remarks)
        index.ends = sorted(reader.ends - reader.inner)
    end.entry.save()


def trained_tokenizer(section: TokenizerSection, data: DataSection) -> Tokenizer:
    """Return the tokenizer that `tokenizer.train` asks for, trained once for each corpus."""
    assert section.train is not None
    files = []
    for source in training_sources(data):  # what there is to say of local files is said when they are tokenized
        with muted():
            found = locate(source)
            source = with_kind(source, found)
        files += [(file, source) for file in found]
    if any(file.format == "tokens" for file, _ in files):
        raise InputError("A tokenizer cannot be trained on token files. Name the one that made them.")
    recipe = {key: value for key, value in section.plain().items() if key not in ("add_tokens", "chat_template")}
    key = digest([recipe, [reading_key(*pair) for pair in files]])[:32]
    folder = cache_home() / "tokenizers-v1" / key
    if not _is_sound(folder):
        with building(folder.parent, key):
            if not _is_sound(folder):
                if (folder / "tokenizer.json").exists():
                    log.warning("The tokenizer in %s is damaged.", folder)
                note(f"Training a tokenizer of {section.train.vocab_size:,} tokens.")
                texts = _sample(files, section.train.max_characters)
                train_bpe(texts, section.train.vocab_size, section.eos, section.bos).save(folder)
                write_sealed(folder / _CHECKSUMS, _checksums(folder))
    tokenizer = load_tokenizer(folder)
    if not (folder / _CHECKSUMS).exists():
        remember(folder / _CHECKSUMS, _checksums(folder))
    return tokenizer


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: file_digest(path) for path in folder.glob("[!.]*") if path.name != _CHECKSUMS}


def _is_sound(folder: Path) -> bool:
    """Return whether a cached tokenizer is intact. One with no checksums only has to exist."""
    if (folder / _CHECKSUMS).exists():
        return read_sealed(folder / _CHECKSUMS) == _checksums(folder)
    return (folder / "tokenizer.json").exists()


def _sample(files: list[tuple[File, Source]], budget: int) -> Iterator[str]:
    """Yield the start of each file, within a budget of characters. Small files leave their unused share to the rest."""
    for done, (file, source) in enumerate(sorted(files, key=lambda pair: pair[0].size)):
        left = share = budget // (len(files) - done)
        for part in (part for document in reader_of(file, source) for part in document.parts):
            yield from (part[start : min(start + 2**16, left)] for start in range(0, min(len(part), left), 2**16))
            if (left := left - len(part)) <= 0:
                break
        budget -= share - max(left, 0)
