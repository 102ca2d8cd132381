"""A folder behind an fsspec URL, with the few operations that a mirror needs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from ostro.errors import InputError, RunError
from ostro.urls import hide, redacted, reveal

CHUNK = 2**24  # bytes


class StoreError(RunError):
    """A store that cannot be reached, or refuses."""


class Store:
    """A folder behind an fsspec URL. Names are relative to the URL, with slashes."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = hide(url).rstrip("/")
        self.silent_since: float | None = None  # in a call: when it began, or last sent bytes
        whole = reveal(self.url)
        try:
            self._system, self._root = fsspec.core.url_to_fs(whole)
        except ImportError as error:
            raise InputError(f"{self.url} needs another package: {error}") from None
        except ValueError as error:
            raise InputError(redacted(f"{self.url} is no URL that fsspec knows: {error}")) from None
        except Exception as error:  # some connect at once
            raise StoreError(redacted(f"Cannot open {self.url}: {type(error).__name__}: {error}")) from None

    def files(self, folder: str = "", depth: int | None = None) -> list[str]:
        """List the files under a folder, which need not exist. A name that would lead out of it is left out."""
        with self._calling("list"):
            self._system.invalidate_cache()
            try:
                found = self._system.find(self._path(folder), maxdepth=depth)
            except FileNotFoundError:
                return []
        names = [name.removeprefix(f"{self._root}/") for name in found if name.startswith(f"{self._root}/")]
        return sorted(name for name in names if not {"", ".", ".."} & set(name.split("/")))

    def read(self, name: str) -> bytes | None:
        with self._calling("read"):
            try:
                return self._system.cat_file(self._path(name))
            except FileNotFoundError:
                return None

    def version(self, name: str) -> str:
        """Return something that changes when the file does."""
        with self._calling("read"):
            return str(self._system.ukey(self._path(name)))

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._calling("read"):
            self._system.get_file(self._path(name), str(target))

    def upload(self, source: Path, name: str) -> None:
        """Upload a file atomically. An object store sees to that; on a file system a rename does."""
        from fsspec.callbacks import Callback

        target = self._path(name)
        with self._calling("write"):
            if self._system.async_impl:
                self._system.put_file(str(source), target, callback=Callback(hooks={"": self._hear}))
                return
            self._make_folder_of(name)
            with source.open("rb") as ours, self._system.open(f"{target}.part", "wb") as theirs:
                while chunk := ours.read(CHUNK):
                    theirs.write(chunk)
                    self._hear()
            self._system.mv(f"{target}.part", target)

    def create(self, name: str) -> bool:
        """Make an empty file, unless it exists. Of two who try at once, one gets False."""
        with self._calling("write"):
            try:
                if self._system.async_impl:
                    self._system.pipe_file(self._path(name), b"", mode="create")
                else:
                    self._make_folder_of(name)
                    self._system.open(self._path(name), "xb").close()
            except OSError:  # stores differ in how they say that it exists
                if not self._system.exists(self._path(name)):
                    raise
                return False
        return True

    def move(self, name: str, new_name: str) -> None:
        with self._calling("write"), suppress(FileNotFoundError):
            self._make_folder_of(new_name)
            self._system.mv(self._path(name), self._path(new_name))

    def delete(self, name: str) -> None:
        with self._calling("delete from"), suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def delete_if_empty(self, folder: str) -> None:
        if not self._system.async_impl:  # an object store has no folders
            with suppress(OSError):
                self._system.rmdir(self._path(folder))

    def _make_folder_of(self, name: str) -> None:
        if not self._system.async_impl:
            self._system.makedirs(str(PurePosixPath(self._path(name)).parent), exist_ok=True)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _hear(self, *_: object, **__: object) -> None:
        self.silent_since = time.monotonic()

    @contextmanager
    def _calling(self, action: str) -> Iterator[None]:
        self._hear()
        try:
            yield
        except Exception as error:  # each store has errors of its own
            raise StoreError(redacted(f"Cannot {action} {self.url}: {type(error).__name__}: {error}")) from None
        finally:
            self.silent_since = None
