"""A run's corpus: its sources as streams of tokens, and what is excluded from the loss."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostro.config.data import DataSection, Excluded, Source
from ostro.data.build import build, rebuild_shard
from ostro.data.cache import CacheEntry, reading_key, special_in
from ostro.data.chat.encoding import ChatEncoder
from ostro.data.chat.preferences import RecordEncoder
from ostro.data.chat.template import ChatTemplate
from ostro.data.external_tokens import map_tokens
from ostro.data.leaks import merged
from ostro.data.migrate import take_over
from ostro.data.order import Ints, SequenceRef, windows_in
from ostro.data.packing import Packing
from ostro.data.readers.conversations import with_kind
from ostro.data.readers.records import is_usual
from ostro.data.selection import some_of
from ostro.data.sources import STDLIB, File, SourceFiles, list_files
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import FileSpan, TokenStream
from ostro.errors import InputError
from ostro.files import digest
from ostro.progress import note
from ostro.urls import bare

# For each name in data.exclude: the source, and the place among its files. It is on record, so the files may move.
FilePlaces = dict[str, list[list[int]]]

HELD_OUT = "held-out"
HELD_OUT_CHAT = "held-out-chat"


@dataclass(frozen=True)
class Exclusions:
    files: FilePlaces = field(default_factory=dict)
    # By the user's file and the token file: the start and the stop of each document, in rising order.
    edges: dict[tuple[str, Path], Ints] = field(default_factory=dict)
    leaks: list[Ints] = field(default_factory=list)  # of each source: where its stream has validation text

    def in_part(self, part: FileSpan, span: range) -> NDArray[np.bool_]:
        """Return whether each of these tokens is excluded."""
        if (edges := self.edges.get((part.origin, part.tokens.path))) is None:
            return np.zeros(len(span), np.bool_)
        return np.searchsorted(edges, np.arange(span.start, span.stop), "right") % 2 == 1

    def in_window(self, stream: TokenStream, window: SequenceRef) -> NDArray[np.bool_]:
        """Return whether each of the sequence's targets is excluded."""
        found = [self.in_part(*piece) for span in window.spans for piece in stream.stretches(*span)]
        return np.concatenate(found)[1:]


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
    ends: list[str] = field(default_factory=list)  # the tokens that end its trained turns
    packed_to: int = 0  # the sequence length, if it is packed as whole documents

    @cached_property
    def packing(self) -> Packing | None:
        return Packing(self.stream, self.packed_to) if self.packed_to else None

    @property
    def digest(self) -> str:
        readings = [reading_key(file, self.source) for file in self.files]
        return digest([readings, self.stream.size, *([self.chat.digest] if self.chat else [])])

    def sequences(self, seq_len: int) -> int:
        """Count the sequences in an epoch."""
        return self.packing.sequences if self.packing else windows_in(self.stream.size, seq_len)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[Tokenized]
    validation: dict[str, TokenStream]
    validation_sources: list[Tokenized] = field(default_factory=list)  # none where documents are held out
    data: DataSection = field(default_factory=DataSection)  # with each source's kind and the date resolved
    exclusions: Exclusions = field(default_factory=Exclusions)
    copies: list[str] = field(default_factory=list)  # the hashes of files that are left out as validation text

    def identity(self) -> list[dict[str, Any]]:
        """Describe the training data by its content, wherever it lies."""
        return [
            {
                "digest": each.digest,
                "tokens": each.stream.size,
                "files": {file.name: file.digest[:16] for file in each.files},
            }
            for each in self.train
        ]


def open_corpus(data: DataSection, tokenizer: Tokenizer) -> Corpus:
    """List a recipe's data files and open them, tokenizing whatever the cache lacks."""
    files = list_files(data)
    return open_files(with_kinds(data, files, tokenizer), files, tokenizer)


def open_files(data: DataSection, files: SourceFiles, tokenizer: Tokenizer) -> Corpus:
    share = 0.0 if data.validation else data.validation_fraction
    scored = _open_all(data, data.validation, files.validation, tokenizer, 0.0)
    train = _open_all(data, data.train, files.train, tokenizer, share)
    train = [replace(each, packed_to=data.seq_len) if data.packs(each.source.chat) else each for each in train]
    validation = {each.name: each.stream for each in scored}
    parts = [part for each in train for part in each.held.parts]
    kinds = {HELD_OUT: [each for each in parts if not each.mask], HELD_OUT_CHAT: [each for each in parts if each.mask]}
    held = {name: TokenStream(own) for name, own in kinds.items() if own}
    return Corpus(tokenizer, train, held or validation, scored, data)


def with_kinds(
    data: DataSection, files: SourceFiles, tokenizer: Tokenizer, uses: Sequence[str] = ("train", "validation")
) -> DataSection:
    """Resolve which sources are conversations, and the date that their chat template is told."""
    found = {use: [with_kind(*pair) for pair in zip(getattr(data, use), getattr(files, use))] for use in uses}
    data = data.model_copy(update=found)
    has_chats = any(source.chat for source in (*data.train, *data.validation))
    if has_chats and data.chat_date is None and (date := ChatTemplate(tokenizer).date):
        note(f"The chat template tells the date. The run keeps {date}, as data.chat_date.")
        return data.model_copy(update={"chat_date": date})
    return data


