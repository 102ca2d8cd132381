"""Hugging Face data sets: the commit that a name stands for, and the Arrow files that `datasets` makes of it."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from ostro.config.data import Source
from ostro.data.cache_folder import cache_home
from ostro.data.reporter import Reporter
from ostro.data.sealed import read_sealed, write_sealed
from ostro.errors import InputError, require
from ostro.files import digest
from ostro.progress import if_slow
from ostro.urls import redacted

log = logging.getLogger("ostro")
TIMEOUT = 30  # seconds


def is_on_hub(source: Source) -> bool:
    return source.dataset is not None and not Path(source.dataset).expanduser().exists()


def commit_of(source: Source) -> str | None:
    """What the source's revision is now, or was when the hub was last reached. None if it never was."""
    if source.revision and re.fullmatch(r"[0-9a-f]{40}", source.revision):
        return source.revision
    from huggingface_hub import HfApi

    memo = _memo("commit", source.dataset, source.revision)
    try:
        commit = HfApi().dataset_info(source.location, revision=source.revision, timeout=TIMEOUT).sha
    except Exception as error:  # the hub's errors have no common base across its versions
        if known := read_sealed(memo):
            log.warning("Cannot ask the hub about %s (%s). Using its last known commit.", source.dataset, _brief(error))
        return known["commit"] if known else None
    with suppress(OSError):
        write_sealed(memo, {"commit": commit})
    return commit


def dataset_files(source: Source, reporter: Reporter) -> dict[str, Path]:
    """The Arrow files in which `datasets` keeps one split. It is not called for a commit that it has loaded before."""
    split = source.split or "train"
    if "[" in split:
        raise InputError(f"The split {split} is a slice, which Ostro does not read. Name a whole split.")
    commit = commit_of(source) if is_on_hub(source) else None
    memo = _memo("files", source.dataset, source.config, split, commit)
    files = [Path(name) for name in (read_sealed(memo) or {"files": []})["files"]]
    if not (files and all(file.is_file() and _commits_in(file) <= {commit} for file in files)):
        files = _load(source, split, commit or source.revision)
        if commit and (others := {name for file in files for name in _commits_in(file)} - {commit}):
            raise InputError(
                f"The hub cannot be reached, and the cached copy of {source.dataset} is of the commit {min(others)}, "
                f"not {commit}. Try again, or set the source's `revision` to that one."
            )
        if commit:
            with suppress(OSError):
                write_sealed(memo, {"files": list(map(str, files))})
    reporter.note(f"Reading the {split} split of {source.dataset}" + (f" at {commit[:12]}." if commit else "."))
    # data.exclude and `trace` go by these names, so two configurations must not share them.
    folder = "/".join(filter(None, [source.dataset, source.config, split]))
    return {f"{folder}/{number:05}": path for number, path in enumerate(files)}


def _commits_in(file: Path) -> set[str]:
    """`datasets` names a cache folder after its commit. Offline it returns the latest one, whatever was asked for."""
    return set(re.findall("^[0-9a-f]{40}$", file.parent.name))


def _load(source: Source, split: str, revision: str | None) -> list[Path]:
    datasets = require("datasets", "datasets", f"The data set {source.dataset}")
    try:
        with if_slow(f"Opening {source.dataset}. The first time, a data set is downloaded whole."):
            table = datasets.load_dataset(
                source.dataset, source.config, split=split, revision=revision, keep_in_memory=False
            )
    except Exception as error:  # the library raises many kinds, and its messages list the valid choices
        raise InputError(redacted(f"Cannot load the data set {source.dataset}: {error}")) from None
    return [Path(entry["filename"]) for entry in table.cache_files]


def _memo(*key: str | None) -> Path:
    return cache_home() / "datasets" / f"{digest(key)[:32]}.json"


def _brief(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
