"""Hashes of files' contents. Those of large files are remembered, by path, size and times."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ostro.data.cache_folder import cache_home
from ostro.data.reporter import Reporter
from ostro.data.sealed import read_sealed, write_sealed
from ostro.files import digest, file_digest

ALWAYS_HASHED = 2**20  # up to this size, hashing costs no more than looking a hash up


def stamp_of(path: Path) -> list[int]:
    """The change time also moves when a tool rewrites a file and puts its old date back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def content_hash(path: Path, reporter: Reporter) -> str:
    stamp = stamp_of(path)
    if stamp[0] <= ALWAYS_HASHED:
        return file_digest(path)
    memo = cache_home() / "hashes" / f"{digest([str(path.resolve()), *stamp])[:32]}.json"
    if "sha256" in (known := read_sealed(memo, accept_unsealed=True) or {}):
        return str(known["sha256"])
    if stamp[0] > 2**30:
        reporter.note(f"Hashing {path}, once.")
    content = file_digest(path)
    with suppress(OSError):  # a read-only cache only costs the time to hash again
        write_sealed(memo, {"sha256": content})
    return content


def sampled_hash(path: Path, samples: int = 256, length: int = 2**14) -> str:
    """Token files may be terabytes: hash the size and evenly spaced blocks, which cover a small file."""
    size = path.stat().st_size
    summary = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for index in range(samples):
            summary.update(os.pread(file.fileno(), length, max(0, size - length) * index // (samples - 1)))
    return summary.hexdigest()
