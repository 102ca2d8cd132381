"""Brings URLs and Hugging Face data sets to the local disk. Downloads never depend on a tokenizer."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from ostro.config.data import GLOB_SIGNS, Source
from ostro.data.selection import Listing, glob_root
from ostro.data.storage import building, cache_home, content_hash, read_sealed, remember, write_sealed
from ostro.errors import InputError, Unavailable, require
from ostro.files import digest, sync
from ostro.hub import is_outage
from ostro.progress import Progress, if_slow, note
from ostro.urls import MissingSecret, bare, hide, redacted, reveal

Choose = Callable[[Listing], list[str]]
TIMEOUT = 60.0  # seconds of silence; a download may take any time in all
RETRY_WAITS = (0.0, 1.0, 4.0, 15.0)  # seconds; they start over whenever a try gets further
_VERSION_KEYS = ("size", "ETag", "etag", "md5Hash", "Last-Modified", "LastModified", "mtime", "blob_id")
_HTTP = ("http://", "https://")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
log = logging.getLogger("ostro")

HUB_TIMEOUT = 30  # seconds
Commits = Callable[[Source], str | None]  # resolves a hub data set's revision


def download(url: str, choose: Choose, choice: list[Any] | None = None) -> dict[str, Path]:
    """Return local copies of a file, a glob or a folder, by URL without its secrets.

    `choose` picks among its files, and `choice` says how.
    """
    downloads = cache_home() / "downloads"
    memo = downloads / f"{digest([url, choice])[:32]}.json"
    try:
        system, path = _file_system(reveal(url))
        wanted = _list(system, path, choose)
    except ImportError as error:
        raise InputError(f"{url} needs another package: {error}") from None
    except Exception as error:  # each file system has errors of its own
        is_unknown = isinstance(error, MissingSecret)
        if isinstance(error, InputError) and not is_unknown:
            raise
        problem = str(error) if is_unknown else redacted(f"Cannot open {url}: {type(error).__name__}: {error}")
        earlier = (read_sealed(memo) or {}).get("copies") or _copies_of_v1(url, choose)
        if not earlier or _is_an_answer(error, may_expire=bare(url) != url):
            is_final = is_unknown or isinstance(error, ValueError) or _is_an_answer(error)
            raise (InputError if is_final else Unavailable)(problem) from None
        if damaged := [copy for copy in earlier.values() if not _is_sound(downloads / copy)]:
            raise InputError(f"{problem}. Its earlier copy, {downloads / damaged[0]}, is damaged or gone.") from None
        note(f"Cannot reach {url}; using the copy that was downloaded earlier.")
        return {name: downloads / copy for name, copy in earlier.items()}
    copies = {}
    for remote, details in wanted.items():
        name = bare(system.unstrip_protocol(remote))
        # A `.bin` and its `.idx` must land side by side, so both go by the version of the `.bin`.
        owner = remote.removesuffix(".idx") + ".bin" if remote.endswith(".idx") else remote
        version = [str(wanted.get(owner, details).get(key)) for key in _VERSION_KEYS]
        folder = digest([hide(system.unstrip_protocol(owner)), version])[:32]
        copies[name] = f"{folder}/{PurePosixPath(unquote(urlsplit(name).path)).name or 'file'}"
        copy = downloads / copies[name]
        if not _is_sound(copy):
            with building(downloads, folder):
                _fetch(system, remote, copy, details)
        elif set(version) == {"None"}:
            note(f"The server does not say if {name} has changed. To fetch it again, delete {copy.parent}.")
    if read_sealed(memo) != {"copies": copies}:
        remember(memo, {"copies": copies})
    return {name: downloads / copy for name, copy in copies.items()}


def _is_an_answer(error: BaseException, may_expire: bool = False) -> bool:
    """Tell a server that has no such file, or will not give it, from one that cannot be reached.

    A signature that `may_expire` is refused sooner or later, which says nothing of the file.
    """
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return status in (404, 410) or (not may_expire and status in range(400, 500) and status not in (408, 429))
    cause = error.__cause__
    if cause and (isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")):
        return _is_an_answer(cause, may_expire)  # over HTTP, fsspec makes a FileNotFoundError of any failure
    return isinstance(error, FileNotFoundError | PermissionError)


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    if not url.startswith(_HTTP):
        return fsspec.core.url_to_fs(url)
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=TIMEOUT, sock_read=TIMEOUT)
    configured = fsspec.config.conf.get(urlsplit(url).scheme, {}).get("client_kwargs", {})
    return fsspec.core.url_to_fs(url, client_kwargs=configured | {"timeout": timeout})


def _list(system: Any, path: str, choose: Choose) -> dict[str, dict[str, Any]]:
    system.invalidate_cache()
    over_http = path.startswith(_HTTP)  # where `?` starts a query and pages look like folders
    listing = Listing([path], "file", path, system.cat_file)
    if any(sign in (urlsplit(path).path if over_http else path) for sign in GLOB_SIGNS):
        matches = system.glob(path)
        listing = replace(listing, names=matches, kind="glob", root=glob_root(path, matches))
    elif path.endswith("/") if over_http else system.isdir(path):
        listing = replace(listing, names=system.find(path), kind="folder")
    public = {bare(name): name for name in listing.names} if over_http else {}
    shown = replace(listing, names=list(public), root=bare(listing.root), read=lambda name: listing.read(public[name]))
    names = [public[name] for name in choose(shown)] if over_http else choose(listing)
    indexes = [name.removesuffix(".bin") + ".idx" for name in names if name.endswith(".bin")]
    details = {name: system.info(name) for name in [*names, *filter(system.exists, indexes)]}
    return {name: entry for name, entry in details.items() if entry["type"] == "file"}


def _copies_of_v1(url: str, choose: Choose) -> dict[str, str]:
    """Find a URL's copies in a memo with no checksum, which lists the files of every split."""
    copies = read_sealed(cache_home() / "downloads" / f"{digest(url)[:32]}.json", accept_unsealed=True) or {}
    if len(copies) < 2:
        return copies
    names = choose(Listing(list(copies), "glob", os.path.commonpath(list(copies)), lambda name: b""))
    return {name: copies[name] for name in names}


