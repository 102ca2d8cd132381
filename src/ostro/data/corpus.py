"""From a recipe's data section to streams of tokens, tokenizing whatever the cache lacks."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from ostro.config.data import DataSection, Source
from ostro.data.build import build, rebuild_shard
from ostro.data.cache import CacheEntry, reading_key, special_in
from ostro.data.cache_v1 import take_over
from ostro.data.chat.encoding import ChatEncoder
from ostro.data.chat.kinds import with_kinds
from ostro.data.chat.template import ChatTemplate
from ostro.data.exclusions import Exclusions
from ostro.data.external_tokens import map_tokens
from ostro.data.listing import GLOB_SIGNS, some_of
from ostro.data.locate import STDLIB, File
from ostro.data.order import windows_in
from ostro.data.packing import Packing
from ostro.data.readers.records import is_usual
from ostro.data.reporter import Reporter, Silent
from ostro.data.sources import SourceFiles, list_files, training_sources
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokenizer_cache import trained_tokenizer
from ostro.data.tokens import TokenStream
from ostro.errors import InputError
from ostro.files import digest
from ostro.urls import bare

__all__ = ["HELD_OUT", "Corpus", "Tokenized", "open_corpus", "open_files", "trained_tokenizer", "training_sources"]

HELD_OUT = "held-out"
HELD_OUT_CHAT = "held-out-chat"


@dataclass(frozen=True)
class Tokenized:
    """One source, ready to read."""

    name: str
    source: Source
    stream: TokenStream
    held: TokenStream
    files: list[File]
    skipped: int  # broken records
    empty: int  # records with no text
    fields: list[str]  # that the text was read from
    chat: ChatEncoder | None = None
    remarks: list[str] = field(default_factory=list)  # on what the chat template could not do
    packed_to: int = 0  # the sequence length, if it is packed as whole documents

    @cached_property
    def packing(self) -> Packing | None:
        return Packing(self.stream, self.packed_to) if self.packed_to else None

    @property
    def digest(self) -> str:
        readings = [reading_key(file, self.source) for file in self.files]
        return digest([readings, self.stream.size, *([self.chat.digest] if self.chat else [])])

    def sequences(self, seq_len: int) -> int:
        """In an epoch."""
        return self.packing.sequences if self.packing else windows_in(self.stream.size, seq_len)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[Tokenized]
    validation: dict[str, TokenStream]
    validation_sources: list[Tokenized] = field(default_factory=list)  # none where documents are held out
    data: DataSection = field(default_factory=DataSection)  # with each source's kind and the date settled
    exclusions: Exclusions = field(default_factory=Exclusions)
    copies: list[str] = field(default_factory=list)  # the hashes of files that are left out as validation text

    def identity(self) -> list[dict[str, Any]]:
        """What the training data is, with no regard to where it lies."""
        return [
            {
                "digest": each.digest,
                "tokens": each.stream.size,
                "files": {file.name: file.digest[:16] for file in each.files},
            }
            for each in self.train
        ]


def open_corpus(data: DataSection, tokenizer: Tokenizer, reporter: Reporter | None = None) -> Corpus:
    reporter = reporter or Silent()
    files = list_files(data, reporter)
    return open_files(with_kinds(data, files, tokenizer, reporter), files, tokenizer, reporter)


def open_files(data: DataSection, files: SourceFiles, tokenizer: Tokenizer, reporter: Reporter) -> Corpus:
    share = 0.0 if data.validation else data.validation_fraction
    scored = _open_all(data, data.validation, files.validation, tokenizer, 0.0, reporter)
    train = _open_all(data, data.train, files.train, tokenizer, share, reporter)
    train = [replace(each, packed_to=data.seq_len) if data.packs(each.stream.is_chat) else each for each in train]
    validation = {each.name: each.stream for each in scored}
    parts = [part for each in train for part in each.held.parts]
    kinds = {HELD_OUT: [each for each in parts if not each.mask], HELD_OUT_CHAT: [each for each in parts if each.mask]}
    held = {name: TokenStream(own) for name, own in kinds.items() if own}
    return Corpus(tokenizer, train, held or validation, scored, data)


def _open_all(
    data: DataSection,
    sources: list[Source],
    files: list[list[File]],
    tokenizer: Tokenizer,
    share: float,
    reporter: Reporter,
) -> list[Tokenized]:
    names = [source.name or _name_of(source) for source in sources]
    counts = Counter(names)
    names = [f"{name}-{place}" if counts[name] > 1 else name for place, name in enumerate(names, 1)]
    encoders = [_encoder(source, data, tokenizer) for source in sources]
    return [_open(*each, tokenizer, share, reporter) for each in zip(names, sources, files, encoders)]


def _encoder(source: Source, data: DataSection, tokenizer: Tokenizer) -> ChatEncoder | None:
    special = special_in(source, tokenizer) if source.special_tokens else []
    if not source.chat:
        return None
    return ChatEncoder(ChatTemplate(tokenizer, data.chat_date, source.template_options), special)


def _name_of(source: Source) -> str:
    parts = PurePosixPath(bare(source.location).removeprefix("builtin:")).parts
    plain = [part for part in parts if not any(sign in part for sign in GLOB_SIGNS)]
    return (plain[-1].partition(".")[0] if plain else "") or "data"


def _open(
    name: str,
    source: Source,
    files: list[File],
    chat: ChatEncoder | None,
    tokenizer: Tokenizer,
    share: float,
    reporter: Reporter,
) -> Tokenized:
    _refuse_idle_keys(source, files)
    entries = {file: CacheEntry(file, source, tokenizer, share, chat) for file in files if file.format != "tokens"}
    take_over(list(entries.values()), reporter)
    build(list(entries.values()), tokenizer, reporter)
    train, held = [], []
    for file in files:
        if file in entries:
            train += entries[file].parts("train", rebuild_shard)
            held += entries[file].parts("held", rebuild_shard)
        else:
            train.append(map_tokens(file, tokenizer.start_id, source.dtype, tokenizer.eos_id))
    indexes = [entry.index for entry in entries.values()]
    skipped = sum(index.skipped for index in indexes)
    empty = sum(index.empty for index in indexes)
    if skipped:
        first = next(index.first_problem for index in indexes if index.first_problem)
        reporter.note(f"Skipped {skipped:,} broken record(s) in {name}. The first: {first}.")
    streams = TokenStream(train), TokenStream(held)
    if not streams[0].size + streams[1].size:
        wanted = "no conversation with an answer" if chat else "no text"
        raise InputError(f"{source.location} yields no tokens: there is {wanted} in {files[0].name}, from line 1 on.")
    blank = [file.name for file, entry in entries.items() if not entry.index.shards]
    if blank and source.path != STDLIB:  # as a failed download or export leaves them
        reporter.note(f"{len(blank):,} file(s) of {name} hold no text: {some_of(blank)}.")
    if share and not (streams[0].size and streams[1].size):
        streams = _split_off_end(TokenStream(train + held), share)
    fields = sorted({index.text_field for index in indexes if index.text_field})
    _refuse_mixed_guesses(source, list(entries.values()))
    took = f"the field {' or '.join(map(repr, fields))} of " if fields else ""
    took = f"conversations ({' or '.join(fields)}) from " if chat else took
    reporter.note(f"{name}: read {took}{some_of([PurePosixPath(file.name).name for file in files], limit=3)}.")
    remarks = sorted({remark for index in indexes for remark in index.remarks})
    return Tokenized(name, source, *streams, files, skipped, empty, fields, chat, remarks)


def _refuse_mixed_guesses(source: Source, entries: list[CacheEntry]) -> None:
    """A table of labels or a file of metadata that lies among the shards has one text field too."""
    fields = {entry.index.text_field: entry.file for entry in reversed(entries) if entry.index.text_field}
    if source.field or source.chat or all(map(is_usual, fields)) or entries[0].file.as_in_v1:
        return
    plain = [entry.file for entry in entries if entry.file.format == "text"]
    if plain or len({name.strip().lower() for name in fields}) > 1:
        found = sorted(f"{name!r} in {file.name}" for name, file in fields.items())
        found += [f"plain text in {file.name}" for file in plain[:1]]
        raise InputError(
            f"No field is plainly the text of {source.location}: its files have {some_of(found)}. "
            "Make a source of each kind of file, with a pattern and a `field`."
        )


def _refuse_idle_keys(source: Source, files: list[File]) -> None:
    formats = {file.format for file in files}
    if source.split_by != "file" and "text" not in formats:
        raise InputError(f"`split_by` is for text files, and {source.location} has none. Leave it out.")
    if source.chat and (plain := [file.name for file in files if file.format in ("text", "tokens")]):
        raise InputError(
            f"{plain[0]} is not read as records, so it holds no conversations. "
            "Make it a source of its own, or set its `format`."
        )
    if source.template_options and not source.chat:
        raise InputError(f"`template_options` is for conversations, and {source.location} is read as text.")
    if source.special_tokens and formats == {"tokens"}:
        raise InputError(f"`special_tokens` is for text, and {source.location} holds tokens. Leave it out.")
    if source.field and formats <= {"text", "tokens"}:
        raise InputError(f"{source.location} is read as plain text, which has no `field`. Set its `format`.")


def _split_off_end(stream: TokenStream, share: float) -> tuple[TokenStream, TokenStream]:
    """For token files, and for too few documents to split by hash.

    The cut moves back to the start of a document, unless that would hold out over a fifth of the text. A conversation
    is never cut.
    """
    cut = stream.size - min(math.ceil(stream.size * share), stream.size - 1)
    if stream.is_chat:
        starts = stream.document_starts()
        cut = int(starts[starts <= cut][-1]) or int(starts[-1]) or stream.size
        return stream.section(0, cut), stream.section(cut, stream.size - cut)
    earliest = min(cut, max(stream.size * 4 // 5, cut - 2**20, 1))
    cut = earliest + max(stream.beginnings(earliest, cut - earliest + 1), default=cut - earliest)
    return stream.section(0, cut), stream.section(cut, stream.size - cut)
