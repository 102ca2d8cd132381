"""Which tokens make sequence i of a run: a function of (seed, i), with no state and no tables."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ostro.seeds import derive_seed

Ints = NDArray[np.int64]
_Network = Callable[[Any, Any, Any], Any]
_MASK = 2**64 - 1
_FEW = 8  # indices that Python shuffles faster than NumPy does


class Span(NamedTuple):
    """A range of tokens in a source's stream."""

    start: int
    length: int


class SequenceRef(NamedTuple):
    """One sequence of a batch."""

    source: int
    start: int  # the first input's place in the source's stream; the targets follow it
    targets: int  # the places that are filled, including any that the data masks
    inherited: int | None = None  # in a fork: the parent's epoch that it is of, in whose stream `start` then lies
    documents: tuple[Span, ...] = ()  # if it is packed: whole documents, each of which attends only to itself

    @property
    def spans(self) -> tuple[Span, ...]:
        """The spans whose tokens, end to end, are the first input and then every target."""
        return self.documents or (Span(self.start, self.targets + 1),)


def ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Concatenate ranges. Return two arrays: the index of each number's range, and the number."""
    counts = (stops - starts).clip(0)
    which = np.arange(len(counts)).repeat(counts)
    return which, np.arange(len(which)) + (starts - counts.cumsum() + counts)[which]


def _feistel(index: Any, half: Any, key: Any, rounds: range = range(1, 7)) -> Any:
    """Apply a Feistel network: a bijection on numbers of 2 * `half` bits, for Python's integers and uint64 arrays."""
    low = (1 << half) - 1
    left, right = index >> half, index & low
    for number in rounds:
        mixed = (right + key * number) * 0x9E3779B97F4A7C15 & _MASK
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
        left, right = right, left ^ mixed >> 32 & low
    return left << half | right


def _feistel_undone(index: Any, half: Any, key: Any) -> Any:
    def swapped(number: Any) -> Any:
        return (number & (1 << half) - 1) << half | number >> half

    return swapped(_feistel(swapped(index), half, key, range(6, 0, -1)))


def _half_bits(size: int) -> int:
    return ((size - 1).bit_length() + 1) // 2


def permute(index: int, size: int, key: int, network: _Network = _feistel) -> int:
    """Map an index by a keyed shuffle of range(size): a Feistel network, applied again until it lands inside."""
    half = _half_bits(size)
    while (index := network(index, half, key)) >= size:
        pass
    return index


def permute_all(indices: ArrayLike, sizes: ArrayLike, keys: ArrayLike, network: _Network = _feistel) -> Ints:
    """Apply `permute` to an array of indices, with one size and key for all or one for each."""
    distinct, which = np.unique(sizes, return_inverse=True)
    halves = np.array([_half_bits(size) for size in distinct.tolist()], np.int64)[which]
    index, size, key, half = np.broadcast_arrays(*(np.asarray(a, np.uint64) for a in (indices, sizes, keys, halves)))
    found = index.copy()
    outside = np.arange(len(index))
    while len(outside) > _FEW:
        found[outside] = network(found[outside], half[outside], key[outside])
        outside = outside[found[outside] >= size[outside]]
    for at in outside:
        found[at] = permute(int(found[at]), int(size[at]), int(key[at]), network)
    return found.astype(np.int64)


def unpermute_all(indices: ArrayLike, sizes: ArrayLike, keys: ArrayLike) -> Ints:
    return permute_all(indices, sizes, keys, _feistel_undone)


def windows_in(tokens: int, seq_len: int) -> int:
    return -(-tokens // seq_len)


@lru_cache(maxsize=1024)
def epoch_keys(seed: int, source: int, epoch: int) -> tuple[int, int]:
    """Return the offset at which an epoch begins to cut the stream, and the key that shuffles its sequences."""
    return derive_seed(seed, "offset", source, epoch), derive_seed(seed, "order", source, epoch)


def cut_windows(seed: int, sources: Ints, tokens: Ints, seq_len: int, draws: Ints) -> tuple[Ints, Ints]:
    """Return the start and the number of targets of each source's `draw`-th sequence, in a stream of `tokens`.

    Each epoch cuts the stream at a new offset and reads it in a new order.
    """
    counts = -(-tokens // seq_len)
    epochs, places = np.divmod(draws, counts)
    pairs = list(zip(sources.tolist(), epochs.tolist()))
    known = {pair: epoch_keys(seed, *pair) for pair in set(pairs)}
    offsets, keys = np.array([known[pair] for pair in pairs], np.int64).reshape(-1, 2).T
    firsts = permute_all(places, counts, keys) * seq_len
    return (offsets % tokens + firsts) % tokens, np.minimum(seq_len, tokens - firsts)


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
        """Count the sequences that each source gave before `position`."""
        ends = [first for first, _ in self._phases[1:]] + [position]
        dealt = [
            _deal(max(0, min(end, position) - first), weights) for (first, weights), end in zip(self._phases, ends)
        ]
        return [sum(column) for column in zip(self._offsets, *dealt)]

    def draws(self, positions: range) -> Ints:
        """Return [positions, 2]: each position's source, and how many sequences that source gave before."""
        found = np.empty((len(positions), 2), np.int64)
        ends = [first for first, _ in self._phases[1:]] + [positions.stop]
        for (first, weights), end in zip(self._phases, ends):
            start = max(first, positions.start)
            stop = min(end, positions.stop)
            if start < stop:
                sources = _receivers(range(start - first, stop - first), weights)
                found[start - positions.start : stop - positions.start, 0] = sources
        for source, count in enumerate(self.counts(positions.start)):
            rows = np.flatnonzero(found[:, 0] == source)
            found[rows, 1] = np.arange(count, count + len(rows))
        return found

    def positions(self, source: int, draws: Ints) -> Ints:
        """Invert `draws`: return the positions of a source's draws, which must be ones that it does give."""
        before = [self.counts(first)[source] for first, _ in self._phases]
        phases = np.searchsorted(before, draws, side="right") - 1
        found = np.empty_like(draws)
        for phase in set(phases.tolist()):
            first, weights = self._phases[phase]
            found[phases == phase] = first + _indices(draws[phases == phase] - before[phase], source, weights)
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
    half = len(weights) // 2
    first = _to_first_half(count, weights)
    return _deal(first, weights[:half]) + _deal(count - first, weights[half:])


def _receivers(indices: range, weights: list[int]) -> Ints:
    """Return, for each index, the one source whose count `_deal` raises between it and the next."""
    found = np.zeros(len(indices), np.int64)
    if len(weights) == 1 or not indices:
        return found
    half = len(weights) // 2
    share, whole = sum(weights[:half]), sum(weights)
    before, remainder = divmod(indices.start * share, whole)
    exact = np.int64 if (len(indices) + 1) * whole < 2**63 else object  # weights may have any number of digits
    to_first = np.diff((remainder + np.arange(len(indices) + 1, dtype=exact) * share) // whole) > 0
    after = before + int(to_first.sum())
    found[to_first] = _receivers(range(before, after), weights[:half])
    found[~to_first] = half + _receivers(range(indices.start - before, indices.stop - after), weights[half:])
    return found


def _indices(draws: Any, source: int, weights: list[int]) -> Any:
    """Invert `_receivers`, in Python's integers, since weights may have any number of digits."""
    if len(weights) == 1:
        return draws.astype(object)
    half = len(weights) // 2
    share, whole = sum(weights[:half]), sum(weights)
    if source < half:
        return ((_indices(draws, source, weights[:half]) + 1) * whole - 1) // share
    return _indices(draws, source - half, weights[half:]) * whole // (whole - share)
