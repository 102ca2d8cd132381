"""What a run keeps on record of its data, and how it finds the same data again."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ostro.config.data import DataSection, Source
from ostro.data.cache_v1 import is_read_as_in_v1
from ostro.data.chat.kinds import with_kinds
from ostro.data.checks import check_corpus
from ostro.data.corpus import Corpus, Tokenized, open_files
from ostro.data.exclusions import find_exclusions
from ostro.data.hashes import content_hash
from ostro.data.hub_datasets import commit_of, is_on_hub
from ostro.data.listing import some_of
from ostro.data.locate import File, file_stamp, with_index
from ostro.data.reporter import Reporter, Silent
from ostro.data.sources import SourceFiles, list_files
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError
from ostro.files import digest

log = logging.getLogger("ostro")
Record = dict[str, Any]  # the data's keys in a run's run.json
RULES = 2  # by which files and fields are chosen; a run of Ostro 0.1 has none on record, and keeps rules 1
_HASHING_THREADS = 8


def begin_corpus(
    data: DataSection, tokenizer: Tokenizer, parent: Record | None, reporter: Reporter | None = None
) -> Corpus:
    """The data of a new run. `parent` is the record of the run that it is forked from."""
    reporter = reporter or Silent()
    files = _hashed_whole(list_files(data, reporter), parent or {}, reporter)
    if edited := _edited_between_samples(files, parent or {}):
        log.warning("%s has been edited since the parent run read it.", some_of(edited))
    corpus = open_files(with_kinds(data, files, tokenizer, reporter), files, tokenizer, reporter)
    check_corpus(corpus, reporter)
    return replace(corpus, exclusions=find_exclusions(data.exclude, corpus.train, reporter))


def record_of(corpus: Corpus) -> Record:
    packed = [each.packing.sequences if each.packing else None for each in corpus.train]  # in an epoch
    return {
        "data": corpus.identity(),
        **({"packed": packed} if any(packed) else {}),
        **({"excluded_files": corpus.exclusions.files} if corpus.exclusions.files else {}),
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
            if commits[key] is None:
                log.warning("The hub does not tell the commit of %s, so the recipe cannot pin it.", source.dataset)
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
    files = None if relist else _files_on_record(data, record)
    files = files or _hashed_whole(list_files(data, reporter, as_in_v1=rules == 1), record, reporter)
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
    excluded = find_exclusions(data.exclude, corpus.train, Silent(), record.get("excluded_files"))
    return replace(corpus, exclusions=excluded)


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
