"""Brings fsspec URLs and Hugging Face data sets to the local disk. Downloads never depend on a tokenizer."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from ostro.config.data import Source
from ostro.data.home import Reporter, building, cache_home
from ostro.errors import InputError, require
from ostro.files import digest, read_json, replacing, write_json
from ostro.progress import if_slow

_VERSION_KEYS = ("size", "ETag", "etag", "md5Hash", "Last-Modified", "LastModified", "mtime", "blob_id")


def download(url: str, choose: Callable[[list[str]], list[str]], reporter: Reporter) -> dict[str, Path]:
    """Local copies of a file, a glob or a folder, by URL. `choose` picks a folder's data files."""
    import fsspec

    downloads = cache_home() / "downloads"
    listing = downloads / f"{digest(url)[:32]}.json"
    try:
        system, path = fsspec.core.url_to_fs(url)
        wanted = _list(system, path, choose)
    except ImportError as error:
        raise InputError(f"{url} needs another package: {error}") from None
    except Exception as error:  # each file system has errors of its own
        if listing.exists():
            reporter.note(f"Cannot reach {url}; using the copy that was downloaded earlier.")
            return {name: downloads / copy for name, copy in read_json(listing).items()}
        raise InputError(f"Cannot open {url}: {type(error).__name__}: {error}") from None
    copies = {}
    for remote, details in wanted.items():
        name = system.unstrip_protocol(remote)
        # A `.bin` and its `.idx` must land side by side, so both go by the version of the `.bin`.
        owner = remote.removesuffix(".idx") + ".bin" if remote.endswith(".idx") else remote
        version = [str(wanted.get(owner, details).get(key)) for key in _VERSION_KEYS]
        folder = digest([system.unstrip_protocol(owner), version])[:32]
        copies[name] = f"{folder}/{PurePosixPath(unquote(urlsplit(name).path)).name or 'file'}"
        if set(version) == {"None"} and (downloads / copies[name]).exists():
            reporter.note(
                f"The server does not say if {name} has changed. To fetch it again, delete {downloads / folder}."
            )
        if not (downloads / copies[name]).exists():
            with building(downloads, folder, reporter):
                _fetch(system, remote, downloads / copies[name], details.get("size") or 0, reporter)
    if not listing.exists() or read_json(listing) != copies:
        with building(downloads, listing.stem, reporter):
            write_json(listing, copies)
    return {name: downloads / copy for name, copy in copies.items()}


def _list(system: Any, path: str, choose: Callable[[list[str]], list[str]]) -> dict[str, dict[str, Any]]:
    over_http = path.startswith(("http://", "https://"))  # where `?` starts a query and pages look like folders
    if any(sign in (urlsplit(path).path if over_http else path) for sign in "*?["):
        names = system.glob(path)
    elif path.endswith("/") if over_http else system.isdir(path):
        names = choose(system.find(path))
    else:
        names = [path]
    indexes = [name.removesuffix(".bin") + ".idx" for name in names if name.endswith(".bin")]
    details = {name: system.info(name) for name in [*names, *filter(system.exists, indexes)]}
    return {name: entry for name, entry in details.items() if entry["type"] == "file"}


def _fetch(system: Any, remote: str, copy: Path, size: int, reporter: Reporter) -> None:
    from fsspec.callbacks import Callback

    if copy.exists():  # another process got there first
        return
    for abandoned in copy.parent.glob(".*.tmp"):
        abandoned.unlink()
    advance = reporter.task(f"downloading {copy.name}", size)
    with replacing(copy) as scratch:
        try:
            system.get_file(remote, str(scratch), callback=Callback(hooks={"": lambda _, done, **__: advance(done)}))
        except Exception as error:
            raise InputError(f"Downloading {remote} failed: {type(error).__name__}: {error}. Try again.") from None


def dataset_files(source: Source) -> dict[str, Path]:
    """The Arrow files in which the `datasets` library keeps one split."""
    datasets, split = (require("datasets", "datasets", f"The data set {source.dataset}"), source.split or "train")
    if "[" in split:
        raise InputError(f"The split {split} is a slice, which Ostro does not read. Name a whole split.")
    try:
        with if_slow(f"Opening {source.dataset}. The first time, a data set is downloaded whole."):
            table = datasets.load_dataset(source.dataset, source.config, split=split, keep_in_memory=False)
    except Exception as error:  # the library raises many kinds, and its messages list the valid choices
        raise InputError(f"Cannot load the data set {source.dataset}: {error}") from None
    files = [Path(entry["filename"]) for entry in table.cache_files]
    return {f"{source.dataset}/{split}/{number:05}": path for number, path in enumerate(files)}
