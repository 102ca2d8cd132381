"""Passes over the tokens that cannot be part of one text, without spelling them.

Some token must cover each byte of the text. The sieve takes the byte whose possible tokens are fewest and rarest, and
asks of such a token that its two neighbours go on with the text.
"""

from collections.abc import Iterator
from functools import reduce
from operator import ior
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.data.order import Ints
from ostro.data.search.spelling import Spelling

MAX_BYTES = 512  # of a text's beginning, among which a rare byte is sought
_SAMPLED = 1 / 64  # of the tokens are counted, to keep up with what is rare
_MAX_COMPARED = 12  # ids; for more, a table is quicker than SIMD comparisons
_COMPARISON = 1 / 1000  # the cost of one, beside that of following up a candidate


class _Cover(NamedTuple):
    """Tokens that agree with these bytes of the text. At its ends they may reach beyond it."""

    start: int
    stop: int
    ids: Ints


class Sieve:
    def __init__(self, pattern: bytes, spelling: Spelling) -> None:
        self._length = min(len(pattern), MAX_BYTES)
        self._vocabulary = len(spelling.pieces)
        self._covers = [cover for cover in _covers(pattern[:MAX_BYTES], spelling) if len(cover.ids)]
        self._until_next_count = 0.0

    def candidates(self, tokens: NDArray[Any]) -> Ints:
        """Places, of which every occurrence that lies within `tokens` has one."""
        if self._until_next_count <= 0:
            ids = tokens.astype(np.intp).clip(0, self._vocabulary - 1)
            self._choose_byte(np.bincount(ids, minlength=self._vocabulary) / len(ids))
            self._until_next_count = len(ids) / _SAMPLED
        self._until_next_count -= len(tokens)
        if len(self._ids) <= _MAX_COMPARED:
            places = np.flatnonzero(reduce(ior, (tokens == each for each in self._ids)))
        else:
            places = np.flatnonzero(_look_up(self._covering, tokens))
        for step, (at_end, neighbours) in self._sides.items():
            neighbour = tokens.take(places + step, mode="clip")
            places = places[_look_up(at_end, tokens[places]) | _look_up(neighbours, neighbour)]
        return places

    def _choose_byte(self, shares: NDArray[np.float64]) -> None:
        costs = np.zeros(self._length)
        for start, stop, ids in self._covers:
            costs[start:stop] += shares[ids].sum() + len(ids) * _COMPARISON
        byte = int(costs.argmin())
        covers = [cover for cover in self._covers if cover.start <= byte < cover.stop]
        starts, stops = {cover.start for cover in covers}, {cover.stop for cover in covers}
        self._covering = self._table(covers)
        self._ids: list[int] = np.flatnonzero(self._covering).tolist()
        self._sides = {
            -1: (
                self._table([cover for cover in covers if cover.start == 0]),
                self._table([cover for cover in self._covers if cover.stop in starts]),
            ),
            1: (
                self._table([cover for cover in covers if cover.stop == self._length]),
                self._table([cover for cover in self._covers if cover.start in stops]),
            ),
        }

    def _table(self, covers: list[_Cover]) -> NDArray[np.bool_]:
        table = np.zeros(self._vocabulary, np.bool_)
        for cover in covers:
            table[cover.ids] = True
        return table


def _look_up(table: NDArray[np.bool_], tokens: NDArray[Any]) -> NDArray[np.bool_]:
    return table.take(tokens.astype(np.intp), mode="clip")


def _covers(pattern: bytes, spelling: Spelling) -> Iterator[_Cover]:
    length = len(pattern)
    longest = max(map(len, spelling.pieces))
    yield _Cover(0, length, spelling.those_that("match_substring", pattern))
    for size in range(1, min(length - 1, longest) + 1):
        yield _Cover(0, size, spelling.those_that("ends_with", pattern[:size]))
        yield _Cover(length - size, length, spelling.those_that("starts_with", pattern[-size:]))
        for start in range(1, length - size):
            if ids := spelling.ids.get(pattern[start : start + size]):
                yield _Cover(start, start + size, np.array(ids))
