"""From a recipe's sources to their local files, in a fixed order, each with a hash of its content."""

import difflib
import sysconfig
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from ostro.config.data import DataSection, Format, Source
from ostro.data import downloads
from ostro.data.downloads import dataset_files
from ostro.data.formats import COMPRESSED, format_in_v1, format_of
from ostro.data.reporter import Reporter
from ostro.data.selection import Listing, Use, choose, choose_as_in_v1, list_local, some_of
from ostro.data.storage import content_hash, sampled_hash, stamp_of
from ostro.errors import InputError
from ostro.files import digest

STDLIB = "builtin:python-stdlib"


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # as the user knows it: a URL, for a download
    format: Format
    size: int
    digest: str  # of the content; for token files, of samples of it
    as_in_v1: bool = False  # read as Ostro 0.1 did, for a run that it began
    stamp: str = field(default="", compare=False)  # its size and times, when it was hashed
    whole_digest: str | None = field(default=None, compare=False)  # of a token file that a run has on record


def is_local(source: Source) -> bool:
    return source.path is not None and source.path != STDLIB and "://" not in source.path


def find(source: Source, reporter: Reporter, use: Use | None = None, as_in_v1: bool = False) -> dict[str, Path]:
    """The files by name, none of them read. With no `use`, those of every split."""

    def chosen(listing: Listing) -> list[str]:
        if as_in_v1:
            return choose_as_in_v1(listing, source, is_local(source))
        return choose(listing, source, use, reporter)

    if source.dataset:
        found = dataset_files(source, reporter)
    elif source.path == STDLIB:
        found = {str(path): path for path in _stdlib_files()}
    elif is_local(source):
        names = chosen(list_local(source.location, cut_loops=not as_in_v1))
        found = {name: Path(name) for name in (names if as_in_v1 else _each_once(names, reporter))}
    else:
        choice = None if as_in_v1 else [use, source.split, source.format, source.dtype]
        found = downloads.download(source.location, chosen, reporter, choice)
    # An index belongs to its `.bin`, and is no corpus by itself.
    found = {name: path for name, path in found.items() if path.suffix.lower() != ".idx"}
    if not found:
        raise InputError(f"No data file matches {source.location}. {_hint(source.location)}")
    return {name: found[name] for name in sorted(found, key=lambda name: PurePosixPath(name).parts)}


def locate(source: Source, reporter: Reporter, use: Use = "train", as_in_v1: bool = False) -> list[File]:
    """`use` chooses among the splits of a folder."""
    files: list[File] = []
    found = find(source, reporter, use, as_in_v1)
    advance = reporter.task("hashing files", len(found))
    for name, path in found.items():
        try:
            kind = format_in_v1(path, source) if as_in_v1 else format_of(path, name, source)
            stamp = file_stamp(path, kind)
            if kind == "tokens":
                content = digest([sampled_hash(each) for each in with_index(path)])
            else:
                content = content_hash(path, reporter)
            files.append(File(path, name, kind, path.stat().st_size, content, as_in_v1, stamp))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or name}: {error.strerror}.") from None
        advance(len(files))
    if source.path != STDLIB:
        _tell_of_copies(files, reporter)
    return files


def with_index(path: Path) -> list[Path]:
    """A token file, and Megatron's index of it if there is one."""
    return [path, *filter(Path.exists, [path.with_suffix(".idx")])]


def file_stamp(path: Path, kind: Format) -> str:
    return digest([stamp_of(each) for each in (with_index(path) if kind == "tokens" else [path])])[:16]


def _each_once(names: list[str], reporter: Reporter) -> list[str]:
    """Of the paths that lead to one file, its own is kept, or else the shortest."""
    paths: dict[Path, list[Path]] = {}
    for path in map(Path, names):
        paths.setdefault(path.resolve(), []).append(path)

    def links_in(path: Path) -> tuple[int, int]:
        return sum(each.is_symlink() for each in (path, *path.parents)), len(path.parts)

    kept = {str(min(each, key=links_in) if each[1:] else each[0]) for each in paths.values()}
    if again := [name for name in names if name not in kept]:
        reporter.note(f"Left out {len(again):,} link(s) to files that are read anyway: {some_of(again)}.")
    return [name for name in names if name in kept]


