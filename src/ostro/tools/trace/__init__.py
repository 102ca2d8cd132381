"""`trace`: finds the steps that trained on a text, by a scan of the tokens and the data order backwards."""

import json
import math
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from ostro.config.data import Source
from ostro.data.batches import TrainingBatches
from ostro.data.formats import flaw
from ostro.data.order import Ints
from ostro.data.readers import Reader
from ostro.data.selection import some_of
from ostro.data.sources import locate
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import TARGET, Column, FileSpan
from ostro.errors import InputError, OstroError
from ostro.plugins import loading
from ostro.progress import Progress, muted
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.lineage import lineage_of
from ostro.setup.models import PathLike
from ostro.setup.trusting import plugins_for
from ostro.tools.text import Lines, place_in, short_path, table
from ostro.tools.trace.inverse import InverseOrder, Sightings, inverse_orders
from ostro.tools.trace.search import Hits, Scanner, Spelling

MAX_ROWS = 200
MAX_CHARACTERS = 40  # of an item's text
MAX_EXCLUDED = 20  # documents that are worth spelling out in an override


@dataclass(frozen=True)
class Match:
    """One occurrence of a text, or the part of it that one sequence held."""

    step: int
    file: str
    record: int | None  # None for token files that keep no table of their documents
    item: int  # the text's place in `Trace.items`, from 0
    run: str  # that took the step: the one asked about, or an ancestor
    source: str
    sequence: int  # in the step's batch, from 1
    tokens: int  # of the text, in that sequence
    targets: int  # of those, the ones in the loss
    whole: bool  # or it crosses the sequence's edge
    excluded: bool  # by data.exclude
    skipped: str | None  # why the weights did not learn from the step

    @property
    def trained(self) -> bool:
        return not (self.excluded or self.skipped)


@dataclass(frozen=True)
class Document:
    file: str
    record: int | None


@dataclass(frozen=True)
class TracedText:
    text: str
    file: str | None = None  # that it was read from, with its record there
    record: int | None = None
    documents: int = 0  # of the training data that have it, whether or not a step has reached them
    matches: int = 0  # including any beyond the limit
    first_step: int | None = None  # that trained on any of it: not skipped, and not excluded
    first_whole_step: int | None = None  # that trained on all of it in one sequence


@dataclass(frozen=True)
class Trace:
    run: str
    matches: list[Match]  # by item and step
    items: list[TracedText]
    documents: list[Document]  # of all the items
    exclude: list[dict[str, Any]]  # those that have records, as data.exclude takes them
    last_step: int
    complete: bool  # whether every step that led to the weights could be searched
    notes: list[str]


@dataclass(frozen=True)
class RunSegment:
    """A run's own steps, as far as they led to the weights in question."""

    run: str
    batches: TrainingBatches
    last_step: int
    metrics_at: Callable[[int], Record | None]


def trace(
    run: PathLike,
    text: str | Sequence[str] | None = None,
    *,
    file: PathLike | None = None,
    field: str | None = None,
    limit: int = 10_000,
    trust_code: bool = False,
) -> Trace:
    """Find every step that trained on a text, in a run and in those that it was forked from.

    Give a `text` or several, or a `file` of them, such as a benchmark, with the `field` that holds them. Of each text
    the earliest `limit` matches are listed, and all are counted.
    """
    if limit < 1:
        raise InputError(f"The limit is the number of matches to list for each text, at least 1 and not {limit}.")
    folder = RunFolder.existing(os.fspath(run))
    items = _items(text, file, field)
    segments, gaps = _segments(folder, trust_code)
    search = Search([item.text for item in items], limit)
    search.run(segments)
    items = [
        replace(
            item,
            documents=len(found.documents),
            matches=found.count,
            first_step=found.first_step,
            first_whole_step=found.first_whole_step,
        )
        for item, found in zip(items, search.findings)
    ]
    distinct = {document for found in search.findings for document in found.documents}
    documents = sorted(distinct, key=lambda document: (document.file, document.record or 0))
    by_file = groupby((document for document in documents if document.record), lambda document: document.file)
    return Trace(
        run=str(folder.path),
        matches=[match for found in search.findings for match in found.earliest()],
        items=items,
        documents=documents,
        exclude=[{"file": name, "record": [document.record for document in each]} for name, each in by_file],
        last_step=segments[-1].last_step,
        complete=not gaps,
        notes=[*gaps, *_notes(folder, search)],
    )


