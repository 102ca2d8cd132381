"""`data.exclude`: documents that stay where they are in every batch, with none of their tokens a target."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ostro.config.data import Excluded
from ostro.data.leaks import merged
from ostro.data.listing import some_of
from ostro.data.order import Ints, Window
from ostro.data.reporter import Reporter
from ostro.data.tokens import FileSpan, TokenStream
from ostro.errors import InputError
from ostro.urls import bare

if TYPE_CHECKING:
    from ostro.data.corpus import Tokenized

# For each name in data.exclude: the source, and the place among its files. It is on record, so the files may move.
FilePlaces = dict[str, list[list[int]]]
_RECORDS_AT_ONCE = 2**20  # record numbers


@dataclass(frozen=True)
class Exclusions:
    files: FilePlaces = field(default_factory=dict)
    # By the user's file and the token file: the start and the stop of each document, in rising order.
    edges: dict[tuple[str, Path], Ints] = field(default_factory=dict)
    leaks: list[Ints] = field(default_factory=list)  # of each source: where its stream has validation text

    def in_part(self, part: FileSpan, span: range) -> NDArray[np.bool_]:
        """Whether each of these tokens is excluded."""
        if (edges := self.edges.get((part.origin, part.tokens.path))) is None:
            return np.zeros(len(span), np.bool_)
        return np.searchsorted(edges, np.arange(span.start, span.stop), "right") % 2 == 1

    def in_window(self, stream: TokenStream, window: Window) -> NDArray[np.bool_]:
        """Whether each of the window's targets is excluded."""
        found = [self.in_part(*stretch) for span in window.spans for stretch in stream.stretches(*span)]
        return np.concatenate(found)[1:]


def find_exclusions(
    listed: list[Excluded], sources: list["Tokenized"], reporter: Reporter, known: FilePlaces, leaks: list[Ints]
) -> Exclusions:
    """Find the tokens of the listed documents, and of each source's `leaks`. Some files' places may be `known`."""
    files = _files_of([each for each in listed if each.file not in known], sources) | known
    files = {each.file: files[each.file] for each in listed}
    wanted: dict[str, list[Excluded]] = defaultdict(list)
    for each in listed:
        for number, place in files[each.file]:
            wanted[sources[number].files[place].name].append(each)
    trained = _parts_by_file([source.stream for source in sources])
    held = _parts_by_file([source.held for source in sources])
    spans: dict[tuple[str, Path], list[Ints]] = defaultdict(list)
    for name, entries in wanted.items():
        records = None if any(each.record == "all" for each in entries) else _numbers(entries)
        found = [(part, *_documents(part, records)) for part in trained[name]]
        for part, _, edges in found:
            spans[name, part.tokens.path].append(edges)
        if records is not None:
            _check_rest(name, records, [numbers for _, numbers, _ in found], held[name], reporter)
    for source, its_leaks in zip(sources, leaks):
        for start, stop in its_leaks.tolist():
            for part, span in source.stream.stretches(start, stop - start):
                spans[part.origin, part.tokens.path].append(np.array([[span.start, span.stop]]))
    return Exclusions(files, {key: merged(each).ravel() for key, each in spans.items()}, leaks)


def _files_of(listed: list[Excluded], sources: list["Tokenized"]) -> FilePlaces:
    """By the end of their paths, and never from the current folder, so that a recipe means the same anywhere."""
    if not listed:
        return {}
    by_ending: dict[tuple[str, ...], dict[tuple[int, int], str]] = defaultdict(dict)
    for number, source in enumerate(sources):
        for place, file in enumerate(source.files):
            parts = _parts(file.name)
            for first in range(len(parts)):
                by_ending[parts[first:]][number, place] = file.name
    return {name: _one_file(name, by_ending[_parts(name)], sources) for name in (each.file for each in listed)}


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in PurePosixPath(os.path.normpath(Path(bare(path)).expanduser())).parts if part != "..")


def _one_file(name: str, found: dict[tuple[int, int], str], sources: list["Tokenized"]) -> list[list[int]]:
    """Several sources may read it."""
    if not found:
        known = some_of([file.name for source in sources for file in source.files])
        raise InputError(f"data.exclude names {name}, and no training file's path ends so. The files are {known}.")
    if len(set(found.values())) > 1:
        choices = some_of(sorted(set(found.values())))
        raise InputError(f"data.exclude names {name}, which could be any of {choices}. Give more of its path.")
    return list(map(list, found))


def _parts_by_file(streams: list[TokenStream]) -> dict[str, list[FileSpan]]:
    parts = defaultdict(list)
    for stream in streams:
        for part in stream.parts:
            parts[part.origin].append(part)
    return parts


def _numbers(entries: list[Excluded]) -> Ints:
    return np.unique(np.hstack([each.record for each in entries]))


def _documents(part: FileSpan, records: Ints | None) -> tuple[Ints, Ints]:
    """Those with these record numbers that have tokens in the part: their numbers, and [documents, 2] edges."""
    if records is None:
        return np.empty(0, np.int64), np.array([[0, part.tokens.count]])
    if part.starts is None:
        raise InputError(
            f"data.exclude names records of {part.origin}, which has no table of its documents. Of such a token file "
            "only `record: all` can be excluded."
        )
    found = []
    for place, record in _places(part, records):
        starts = (part.starts.read(place, min(place + 2, part.starts.count)) // part.start_unit).tolist()
        start, stop = [*starts, part.tokens.count][:2]
        if start < part.span.stop and part.span.start < stop:
            found.append((record, start, stop))
    table = np.array(found, np.int64).reshape(-1, 3)
    return table[:, 0], table[:, 1:]


def _places(part: FileSpan, records: Ints) -> Iterator[tuple[int, int]]:
    """In the table of documents. Several may begin on one line, and a plug-in may number them in any order."""
    assert part.starts is not None
    if part.records is None:
        yield from ((record - 1, record) for record in records[records <= part.starts.count].tolist())
        return
    for first in range(0, part.records.count, _RECORDS_AT_ONCE):
        numbers = part.records.read(first, min(first + _RECORDS_AT_ONCE, part.records.count))
        places = np.flatnonzero(np.isin(numbers, records))
        yield from zip((first + places).tolist(), numbers[places].tolist())


def _check_rest(name: str, records: Ints, found: list[Ints], held: list[FileSpan], reporter: Reporter) -> None:
    """A record that is not among the training documents must be among the held-out ones."""
    rest = np.setdiff1d(records, np.concatenate([records[:0], *found]))
    held_out = np.concatenate([rest[:0], *(_documents(part, rest)[0] for part in held)])
    if len(unknown := np.setdiff1d(rest, held_out)):
        raise InputError(
            f"data.exclude names record {unknown[0]} of {name}, where no document begins. A record is a document's "
            "first line, or its row or item, from 1, as `ostro trace` and `ostro batch` give it."
        )
    if len(rest):
        reporter.note(f"{len(rest):,} record(s) of {name} in data.exclude are held out, and so not trained on anyway.")
