"""The steps that trained on a text: a scan of the tokens, and then the data order backwards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ostro.data.batches import TrainingBatches
from ostro.data.inverse import InverseOrder, Sightings, inverse_orders
from ostro.data.order import Ints
from ostro.data.search.scanning import Hits, Scanner
from ostro.data.search.spelling import Spelling
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import Column, FileSpan
from ostro.errors import InputError
from ostro.progress import Progress
from ostro.runs.journal import Record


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


class _Place(NamedTuple):
    """Where some of a token file lies in a stream."""

    segment: RunSegment
    order: InverseOrder
    part: FileSpan
    shift: int  # from the file's places to the stream's


@dataclass
class Finding:
    """What is known of one text. It keeps the earliest matches, and every document."""

    limit: int
    matches: list[Match] = field(default_factory=list)
    documents: set[Document] = field(default_factory=set)
    count: int = 0
    first_step: int | None = None
    first_whole_step: int | None = None
    _latest_kept: float = math.inf

    def needs(self, step: int, whole: bool) -> bool:
        """Whether a match at this step would be listed, or could be the first."""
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
        self.findings = [Finding(limit) for _ in texts]
        self.unrecorded: dict[str, int] = {}  # by run: a matching step of which it is not known whether it was skipped
        self.with_unknown: set[int] = set()  # texts that the tokenizer cannot spell in full
        self._metrics_at = lru_cache(2**12)(lambda metrics_at, step: metrics_at(step))

    def run(self, segments: list[RunSegment]) -> None:
        """A token file is scanned once, however many of the runs and their sources read it."""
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
        """`occurrences` has a row for each sighting: the text, the record, and the length in tokens."""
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
            targets = int(part.mask.read(first_target, stop).sum()) if part.mask else stop - first_target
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