def _hash_file(copy: Path) -> Path:
    return copy.parent.with_name(f"{copy.parent.name}-{digest(copy.name)[:8]}.json")


def _is_sound(copy: Path) -> bool:
    """Return whether a copy is as it was downloaded. One with no stored hash only has to exist."""
    if not copy.exists() or not _hash_file(copy).exists():
        return copy.exists()
    return read_sealed(_hash_file(copy)) == {"sha256": content_hash(copy)}


def _fetch(system: Any, remote: str, copy: Path, details: dict[str, Any]) -> None:
    """Download a file, with retries. Partial data is kept, and over HTTP the next try asks only for the rest."""
    if _is_sound(copy):  # another process got there first
        return
    if copy.exists():
        note(f"{copy} is damaged. Downloading it again.")
    copy.parent.mkdir(exist_ok=True)
    partial = _hash_file(copy).with_suffix(".part")
    advance = Progress(f"downloading {copy.name}", details.get("size") or 0, quiet=True).update
    waits = iter(RETRY_WAITS)
    furthest = 0
    while True:
        try:
            if remote.startswith(_HTTP):
                with partial.open("ab") as file:
                    _get_rest(system, remote, file, details, advance)
            else:
                system.get_file(remote, str(partial), callback=_progress_hook(advance))
            break
        except Exception as error:  # each file system has errors of its own
            if isinstance(error, OSError) and (error.errno in _DISK_FULL or str(error.filename) == str(partial)):
                raise  # the fault is on this machine
            if partial.exists() and partial.stat().st_size > furthest:
                waits = iter(RETRY_WAITS)
                furthest = partial.stat().st_size
            if _is_an_answer(error) or (wait := next(waits, None)) is None:
                problem = f"Downloading {hide(remote)} failed: {type(error).__name__}: {error}. Try again."
                raise (InputError if _is_an_answer(error) else Unavailable)(redacted(problem)) from None
            time.sleep(wait)
    sync(partial)
    partial.replace(copy)
    write_sealed(_hash_file(copy), {"sha256": content_hash(copy)})


def _progress_hook(advance: Callable[[int], None]) -> Any:
    from fsspec.callbacks import Callback

    return Callback(hooks={"": lambda _, done, **__: advance(done)})


def _get_rest(system: Any, url: str, file: BinaryIO, details: dict[str, Any], advance: Callable[[int], None]) -> None:
    size = details.get("size") or 0
    version = details.get("ETag") or details.get("Last-Modified")
    headers = dict(system.kwargs.get("headers", {}))
    kept = file.tell()
    if size:
        headers["Accept-Encoding"] = "identity"  # as when the size was asked for, so that ranges count the same bytes
    if 0 < kept < size:
        headers |= {"Range": f"bytes={kept}-"} | ({"If-Range": version} if version else {})

    async def on_answer(response: Any) -> None:
        nonlocal kept
        response.raise_for_status()
        if response.status != HTTPStatus.PARTIAL_CONTENT:  # the whole file is coming
            kept = file.truncate(0)

    def on_progress(done: int) -> None:
        file.flush()  # so that a killed download keeps what it got
        advance(kept + done)

    system.get_file(url, file, headers=headers, raise_for_status=on_answer, callback=_progress_hook(on_progress))
    if kept and file.tell() != size:
        file.truncate(0)
        raise ValueError(f"its pieces do not add up to {size:,} bytes")


