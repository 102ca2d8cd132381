"""The cache's folder, and how processes share it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ostro.data.reporter import Reporter
from ostro.errors import InputError, RunError
from ostro.files import local_path


def cache_home() -> Path:
    if chosen := os.environ.get("OSTRO_CACHE"):
        return local_path(chosen, "OSTRO_CACHE").absolute()
    return user_cache_path("ostro")


@contextmanager
def building(folder: Path, key: str, reporter: Reporter) -> Iterator[None]:
    """Be the one process that builds `key`. Readers take no lock, so a read-only cache serves them."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{key}.lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            reporter.note(f"Waiting for another process that is building the same thing in {folder}.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(f"The disk of {folder} is full. Free some, or set OSTRO_CACHE.") from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.EPERM, errno.ENOTDIR, errno.EEXIST):
            raise InputError(
                f"The cache lacks something, and {error.filename or folder} cannot be written "
                f"({error.strerror}). Set OSTRO_CACHE to a folder that you can write."
            ) from None
        raise
