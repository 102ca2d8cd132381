"""What a run keeps on record of its data, and how it finds the same data again."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ostro.config.data import DataSection, Source
from ostro.data.checks import check_corpus
from ostro.data.corpus import Corpus, FilePlaces, Tokenized, find_exclusions, open_files, with_kinds
from ostro.data.downloads import commit_of, is_on_hub
from ostro.data.leaks import find_leaks, length_of, merged
from ostro.data.migrate import FirstRules
from ostro.data.order import Ints
from ostro.data.selection import some_of
from ostro.data.sources import RULES, File, Rules, SourceFiles, file_stamp, list_files, with_index
from ostro.data.storage import content_hash
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError
from ostro.files import digest
from ostro.progress import Progress, muted, note
from ostro.urls import is_url

log = logging.getLogger("ostro")
RULE_SETS = {1: FirstRules(1), 2: Rules(2), 3: RULES}
_HASHING_THREADS = 8
COPY_SHARE = 0.95  # of a file's tokens
MAX_LATE_LEAK = 0.25  # of a set. Short documents may recur by chance.


@dataclass(frozen=True, kw_only=True)
class DataRecord:
    """What run.json says of the data. A default is what a release meant by leaving the key out."""

    data: list[dict[str, Any]] = field(default_factory=list)  # each training source's identity
    data_rules: int = 1  # among the `RULE_SETS`
    data_files: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by use, for each source
    packed: list[int | None] | None = None  # each source's sequences in an epoch, if it is packed as documents
    excluded_files: FilePlaces = field(default_factory=dict)
    leaks: list[list[list[int]]] = field(default_factory=list)  # for each source, the spans of validation text
    copies_of_validation: list[str] = field(default_factory=list)


def begin_corpus(data: DataSection, tokenizer: Tokenizer, parent: DataRecord | None) -> Corpus:
    """Open and check a new run's data. `parent` is the record of the run that it is forked from."""
    parent = parent or DataRecord()
    files = _hashed_in_full(list_files(data), parent)
    if edited := _edited_between_samples(files, parent):
        log.warning("%s has been edited since the parent run read it.", some_of(edited))
    data = with_kinds(data, files, tokenizer)
    corpus = open_files(data, files, tokenizer)
    leaks = _leaks_in(corpus)
    if copies := [file for source, spans in zip(corpus.train, leaks) for file in _copies_among(source, spans)]:
        note(f"{some_of([file.name for file in copies])} is validation data, and is left out of training.")
        digests = [file.digest for file in copies]
        with muted():
            corpus = replace(open_files(data, files.without(digests), tokenizer), copies=digests)
        leaks = _leaks_in(corpus)
    for source, spans in zip(corpus.train, leaks):
        if tokens := length_of(spans):
            note(f"{source.name} has {tokens:,} token(s) of validation text, which are never targets.")
    check_corpus(corpus)
    inherited = _inherited_places(corpus, parent)
    return replace(corpus, exclusions=find_exclusions(data.exclude, corpus.train, inherited, leaks))


def _leaks_in(corpus: Corpus) -> list[Ints]:
    sets = corpus.validation if corpus.validation_sources else {}  # held-out documents are chosen by their text
    return find_leaks([source.stream for source in corpus.train], sets, corpus.tokenizer).spans


def _copies_among(source: Tokenized, leaks: Ints) -> list[File]:
    """List a source's files that hold nothing but validation text, give or take what stands between its pieces."""
    sizes, leaked = Counter[str](), Counter[str]()
    for part in source.stream.parts:
        sizes[part.origin] += len(part.span)
    for start, stop in leaks.tolist():
        for part, span in source.stream.stretches(start, stop - start):
            leaked[part.origin] += len(span)
    copies = {name for name, size in sizes.items() if leaked[name] >= COPY_SHARE * size}
    if copies == sizes.keys():
        raise InputError(
            f"All of {source.source.location} is validation data, so none of it can be trained on. Give "
            "data.validation other text, or leave it out to hold some documents out."
        )
    return [file for file in source.files if file.name in copies]


