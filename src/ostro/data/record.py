"""What a run keeps on record of its data, and how it finds the same data again."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ostro.config.data import DataSection, Source
from ostro.data.cache import is_read_as_in_v1
from ostro.data.checks import check_corpus
from ostro.data.corpus import Corpus, FilePlaces, Tokenized, find_exclusions, open_files, with_kinds
from ostro.data.downloads import commit_of, is_on_hub
from ostro.data.leaks import find_leaks, length_of, merged
from ostro.data.order import Ints
from ostro.data.reporter import Reporter, Silent
from ostro.data.selection import some_of
from ostro.data.sources import File, SourceFiles, file_stamp, list_files, with_index
from ostro.data.storage import content_hash
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError
from ostro.files import digest
from ostro.urls import is_url

log = logging.getLogger("ostro")
Record = dict[str, Any]  # the data's keys in a run's run.json
RULES = 2  # by which files and fields are chosen; a run of Ostro 0.1 has none on record, and keeps rules 1
_HASHING_THREADS = 8
COPY_SHARE = 0.95  # of a file's tokens
MAX_LATE_LEAK = 0.25  # of a set. Short documents may recur by chance.


def begin_corpus(
    data: DataSection, tokenizer: Tokenizer, parent: Record | None, reporter: Reporter | None = None
) -> Corpus:
    """The data of a new run. `parent` is the record of the run that it is forked from."""
    reporter = reporter or Silent()
    files = _hashed_whole(list_files(data, reporter), parent or {}, reporter)
    if edited := _edited_between_samples(files, parent or {}):
        log.warning("%s has been edited since the parent run read it.", some_of(edited))
    data = with_kinds(data, files, tokenizer, reporter)
    corpus = open_files(data, files, tokenizer, reporter)
    leaks = _leaks_in(corpus, reporter)
    if copies := [file for source, spans in zip(corpus.train, leaks) for file in _copies_among(source, spans)]:
        reporter.note(f"{some_of([file.name for file in copies])} is validation data, and is left out of training.")
        digests = [file.digest for file in copies]
        corpus = replace(open_files(data, files.without(digests), tokenizer, Silent()), copies=digests)
        leaks = _leaks_in(corpus, Silent())
    for source, spans in zip(corpus.train, leaks):
        if tokens := length_of(spans):
            reporter.note(f"{source.name} has {tokens:,} token(s) of validation text, which are never targets.")
    check_corpus(corpus, reporter)
    inherited = _inherited_places(corpus, parent or {})
    return replace(corpus, exclusions=find_exclusions(data.exclude, corpus.train, reporter, inherited, leaks))


def _leaks_in(corpus: Corpus, reporter: Reporter) -> list[Ints]:
    sets = corpus.validation if corpus.validation_sources else {}  # held-out documents are chosen by their text
    return find_leaks([source.stream for source in corpus.train], sets, corpus.tokenizer, reporter).spans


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


def _inherited_places(corpus: Corpus, parent: Record) -> FilePlaces:
    """Find the files of the parent's exclusions by their content. One may be gone."""
    places: dict[str, list[list[int]]] = {}
    for number, source in enumerate(corpus.train):
        for place, file in enumerate(source.files):
            for key in (file.digest, file.name):
                places.setdefault(key, []).append([number, place])
    found, theirs = dict[str, Any](), _recorded(parent, "train")
    for each in corpus.data.exclude:
        if each.file in parent.get("excluded_files", {}):
            files = [theirs[source][place] for source, place in parent["excluded_files"][each.file]]
            found[each.file] = files and (places.get(files[0].digest) or places.get(files[0].name, []))
            if found[each.file] and files[0].digest not in places and each.record != "all":
                raise InputError(
                    f"{files[0].name} has been edited, so the parent's data.exclude may name other documents in it. "
                    "Put new text in a file of its own, or take the documents out and set data.exclude=[]."
                )
    return found


def record_of(corpus: Corpus) -> Record:
    packed = [each.packing.sequences if each.packing else None for each in corpus.train]  # in an epoch
    return {
        "data": corpus.identity(),
        **({"packed": packed} if any(packed) else {}),
        **({"excluded_files": corpus.exclusions.files} if corpus.exclusions.files else {}),
        **({"leaks": leaks} if any(leaks := [each.tolist() for each in corpus.exclusions.leaks]) else {}),
        **({"copies_of_validation": corpus.copies} if corpus.copies else {}),
        "data_rules": 1 if corpus.train[0].files[0].as_in_v1 else RULES,
        "data_files": {
            "train": [_source_record(each) for each in corpus.train],
            "validation": [_source_record(each) for each in corpus.validation_sources],
        },
    }


def pin_revisions(data: DataSection, earlier: DataSection | None) -> DataSection:
    """The data section of the resolved recipe. `earlier` is that of the run which this one goes on from."""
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


