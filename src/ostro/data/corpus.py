"""From a recipe's data section to rings of tokens, tokenizing whatever the cache lacks."""

import math
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ostro.config.data import DataSection, Source
from ostro.data.build import build, rebuild_shard
from ostro.data.cache import Entry, reading_key
from ostro.data.cache_v1 import take_over
from ostro.data.foreign import map_tokens
from ostro.data.home import Reporter, Silent
from ostro.data.listing import some_of
from ostro.data.locate import File
from ostro.data.readers.records import is_usual
from ostro.data.sources import SourceFiles, list_files, training_sources
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokenizer_cache import trained_tokenizer
from ostro.data.tokens import Ring
from ostro.errors import InputError
from ostro.files import digest

__all__ = ["HELD_OUT", "Corpus", "Tokenized", "open_corpus", "open_files", "trained_tokenizer", "training_sources"]

HELD_OUT = "held-out"


@dataclass(frozen=True)
class Tokenized:
    """One source, ready to read."""

    name: str
    source: Source
    ring: Ring
    held: Ring
    files: list[File]
    skipped: int  # broken records
    empty: int  # records with no text
    fields: list[str]  # that the text was read from


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[Tokenized]
    validation: dict[str, Ring]
    validation_sources: list[Tokenized] = field(default_factory=list)  # none where documents are held out

    def identity(self) -> list[dict[str, Any]]:
        """What the training data is, with no regard to where it lies."""
        return [
            {
                "digest": digest([[reading_key(file, each.source) for file in each.files], each.ring.size]),
                "tokens": each.ring.size,
                "files": {file.name: file.digest[:16] for file in each.files},
            }
            for each in self.train
        ]


def open_corpus(data: DataSection, tokenizer: Tokenizer, reporter: Reporter | None = None) -> Corpus:
    reporter = reporter or Silent()
    return open_files(data, list_files(data, reporter), tokenizer, reporter)


def open_files(data: DataSection, files: SourceFiles, tokenizer: Tokenizer, reporter: Reporter) -> Corpus:
    share = 0.0 if data.validation else data.validation_fraction
    scored = _open_all(data.validation, files.validation, tokenizer, 0.0, reporter)
    train = _open_all(data.train, files.train, tokenizer, share, reporter)
    validation = {each.name: each.ring for each in scored}
    held = Ring([part for each in train for part in each.held.parts])
    return Corpus(tokenizer, train, {HELD_OUT: held} if held.size else validation, scored)


def _open_all(
    sources: list[Source], files: list[list[File]], tokenizer: Tokenizer, share: float, reporter: Reporter
) -> list[Tokenized]:
    names = [source.name or _name_of(source) for source in sources]
    names = [f"{name}-{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
    return [_open(*each, tokenizer, share, reporter) for each in zip(names, sources, files)]


def _name_of(source: Source) -> str:
    parts = PurePosixPath(source.location.removeprefix("builtin:")).parts
    plain = [part for part in parts if not any(sign in part for sign in "*?[")]
    return (plain[-1].partition(".")[0] if plain else "") or "data"


def _open(
    name: str, source: Source, files: list[File], tokenizer: Tokenizer, share: float, reporter: Reporter
) -> Tokenized:
    _refuse_idle_keys(source, files)
    entries = {file: Entry(file, source, tokenizer, share) for file in files if file.format != "tokens"}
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
    skipped, empty = sum(index.skipped for index in indexes), sum(index.empty for index in indexes)
    if skipped:
        first = next(index.first_problem for index in indexes if index.first_problem)
        reporter.note(f"Skipped {skipped:,} broken record(s) in {name}. The first: {first}.")
    rings = Ring(train), Ring(held)
    if not rings[0].size + rings[1].size:
        raise InputError(f"{source.location} yields no tokens: there is no text in {files[0].name}, from line 1 on.")
    if share and not (rings[0].size and rings[1].size):
        rings = _split_off_end(Ring(train + held), share)
    fields = sorted({index.text_field for index in indexes if index.text_field})
    _refuse_mixed_guesses(source, list(entries.values()))
    took = f"the field {' or '.join(map(repr, fields))} of " if fields else ""
    reporter.note(f"{name}: read {took}{some_of([PurePosixPath(file.name).name for file in files], most=3)}.")
    return Tokenized(name, source, *rings, files, skipped, empty, fields)


def _refuse_mixed_guesses(source: Source, entries: list[Entry]) -> None:
    """A table of labels that lies among the shards has one text field too."""
    first = {(entry.index.text_field or "").strip().lower(): entry for entry in reversed(entries)}
    first.pop("", None)
    if len(first) > 1 and not all(map(is_usual, first)) and not entries[0].file.as_in_v1:
        found = [f"{entry.index.text_field!r} in {entry.file.name}" for entry in reversed(first.values())]
        raise InputError(
            f"No field is plainly the text of {source.location}: its files have {some_of(found)}. "
            "Make a source of each kind of file, with a pattern and a `field`."
        )


def _refuse_idle_keys(source: Source, files: list[File]) -> None:
    formats = {file.format for file in files}
    if source.split_by != "file" and "text" not in formats:
        raise InputError(f"`split_by` is for text files, and {source.location} has none. Leave it out.")
    if source.field and formats <= {"text", "tokens"}:
        raise InputError(f"{source.location} is read as plain text, which has no `field`. Set its `format`.")


def _split_off_end(ring: Ring, share: float) -> tuple[Ring, Ring]:
    """For token files, and for too few documents to split by hash.

    The cut moves back to the start of a document, unless that would hold out over a fifth of the text.
    """
    cut = ring.size - min(math.ceil(ring.size * share), ring.size - 1)
    earliest = min(cut, max(ring.size * 4 // 5, cut - 2**20, 1))
    cut = earliest + max(ring.beginnings(earliest, cut - earliest + 1), default=cut - earliest)
    return ring.section(0, cut), ring.section(cut, ring.size - cut)