def _inherited_places(corpus: Corpus, parent: DataRecord) -> FilePlaces:
    """Find the files of the parent's exclusions by their content. One may be gone."""
    places: dict[str, list[list[int]]] = {}
    for number, source in enumerate(corpus.train):
        for place, file in enumerate(source.files):
            for key in (file.digest, file.name):
                places.setdefault(key, []).append([number, place])
    found, theirs = dict[str, Any](), _recorded(parent, "train")
    for each in corpus.data.exclude:
        if each.file in parent.excluded_files:
            files = [theirs[source][place] for source, place in parent.excluded_files[each.file]]
            found[each.file] = files and (places.get(files[0].digest) or places.get(files[0].name, []))
            if found[each.file] and files[0].digest not in places and each.record != "all":
                raise InputError(
                    f"{files[0].name} has been edited, so the parent's data.exclude may name other documents in it. "
                    "Put new text in a file of its own, or take the documents out and set data.exclude=[]."
                )
    return found


def record_of(corpus: Corpus) -> dict[str, Any]:
    """Return the fields of a `DataRecord`."""
    packed = [each.packing.sequences if each.packing else None for each in corpus.train]
    return {
        "data": corpus.identity(),
        "packed": packed if any(packed) else None,
        "excluded_files": corpus.exclusions.files,
        "leaks": [each.tolist() for each in corpus.exclusions.leaks],
        "copies_of_validation": list(corpus.copies),
        "data_rules": corpus.train[0].files[0].rules,
        "data_files": {
            "train": [_source_record(each) for each in corpus.train],
            "validation": [_source_record(each) for each in corpus.validation_sources],
        },
    }


def pin_revisions(data: DataSection, earlier: DataSection | None) -> DataSection:
    """Pin each hub data set to a commit. `earlier` is the data section of the run that this one goes on from."""
    before = [*earlier.train, *earlier.validation] if earlier else []
    commits: dict[tuple[str | None, str | None], str | None] = {}

    def pinned(source: Source) -> Source:
        if not is_on_hub(source):
            return source
        same = [old for old in before if old.dataset == source.dataset and old.revision]
        if same and source.revision is None:
            closest = max(same, key=lambda old: (old.config == source.config, old.split == source.split))
            return source.model_copy(update={"revision": closest.revision})
        if (key := (source.dataset, source.revision)) not in commits:
            commits[key] = commit_of(source)
        return source.model_copy(update={"revision": commits[key] or source.revision})

    return data.model_copy(update={key: list(map(pinned, getattr(data, key))) for key in ("train", "validation")})


def reopen_corpus(data: DataSection, tokenizer: Tokenizer, record: DataRecord, run: str, relist: bool = True) -> Corpus:
    """Reopen the data that a run began with. A launch lists the sources again, once, to notice any change in them.

    Without `relist`, the files on record are taken for as long as their sizes and times are the same.
    """
    if record.data_rules not in RULE_SETS:
        raise InputError(f"{run} chose its data by rules that this Ostro does not know. Upgrade Ostro to open it.")
    copies = record.copies_of_validation
    files = None if relist else _files_on_record(data, record)
    if files is None:
        listed = list_files(data, RULE_SETS[record.data_rules], partial(_own_downloads, record))
        files = _hashed_in_full(listed.without(copies), record)
    if relist:  # a validation set may be new
        data = with_kinds(data, files, tokenizer, uses=["validation"])
    corpus = open_files(data, files, tokenizer)
    pairs = zip(record.data, corpus.identity())
    changes = [_what_changed(old, new, files) for old, new in pairs if old["digest"] != new["digest"]]
    changes += [f"{name} was edited" for name in _edited_between_samples(files, record)]
    if changes:
        raise InputError(
            f"The training data has changed since {run} began: {changes[0]}. "
            "Put the old data back, or choose a new run_dir: with fork.from, it goes on from these weights."
        )
    leaks = [np.array(each, np.int64).reshape(-1, 2) for each in record.leaks or [[]] * len(corpus.train)]
    with muted():
        excluded = find_exclusions(data.exclude, corpus.train, record.excluded_files, leaks)
    return replace(corpus, exclusions=excluded, copies=copies)


def refuse_trained_text(corpus: Corpus, record: DataRecord, run: str, trained: Callable[[], Corpus]) -> None:
    """Check the validation sets that came after a run had begun, too late to be kept out of what it `trained` on."""
    known = {file.digest for files in _recorded(record, "validation") for file in files}
    new = {each.name: each.stream for each in corpus.validation_sources if {f.digest for f in each.files} - known}
    if not new or not record.data_files:
        return
    theirs = trained()
    found = find_leaks([source.stream for source in theirs.train], new, corpus.tokenizer)
    pairs = zip(found.spans, theirs.exclusions.leaks)
    if all(length_of(merged([now, then])) == length_of(then) for now, then in pairs):
        return
    for name, share in found.shares.items():
        if share > MAX_LATE_LEAK:
            raise InputError(f"{share:.0%} of the validation set {name} is training text of {run}. Take another.")
        if share:
            log.warning("%.2g%% of the validation set %s is training text of %s.", 100 * share, name, run)


