"""Small file operations that survive a crash: atomic writes, strict JSON, hashes, format versions."""

import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ostro.errors import InputError
from ostro.urls import redacted


def local_path(place: str | os.PathLike[str], what: str) -> Path:
    """Return the local path for `what`, and refuse a URL, of which `Path` would make a folder named `s3:`."""
    if re.match(r"[A-Za-z][\w+.:-]+:/", os.fspath(place)):
        raise InputError(
            f"{what} is {redacted(os.fspath(place))}, a URL, but it has to be on the file system. "
            "Give a local or a mounted path, and upload from there."
        )
    return Path(place).expanduser()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put `path` into an OSError that names no file, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def scratch_name(path: Path) -> Path:
    """Return a hidden, unique name beside `path`. Unlike `tempfile`'s, what is made there obeys the umask."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once the block has filled it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(path)
    try:
        with naming(path):
            yield scratch
        if durable:
            sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as scratch:
        scratch.write_text(text, encoding="utf-8")


def refuse_to_overwrite(path: Path, mark: str, advice: str) -> None:
    """Raise if `path` holds anything but a file of the kind to be written, which has the `mark` early on."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if mark.encode() not in file.read(2**16):
                raise InputError(f"{path} exists, and is no such file of Ostro's. {advice}")


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialise to JSON that any parser reads: NaN and the infinities become null."""
    return json.dumps(_finite(value), indent=indent, default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_text(path, to_json(value, indent=2) + "\n", durable)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object, not a {type(value).__name__}.")
    return value


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_format(record: dict[str, Any], supported: int, path: Path) -> None:
    if record.get("format") != supported:
        raise InputError(
            f"{path} has format {record.get('format')}, and this Ostro reads format {supported}. "
            "Upgrade Ostro to open it."
        )


def share_like_folder(path: Path) -> None:
    """Give a file its folder's permissions. safetensors makes files that only their owner can read."""
    path.chmod(path.parent.stat().st_mode & 0o666)