def reopen_corpus(
    data: DataSection,
    tokenizer: Tokenizer,
    record: Record,
    run: str,
    reporter: Reporter | None = None,
    relist: bool = True,
) -> Corpus:
    """The data that a run began with. A launch lists the sources again, once, to notice any change in them.

    Without `relist`, the files on record are taken for as long as their sizes and times are the same.
    """
    reporter = reporter or Silent()
    rules = record.get("data_rules", 1)
    if rules not in (1, RULES):
        raise InputError(f"{run} chose its data by rules that this Ostro does not know. Upgrade Ostro to open it.")
    copies = record.get("copies_of_validation", [])
    files = None if relist else _files_on_record(data, record)
    if files is None:
        listed = list_files(data, reporter, rules == 1, partial(_own_downloads, record))
        files = _hashed_whole(listed.without(copies), record, reporter)
    if relist:  # a validation set may be new
        data = with_kinds(data, files, tokenizer, reporter, uses=["validation"])
    corpus = open_files(data, files, tokenizer, reporter)
    pairs = zip(record["data"], corpus.identity())
    changes = [_what_changed(old, new, files) for old, new in pairs if old["digest"] != new["digest"]]
    changes += [f"{name} was edited" for name in _edited_between_samples(files, record)]
    if changes:
        raise InputError(
            f"The training data has changed since {run} began: {changes[0]}. "
            "Put the old data back, or choose a new run_dir: with fork.from, it goes on from these weights."
        )
    if relist and rules == 1 and (difference := _how_a_new_run_differs(data, corpus, files)):
        log.warning("%s goes on with its data as Ostro 0.1 read it. A new run %s", run, difference)
    leaks = [np.array(each, np.int64).reshape(-1, 2) for each in record.get("leaks", [[]] * len(corpus.train))]
    excluded = find_exclusions(data.exclude, corpus.train, Silent(), record.get("excluded_files", {}), leaks)
    return replace(corpus, exclusions=excluded, copies=copies)


def refuse_trained_text(corpus: Corpus, record: Record, run: str, trained: Callable[[], Corpus]) -> None:
    """Check the validation sets that came after a run had begun, too late to be kept out of what it `trained` on."""
    known = {file.digest for files in _recorded(record, "validation") for file in files}
    new = {each.name: each.stream for each in corpus.validation_sources if {f.digest for f in each.files} - known}
    if not new or "data_files" not in record:
        return
    theirs = trained()
    found = find_leaks([source.stream for source in theirs.train], new, corpus.tokenizer, Silent())
    if all(
        length_of(merged([now, then])) == length_of(then) for now, then in zip(found.spans, theirs.exclusions.leaks)
    ):
        return
    for name, share in found.shares.items():
        if share > MAX_LATE_LEAK:
            raise InputError(f"{share:.0%} of the validation set {name} is training text of {run}. Take another.")
        if share:
            log.warning("%.2g%% of the validation set %s is training text of %s.", 100 * share, name, run)


def _own_downloads(record: Record, source: Source, use: str) -> list[File] | None:
    """Return the copies that a run began with, if they are as they were, whatever has become of the originals."""
    origins = [each["origin"] for each in record.get("data_files", {}).get(use, [])]
    if not is_url(source.path) or _origin(source) not in origins:
        return None
    files = _recorded(record, use)[origins.index(_origin(source))]
    with suppress(OSError):
        if all(file_stamp(file.path, file.format) == file.stamp for file in files):
            return files
    return None


def _origin(source: Source) -> str:
    """Names all that decides which files a source has."""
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


def _recorded(record: Record, use: str) -> list[list[File]]:
    as_in_v1 = record.get("data_rules", 1) == 1
    return [
        [
            File(**each | {"path": Path(each.get("path", each["name"])), "as_in_v1": as_in_v1})
            for each in source["files"]
        ]
        for source in record.get("data_files", {}).get(use, [])
    ]


def _files_on_record(data: DataSection, record: Record) -> SourceFiles | None:
    for use in ("train", "validation"):
        origins = [source["origin"] for source in record.get("data_files", {}).get(use, [])]
        if origins != [_origin(source) for source in getattr(data, use)]:
            return None
    files = SourceFiles(_recorded(record, "train"), _recorded(record, "validation"))
    try:
        return files if all(file_stamp(file.path, file.format) == file.stamp for file in files.all()) else None
    except OSError:  # such as a download, on a machine with a cache of its own
        return None


def _hashed_whole(files: SourceFiles, record: Record, reporter: Reporter) -> SourceFiles:
    """Samples name a token file, and miss an edit between them. It is read through whenever its times are new."""
    known = {(file.path, file.stamp): file.whole_digest for each in _recorded(record, "train") for file in each}

    def whole_digest(file: File) -> str:
        hashes = (content_hash(path, Silent()) for path in with_index(file.path))
        try:
            return known.get((file.path, file.stamp)) or digest(list(hashes))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or file.name}: {error.strerror}.") from None

    mapped = [file for each in files.train for file in each if file.format == "tokens"]
    advance = reporter.task("hashing token files", len(mapped))
    hashed = {}
    pool = ThreadPoolExecutor(_HASHING_THREADS)
    try:
        for file, content in zip(mapped, pool.map(whole_digest, mapped)):
            hashed[file] = replace(file, whole_digest=content)
            advance(len(hashed))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C does not wait for terabytes
    return replace(files, train=[[hashed.get(file, file) for file in each] for each in files.train])


def _edited_between_samples(files: SourceFiles, record: Record) -> list[str]:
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


def _how_a_new_run_differs(data: DataSection, corpus: Corpus, files: SourceFiles) -> str | None:
    try:
        today = list_files(data, Silent())
        for each in (*corpus.train, *corpus.validation_sources):
            for file in each.files:
                if not is_read_as_in_v1(file, each.source, each.fields):
                    return f"would drop the space after each delimiter in {file.name}."
    except InputError as error:
        return f"would be refused: {error}"
    for ours, theirs in zip([*files.train, *files.validation], [*today.train, *today.validation]):
        formats = {file.name: file.format for file in theirs}
        if dropped := [file.name for file in ours if file.name not in formats]:
            return f"would leave out {some_of(dropped)}."
        if other := [file.name for file in ours if formats[file.name] != file.format]:
            return f"would read {other[0]} as {formats[other[0]]}."
    return None
