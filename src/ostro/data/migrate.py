"""What Ostro 0.1 left: the rules by which its runs chose their files, and its token cache, which has no checksums."""

import logging
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from ostro.config.data import Source
from ostro.config.fields import name_of
from ostro.data.cache import FORMAT, SPLITS, CacheEntry, Index, token_folder
from ostro.data.downloads import download
from ostro.data.formats import extension, format_by_name, head_of
from ostro.data.readers import Reader
from ostro.data.readers.records import is_usual
from ostro.data.selection import Listing, Use, list_local
from ostro.data.sources import File, Rules, is_local
from ostro.data.storage import building
from ostro.data.tokens import write_checksums
from ostro.errors import InputError
from ostro.files import read_json
from ostro.progress import Progress, note

log = logging.getLogger("ostro")
_CHUNK = 2**22  # tokens
_NOT_DATA = {"readme.md", "dataset_info.json", "dataset_dict.json", "state.json"}


class FirstRules(Rules):
    """Ostro 0.1's rules for choosing files: no splits, every link followed, and validation files known by path."""

    def files(self, source: Source, use: Use | None) -> dict[str, Path]:
        def choose(listing: Listing) -> list[str]:
            known = {name for name in listing.names if _format_by_name(name)}
            if listing.kind == "file" or (listing.kind == "glob" and not (is_local(source) and known)):
                return listing.names
            readable = [name for name in listing.names if source.format or name in known]
            return [name for name in readable if PurePosixPath(name).name.lower() not in _NOT_DATA]

        if is_local(source):
            return {name: Path(name) for name in choose(list_local(source.location, cut_loops=False))}
        return download(source.location, choose)

    def format_of(self, path: Path, name: str, source: Source) -> str:
        if kind := (source.format and name_of(source.format)) or _format_by_name(path.name):
            return kind
        head = head_of(path)
        return "parquet" if head.startswith(b"PAR1") else "jsonl" if head.startswith(b'{"') else "text"

    def identity(self, file: File) -> str:
        return str(file.path.resolve())


def _format_by_name(name: str) -> str | None:
    return None if extension(name) == ".npy" else format_by_name(name)


def take_over(entries: list[CacheEntry]) -> None:
    """Add checksums to the cache entries that only format 1 has. Those that look damaged are left to be built."""
    found = [(entry, index) for entry in entries if not entry.index.complete and (index := _old_index(entry))]
    if not found:
        return
    tokenizer = found[0][0].tokenizer
    old = token_folder(tokenizer, 1)
    try:
        with building(token_folder(tokenizer), "take-over"):
            progress = Progress("adding checksums to the cache", len(found), quiet=True)
            for done, (entry, index) in enumerate(found, 1):
                entry.reload()  # another process may have done it while this one waited
                if not entry.index.complete:
                    _add_checksums(entry, index)
                progress.update(done)
    except InputError:  # the cache is read-only
        for entry, index in found:
            entry.index = index
        log.warning("The tokens in %s have no checksums, and none can be written. They are read unchecked.", old)
    else:
        note(
            f"The tokens in {old} had no checksums, and have them from now on. To rule out earlier damage too, "
            "delete that folder."
        )


def _old_index(entry: CacheEntry) -> Index | None:
    ours = entry.index
    try:
        entry.index = index = Index(**read_json(entry.folder_v1 / f"{entry.reading}.json"), shard_format=1)
        if not (index.format == 1 and index.complete and entry.intact_shards() == len(index.shards)):
            return None
        if not all(set(shard) <= set(SPLITS) for shard in index.shards):
            return None
    except (InputError, TypeError, AttributeError):
        return None
    finally:
        entry.index = ours
    return index if entry.file.lenient or _is_read_alike(entry.file, entry.source, index.text_field) else None


def _is_read_alike(file: File, source: Source, field: str | None) -> bool:
    """Return whether a file gives the same documents as in Ostro 0.1.

    Ostro 0.1 kept the space after a table's delimiters. Raises if a field that it took is refused now.
    """
    if file.format == "text" or (file.format not in ("csv", "tsv") and is_usual(field or "text")):
        return True
    reader = Reader(replace(file, rules=2), source)
    next(iter(reader), None)
    return not reader.spaced


def _add_checksums(entry: CacheEntry, index: Index) -> None:
    entry.index = index
    shards = [(number, split) for number, shard in enumerate(index.shards) for split in shard]
    if not all(_looks_sound(entry, *shard) for shard in shards):
        log.warning("The cached tokens of %s are damaged. Building them again.", entry.file.name)
        entry.index = Index()
        return
    for shard in shards:
        write_checksums(entry.shard_path(*shard), entry.checksums_path(*shard), entry.checksum_seed(*shard))
    entry.index = replace(index, format=FORMAT)
    entry.save()


def _looks_sound(entry: CacheEntry, number: int, split: str) -> bool:
    """Check a shard that has no checksums: ids in range, and an EOS at the end of each document and nowhere else."""
    count, documents = entry.index.shards[number][split]
    path = entry.shard_path(number, split)
    tokenizer = entry.tokenizer
    starts, records = np.fromfile(path, "<i8", offset=entry.table_offset(count)).reshape(2, documents)
    ends = np.append(starts[1:], count) - 1
    expected = np.union1d(starts, ends) if tokenizer.bos_id == tokenizer.eos_id else ends
    found = []
    for start in range(0, count, _CHUNK):
        tokens = np.fromfile(path, entry.dtype, min(_CHUNK, count - start), offset=start * int(entry.dtype[-1]))
        if tokens.max() >= tokenizer.size:
            return False
        found.append(np.flatnonzero(tokens == tokenizer.eos_id) + start)
    ordered = starts[0] == 0 and (np.diff(records, prepend=0) > 0).all()
    return bool(ordered) and np.array_equal(np.concatenate(found), expected)
