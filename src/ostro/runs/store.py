"""A folder behind an fsspec URL, with the few operations that a mirror needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from ostro.errors import InputError, RunError


class StoreError(RunError):
    """A store that cannot be reached, or refuses."""


class Store:
    """Names are relative to the URL, with slashes."""

    def __init__(self, url: str) -> None:
        import fsspec

        if re.search(r"://[^/]*:[^/]*@", url):
            raise InputError(
                "This URL holds a password, which would be stored with the run. Put it in fsspec's config."
            )
        self.url = url.rstrip("/")
        try:
            self._system, self._root = fsspec.core.url_to_fs(self.url)
        except ImportError as error:
            raise InputError(f"{url} needs another package: {error}") from None
        except ValueError as error:
            raise InputError(f"{url} is no URL that fsspec knows: {error}") from None
        except Exception as error:  # some connect at once
            raise StoreError(f"Cannot open {self.url}: {type(error).__name__}: {error}") from None

    def files(self, folder: str = "", depth: int | None = None) -> list[str]:
        """Under a folder, which need not exist. A name that would lead out of it is left out."""
        with self._explaining("list"):
            self._system.invalidate_cache()
            try:
                found = self._system.find(self._path(folder), maxdepth=depth)
            except FileNotFoundError:
                return []
        names = [name.removeprefix(f"{self._root}/") for name in found if name.startswith(f"{self._root}/")]
        return sorted(name for name in names if not {"", ".", ".."} & set(name.split("/")))

    def read(self, name: str) -> bytes | None:
        with self._explaining("read"):
            try:
                return self._system.cat_file(self._path(name))
            except FileNotFoundError:
                return None

    def version(self, name: str) -> str:
        """Changes when the file does."""
        with self._explaining("read"):
            return str(self._system.ukey(self._path(name)))

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._explaining("read"):
            self._system.get_file(self._path(name), str(target))

    def upload(self, source: Path, name: str) -> None:
        """The file appears whole or not at all. An object store sees to that; on a file system a rename does."""
        target = self._path(name)
        with self._explaining("write"):
            if self._system.async_impl:
                self._system.put_file(str(source), target)
            else:
                self._system.makedirs(str(PurePosixPath(target).parent), exist_ok=True)
                self._system.put_file(str(source), f"{target}.part")
                self._system.mv(f"{target}.part", target)

    def delete(self, name: str) -> None:
        with self._explaining("delete from"), suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def delete_if_empty(self, folder: str) -> None:
        if not self._system.async_impl:  # an object store has no folders
            with suppress(OSError):
                self._system.rmdir(self._path(folder))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store has errors of its own
            raise StoreError(f"Cannot {action} {self.url}: {type(error).__name__}: {error}") from None
