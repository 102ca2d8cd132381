"""Finds many byte strings in one pass.

The content is read as aligned words. A pattern that is long enough holds two whole words wherever it lies, so it is
indexed by one such pair for each alignment: the pair that the fewest other patterns have.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostro.data.order import Ints, ranges

FEW = 4  # patterns, which are quicker to look for one by one
_COMPARED = 24  # bytes of each candidate that NumPy checks, before Python checks the rest
_BITS = 22
_SHIFT = np.uint64(64 - _BITS)


class Patterns:
    def __init__(self, patterns: list[bytes]) -> None:
        self.patterns = patterns
        by_width = defaultdict(list)
        for number, pattern in enumerate(patterns):
            width = next((width for width in (8, 4, 2, 1) if len(pattern) >= 3 * width - 1), 0)
            by_width[width if len(patterns) > FEW else 0].append(number)
        self._one_by_one = by_width.pop(0, [])
        self._indexes = [_Index(patterns, numbers, width) for width, numbers in by_width.items()]

    def find(self, content: bytes) -> tuple[Ints, Ints]:
        """The number of the pattern and the place of each occurrence, overlapping ones too."""
        found = [pair for index in self._indexes for pair in index.find(content)]
        for number in self._one_by_one:
            place = -1
            while (place := content.find(self.patterns[number], place + 1)) >= 0:
                found.append((number, place))
        numbers, places = np.array(found, np.int64).reshape(-1, 2).T
        return numbers, places


class _Index:
    def __init__(self, patterns: list[bytes], numbers: list[int], width: int) -> None:
        self.patterns = patterns
        self.width = width
        sharing = np.zeros(2**_BITS, np.uint32)
        for number in numbers:
            sharing[self._keys_at_every_byte(patterns[number]) >> _SHIFT] += 1
        keys, offsets = [], []
        for number in numbers:
            own = self._keys_at_every_byte(patterns[number])
            shared = sharing[own >> _SHIFT]
            offsets.append([first + width * int(shared[first::width].argmin()) for first in range(width)])
            keys.append(own[offsets[-1]])
        order = np.argsort(np.ravel(keys))
        self._keys = np.ravel(keys)[order]
        self._offsets = np.ravel(offsets)[order]
        self._numbers = np.repeat(numbers, width)[order]
        self._may_be_key = np.zeros(2**_BITS, np.bool_)
        self._may_be_key[self._keys >> _SHIFT] = True
        self._lengths = np.array(list(map(len, patterns)))
        self._heads = np.frombuffer(b"".join(each[:_COMPARED].ljust(_COMPARED) for each in patterns), np.uint8)

    def find(self, content: bytes) -> list[tuple[int, int]]:
        words = np.frombuffer(content, f"<u{self.width}", len(content) // self.width)
        keys = _keys(words[:-1], words[1:])
        pairs = np.flatnonzero(self._may_be_key.take((keys >> _SHIFT).view(np.int64)))
        which, entries = ranges(*(np.searchsorted(self._keys, keys[pairs], side) for side in ("left", "right")))
        numbers = self._numbers[entries]
        places = pairs[which] * self.width - self._offsets[entries]
        octets = np.frombuffer(content, np.uint8)
        for offset in range(_COMPARED):
            agrees = octets.take(places + offset, mode="clip") == self._heads[numbers * _COMPARED + offset]
            kept = (agrees | (self._lengths[numbers] <= offset)) & (places >= 0)
            numbers, places = numbers[kept], places[kept]
        candidates = zip(numbers.tolist(), places.tolist())
        return [(number, place) for number, place in candidates if content.startswith(self.patterns[number], place)]

    def _keys_at_every_byte(self, pattern: bytes) -> NDArray[np.uint64]:
        words: NDArray[Any] = np.ndarray(len(pattern) - self.width + 1, f"<u{self.width}", pattern, strides=1)
        return _keys(words[: -self.width], words[self.width :])


def _keys(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.uint64]:
    keys = first.astype(np.uint64)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    keys += second
    keys *= np.uint64(0xD6E8FEB86659FD93)
    return keys