def is_on_hub(source: Source) -> bool:
    return source.dataset is not None and not Path(source.dataset).expanduser().exists()


def commit_of(source: Source) -> str | None:
    """Resolve a hub data set's revision to a commit: the last known one if offline, or None if there is none."""
    if source.revision and re.fullmatch(r"[0-9a-f]{40}", source.revision):
        return source.revision
    from huggingface_hub import HfApi

    memo = _memo("commit", source.dataset, source.revision)
    try:
        commit = HfApi().dataset_info(source.location, revision=source.revision, timeout=HUB_TIMEOUT).sha
    except Exception as error:  # the hub's errors have no common base across its versions
        if known := read_sealed(memo):
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            log.warning("Cannot ask the hub about %s (%s). Using its last known commit.", source.dataset, cause)
        return known["commit"] if known else None
    remember(memo, {"commit": commit})
    return commit


def dataset_files(source: Source) -> dict[str, Path]:
    """Return the Arrow files in which `datasets` keeps one split. A commit is loaded only once."""
    split = source.split or "train"
    if "[" in split:
        raise InputError(f"The split {split} is a slice, which Ostro does not read. Name a whole split.")
    commit = commit_of(source) if is_on_hub(source) else None
    memo = _memo("files", source.dataset, source.config, split, commit)
    files = [Path(name) for name in (read_sealed(memo) or {"files": []})["files"]]
    if not (files and all(file.is_file() and _commits_in(file) <= {commit} for file in files)):
        files = _load(source, split, commit or source.revision)
        if commit and (others := {name for file in files for name in _commits_in(file)} - {commit}):
            raise Unavailable(
                f"The hub cannot be reached, and the cached copy of {source.dataset} is of the commit {min(others)}, "
                f"not {commit}. Try again, or set the source's `revision` to that one."
            )
        if commit:
            remember(memo, {"files": list(map(str, files))})
    note(f"Reading the {split} split of {source.dataset}" + (f" at {commit[:12]}." if commit else "."))
    # data.exclude and `trace` go by these names, so two configurations must not share them.
    folder = "/".join(filter(None, [source.dataset, source.config, split]))
    return {f"{folder}/{number:05}": path for number, path in enumerate(files)}


def _commits_in(file: Path) -> set[str]:
    """Return the commit that a cached file's folder is named after, if any.

    `datasets` names a cache folder after its commit. Offline it returns the latest one, whatever was asked for.
    """
    return set(re.findall("^[0-9a-f]{40}$", file.parent.name))


def _load(source: Source, split: str, revision: str | None) -> list[Path]:
    datasets = require("datasets", "datasets", f"The data set {source.dataset}")
    try:
        with if_slow(f"Opening {source.dataset}. The first time, a data set is downloaded whole."):
            table = datasets.load_dataset(
                source.dataset, source.config, split=split, revision=revision, keep_in_memory=False
            )
    except Exception as error:  # the library raises many kinds, and its messages list the valid choices
        kind = Unavailable if is_outage(error) else InputError
        raise kind(redacted(f"Cannot load the data set {source.dataset}: {error}")) from None
    return [Path(entry["filename"]) for entry in table.cache_files]


def load_pinned(load: Callable[..., Any], commits: Commits, path: str, *given: Any, **options: Any) -> Any:
    """Call another library's `datasets.load_dataset` at a fixed commit. If that was loaded before, ask no hub."""
    import datasets

    source = Source(dataset=path, revision=options.get("revision"))
    if "/" not in path or not is_on_hub(source) or "split" in options or not (commit := commits(source)):
        return load(path, *given, **options)
    memo = _memo("splits", path, repr([given, sorted(options.items())]), commit)
    known = (read_sealed(memo) or {}).get("splits", {})
    if known and all(files and all(map(os.path.isfile, files)) for files in known.values()):
        parts = {split: list(map(datasets.Dataset.from_file, files)) for split, files in known.items()}
        return datasets.DatasetDict({split: datasets.concatenate_datasets(each) for split, each in parts.items()})
    loaded = load(path, *given, **options | {"revision": commit})
    remember(memo, {"splits": {key: [each["filename"] for each in loaded[key].cache_files] for key in loaded}})
    return loaded


def _memo(*key: str | None) -> Path:
    return cache_home() / "datasets" / f"{digest(key)[:32]}.json"
