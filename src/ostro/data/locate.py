"""From a source to its local files, in a fixed order, each with a hash of its content."""

import difflib
import glob
import hashlib
import os
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ostro.config.data import Format, Source
from ostro.data import remote
from ostro.data.home import Reporter, cache_home
from ostro.data.streams import UNPACKING_ERRORS, open_bytes
from ostro.errors import InputError
from ostro.files import digest, file_digest, read_json, write_json

STDLIB = "builtin:python-stdlib"
_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".raw": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
}
_NOT_DATA = {"readme.md", "dataset_info.json", "dataset_dict.json", "state.json"}
_ALWAYS_HASHED = 2**20  # up to this size, hashing costs no more than looking a hash up


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # as the user knows it: a URL, for a download
    format: Format
    size: int
    digest: str


def is_local(source: Source) -> bool:
    return source.path is not None and source.path != STDLIB and "://" not in source.path


def find(source: Source, reporter: Reporter) -> dict[str, Path]:
    """The files by name, none of them read."""
    if source.dataset:
        found = remote.dataset_files(source)
    elif source.path == STDLIB:
        found = {str(path): path for path in _stdlib_files()}
    elif is_local(source):
        found = {str(path): path for path in _local_files(source, reporter)}
    else:
        found = remote.download(source.location, lambda names: _data_among(names, source, reporter), reporter)
    # An index belongs to its `.bin`, and is no corpus by itself.
    found = {name: path for name, path in found.items() if path.suffix.lower() != ".idx"}
    if not found:
        raise InputError(f"No data file matches {source.location}. {_hint(source.location)}")
    return {name: found[name] for name in sorted(found, key=lambda name: PurePosixPath(name).parts)}


def locate(source: Source, reporter: Reporter) -> list[File]:
    files, found = list[File](), find(source, reporter)
    advance = reporter.task("hashing files", len(found))
    for name, path in found.items():
        try:
            kind = source.format or _format_of(path.name) or _format_by_content(path)
            files.append(File(path, name, kind, path.stat().st_size, _content_hash(path, kind, reporter)))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or name}: {error.strerror}.") from None
        advance(len(files))
    return files


def _hint(location: str) -> str:
    if "," in location:
        return "Several sources are a list in brackets, as in 'data.train=[a.txt, b.txt]'."
    path = Path(location).expanduser()
    with suppress(OSError):
        if alike := difflib.get_close_matches(path.name, [each.name for each in path.parent.iterdir()], 1, 0.8):
            return f"Did you mean {alike[0]}?" if alike[0] != path.name else "It has no file that looks like data."
    return f"Paths count from {Path.cwd()}."


def _format_of(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix)


def _format_by_content(path: Path) -> Format:
    """For a name such as part-00000.gz. The reader tells of a file that cannot be unpacked."""
    with suppress(*UNPACKING_ERRORS), open_bytes(path) as (stream, _):
        head = stream.read(16)
        if head.startswith((b'{"', b"PAR1")):
            return "parquet" if head.startswith(b"PAR1") else "jsonl"
    return "text"


def _local_files(source: Source, reporter: Reporter) -> list[Path]:
    path = Path(source.location).expanduser()
    if not path.exists() and Path(f"{path}.idx").exists():  # Megatron names a pair by its prefix
        path = Path(f"{path}.bin")
    if path.suffix.lower() == ".idx":
        path = path.with_suffix(".bin")
    if path.is_file():
        return [path]
    # pathlib's glob takes no absolute patterns, and would not leave hidden files out.
    matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    names = sorted({name for match in matches for name in (_walk(match) if match.is_dir() else [str(match)])})
    if not any(match.is_dir() for match in matches) and not any(map(_format_of, names)):
        return list(map(Path, names))  # a pattern such as *.py means just what it matches
    return list(map(Path, _data_among(names, source, reporter)))


def _walk(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    names = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        names += [str(Path(parent, name)) for name in files if not name.startswith(".")]
    return names


def _data_among(names: list[str], source: Source, reporter: Reporter) -> list[str]:
    """The files of a folder that are data. The others are named, since they might have been meant."""

    def is_data(name: str) -> bool:
        known = source.format or _format_of(name) or name.lower().endswith(".idx")
        return bool(known) and PurePosixPath(name).name.lower() not in _NOT_DATA

    if others := sorted(name for name in names if not is_data(name)):
        reporter.note(
            f"Passed over {len(others)} file(s) in {source.location} that do not look like data, such as "
            f"{others[0]}. To read them, give them a pattern of their own, or set the source's `format`."
        )
    return [name for name in names if is_data(name)]


def _stdlib_files() -> list[Path]:
    """Less its tests, which some installations leave out and which hold files broken on purpose."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    tops = [top for top in root.iterdir() if top.name not in left_out and not top.name.startswith("_sysconfig")]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
    return [file for file in files if file.suffix == ".py" and left_out.isdisjoint(file.relative_to(root).parts)]


def _content_hash(path: Path, kind: Format, reporter: Reporter) -> str:
    if kind == "tokens":
        return digest([_sampled_hash(file) for file in (path, path.with_suffix(".idx")) if file.exists()])
    status = path.stat()
    if status.st_size <= _ALWAYS_HASHED:
        return file_digest(path)
    # The change time also moves when a tool rewrites a file and puts its old date back.
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_home() / "hashes" / f"{digest(stamp)[:32]}.json"
    with suppress(InputError, KeyError):
        return str(read_json(memo)["sha256"])
    if status.st_size > 2**30:
        reporter.note(f"Hashing {path}, once.")
    content = file_digest(path)
    with suppress(OSError):  # a read-only cache only costs the time to hash again
        write_json(memo, {"sha256": content}, durable=False)
    return content


def _sampled_hash(path: Path, samples: int = 256, length: int = 2**14) -> str:
    """Token files may be terabytes: hash the size and evenly spaced blocks, which cover a small file."""
    size = path.stat().st_size
    summary = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for index in range(samples):
            file.seek(max(0, size - length) * index // (samples - 1))
            summary.update(file.read(length))
    return summary.hexdigest()
