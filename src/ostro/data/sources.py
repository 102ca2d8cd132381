"""The files of a recipe's sources, with the validation data kept out of training."""

from dataclasses import dataclass

from ostro.config.data import DataSection, Source
from ostro.data.listing import some_of
from ostro.data.locate import File, locate
from ostro.data.reporter import Reporter
from ostro.errors import InputError


@dataclass(frozen=True)
class SourceFiles:
    """A list of files for each source, in the recipe's order."""

    train: list[list[File]]
    validation: list[list[File]]

    def all(self) -> list[File]:
        return [file for files in (*self.train, *self.validation) for file in files]


def training_sources(data: DataSection) -> list[Source]:
    if not data.train:
        raise InputError("The recipe has no data.train. Name your text there, such as data.train=corpus.txt.")
    return data.train


def list_files(data: DataSection, reporter: Reporter, as_in_v1: bool = False) -> SourceFiles:
    validation = [locate(source, reporter, "validation", as_in_v1) for source in data.validation]
    taken = {_sameness(file) for files in validation for file in files}
    train = [locate(source, reporter, "train", as_in_v1) for source in training_sources(data)]
    train = [_without(files, taken, reporter) for files in train]
    _tell_of_overlap(train, reporter)
    return SourceFiles(train, validation)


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
    if len(own) < len(files):
        names = some_of([file.name for file in files if _sameness(file) in taken])
        reporter.note(f"{names} is validation data, and is {'left out of training' if own else 'trained on too'}.")
    return own or files
