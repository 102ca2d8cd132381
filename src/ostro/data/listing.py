"""The files that a path matches, before any is chosen."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from ostro.errors import InputError

GLOB_SIGNS = "*?["


@dataclass(frozen=True)
class Listing:
    names: list[str]
    kind: Literal["file", "folder", "glob"]  # a glob that matches a folder counts as one
    root: str  # the folder that was named, or the one in which a glob begins
    read: Callable[[str], bytes]

    def parts(self, name: str) -> tuple[str, ...]:
        """The name's folders and last part, below the root."""
        path = PurePosixPath(name)
        return path.relative_to(self.root).parts if path.is_relative_to(self.root) else (path.name,)


def glob_root(pattern: str, names: list[str]) -> str:
    """Taken from a match, since the pattern may have escaped signs in it."""
    parts = PurePosixPath(pattern).parts
    fixed = next((n for n, part in enumerate(parts) if _has_wildcard(part)), len(parts))
    return str(PurePosixPath(*PurePosixPath(names[0]).parts[:fixed])) if names else ""


def _has_wildcard(part: str) -> bool:
    for sign in GLOB_SIGNS:
        part = part.replace(glob.escape(sign), "")
    return any(sign in part for sign in GLOB_SIGNS)


def list_local(location: str, cut_loops: bool = True) -> Listing:
    """Hidden files are left out."""
    path = Path(location).expanduser()
    if not path.exists() and Path(f"{path}.idx").exists():  # Megatron names a pair by its prefix
        path = Path(f"{path}.bin")
    if path.suffix.lower() == ".idx":
        path = path.with_suffix(".bin")
    if path.is_file():
        return Listing([str(path)], "file", str(path.parent), _read)
    # pathlib's glob takes no absolute patterns, and would not leave hidden files out.
    matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    folders = {match for match in matches if match.is_dir()}
    found = {str(match) for match in matches if match not in folders}
    names = sorted(found.union(*(_walk(folder, cut_loops) for folder in folders)))
    root = str(path) if path.exists() else glob_root(str(path), names)
    return Listing(names, "folder" if folders else "glob", root, _read)


def _walk(folder: Path, cut_loops: bool) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        if cut_loops:
            folders[:] = [name for name in folders if not _leads_back(Path(parent, name))]
        yield from (str(Path(parent, name)) for name in files if not name.startswith("."))


def _leads_back(path: Path) -> bool:
    """Whether a link leads to a folder that the walk has come through."""
    return path.is_symlink() and any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)


def _read(name: str) -> bytes:
    try:
        return Path(name).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def some_of(names: list[str], listing: Listing | None = None, limit: int = 5) -> str:
    """A few names, for a message."""
    shown = ["/".join(listing.parts(name)) if listing else name for name in names[:limit]]
    return ", ".join(shown) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
