"""The batches of training and of validation, and the documents that are in them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.config.data import IGNORED, DataSection
from ostro.config.fields import value_at
from ostro.config.timeline import Timeline
from ostro.data.corpus import Corpus
from ostro.data.fork_order import Order
from ostro.data.order import Mixture, SequenceRef, cut_windows
from ostro.data.tokens import SECOND, TokenStream
from ostro.errors import InputError

TRIM_TO = 8  # tokens


@dataclass(frozen=True)
class Batch:
    inputs: NDArray[np.int64]  # [rows, seq_len]
    targets: NDArray[np.int64]
    starts: NDArray[np.bool_] | None  # the documents' first tokens, if documents are masked
    filled: NDArray[np.bool_] | None = None  # the places that are not padding, where that is not just the targets'
    fields: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # an objective's numbers, for each target

    @classmethod
    def of_rows(cls, rows: Sequence[tuple[Sequence[int], Sequence[bool]]], length: int) -> "Batch":
        """Pad rows on the right, where causal attention never looks. Each is its tokens, and which are targets."""
        inputs = np.zeros((len(rows), length), np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, (tokens, scored) in enumerate(rows):
            inputs[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, : len(tokens) - 1] = np.where(scored, tokens, IGNORED)[1:]
        return cls(inputs, targets, None, np.arange(length) < np.array([[len(tokens) - 1] for tokens, _ in rows]))

    def trimmed(self) -> "Batch":
        """Cut off the padding that all rows have, down to one of a few lengths."""
        kept = np.s_[:, : -(-max(1, int(self.real.sum(1).max())) // TRIM_TO) * TRIM_TO]
        fields = {name: values[kept].copy() for name, values in self.fields.items()}
        return Batch(self.inputs[kept].copy(), self.targets[kept].copy(), None, self.real[kept], fields)

    @property
    def real(self) -> NDArray[np.bool_]:
        """The places that are not padding."""
        return self.targets != IGNORED if self.filled is None else self.filled

    def as_dummy(self) -> "Batch":
        return replace(self, targets=np.full_like(self.targets, IGNORED), filled=None)


class Excerpt(NamedTuple):
    """The part of one document that lies in a sequence."""

    file: str
    record: int | None
    places: range  # in the sequence's tokens, where 0 is the first input and 1 the first target
    tokens: list[int]


class TrainingBatches:
    """Maps a step to its sequences, and reads them. It is stateless, so any thread may ask for any step."""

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
        self.corpus = corpus
        self.data = data
        self.timeline = timeline
        self.seed = seed
        self.streams = [source.stream for source in corpus.train]
        self.packings = [source.packing for source in corpus.train]
        # Whether a sequence may have fewer targets than places, so that only its tokens tell how many.
        self.masks_targets = any(self.packings) or any(stream.is_chat for stream in self.streams)
        self.masks_targets |= bool(corpus.exclusions.edges)
        self._sizes = [source.sequences(data.seq_len) for source in corpus.train]
        self.mixture = mixture_of(data, timeline, self._sizes, offsets)
        self.orders = (order or Order.plain(len(self.streams))).sources
        self._inherited_streams = [
            [_joined(stream, epoch.stretches) for epoch in source.inherited]
            for stream, source in zip(self.streams, self.orders)
        ]

    def sequences(self, step: int) -> list[SequenceRef]:
        sources, draws = self.mixture.draws(self.timeline.sequences(step)).T
        table = np.array([(order.label, order.until, stream.size) for order, stream in zip(self.orders, self.streams)])
        labels, untils, tokens = table[sources].T
        packed = np.array([packing is not None for packing in self.packings])[sources]
        own = (draws >= untils) & ~packed  # rows that are cut from the source's own epochs, not from a parent's
        starts, targets = cut_windows(self.seed, labels[own], tokens[own], self.data.seq_len, draws[own])
        windows = map(SequenceRef, sources[own].tolist(), starts.tolist(), targets.tolist())
        found = dict(zip(np.flatnonzero(own).tolist(), windows))
        for source in set(sources[~own].tolist()):
            rows = np.flatnonzero(~own & (sources == source)).tolist()
            if packing := self.packings[source]:
                found.update(zip(rows, packing.windows(self.seed, self.orders[source].label, source, draws[rows])))
            else:
                span = range(draws[rows[0]], draws[rows[-1]] + 1)
                found.update(zip(rows, self.orders[source].inherited_windows(source, span)))
        return [found[row] for row in range(len(sources))]

    def stream_of(self, window: SequenceRef) -> TokenStream:
        if window.inherited is None:
            return self.streams[window.source]
        return self._inherited_streams[window.source][window.inherited]

    def read(self, windows: Sequence[SequenceRef]) -> Batch:
        streams = list(map(self.stream_of, windows))
        if self.streams[0].records_are == "pairs":
            batch = read_pairs(streams, windows, self.data.seq_len)
            batch.targets[2 * list(map(self.is_excluded, windows))] = IGNORED
            return batch
        batch = read_batch(streams, windows, self.data, self.corpus)
        if (exclusions := self.corpus.exclusions).edges:
            for targets, stream, window in zip(batch.targets, streams, windows):
                targets[: window.targets][exclusions.in_window(stream, window)] = IGNORED
        return batch

    def is_excluded(self, window: SequenceRef) -> bool:
        """Tell whether a pair or a prompt is out of the loss, which it is as a whole or not at all."""
        exclusions, stream = self.corpus.exclusions, self.stream_of(window)
        if not (exclusions.edges and window.targets):
            return False
        scored = stream.mask(*window.spans[0])[1:]
        return bool(exclusions.in_window(stream, window)[scored if scored.any() else ...].all())

    def epochs(self, step: int) -> list[float]:
        """Return how often each source has been read through by the end of a step."""
        counts = self.mixture.counts(self.timeline.after(step).sequences)
        return [max(0, count) / size for count, size in zip(counts, self._sizes)]

    def scored(self, window: SequenceRef) -> NDArray[np.bool_]:
        """Return, for each position of a sequence, whether its token is a target."""
        if (stream := self.stream_of(window)).records_are:
            return stream.mask(*window.spans[0]) & (not self.is_excluded(window))
        return np.append(False, self.read([window]).targets[0, : window.targets] != IGNORED)

    def excerpts(self, window: SequenceRef) -> list[Excerpt]:
        return excerpts_of(self.stream_of(window), window)


def excerpts_of(stream: TokenStream, window: SequenceRef) -> list[Excerpt]:
    found = []
    passed = 0
    for part, span in (piece for each in window.spans for piece in stream.stretches(*each)):
        edges = sorted({span.start, *part.beginnings(span), span.stop})
        for start, stop in pairwise(edges):
            tokens = part.tokens.read(start, stop).tolist()
            found.append(Excerpt(part.origin, part.record_at(start), range(passed, passed + len(tokens)), tokens))
            passed += len(tokens)
    return found


def _joined(stream: TokenStream, stretches: list[tuple[int, int]]) -> TokenStream:
    return TokenStream([part for start, length in stretches for part in stream.section(start, length).parts])


def read_batch(
    streams: Sequence[TokenStream], windows: Sequence[SequenceRef], data: DataSection, corpus: Corpus
) -> Batch:
    """Read each window from its own stream, into a batch."""
    shape = len(windows), data.seq_len
    inputs = np.full(shape, corpus.tokenizer.eos_id, np.int64)
    targets = np.full(shape, IGNORED, np.int64)
    is_packed = any(window.documents for window in windows)
    starts = np.zeros(shape, np.bool_) if data.has_document_masks or is_packed else None
    for row, (stream, window) in enumerate(zip(streams, windows)):
        count = window.targets
        tokens = _checked_tokens(stream, window, corpus.tokenizer.size)
        inputs[row, :count], targets[row, :count] = tokens[:-1], tokens[1:]
        if stream.is_chat:
            scored = np.concatenate([stream.mask(*span) for span in window.spans])
            targets[row, :count][~scored[1:]] = IGNORED
        if starts is not None and window.documents:
            firsts = np.cumsum([0, *(span.length for span in window.documents[:-1])])
            starts[row, firsts] = True
            targets[row, firsts[1:] - 1] = IGNORED  # one document does not predict the next
        elif starts is not None and data.mask_documents:
            starts[row, stream.beginnings(window.start, count)] = True
    filled = np.arange(data.seq_len) < np.array([window.targets for window in windows])[:, None]
    return Batch(inputs, targets, starts, filled)


def read_pairs(streams: Sequence[TokenStream], windows: Sequence[SequenceRef], seq_len: int) -> Batch:
    """Read each window's pair from its own stream, into a batch with all the chosen rows and then all the rejected."""
    pairs: list[Any] = []
    for stream, (span,) in zip(streams, (window.spans for window in windows)):
        second = np.flatnonzero(stream.mask(*span, SECOND))
        pairs.append(zip(np.split(stream.read(*span), second), np.split(stream.mask(*span), second)))
    return Batch.of_rows([row for side in zip(*pairs) for row in side], seq_len)


