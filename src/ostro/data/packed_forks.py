"""How a fork goes on with sources that are packed as whole documents.

Their sequences follow from all of a source's documents. So a source goes on where it was only if it is the same in
every way. Any other begins a new epoch, and the share of it that has been seen is on record.
"""

from dataclasses import dataclass, replace

from ostro.data.continuation import Continuation, Order, Reading, SourceOrder, continue_order, find_twins
from ostro.data.epochs import Extent
from ostro.seeds import derive_seed


@dataclass(frozen=True)
class ParentState:
    """The parent at the step of the fork. Each list has an item for each source."""

    reading: Reading
    order: Order
    draws: list[int]
    sizes: list[int]  # the sequences in an epoch
    packed: list[bool]


def continue_with_packing(
    past: ParentState, fork: Reading, packed: list[bool], step: int, edited: dict[str, str]
) -> Continuation:
    """`continue_order` for the sources that are streams, with the packed ones in their places."""
    twins = _packed_twins(past, fork, packed)
    were_streams = [index for index, is_packed in enumerate(past.packed) if not is_packed]
    are_streams = [index for index, is_packed in enumerate(packed) if not is_packed]
    ended = [index for index, is_packed in enumerate(past.packed) if is_packed and index not in twins.values()]
    streams = continue_order(
        _only(past.reading, were_streams),
        Order(
            sources=[past.order.sources[index] for index in were_streams],
            dormant=past.order.dormant,
            seen=_seen(past, ended),
        ),
        [past.draws[index] for index in were_streams],
        _only(fork, are_streams),
        step,
        edited,
    )
    found = dict(zip(are_streams, zip(streams.order.sources, streams.draws, streams.repeated)))
    found |= {index: (past.order.sources[twin], past.draws[twin], 0.0) for index, twin in twins.items()}
    seen = _seen(past, list(range(len(past.packed))))
    for index, layout in enumerate(fork.layouts):
        if index not in found:
            found[index] = SourceOrder(label=derive_seed("packed fork", step, index)), 0, _share(layout, seen, edited)
    sources, draws, repeated = (list(column) for column in zip(*(found[index] for index in range(len(packed)))))
    return Continuation(streams.order.model_copy(update={"sources": sources}), draws, repeated)


def _packed_twins(past: ParentState, fork: Reading, packed: list[bool]) -> dict[int, int]:
    """`find_twins` among the packed sources, from the fork's to the parent's."""
    theirs = [index for index, is_packed in enumerate(past.packed) if is_packed]
    ours = [index for index, is_packed in enumerate(packed) if is_packed]
    twins = find_twins(_only(past.reading, theirs), _only(fork, ours))
    return {index: theirs[twin] for index, twin in zip(ours, twins) if twin is not None}


def _only(reading: Reading, sources: list[int]) -> Reading:
    draws = [reading.draws[index] for index in sources if reading.draws]
    return replace(reading, layouts=[reading.layouts[index] for index in sources], draws=draws)


def _seen(past: ParentState, sources: list[int]) -> dict[str, float]:
    """By file: the share that was on record as seen, together with what these sources have read."""
    seen = dict(past.order.seen)
    for index in sources:
        unread = 1 - min(1.0, max(0, past.draws[index]) / past.sizes[index])
        for file in {extent.file for extent in past.reading.layouts[index]}:
            seen[file] = 1 - (1 - seen.get(file, 0)) * unread
    return seen


def _share(layout: list[Extent], seen: dict[str, float], edited: dict[str, str]) -> float:
    tokens = sum(seen.get(edited.get(extent.file, extent.file), 0) * extent.length for extent in layout)
    return tokens / sum(extent.length for extent in layout)
