"""Tokenizers that Ostro trains, kept in the cache with a checksum of their files."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ostro.config.data import DataSection, Source, TokenizerSection
from ostro.data.cache import reading_key
from ostro.data.cache_folder import building, cache_home
from ostro.data.locate import File, is_local, locate
from ostro.data.readers.conversations import reader_of, with_kind
from ostro.data.reporter import Reporter, Silent
from ostro.data.sealed import read_sealed, write_sealed
from ostro.data.sources import training_sources
from ostro.data.tokenizer import Tokenizer, load_tokenizer, train_bpe
from ostro.errors import InputError
from ostro.files import digest, file_digest

log = logging.getLogger("ostro")
_CHECKSUMS = "checksums.json"


def trained_tokenizer(section: TokenizerSection, data: DataSection, reporter: Reporter) -> Tokenizer:
    """The tokenizer that `tokenizer.train` asks for, trained once for each corpus."""
    assert section.train is not None
    files = []
    for source in training_sources(data):  # what there is to say of local files is said when they are tokenized
        found = locate(source, Silent() if is_local(source) else reporter)
        source = with_kind(source, found, Silent())
        files += [(file, source) for file in found]
    if any(file.format == "tokens" for file, _ in files):
        raise InputError("A tokenizer cannot be trained on token files. Name the one that made them.")
    recipe = {key: value for key, value in section.plain().items() if key not in ("add_tokens", "chat_template")}
    key = digest([recipe, [reading_key(*pair) for pair in files]])[:32]
    folder = cache_home() / "tokenizers-v1" / key
    if not _is_sound(folder):
        with building(folder.parent, key, reporter):
            if not _is_sound(folder):
                if (folder / "tokenizer.json").exists():
                    log.warning("The tokenizer in %s is damaged.", folder)
                reporter.note(f"Training a tokenizer of {section.train.vocab_size:,} tokens.")
                texts = _sample(files, section.train.max_characters)
                train_bpe(texts, section.train.vocab_size, section.eos, section.bos).save(folder)
                write_sealed(folder / _CHECKSUMS, _checksums(folder))
    tokenizer = load_tokenizer(folder)
    if not (folder / _CHECKSUMS).exists():
        with suppress(OSError):  # a read-only cache
            write_sealed(folder / _CHECKSUMS, _checksums(folder))
    return tokenizer


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: file_digest(path) for path in folder.glob("[!.]*") if path.name != _CHECKSUMS}


def _is_sound(folder: Path) -> bool:
    """Ostro 0.1 kept no checksums."""
    if (folder / _CHECKSUMS).exists():
        return read_sealed(folder / _CHECKSUMS) == _checksums(folder)
    return (folder / "tokenizer.json").exists()


def _sample(files: list[tuple[File, Source]], budget: int) -> Iterator[str]:
    """The start of each file. Small files go first, and leave what they do not use to the others."""
    for done, (file, source) in enumerate(sorted(files, key=lambda pair: pair[0].size)):
        left = share = budget // (len(files) - done)
        for part in (part for document in reader_of(file, source) for part in document.parts):
            yield from (part[start : min(start + 2**16, left)] for start in range(0, min(len(part), left), 2**16))
            if (left := left - len(part)) <= 0:
                break
        budget -= share - max(left, 0)