def _checked_tokens(stream: TokenStream, window: SequenceRef, vocabulary: int) -> NDArray[np.int64]:
    found = [stream.read(*span) for span in window.spans]
    for tokens, span in zip(found, window.spans):
        if tokens.view(np.uint64).max() >= vocabulary:
            raise InputError(
                f"{next(stream.stretches(span.start, 1))[0].origin} holds token ids beyond the tokenizer's "
                f"{vocabulary:,}. Set `tokenizer` to the one that made the file."
            )
    return np.concatenate(found) if len(found) > 1 else found[0]


def phase_starts(data: DataSection) -> list[int]:
    """Return the steps from which the mixture's weights hold."""
    changes = {until + 1 for source in data.train if isinstance(source.weight, list) for _, until in source.weight[:-1]}
    return [1, *sorted(changes)]


def mixture_of(data: DataSection, timeline: Timeline, sizes: list[int], offsets: list[int] | None = None) -> Mixture:
    """Build the sources' mixture, with a phase for each change of weights.

    `sizes` are the sequences in each source's epoch, which stand in for weights that are not given.
    """
    phases: list[tuple[int, list[float]]] = []
    for step in phase_starts(data):
        weights = [
            size if source.weight is None else value_at(source.weight, step) for source, size in zip(data.train, sizes)
        ]
        if not any(weights):
            raise InputError(f"Every weight in data.train is 0 from step {step}. Raise one of them.")
        phases.append((max(0, timeline.after(step - 1).sequences) if phases else 0, weights))
    return Mixture(phases, offsets)
