"""From a recipe's data section to rings of tokens, tokenizing whatever the cache lacks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ostro.config.data import DataSection, Source, TokenizerSection
from ostro.data.build import build
from ostro.data.cache import Entry, reading_key
from ostro.data.foreign import map_tokens
from ostro.data.home import Reporter, Silent, building, cache_home
from ostro.data.locate import File, is_local, locate
from ostro.data.readers import Reader
from ostro.data.tokenizer import Tokenizer, load_tokenizer, train_bpe
from ostro.data.tokens import Ring
from ostro.errors import InputError
from ostro.files import digest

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
    reporter, share = reporter or Silent(), 0.0 if data.validation else data.validation_fraction
    scored = _open_all(data.validation, tokenizer, 0.0, set(), reporter)
    taken = {file.path.resolve() for each in scored for file in each.files}
    train = _open_all(training_sources(data), tokenizer, share, taken, reporter)
    validation = {each.name: each.ring for each in scored}
    held = Ring([part for each in train for part in each.held.parts])
    return Corpus(tokenizer, train, {HELD_OUT: held} if held.size else validation)


def training_sources(data: DataSection) -> list[Source]:
    if not data.train:
        raise InputError("The recipe has no data.train. Name your text there, such as data.train=corpus.txt.")
    return data.train


def _open_all(
    sources: list[Source], tokenizer: Tokenizer, share: float, taken: set[Path], reporter: Reporter
) -> list[Tokenized]:
    names = [source.name or _name_of(source) for source in sources]
    names = [f"{name}-{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
    files = [_without(locate(source, reporter), taken, reporter) for source in sources]
    return [_open(*each, tokenizer, share, reporter) for each in zip(names, sources, files)]


def _without(files: list[File], taken: set[Path], reporter: Reporter) -> list[File]:
    """A folder or a glob of training files often matches the validation file too."""
    own = [file for file in files if not taken or file.path.resolve() not in taken]
    if len(own) < len(files):
        name = next(file.name for file in files if file.path.resolve() in taken)
        reporter.note(f"{name} is validation data, and is {'left out of training' if own else 'trained on too'}.")
    return own or files


def _name_of(source: Source) -> str:
    parts = PurePosixPath(source.location.removeprefix("builtin:")).parts
    plain = [part for part in parts if not any(sign in part for sign in "*?[")]
    return (plain[-1].partition(".")[0] if plain else "") or "data"


def _open(
    name: str, source: Source, files: list[File], tokenizer: Tokenizer, share: float, reporter: Reporter
) -> Tokenized:
    _refuse_idle_keys(source, files)
    entries = {file: Entry(file, source, tokenizer, share) for file in files if file.format != "tokens"}
    build(list(entries.values()), tokenizer, reporter)
    train, held = [], []
    for file in files:
        train += entries[file].parts("train") if file in entries else [map_tokens(file, tokenizer.start_id)]
        held += entries[file].parts("held") if file in entries else []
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
    return Tokenized(name, source, *rings, files, skipped, empty, fields)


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


def trained_tokenizer(section: TokenizerSection, data: DataSection, reporter: Reporter) -> Tokenizer:
    """The tokenizer that `tokenizer.train` asks for, trained once for each corpus."""
    assert section.train is not None
    files = [  # what there is to say of local files is said when they are tokenized
        (file, source)
        for source in training_sources(data)
        for file in locate(source, Silent() if is_local(source) else reporter)
    ]
    if any(file.format == "tokens" for file, _ in files):
        raise InputError("A tokenizer cannot be trained on token files. Name the one that made them.")
    key = digest([section.plain(), [reading_key(*pair) for pair in files]])[:32]
    folder = cache_home() / "tokenizers-v1" / key
    if not (folder / "tokenizer.json").exists():
        with building(folder.parent, key, reporter):
            if not (folder / "tokenizer.json").exists():
                reporter.note(f"Training a tokenizer of {section.train.vocab_size:,} tokens.")
                texts = _sample(files, section.train.max_characters)
                train_bpe(texts, section.train.vocab_size, section.eos, section.bos).save(folder)
    return load_tokenizer(folder)


def _sample(files: list[tuple[File, Source]], budget: int) -> Iterator[str]:
    """The start of each file. Small files go first, and leave what they do not use to the others."""
    for done, (file, source) in enumerate(sorted(files, key=lambda pair: pair[0].size)):
        left = share = budget // (len(files) - done)
        for part in (part for document in Reader(file, source) for part in document.parts):
            yield from (part[start : min(start + 2**16, left)] for start in range(0, min(len(part), left), 2**16))
            if (left := left - len(part)) <= 0:
                break
        budget -= share - max(left, 0)
