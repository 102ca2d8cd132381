"""From a recipe's sources to their local files, in a fixed order, each with a hash of its content."""

import difflib
import sysconfig
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from ostro.config.data import DataSection, Source
from ostro.data import downloads
from ostro.data.downloads import dataset_files
from ostro.data.formats import COMPRESSED, format_of
from ostro.data.selection import Use, choose, list_local, some_of
from ostro.data.storage import content_hash, sampled_hash, stamp_of
from ostro.errors import InputError
from ostro.files import digest
from ostro.progress import Progress, note

STDLIB = "builtin:python-stdlib"


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # as the user knows it: a URL, for a download
    format: str
    size: int
    digest: str  # of the content; for token files, of samples of it
    rules: int  # the version of the `Rules` that it is read by
    stamp: str = field(default="", compare=False)  # its size and times, when it was hashed
    whole_digest: str | None = field(default=None, compare=False)  # of a token file that a run has on record

    @property
    def lenient(self) -> bool:
        """Whether spaces after delimiters stay, JSON may be lax, and the text's field is guessed more freely."""
        return self.rules == 1

    @property
    def is_strict(self) -> bool:
        """Whether a record's marks are obeyed, and one is refused if any of it would be lost."""
        return self.rules >= 3


Known = Callable[[Source, str], list[File] | None]


@dataclass(frozen=True)
class SourceFiles:
    """A list of files for each source, in the recipe's order."""

    train: list[list[File]]
    validation: list[list[File]]

    def without(self, digests: Container[str]) -> "SourceFiles":
        return replace(self, train=[[file for file in files if file.digest not in digests] for files in self.train])


def is_local(source: Source) -> bool:
    return source.path is not None and source.path != STDLIB and "://" not in source.path


class Rules:
    """How a path's files are chosen and told apart. A run keeps the rules that it began under."""

    def __init__(self, version: int) -> None:
        self.version = version

    def files(self, source: Source, use: Use | None) -> dict[str, Path]:
        chosen = partial(choose, source=source, use=use)
        if is_local(source):
            return {name: Path(name) for name in _each_once(chosen(list_local(source.location)))}
        return downloads.download(source.location, chosen, [use, source.split, source.format, source.dtype])

    def format_of(self, path: Path, name: str, source: Source) -> str:
        return format_of(path, name, source)

    def identity(self, file: File) -> str:
        return file.digest


RULES = Rules(3)


def training_sources(data: DataSection) -> list[Source]:
    if not data.train:
        raise InputError("The recipe has no data.train. Name your text there, such as data.train=corpus.txt.")
    return data.train


def list_files(data: DataSection, rules: Rules = RULES, known: Known = lambda *_: None) -> SourceFiles:
    """List the files of a recipe's sources, with validation files kept out of training. `known` ones are reused."""

    def located(source: Source, use: Use) -> list[File]:
        return known(source, use) or locate(source, use, rules)

    validation = [located(source, "validation") for source in data.validation]
    taken = {rules.identity(file) for files in validation for file in files}
    train = [located(source, "train") for source in training_sources(data)]
    train = [_without(files, lambda file: rules.identity(file) in taken) if taken else files for files in train]
    _tell_of_overlap(train)
    return SourceFiles(_told_apart(train), validation)


def find(source: Source, use: Use | None = None, rules: Rules = RULES) -> dict[str, Path]:
    """List a source's files by name, and read none. With no `use`, list those of every split."""
    if source.dataset:
        found = dataset_files(source)
    elif source.path == STDLIB:
        found = {str(path): path for path in _stdlib_files()}
    else:
        found = rules.files(source, use)
    # An index belongs to its `.bin`, and is no corpus by itself.
    found = {name: path for name, path in found.items() if path.suffix.lower() != ".idx"}
    if not found:
        raise InputError(f"No data file matches {source.location}. {_hint(source.location)}")
    return {name: found[name] for name in sorted(found, key=lambda name: PurePosixPath(name).parts)}


