"""The data order backwards: from tokens of a stream to the steps and sequences that hold them.

Each map from a step to a token is a Feistel network or is monotone, so nothing here walks through the steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ostro.config.timeline import Timeline
from ostro.data.batches import TrainingBatches
from ostro.data.fork_order import Extent, PartialEpoch
from ostro.data.order import Ints, SequenceRef, epoch_keys, ranges, unpermute_all, windows_in
from ostro.data.packing import Packing
from ostro.data.tokens import TokenStream


class _Drawn(NamedTuple):
    """Sequences that hold some of a span of tokens."""

    which: Ints  # the span
    draws: Ints  # of the source
    starts: Ints  # of the sequence's tokens, or of one packed document's. The first is no target.
    stops: Ints


class Sightings(NamedTuple):
    """The parts of token spans that sequences hold, one entry for each. Places are in the stream."""

    which: Ints  # the span
    steps: Ints
    rows: Ints  # in the step's batch
    starts: Ints
    first_targets: Ints  # the start, or the token after it if the start is only an input
    stops: Ints


@dataclass(frozen=True)
class InverseOrder:
    """The inverse data order of one stream: a source's, or that of an epoch which it has inherited."""

    source: int
    stream: TokenStream
    batches: TrainingBatches
    draws: range  # of the source, in the steps that count
    drawn: Callable[[Ints, Ints], Iterator[_Drawn]]

    def sightings(self, starts: Ints, stops: Ints) -> Iterator[Sightings]:
        """Yield the steps and rows that hold each span of tokens, an epoch at a time.

        A span's last token does not count as the first input of a sequence, unless it is all of the span.
        """
        for which, draws, firsts, ends in self.drawn(starts, stops):
            low = np.maximum(starts[which], firsts)
            high = np.minimum(stops[which], ends)
            first_targets = np.maximum(low, firsts + 1)
            holds = (first_targets < high) | ((low == starts[which]) & (high == stops[which]))
            kept = holds & (self.draws.start <= draws) & (draws < self.draws.stop)
            if kept.any():
                steps, rows = _steps_of(self.batches.timeline, self.batches.mixture.positions(self.source, draws[kept]))
                yield Sightings(which[kept], steps, rows, low[kept], first_targets[kept], high[kept])


def inverse_orders(batches: TrainingBatches, last_step: int) -> Iterator[InverseOrder]:
    """Yield the inverse order of each stream that the run's own steps read, up to `last_step`."""
    ends = (batches.timeline.origin, batches.timeline.after(last_step))
    counts = zip(*(batches.mixture.counts(ledger.sequences) for ledger in ends))
    for source, (order, packing, (first, stop)) in enumerate(zip(batches.orders, batches.packings, counts)):
        draws = range(first, stop)
        stream = batches.streams[source]
        if packing:
            unpacking = _Unpacking(packing, batches.seed, order.label, draws)
            yield InverseOrder(source, stream, batches, draws, unpacking.drawn)
            continue
        own = range(max(first, order.until), stop)
        yield InverseOrder(source, stream, batches, own, partial(_in_own_epochs, batches, source, own))
        for number in range(len(order.inherited)):
            stream = batches.stream_of(SequenceRef(source, 0, 0, number))
            yield InverseOrder(source, stream, batches, draws, partial(_in_inherited_epoch, batches, source, number))


def _steps_of(timeline: Timeline, positions: Ints) -> tuple[Ints, Ints]:
    """Map positions among the run's sequences to their steps and rows."""
    origin = timeline.origin.step
    befores = [origin, *(until for _, until in timeline.train.batch_ramp or [] if until > origin)]
    stages = [timeline.sequences(step + 1) for step in befores]  # the first batch of each size
    firsts, sizes = np.array([(stage.start, len(stage)) for stage in stages]).T
    stage = np.searchsorted(firsts, positions, "right") - 1
    steps, rows = np.divmod(positions - firsts[stage], sizes[stage])
    return np.array(befores)[stage] + 1 + steps, rows


def _epochs_of(draws: range, size: int) -> range:
    return range(draws.start // size, (draws.stop - 1) // size + 1) if draws else range(0)


def _in_own_epochs(batches: TrainingBatches, source: int, draws: range, starts: Ints, stops: Ints) -> Iterator[_Drawn]:
    tokens = batches.streams[source].size
    seq_len = batches.data.seq_len
    count = windows_in(tokens, seq_len)
    whole = [Extent("", tokens, 0, tokens, 0)]
    for number in _epochs_of(draws, count):
        offset, key = epoch_keys(batches.seed, batches.orders[source].label, number)
        epoch = PartialEpoch(
            number=number, tokens=tokens, seq_len=seq_len, offset=offset % tokens, shuffles=[(key, 0)], extents=whole
        )
        drawn = _in_epoch(epoch, starts, stops)
        yield drawn._replace(draws=number * count + drawn.draws)


def _in_inherited_epoch(
    batches: TrainingBatches, source: int, number: int, starts: Ints, stops: Ints
) -> Iterator[_Drawn]:
    order = batches.orders[source]
    if order.inherited[number].left:
        drawn = _in_epoch(order.inherited[number], starts, stops)
        yield drawn._replace(draws=order.first + order.mixture.positions(number, drawn.draws))


def _in_epoch(epoch: PartialEpoch, starts: Ints, stops: Ints) -> _Drawn:
    """Find the sequences of one epoch that hold the spans. Draws count from the epoch's first."""
    last, after = epoch.windows_with(stops - 1), epoch.windows_with(stops)
    which, windows = ranges(epoch.windows_with(starts), last + 1)
    opening = np.flatnonzero(after != last)  # a span's last token is the first input of the next window
    which, windows = np.append(which, opening), np.append(windows, after[opening])
    first_targets, ends = epoch.targets_of(windows)
    draws = epoch.draws_of(windows)
    unread = (draws >= 0) & (first_targets < ends)
    return _Drawn(which[unread], draws[unread], first_targets[unread] - 1, ends[unread])


@dataclass(frozen=True)
class _Unpacking:
    packing: Packing
    seed: int
    label: int
    draws: range

    def drawn(self, starts: Ints, stops: Ints) -> Iterator[_Drawn]:
        packing = self.packing
        by_place, item_starts, item_stops, sequence_of = self._tables
        which, places = ranges(np.searchsorted(item_stops, starts, "right"), np.searchsorted(item_starts, stops))
        items = by_place[places]
        group = np.searchsorted(packing.groups, items, "right") - 1
        firsts = packing.groups[group]
        sizes = np.diff(packing.groups)[group]
        for epoch in _epochs_of(self.draws, packing.sequences):
            deal, shuffle = epoch_keys(self.seed, self.label, epoch)
            slots = firsts + unpermute_all(items - firsts, sizes, deal ^ packing.lengths[group])
            draws = epoch * packing.sequences + unpermute_all(sequence_of[slots], packing.sequences, shuffle)
            yield _Drawn(which, draws, item_starts[places], item_stops[places])

    @cached_property
    def _tables(self) -> tuple[Ints, Ints, Ints, Ints]:
        """The items in the stream's order, with their starts and stops, and the sequence of each slot."""
        packing = self.packing
        by_place = np.argsort(packing.starts)
        stops = packing.starts + packing.lengths.repeat(np.diff(packing.groups))
        sequence_of = np.empty_like(packing.slots)
        sequence_of[packing.slots] = np.arange(packing.sequences).repeat(np.diff(packing.edges))
        return by_place, packing.starts[by_place], stops[by_place], sequence_of