def _items(text: str | Sequence[str] | None, file: PathLike | None, field: str | None) -> list[TracedText]:
    if (text is None) == (file is None):
        raise InputError("Give either --text, or a --file of texts.")
    if file is not None:
        return _items_in(Source(path=os.fspath(file), field=field, split_by="line"))
    if field:
        raise InputError("--field names the field of a --file that holds the texts. With --text, leave it out.")
    texts = [text] if isinstance(text, str) else list(text or ())
    if not texts or not all(isinstance(each, str) and each.strip() for each in texts):
        raise InputError("The text to trace is blank.")
    if problem := next(filter(None, (flaw(each, raw=False) for each in texts)), None):
        raise InputError(f"The text to trace is not valid Unicode at character {problem[0] + 1}. Give it as UTF-8.")
    return list(map(TracedText, texts))


def _items_in(source: Source) -> list[TracedText]:
    files = locate(source, "test")
    if source.field and all(file.format == "text" for file in files):
        raise InputError(f"{source.location} is read as plain text, with a text on each line. It has no --field.")
    items = [
        TracedText(text, file.name, record)
        for file in files
        for record, parts in Reader(file, source)
        if (text := "".join(parts).strip())
    ]
    if not items:
        raise InputError(f"There is no text in {source.location}.")
    return items


def _segments(run: RunFolder, trust_code: bool) -> tuple[list[RunSegment], list[str]]:
    """Return the segments of a run and its ancestors, oldest first, and notes on what cannot be searched."""
    last = max([run.last_step(), *(checkpoint.step for checkpoint in run.checkpoints.all())])
    own = RunSegment(str(run.path), _batches(run, trust_code), last, run.metrics.at)
    lineage = lineage_of(run)
    segments = []
    gaps = []
    if lost := lineage.lost:
        gaps.append(
            f"Steps 1 to {lost['step']:,} were not searched: {lost['run']} has been moved, removed or replaced."
        )
    for each in lineage.ancestors:
        if (first := each.run.timeline.origin.step + 1) <= each.step:
            try:
                batches = _batches(each.run, trust_code)
                segments.append(RunSegment(str(each.run.path), batches, each.step, each.metrics_at))
            except OstroError as error:
                gaps.append(f"Steps {first:,} to {each.step:,}, of {each.run.path}, were not searched. {error}")
    return [*segments, own], gaps


@muted()  # how the files are read was told when each run began
def _batches(run: RunFolder, trust_code: bool) -> TrainingBatches:
    with loading.loaded(plugins_for(run, trust_code, ["reader"])):
        return run.batches()


class _Place(NamedTuple):
    """Where some of a token file lies in a stream."""

    segment: RunSegment
    order: InverseOrder
    part: FileSpan
    shift: int  # from the file's places to the stream's


@dataclass
class _TextResults:
    """The results for one text: its earliest matches, and every document that has it."""

    limit: int
    matches: list[Match] = field(default_factory=list)
    documents: set[Document] = field(default_factory=set)
    count: int = 0
    first_step: int | None = None
    first_whole_step: int | None = None
    _latest_kept: float = math.inf

    def needs(self, step: int, whole: bool) -> bool:
        """Return whether a match at this step would be listed, or could be the first."""
        first = self.first_whole_step if whole else self.first_step
        return step <= self._latest_kept or first is None or step < first

    def add(self, match: Match) -> None:
        if match.trained:
            self.first_step = min(match.step, self.first_step or match.step)
        if match.trained and match.whole:
            self.first_whole_step = min(match.step, self.first_whole_step or match.step)
        self.matches.append(match)
        if len(self.matches) >= 2 * self.limit:
            self.matches = self.earliest()
            self._latest_kept = self.matches[-1].step

    def earliest(self) -> list[Match]:
        return sorted(self.matches, key=lambda match: (match.step, match.sequence))[: self.limit]


