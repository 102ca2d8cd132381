"""The files of a recipe's sources, with the validation data kept out of training."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from ostro.config.data import DataSection, Source
from ostro.data.listing import some_of
from ostro.data.locate import File, locate
from ostro.data.reporter import Reporter
from ostro.data.splits import Use
from ostro.errors import InputError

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
