"""What all parts of the cache share: its folder, its locks, checksummed JSON and the hashes of files."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ostro.errors import InputError, RunError
from ostro.files import digest, file_digest, local_path, read_json, write_json
from ostro.progress import note

ALWAYS_HASHED = 2**20  # up to this size, hashing costs no more than looking a hash up


def cache_home() -> Path:
    if chosen := os.environ.get("OSTRO_CACHE"):
        return local_path(chosen, "OSTRO_CACHE").absolute()
    return user_cache_path("ostro")


@contextmanager
def building(folder: Path, key: str) -> Iterator[None]:
    """Hold the lock for building `key`. Readers take no lock, so a read-only cache serves them."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{key}.lock")
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            note(f"Waiting for another process that is building the same thing in {folder}.")
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(f"The disk of {folder} is full. Free some, or set OSTRO_CACHE.") from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.EPERM, errno.ENOTDIR, errno.EEXIST):
            raise InputError(
                f"The cache lacks something, and {error.filename or folder} cannot be written "
                f"({error.strerror}). Set OSTRO_CACHE to a folder that you can write."
            ) from None
        raise


def write_sealed(path: Path, value: dict[str, Any]) -> None:
    write_json(path, value | {"checksum": digest([path.name, value])}, durable=False)


def remember(path: Path, value: dict[str, Any]) -> None:
    """Write sealed JSON, unless the cache is read-only."""
    with suppress(OSError):
        write_sealed(path, value)


def read_sealed(path: Path, accept_unsealed: bool = False) -> dict[str, Any] | None:
    """Read JSON with a checksum of itself, or return None if it is missing or damaged."""
    try:
        value = read_json(path)
    except InputError:
        return None
    if "checksum" not in value:
        return value if accept_unsealed else None
    checksum = value.pop("checksum")
    return value if checksum == digest([path.name, value]) else None


def stamp_of(path: Path) -> list[int]:
    """Return a file's size, mtime and ctime. The last moves even if a tool rewrites it and restores its date."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def content_hash(path: Path) -> str:
    """Return a file's SHA-256. That of a large file is remembered, by path, size and times."""
    stamp = stamp_of(path)
    if stamp[0] <= ALWAYS_HASHED:
        return file_digest(path)
    memo = cache_home() / "hashes" / f"{digest([str(path.resolve()), *stamp])[:32]}.json"
    if "sha256" in (known := read_sealed(memo) or {}):
        return str(known["sha256"])
    if stamp[0] > 2**30:
        note(f"Hashing {path}, once.")
    content = file_digest(path)
    remember(memo, {"sha256": content})
    return content


def sampled_hash(path: Path) -> str:
    """Hash a file's size and evenly spaced blocks, which cover a small file. Token files may be terabytes."""
    size, samples, length = path.stat().st_size, 256, 2**14
    summary = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for index in range(samples):
            summary.update(os.pread(file.fileno(), length, max(0, size - length) * index // (samples - 1)))
    return summary.hexdigest()