def stem_of(file: File) -> PurePosixPath:
    """Return a file's name without its format and compression. A shard's number is neither."""
    path = PurePosixPath(file.name)
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return path if path.suffix[1:].isdigit() else path.with_suffix("")


def _tell_of_copies(files: list[File], reporter: Reporter) -> None:
    """They may be meant, to give some text more weight."""
    first: dict[str | PurePosixPath, File] = {}
    pairs = []
    for file in files:
        twins = [first.setdefault(file.digest, file), first.setdefault(stem_of(file), file)]
        pairs += [f"{twin.name} and {file.name}" for twin in twins if twin is not file and file.size][:1]
    if pairs:
        reporter.note(f"These have the same content, or one name in two formats, and both are read: {some_of(pairs)}.")


def _hint(location: str) -> str:
    if "," in location:
        return "Several sources are a list in brackets, as in 'data.train=[a.txt, b.txt]'."
    path = Path(location).expanduser()
    with suppress(OSError):
        if alike := difflib.get_close_matches(path.name, [each.name for each in path.parent.iterdir()], 1, 0.8):
            if alike[0] == path.name:
                return "It has no file that looks like data. To read files of any name, set the source's `format`."
            return f"Did you mean {alike[0]}?"
    return f"Paths count from {Path.cwd()}."


def _stdlib_files() -> list[Path]:
    """Less its tests, which some installations leave out and which hold files broken on purpose."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    tops = [top for top in root.iterdir() if top.name not in left_out and not top.name.startswith("_sysconfig")]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
    return [file for file in files if file.suffix == ".py" and left_out.isdisjoint(file.relative_to(root).parts)]


# The files of a recipe's sources, with the validation data kept out of training.
Known = Callable[[Source, str], list[File] | None]


@dataclass(frozen=True)
class SourceFiles:
    """A list of files for each source, in the recipe's order."""

    train: list[list[File]]
    validation: list[list[File]]

    def without(self, digests: Container[str]) -> "SourceFiles":
        return replace(self, train=[[file for file in files if file.digest not in digests] for files in self.train])

    def all(self) -> list[File]:
        return [file for files in (*self.train, *self.validation) for file in files]


def training_sources(data: DataSection) -> list[Source]:
    if not data.train:
        raise InputError("The recipe has no data.train. Name your text there, such as data.train=corpus.txt.")
    return data.train


def list_files(
    data: DataSection, reporter: Reporter, as_in_v1: bool = False, known: Known = lambda *_: None
) -> SourceFiles:
    """A source whose files are `known` is not looked at."""

    def located(source: Source, use: Use) -> list[File]:
        return known(source, use) or locate(source, reporter, use, as_in_v1)

    validation = [located(source, "validation") for source in data.validation]
    taken = {_sameness(file) for files in validation for file in files}
    train = [located(source, "train") for source in training_sources(data)]
    train = [_without(files, taken, reporter) for files in train]
    _tell_of_overlap(train, reporter)
    return SourceFiles(_told_apart(train), validation)


def _told_apart(train: list[list[File]]) -> list[list[File]]:
    """`trace` and data.exclude go by names, and two revisions of a data set, or two queries of a URL, have the same."""
    contents = Counter(name for name, _ in {(file.name, file.digest) for files in train for file in files})
    return [
        [replace(file, name=f"{file.name}@{file.digest[:8]}") if contents[file.name] > 1 else file for file in files]
        for files in train
    ]


def _tell_of_overlap(train: list[list[File]], reporter: Reporter) -> None:
    """It may be meant, to give some text more weight, or to read two fields."""
    earlier: set[str] = set()
    again: list[str] = []
    for files in train:
        again += [file.name for file in files if file.size and file.digest in earlier]
        earlier.update(file.digest for file in files)
    if again:
        reporter.note(f"These are in an earlier training source too, and are read in each: {some_of(again)}.")


def _sameness(file: File) -> str:
    """Ostro 0.1 did not know a copy for the same file."""
    return str(file.path.resolve()) if file.as_in_v1 else file.digest


def _without(files: list[File], taken: set[str], reporter: Reporter) -> list[File]:
    """A folder or a glob of training files often has the validation file too, or a copy of it."""
    own = [file for file in files if not taken or _sameness(file) not in taken]
    if own and len(own) < len(files):
        names = some_of([file.name for file in files if _sameness(file) in taken])
        reporter.note(f"{names} is validation data, and is left out of training.")
    return own or files