class Search:
    def __init__(self, texts: list[str], limit: int) -> None:
        self.texts = texts
        self.limit = limit
        self.findings = [_TextResults(limit) for _ in texts]
        self.unrecorded: dict[str, int] = {}  # by run: a matching step of which it is not known whether it was skipped
        self.with_unknown: set[int] = set()  # texts that the tokenizer cannot spell in full
        self._metrics_at = lru_cache(2**12)(lambda metrics_at, step: metrics_at(step))

    def run(self, segments: list[RunSegment]) -> None:
        """Search the segments. A token file is scanned once, however many runs and sources read it."""
        places: dict[tuple[str, Column], list[_Place]] = defaultdict(list)
        scanners: dict[str, Scanner] = {}
        for segment in segments:
            tokenizer = segment.batches.corpus.tokenizer
            if tokenizer.digest not in scanners:
                scanners[tokenizer.digest] = self._scanner(tokenizer)
            for place in _places_of(segment):
                places[tokenizer.digest, place.part.tokens].append(place)
        progress = Progress("searching", sum(column.count for _, column in places), quiet=True)
        done = 0

        def advance(tokens: int) -> None:
            nonlocal done
            done += tokens
            progress.update(done)

        for (digest, _), readers in places.items():
            for hits in scanners[digest].scan(readers[0].part, advance):
                for place in readers:
                    self._follow(hits, place)

    def _scanner(self, tokenizer: Tokenizer) -> Scanner:
        scanner = Scanner(self.texts, Spelling(tokenizer))
        if scanner.unspelled:
            raise InputError(f"The tokenizer leaves nothing of the text {self.texts[scanner.unspelled[0]]!r} to find.")
        self.with_unknown |= scanner.with_unknown
        return scanner

    def _follow(self, hits: Hits, place: _Place) -> None:
        part = place.part
        inside = (hits.starts < part.span.stop) & (part.span.start < hits.stops)
        texts, starts, stops, records = (each[inside] for each in hits)
        if not len(texts):
            return
        occurrences = np.stack([texts, records, stops - starts], 1)
        starts, stops = starts.clip(part.span.start), stops.clip(max=part.span.stop)  # the rest may be held out
        for text, record in dict.fromkeys(zip(texts.tolist(), records.tolist())):
            self.findings[text].documents.add(Document(part.origin, record or None))
        for sightings in place.order.sightings(starts + place.shift, stops + place.shift):
            self._note(sightings, occurrences[sightings.which], place)

    def _note(self, sightings: Sightings, occurrences: Ints, place: _Place) -> None:
        """Record sightings as matches. `occurrences` has a row for each: the text, the record, the length in tokens."""
        _, steps, rows, *edges = sightings
        segment = place.segment
        part = place.part
        table = np.column_stack([occurrences, steps, rows, *(edge - place.shift for edge in edges)])
        for text, record, length, step, row, start, first_target, stop in table[np.lexsort((rows, steps))].tolist():
            finding = self.findings[text]
            whole = stop - start == length
            finding.count += 1
            if not finding.needs(step, whole):
                continue
            if (metrics := self._metrics_at(segment.metrics_at, step)) is None:
                self.unrecorded.setdefault(segment.run, step)
            excluded = bool(segment.batches.corpus.exclusions.in_part(part, range(start, start + 1))[0])
            targets = int((part.mask.read(first_target, stop) & TARGET).sum()) if part.mask else stop - first_target
            match = Match(
                step=step,
                file=part.origin,
                record=record or None,
                item=text,
                run=segment.run,
                source=segment.batches.corpus.train[place.order.source].name,
                sequence=row + 1,
                tokens=stop - start,
                targets=0 if excluded else targets,
                whole=whole,
                excluded=excluded,
                skipped=(metrics or {}).get("skipped"),
            )
            finding.add(match)


def _places_of(segment: RunSegment) -> Iterator[_Place]:
    for order in inverse_orders(segment.batches, segment.last_step):
        parts = order.stream.parts
        for part, edge in zip(parts, accumulate((len(part.span) for part in parts), initial=0)):
            yield _Place(segment, order, part, edge - part.span.start)


def _notes(run: RunFolder, search: Search) -> Iterator[str]:
    if start := run.recipe.model.start_from:
        yield f"The weights began as those of {start}. What they were trained on before that was not searched."
    if common := sum(1 for each in search.findings if each.count > search.limit):
        yield f"Of {common:,} text(s), only {search.limit:,} matches are listed. For more, raise --limit."
    if without_table := {each.file for found in search.findings for each in found.documents if not each.record}:
        yield (
            f"There is no table of documents in {some_of(sorted(without_table))}, so `exclude` leaves out the matches "
            "there. Only `record: all` can exclude them."
        )
    if search.with_unknown:
        yield (
            f"{len(search.with_unknown):,} text(s) have characters that the tokenizer does not know, which match any "
            "others that it does not know."
        )
    for name, step in search.unrecorded.items():
        yield f"{name} has lost the metrics of step {step:,}. Steps without them are taken not to have been skipped."