def locate(source: Source, use: Use = "train", rules: Rules = RULES) -> list[File]:
    """List a source's files, each with its format and hash. `use` chooses among the splits of a folder."""
    files: list[File] = []
    found = find(source, use, rules)
    progress = Progress("hashing files", len(found), quiet=True)
    for name, path in found.items():
        try:
            kind = rules.format_of(path, name, source)
            stamp = file_stamp(path, kind)
            if kind == "tokens":
                content = digest([sampled_hash(each) for each in with_index(path)])
            else:
                content = content_hash(path)
            files.append(File(path, name, kind, path.stat().st_size, content, rules.version, stamp))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or name}: {error.strerror}.") from None
        progress.update(len(files))
    if source.path != STDLIB:
        _tell_of_copies(files)
    return files


def with_index(path: Path) -> list[Path]:
    """Return a token file, and Megatron's index of it if there is one."""
    return [path, *filter(Path.exists, [path.with_suffix(".idx")])]


def file_stamp(path: Path, kind: str) -> str:
    return digest([stamp_of(each) for each in (with_index(path) if kind == "tokens" else [path])])[:16]


def _each_once(names: list[str]) -> list[str]:
    """Keep one of the paths that lead to each file: its own, or else the shortest."""
    paths: dict[Path, list[Path]] = {}
    for path in map(Path, names):
        paths.setdefault(path.resolve(), []).append(path)

    def links_in(path: Path) -> tuple[int, int]:
        return sum(each.is_symlink() for each in (path, *path.parents)), len(path.parts)

    kept = {str(min(each, key=links_in) if each[1:] else each[0]) for each in paths.values()}
    if again := [name for name in names if name not in kept]:
        note(f"Left out {len(again):,} link(s) to files that are read anyway: {some_of(again)}.")
    return [name for name in names if name in kept]


def stem_of(file: File) -> PurePosixPath:
    """Return a file's name without its format and compression. A shard's number is neither."""
    path = PurePosixPath(file.name)
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return path if path.suffix[1:].isdigit() else path.with_suffix("")


def _tell_of_copies(files: list[File]) -> None:
    """Report duplicate files in a source. They may be meant, to give some text more weight."""
    first: dict[str | PurePosixPath, File] = {}
    pairs = []
    for file in files:
        twins = [first.setdefault(file.digest, file), first.setdefault(stem_of(file), file)]
        pairs += [f"{twin.name} and {file.name}" for twin in twins if twin is not file and file.size][:1]
    if pairs:
        note(f"These have the same content, or one name in two formats, and both are read: {some_of(pairs)}.")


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
    """List the standard library's source, without its tests, which may be absent and hold deliberately broken files."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    tops = [top for top in root.iterdir() if top.name not in left_out and not top.name.startswith("_sysconfig")]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
    return [file for file in files if file.suffix == ".py" and left_out.isdisjoint(file.relative_to(root).parts)]


def _told_apart(train: list[list[File]]) -> list[list[File]]:
    """Add a hash to the names that different files share.

    `trace` and data.exclude go by names, and two revisions of a data set, or two queries of a URL, have the same.
    """
    contents = Counter(name for name, _ in {(file.name, file.digest) for files in train for file in files})
    return [
        [replace(file, name=f"{file.name}@{file.digest[:8]}") if contents[file.name] > 1 else file for file in files]
        for files in train
    ]


def _tell_of_overlap(train: list[list[File]]) -> None:
    """Report files that several sources read. That may be meant, for more weight or to read two fields."""
    earlier: set[str] = set()
    again: list[str] = []
    for files in train:
        again += [file.name for file in files if file.size and file.digest in earlier]
        earlier.update(file.digest for file in files)
    if again:
        note(f"These are in an earlier training source too, and are read in each: {some_of(again)}.")


def _without(files: list[File], is_validation: Callable[[File], bool]) -> list[File]:
    """Leave out the validation file, or a copy of it, which a folder or a glob of training files often has."""
    own = [file for file in files if not is_validation(file)]
    if own and len(own) < len(files):
        names = some_of([file.name for file in files if is_validation(file)])
        note(f"{names} is validation data, and is left out of training.")
    return own or files
