"""Which tokens make sequence i of a run: a function of (seed, i), with no state and no tables."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from ostro.seeds import derive_seed

_MASK = 2**64 - 1


class Window(NamedTuple):
    source: int
    start: int  # the first input's place in the source's ring; the targets follow it
    targets: int  # fewer than the sequence length in an epoch's last window


def permute(index: int, size: int, key: int) -> int:
    """A keyed shuffle of range(size): a Feistel network, applied again until it lands inside."""
    half = ((size - 1).bit_length() + 1) // 2
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for turn in range(1, 7):
            mixed = (right + key * turn) * 0x9E3779B97F4A7C15 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
            left, right = right, left ^ mixed >> 32 & low
        index = left << half | right
        if index < size:
            return index


def windows_in(tokens: int, seq_len: int) -> int:
    return -(-tokens // seq_len)


@lru_cache(maxsize=1024)
def _epoch_keys(seed: int, source: int, epoch: int) -> tuple[int, int]:
    return derive_seed(seed, "offset", source, epoch), derive_seed(seed, "order", source, epoch)


def window_of(seed: int, source: int, tokens: int, seq_len: int, draw: int) -> Window:
    """A source's `draw`-th window. Each epoch cuts the ring at a new offset and reads it in a new order."""
    count = windows_in(tokens, seq_len)
    epoch, place = divmod(draw, count)
    offset, key = _epoch_keys(seed, source, epoch)
    first = permute(place, count, key) * seq_len
    return Window(source, (offset + first) % tokens, min(seq_len, tokens - first))


class Mixture:
    """Deals sequences to sources in exact shares, which may change at given positions.

    The sources are halved again and again, and each half gets the floor of its share of the sequences
    so far. So every count is within log2(sources) of its share, and exact when all shares are whole.
    """

    def __init__(self, phases: list[tuple[int, list[float]]], offsets: list[int] | None = None) -> None:
        """Each phase is its first position and its weights. Offsets are added to the sources' counts."""
        self._offsets = offsets or [0] * len(phases[0][1])
        self._phases = [(first, _as_integers(weights)) for first, weights in phases]

    def counts(self, position: int) -> list[int]:
        """How many of the sequences before `position` each source gave."""
        ends = [first for first, _ in self._phases[1:]] + [position]
        dealt = [
            _deal(max(0, min(end, position) - first), weights) for (first, weights), end in zip(self._phases, ends)
        ]
        return [sum(column) for column in zip(self._offsets, *dealt)]

    def draws(self, positions: range) -> list[tuple[int, int]]:
        """For each position, its source and how many sequences that source gave before."""
        counts, found = self.counts(positions.start), []
        for position in positions:
            first, weights = next(phase for phase in reversed(self._phases) if phase[0] <= position)
            source = _receiver(position - first, weights)
            found.append((source, counts[source]))
            counts[source] += 1
        return found


def _as_integers(weights: list[float]) -> list[int]:
    fractions = [Fraction(str(weight)) for weight in weights]  # 0.1 as written, not as a float
    unit = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * unit) for fraction in fractions]


def _to_first_half(count: int, weights: list[int]) -> int:
    return count * sum(weights[: len(weights) // 2]) // max(1, sum(weights))


def _deal(count: int, weights: list[int]) -> list[int]:
    if len(weights) == 1:
        return [count]
    half, first = len(weights) // 2, _to_first_half(count, weights)
    return _deal(first, weights[:half]) + _deal(count - first, weights[half:])


def _receiver(index: int, weights: list[int]) -> int:
    """The one source whose count `_deal` raises between `index` and `index + 1`."""
    if len(weights) == 1:
        return 0
    half, first = len(weights) // 2, _to_first_half(index, weights)
    if _to_first_half(index + 1, weights) > first:
        return _receiver(first, weights[:half])
    return half + _receiver(index - first, weights[half:])