def kinds_as_before(data: DataSection, earlier: DataSection) -> DataSection:
    """Carry `chat` and `chat_date` over to a resume, whose training files may have moved."""

    def kept(source: Source, others: list[Source]) -> Source:
        kind = next((other.chat for other in others if other.chat), None)
        return source.model_copy(update={"chat": kind}) if source.chat is None else source

    train = [kept(source, earlier.train[index : index + 1]) for index, source in enumerate(data.train)]
    validation = []
    for source in data.validation:
        same = [old for old in earlier.validation if (old.location, old.field) == (source.location, source.field)]
        validation.append(kept(source, same))
    return data.model_copy(
        update={"train": train, "validation": validation, "chat_date": data.chat_date or earlier.chat_date}
    )


def _open_all(
    data: DataSection, sources: list[Source], files: list[list[File]], tokenizer: Tokenizer, share: float
) -> list[Tokenized]:
    names = [source.label for source in sources]
    counts = Counter(names)
    names = [f"{name}-{place}" if counts[name] > 1 else name for place, name in enumerate(names, 1)]
    encoders = [_encoder(source, data, tokenizer) for source in sources]
    return [_open(*each, tokenizer, share) for each in zip(names, sources, files, encoders)]


def _encoder(source: Source, data: DataSection, tokenizer: Tokenizer) -> ChatEncoder | None:
    special = special_in(source, tokenizer) if source.special_tokens else []
    kind = RecordEncoder if source.by_record else ChatEncoder
    return kind(ChatTemplate(tokenizer, data.chat_date, source.template_options), special) if source.chat else None


def _open(
    name: str, source: Source, files: list[File], chat: ChatEncoder | None, tokenizer: Tokenizer, share: float
) -> Tokenized:
    _refuse_unused_keys(source, files)
    entries = {file: CacheEntry(file, source, tokenizer, share, chat) for file in files if file.format != "tokens"}
    take_over(list(entries.values()))
    build(list(entries.values()), tokenizer)
    train, held = [], []
    for file in files:
        if file in entries:
            train += entries[file].parts("train", rebuild_shard)
            held += entries[file].parts("held", rebuild_shard)
        else:
            train.append(map_tokens(file, source.dtype, tokenizer))
    indexes = [entry.index for entry in entries.values()]
    skipped = sum(index.skipped for index in indexes)
    empty = sum(index.empty for index in indexes)
    if skipped:
        first = next(index.first_problem for index in indexes if index.first_problem)
        note(f"Skipped {skipped:,} broken record(s) in {name}. The first: {first}.")
    streams = TokenStream(train), TokenStream(held)
    if not streams[0].size + streams[1].size:
        wanted = "no conversation with an answer" if chat else "no text"
        raise InputError(f"{source.location} yields no tokens: there is {wanted} in {files[0].name}, from line 1 on.")
    blank = [file.name for file, entry in entries.items() if not entry.index.shards]
    if blank and source.path != STDLIB:  # as a failed download or export leaves them
        note(f"{len(blank):,} file(s) of {name} hold no text: {some_of(blank)}.")
    if share and not (streams[0].size and streams[1].size):
        streams = _split_off_end(TokenStream(train + held), share)
    fields = sorted({index.text_field for index in indexes if index.text_field})
    _refuse_mixed_guesses(source, list(entries.values()))
    took = f"the field {' or '.join(map(repr, fields))} of " if fields else ""
    took = f"{source.chat if source.by_record else 'conversations'} ({' or '.join(fields)}) from " if chat else took
    note(f"{name}: read {took}{some_of([PurePosixPath(file.name).name for file in files], limit=3)}.")
    remarks = sorted({remark for index in indexes for remark in index.remarks})
    ends = sorted({token for index in indexes for token in index.ends})
    return Tokenized(name, source, *streams, files, skipped, empty, fields, chat, remarks, ends)


def _refuse_mixed_guesses(source: Source, entries: list[CacheEntry]) -> None:
    """Refuse a source whose files suggest different text fields.

    A table of labels or a file of metadata that lies among the shards has one text field too.
    """
    fields = {entry.index.text_field: entry.file for entry in reversed(entries) if entry.index.text_field}
    if source.field or source.chat or all(map(is_usual, fields)) or entries[0].file.lenient:
        return
    plain = [entry.file for entry in entries if entry.file.format == "text"]
    if plain or len({name.strip().lower() for name in fields}) > 1:
        found = sorted(f"{name!r} in {file.name}" for name, file in fields.items())
        found += [f"plain text in {file.name}" for file in plain[:1]]
        raise InputError(
            f"No field is plainly the text of {source.location}: its files have {some_of(found)}. "
            "Make a source of each kind of file, with a pattern and a `field`."
        )