def _describe_text(result: Trace) -> Lines:
    (item,) = result.items
    rows = [[match.step, match.sequence, place_in(match.file, match.record), _flags(match)] for match in result.matches]
    if any(match.run != result.run for match in result.matches):
        rows = [[*row[:3], short_path(match.run), row[3]] for row, match in zip(rows, result.matches)]
        yield from _rows(["step", "sequence", "document", "run", ""], rows)
    elif rows:
        yield from _rows(["step", "sequence", "document", ""], rows)
    if item.first_step:
        whole = f", and whole at step {item.first_whole_step:,}" if item.first_whole_step else ", and never whole"
        first = f"{item.first_step:,}{'' if item.first_whole_step == item.first_step else whole}"
        yield f"{item.matches:,} match(es) in {_searched(result)}. It was first trained on at step {first}."
    elif item.documents:
        yield f"It was not trained on in {_searched(result)}. It is in {item.documents:,} training document(s):"
        yield from (f"  {place_in(each.file, each.record)}" for each in result.documents[:MAX_EXCLUDED])
    else:
        yield f"It was not trained on in {_searched(result)}: no document there has exactly that text."


def _describe_items(result: Trace) -> Lines:
    firsts = {match.item: match for match in reversed(result.matches) if match.trained}
    seen = sorted((item.first_step, number) for number, item in enumerate(result.items) if item.first_step)
    several_files = len({item.file for item in result.items}) > 1
    rows = []
    for step, number in seen:
        item = result.items[number]
        first = firsts.get(number)
        name = place_in(item.file, item.record) if item.file and several_files else str(item.record or number + 1)
        place = place_in(first.file, first.record) if first else "-"
        rows.append([name, step, item.first_whole_step or "-", item.matches, place, _beginning(item.text)])
    if rows:
        yield from _rows(["item", "first step", "first whole", "matches", "first document", "text"], rows)
    yield f"{len(seen):,} of {len(result.items):,} items were trained on in {_searched(result)}."
    if in_parts := sum(1 for item in result.items if item.first_step and not item.first_whole_step):
        yield f"{in_parts:,} of those crossed a sequence's edge, and no step had all of them."
    if others := sum(1 for item in result.items if item.documents and not item.first_step):
        yield f"{others:,} more are in training documents that were not reached, or were skipped or excluded."


def _beginning(text: str) -> str:
    line = " ".join(text.split())
    return f"{line[:MAX_CHARACTERS]}..." if len(line) > MAX_CHARACTERS else line


def _searched(result: Trace) -> str:
    return f"the {result.last_step:,} steps taken" if result.complete else "the steps that could be searched"


def _rows(header: list[str], rows: list[list[object]]) -> Lines:
    yield from table([header, *rows[:MAX_ROWS]])
    yield f"  and {len(rows) - MAX_ROWS:,} more, which --json lists\n" if len(rows) > MAX_ROWS else ""


def _flags(match: Match) -> str:
    flags = [] if match.whole else [f"{match.tokens:,} of its tokens, at an edge"]
    if match.excluded:
        flags.append("excluded")
    elif not match.targets:
        flags.append("only as context")
    if match.skipped:
        flags.append(f"skipped: {match.skipped}")
    return "; ".join(flags)


def describe(result: Trace) -> Lines:
    is_one_text = len(result.items) == 1 and not result.items[0].file
    yield from _describe_text(result) if is_one_text else _describe_items(result)
    yield from result.notes
    if 0 < len(result.documents) <= MAX_EXCLUDED and all(document.record for document in result.documents):
        listed = json.dumps(result.exclude, ensure_ascii=False)
        yield f"To make those the excluded documents of a fork: {shlex.quote(f'data.exclude={listed}')}"
        if any(match.run != result.run for match in result.matches):
            yield "Some are from a run that this one was forked from. Leave out the files that the fork does not read."