def _own_downloads(record: DataRecord, source: Source, use: str) -> list[File] | None:
    """Return the copies that a run began with, if they are as they were, whatever has become of the originals."""
    origins = [each["origin"] for each in record.data_files.get(use, [])]
    if not is_url(source.path) or _origin(source) not in origins:
        return None
    files = _recorded(record, use)[origins.index(_origin(source))]
    return files if _are_untouched(files) else None


def _are_untouched(files: list[File]) -> bool:
    with suppress(OSError):  # such as a download, on a machine with a cache of its own
        return all(file_stamp(file.path, file.format) == file.stamp for file in files)
    return False


def _origin(source: Source) -> str:
    """Hash all that decides which files a source has."""
    keys = ("path", "dataset", "config", "split", "revision", "format", "dtype")
    return digest([getattr(source, key) for key in keys])[:16]


def _source_record(tokenized: Tokenized) -> dict[str, Any]:
    files = [
        {"name": file.name, "format": file.format, "size": file.size, "digest": file.digest, "stamp": file.stamp}
        | ({"path": str(file.path)} if str(file.path) != file.name else {})
        | ({"whole_digest": file.whole_digest} if file.whole_digest else {})
        for file in tokenized.files
    ]
    return {"name": tokenized.name, "origin": _origin(tokenized.source), "files": files}


def _recorded(record: DataRecord, use: str) -> list[list[File]]:
    return [
        [
            File(**each | {"path": Path(each.get("path", each["name"])), "rules": record.data_rules})
            for each in source["files"]
        ]
        for source in record.data_files.get(use, [])
    ]


def _files_on_record(data: DataSection, record: DataRecord) -> SourceFiles | None:
    for use in ("train", "validation"):
        origins = [source["origin"] for source in record.data_files.get(use, [])]
        if origins != [_origin(source) for source in getattr(data, use)]:
            return None
    files = SourceFiles(_recorded(record, "train"), _recorded(record, "validation"))
    return files if all(map(_are_untouched, files.train + files.validation)) else None


def _hashed_in_full(files: SourceFiles, record: DataRecord) -> SourceFiles:
    """Hash in full each token file whose times are new: the samples that name it miss an edit between them."""
    known = {(file.path, file.stamp): file.whole_digest for each in _recorded(record, "train") for file in each}

    def whole_digest(file: File) -> str:
        hashes = (content_hash(path) for path in with_index(file.path))
        try:
            return known.get((file.path, file.stamp)) or digest(list(hashes))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or file.name}: {error.strerror}.") from None

    mapped = [file for each in files.train for file in each if file.format == "tokens"]
    progress = Progress("hashing token files", len(mapped), quiet=True)
    hashed = {}
    pool = ThreadPoolExecutor(_HASHING_THREADS)
    try:
        for file, content in zip(mapped, pool.map(whole_digest, mapped)):
            hashed[file] = replace(file, whole_digest=content)
            progress.update(len(hashed))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C does not wait for terabytes
    return replace(files, train=[[hashed.get(file, file) for file in each] for each in files.train])


def _edited_between_samples(files: SourceFiles, record: DataRecord) -> list[str]:
    known: dict[str, set[str]] = {}
    for file in (file for each in _recorded(record, "train") for file in each):
        if file.whole_digest:
            known.setdefault(file.digest, set()).add(file.whole_digest)
    now = [file for each in files.train for file in each if file.digest in known]
    return [file.name for file in now if file.whole_digest not in known[file.digest]]


def _what_changed(old: dict[str, Any], new: dict[str, Any], files: SourceFiles) -> str:
    before, after = set(old["files"].values()), set(new["files"].values())
    fresh = [name for name, content in new["files"].items() if content not in before]
    gone = [name for name, content in old["files"].items() if content not in after]
    if fresh:
        return f"{fresh[0]} is new or was edited" + (f", and {len(fresh) - 1} more" if fresh[1:] else "")
    if gone and any(file.digest.startswith(old["files"][gone[0]]) for each in files.validation for file in each):
        return f"{gone[0]} is now validation data"
    if gone:
        return f"{gone[0]} is missing" + (f", and {len(gone) - 1} more" if gone[1:] else "")
    return f"its files are ordered, read or held out differently ({old['tokens']:,} tokens, now {new['tokens']:,})"
