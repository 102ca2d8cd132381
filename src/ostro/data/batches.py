"""The batches of training and of validation, and the documents that are in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.config.data import IGNORED, DataSection
from ostro.config.fields import value_at
from ostro.config.timeline import Timeline
from ostro.data.continuation import Order
from ostro.data.corpus import Corpus
from ostro.data.order import Mixture, Window, cut_windows, windows_in
from ostro.data.tokens import TokenStream
from ostro.errors import InputError


@dataclass(frozen=True)
class Batch:
    inputs: NDArray[np.int64]  # [rows, seq_len]
    targets: NDArray[np.int64]
    starts: NDArray[np.bool_] | None  # the documents' first tokens, if documents are masked

    def as_dummy(self) -> "Batch":
        return replace(self, targets=np.full_like(self.targets, IGNORED))


class Excerpt(NamedTuple):
    """The part of one document that lies in a window."""

    file: str
    record: int | None
    places: range  # in the window's tokens, where 0 is the first input and 1 the first target
    tokens: list[int]


def read_batch(streams: Sequence[TokenStream], windows: Sequence[Window], data: DataSection, corpus: Corpus) -> Batch:
    shape = len(windows), data.seq_len
    inputs, targets = np.full(shape, corpus.tokenizer.eos_id, np.int64), np.full(shape, IGNORED, np.int64)
    starts = np.zeros(shape, np.bool_) if data.mask_documents else None
    for row, (source, start, count, _) in enumerate(windows):
        tokens = streams[source].read(start, count + 1)
        if tokens.view(np.uint64).max() >= corpus.tokenizer.size:
            raise InputError(
                f"{next(streams[source].stretches(start, 1))[0].origin} holds token ids beyond the tokenizer's "
                f"{corpus.tokenizer.size:,}. Set `tokenizer` to the one that made the file."
            )
        inputs[row, :count], targets[row, :count] = tokens[:-1], tokens[1:]
        if starts is not None:
            starts[row, streams[source].beginnings(start, count)] = True
    return Batch(inputs, targets, starts)


def phase_starts(data: DataSection) -> list[int]:
    """The steps from which the mixture's weights hold."""
    changes = {until + 1 for source in data.train if isinstance(source.weight, list) for _, until in source.weight[:-1]}
    return [1, *sorted(changes)]


def mixture_of(data: DataSection, timeline: Timeline, tokens: list[int], offsets: list[int] | None = None) -> Mixture:
    """`tokens` are the sources' sizes, which stand in for weights that are not given."""
    phases: list[tuple[int, list[float]]] = []
    for step in phase_starts(data):
        weights = [
            windows_in(size, data.seq_len) if source.weight is None else value_at(source.weight, step)
            for source, size in zip(data.train, tokens)
        ]
        if not any(weights):
            raise InputError(f"Every weight in data.train is 0 from step {step}. Raise one of them.")
        phases.append((max(0, timeline.after(step - 1).sequences) if phases else 0, weights))
    return Mixture(phases, offsets)


class TrainingBatches:
    """Nothing in it changes with use, so any thread may ask for any step."""

    def __init__(
        self,
        corpus: Corpus,
        data: DataSection,
        timeline: Timeline,
        seed: int,
        offsets: list[int] | None = None,
        order: Order | None = None,
    ) -> None:
        """A fork has `offsets` to its sources' draws, and the `order` in which it finishes its parent's epochs."""
        self.corpus, self.data, self.timeline, self.seed = corpus, data, timeline, seed
        self.streams = [source.stream for source in corpus.train]
        self._sizes = [windows_in(stream.size, data.seq_len) for stream in self.streams]
        self.mixture = mixture_of(data, timeline, [stream.size for stream in self.streams], offsets)
        self._orders = (order or Order.plain(len(self.streams))).sources
        self._inherited_streams = [
            [_joined(stream, epoch.stretches) for epoch in source.inherited]
            for stream, source in zip(self.streams, self._orders)
        ]

    def windows(self, step: int) -> list[Window]:
        sources, draws = self.mixture.draws(self.timeline.sequences(step)).T
        table = np.array([(order.label, order.until, stream.size) for order, stream in zip(self._orders, self.streams)])
        labels, untils, tokens = table[sources].T
        own = draws >= untils
        starts, targets = cut_windows(self.seed, labels[own], tokens[own], self.data.seq_len, draws[own])
        found = dict(
            zip(np.flatnonzero(own).tolist(), map(Window, sources[own].tolist(), starts.tolist(), targets.tolist()))
        )
        for source in set(sources[~own].tolist()):
            rows = np.flatnonzero(~own & (sources == source)).tolist()
            span = range(draws[rows[0]], draws[rows[-1]] + 1)
            found.update(zip(rows, self._orders[source].inherited_windows(source, span)))
        return [found[row] for row in range(len(sources))]

    def stream_of(self, window: Window) -> TokenStream:
        if window.inherited is None:
            return self.streams[window.source]
        return self._inherited_streams[window.source][window.inherited]

    def read(self, windows: Sequence[Window]) -> Batch:
        rows = [Window(row, window.start, window.targets) for row, window in enumerate(windows)]
        return read_batch([self.stream_of(window) for window in windows], rows, self.data, self.corpus)

    def epochs(self, step: int) -> list[float]:
        """How often each source has been read through by the end of a step."""
        counts = self.mixture.counts(self.timeline.after(step).sequences)
        return [max(0, count) / size for count, size in zip(counts, self._sizes)]

    def excerpts(self, window: Window) -> list[Excerpt]:
        found, passed = [], 0
        for part, span in self.stream_of(window).stretches(window.start, window.targets + 1):
            edges = sorted({span.start, *part.beginnings(span), span.stop})
            for start, stop in pairwise(edges):
                tokens = part.tokens.read(start, stop).tolist()
                found.append(Excerpt(part.origin, part.record_at(start), range(passed, passed + len(tokens)), tokens))
                passed += len(tokens)
        return found


def _joined(stream: TokenStream, stretches: list[tuple[int, int]]) -> TokenStream:
    return TokenStream([part for start, length in stretches for part in stream.section(start, length).parts])


def validation_windows(stream: TokenStream, seq_len: int, max_tokens: int) -> list[Window]:
    """Every token as a target once, or an even spread of windows over a set that is too large."""
    count = windows_in(stream.size, seq_len)
    taken = min(count, windows_in(max_tokens, seq_len))
    firsts = (index * count // taken * seq_len for index in range(taken))
    return [Window(0, (first - 1) % stream.size, min(seq_len, stream.size - first)) for first in firsts]