def _refuse_unused_keys(source: Source, files: list[File]) -> None:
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
    """Hold out the end of a stream, for token files and for too few documents to split by hash.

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


def find_exclusions(
    listed: list[Excluded], sources: list[Tokenized], known: FilePlaces, leaks: list[Ints]
) -> Exclusions:
    """Find the tokens of the listed documents, and of each source's `leaks`. Some files' places may be `known`."""
    files = _files_of([each for each in listed if each.file not in known], sources) | known
    files = {each.file: files[each.file] for each in listed}
    wanted: dict[str, list[Excluded]] = defaultdict(list)
    for each in listed:
        for number, place in files[each.file]:
            wanted[sources[number].files[place].name].append(each)
    trained = _parts_by_file([source.stream for source in sources])
    held = _parts_by_file([source.held for source in sources])
    spans: dict[tuple[str, Path], list[Ints]] = defaultdict(list)
    for name, entries in wanted.items():
        if any(each.record == "all" for each in entries):
            for part in trained[name]:
                spans[name, part.tokens.path].append(np.array([[0, part.tokens.count]]))
            continue
        records = rest = np.unique(np.hstack([each.record for each in entries]))
        for part in trained[name]:
            numbers, edges = _documents(part, records)
            spans[name, part.tokens.path].append(edges)
            rest = np.setdiff1d(rest, numbers)
        _check_held_out(name, rest, held[name])
    for source, its_leaks in zip(sources, leaks):
        for start, stop in its_leaks.tolist():
            for part, span in source.stream.stretches(start, stop - start):
                spans[part.origin, part.tokens.path].append(np.array([[span.start, span.stop]]))
    return Exclusions(files, {key: merged(each).ravel() for key, each in spans.items()}, leaks)


def _files_of(listed: list[Excluded], sources: list[Tokenized]) -> FilePlaces:
    """Find the excluded files by the ends of their paths, so that a recipe means the same from any folder."""
    if not listed:
        return {}
    by_ending: dict[tuple[str, ...], dict[tuple[int, int], str]] = defaultdict(dict)
    for number, source in enumerate(sources):
        for place, file in enumerate(source.files):
            parts = _parts(file.name)
            for first in range(len(parts)):
                by_ending[parts[first:]][number, place] = file.name
    return {name: _one_file(name, by_ending[_parts(name)], sources) for name in (each.file for each in listed)}


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in PurePosixPath(os.path.normpath(Path(bare(path)).expanduser())).parts if part != "..")


def _one_file(name: str, found: dict[tuple[int, int], str], sources: list[Tokenized]) -> list[list[int]]:
    """Return the places of the one file that a name matches, which several sources may read."""
    if not found:
        known = some_of([file.name for source in sources for file in source.files])
        raise InputError(f"data.exclude names {name}, and no training file's path ends so. The files are {known}.")
    if len(set(found.values())) > 1:
        choices = some_of(sorted(set(found.values())))
        raise InputError(f"data.exclude names {name}, which could be any of {choices}. Give more of its path.")
    return list(map(list, found))


def _parts_by_file(streams: list[TokenStream]) -> dict[str, list[FileSpan]]:
    parts = defaultdict(list)
    for stream in streams:
        for part in stream.parts:
            parts[part.origin].append(part)
    return parts


def _documents(part: FileSpan, records: Ints) -> tuple[Ints, Ints]:
    """Find the documents with these record numbers in the part. Return their numbers, and [documents, 2] edges."""
    if part.starts is None:
        raise InputError(
            f"data.exclude names records of {part.origin}, which has no table of its documents. Of such a token file "
            "only `record: all` can be excluded."
        )
    if part.records is None:
        numbers = records[records <= part.starts.count]
        places = numbers - 1
    else:  # several documents may begin on one line, and a plug-in may number them in any order
        numbers = part.records.read(0, part.records.count)
        places = np.flatnonzero(np.isin(numbers, records))
        numbers = numbers[places]
    found = []
    for place, record in zip(places.tolist(), numbers.tolist()):
        starts = (part.starts.read(place, min(place + 2, part.starts.count)) // part.start_unit).tolist()
        start, stop = [*starts, part.tokens.count][:2]
        if start < part.span.stop and part.span.start < stop:
            found.append((record, start, stop))
    table = np.array(found, np.int64).reshape(-1, 3)
    return table[:, 0], table[:, 1:]


def _check_held_out(name: str, rest: Ints, held: list[FileSpan]) -> None:
    """Refuse an excluded record that is among neither the training documents nor the held-out ones."""
    held_out = np.concatenate([rest[:0], *(_documents(part, rest)[0] for part in held)])
    if len(unknown := np.setdiff1d(rest, held_out)):
        raise InputError(
            f"data.exclude names record {unknown[0]} of {name}, where no document begins. A record is a document's "
            "first line, or its row or item, from 1, as `ostro trace` and `ostro batch` give it."
        )
    if len(rest):
        note(f"{len(rest):,} record(s) of {name} in data.exclude are held out, and so not trained on anyway.")
