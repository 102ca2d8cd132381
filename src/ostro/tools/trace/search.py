"""Finds texts in token files, however they were tokenized.

`Scanner` reads a file in chunks. `Sieve` skips the tokens that cannot match, `Spelling` turns the rest into bytes, and
`Patterns` searches those.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, reduce
from operator import ior
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ostro.data.order import Ints, ranges
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import BLOCK, ChecksummedFile, Column, FileSpan

FEW = 4  # patterns, which are quicker to look for one by one
_COMPARED = 24  # bytes of each candidate that NumPy checks, before Python checks the rest
_BITS = 22
_SHIFT = np.uint64(64 - _BITS)

_NO_TEXT = b"\xff"  # which UTF-8 never has, nor the digits below
_DIGITS = bytes.maketrans(b"01234567", bytes(range(0xF5, 0xFD)))
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level tokenizers write a printable byte as itself, and number the others from 256.
_BYTE_OF = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256))

MAX_BYTES = 512  # of a text's beginning, among which a rare byte is sought
_SAMPLED = 1 / 64  # of the tokens are counted, to keep up with what is rare
_MAX_COMPARED = 12  # ids; for more, a table is quicker than SIMD comparisons
_COMPARISON = 1 / 1000  # the cost of one, beside that of following up a candidate

CHUNK = 2**19  # tokens
MAX_HITS = 2**16  # that are gathered before they are handed on


class Hits(NamedTuple):
    """Occurrences of texts, each with the tokens that hold any of its bytes."""

    texts: Ints
    starts: Ints
    stops: Ints
    records: Ints  # 0 where the file has no table of its documents


class Scanner:
    """Reads a token file from end to end, a chunk at a time, and finds texts in it."""

    def __init__(self, texts: list[str], spelling: "Spelling") -> None:
        readings = list(map(spelling.patterns, texts))
        numbered = [(number, pattern) for number, each in enumerate(readings) for pattern in each]
        patterns = [pattern for _, pattern in numbered]
        self.spelling = spelling
        self.unspelled = [number for number, each in enumerate(readings) if not each]
        # In a text's plain reading, which is its first, a special token can only be the unknown token.
        self.with_unknown = {number for number, each in enumerate(readings) if each and _NO_TEXT in each[0]}
        self._texts = np.array([number for number, _ in numbered], np.int64)
        self._lengths = np.array(list(map(len, patterns)), np.int64)
        self._reach = int(self._lengths.max(initial=1))  # in tokens, of which each has at least one byte
        self._patterns = Patterns(patterns)
        self._sieves = [Sieve(pattern, spelling) for pattern in patterns] if len(patterns) <= FEW else []

    def scan(self, part: FileSpan, advance: Callable[[int], None]) -> Iterator[Hits]:
        """Yield the hits in all of the part's token file, in order. `advance` is told how many tokens are passed."""
        count = part.tokens.count
        size = max(CHUNK, 4 * self._reach)
        found: list[Ints] = []
        gathered = 0
        for first in range(0, count, size):
            hits = self._find(_read_through(part.tokens, first, min(count, first + size + self._reach)))
            if len(hits := hits[hits[:, 0] < size]):
                hits[:, :2] += first
                found.append(_with_records(part, np.unique(hits, axis=0)))
                gathered += len(found[-1])
            advance(min(size, count - first))
            if gathered and (gathered >= MAX_HITS or first + size >= count):
                starts, stops, texts, records = np.concatenate(found).T
                yield Hits(texts, starts, stops, records)
                found = []
                gathered = 0

    def _find(self, tokens: NDArray[Any]) -> Ints:
        """Return the occurrences in one chunk, as [occurrences, 3]: the start, the stop and the text."""
        places = self._worth_spelling(tokens)
        if places is not None and not len(places):
            return np.empty((0, 3), np.int64)
        content, edges = self.spelling.spell(tokens if places is None else tokens[places])
        numbers, offsets = self._patterns.find(content)
        firsts = np.searchsorted(edges, offsets, "right") - 1
        lasts = np.searchsorted(edges, offsets + self._lengths[numbers]) - 1
        if places is None:
            return np.stack([firsts, lasts + 1, self._texts[numbers]], 1)
        unbroken = places[lasts] - places[firsts] == lasts - firsts
        return np.stack([places[firsts], places[lasts] + 1, self._texts[numbers]], 1)[unbroken]

    def _worth_spelling(self, tokens: NDArray[Any]) -> Ints | None:
        """Return the positions of the tokens that may be part of a text. None stands for all."""
        if not self._sieves:
            return None
        found = np.sort(np.concatenate([sieve.candidates(tokens) for sieve in self._sieves]))
        if not len(found):
            return found
        stops = (found + self._reach).clip(max=len(tokens))
        return ranges(np.maximum(found - self._reach + 1, np.append(0, stops[:-1])), stops)[1]


def _with_records(part: FileSpan, hits: Ints) -> Ints:
    """Add each hit's record, and drop hits that span two documents, which no token need separate in a file."""
    if part.starts is None:
        return np.pad(hits, ((0, 0), (0, 1)))
    starts, stops = hits[:, :2].T * part.start_unit
    before, edges = part.starts.between(int(starts[0]), int(stops.max()))
    begun = before + np.searchsorted(edges, starts, "right")
    records = part.records.read(int(begun[0]) - 1, int(begun[-1]))[begun - begun[0]] if part.records else begun
    return np.column_stack([hits, records])[begun == before + np.searchsorted(edges, stops)]


def _read_through(column: Column, start: int, stop: int) -> NDArray[Any]:
    """Read tokens without the column's memory map, which does not read ahead and would keep every page resident."""
    width = np.dtype(column.dtype).itemsize
    low, high = column.offset + start * width, column.offset + stop * width
    blocks = range(low // BLOCK, -(-high // BLOCK))
    column.read(0, 0)  # which notices a file that has been replaced or written to
    with suppress(OSError, ValueError), column.path.open("rb", buffering=0) as file:
        file.seek(blocks.start * BLOCK)
        content = memoryview(file.read(len(blocks) * BLOCK))
        if not isinstance(column.checked, ChecksummedFile) or _is_sound(column.checked, blocks, content):
            return np.frombuffer(content, column.dtype, stop - start, low % BLOCK)
    return column.read(start, stop)  # which builds a damaged shard again, or says what is wrong


def _is_sound(file: ChecksummedFile, blocks: range, content: memoryview) -> bool:
    expected = np.fromfile(file.checksums, "<u4", len(blocks), offset=4 * blocks.start).tolist()
    return expected == [zlib.crc32(content[at : at + BLOCK], file.seed) for at in range(0, len(content), BLOCK)]


class _Cover(NamedTuple):
    """Tokens that agree with these bytes of the text. At its ends they may reach beyond it."""

    start: int
    stop: int
    ids: Ints


class Sieve:
    """A prefilter, which skips the tokens that cannot be part of one text without spelling them.

    Some token must cover each byte of the text. The sieve takes the byte whose possible tokens are fewest and rarest,
    and asks of such a token that its two neighbours go on with the text.
    """

    def __init__(self, pattern: bytes, spelling: "Spelling") -> None:
        self._length = min(len(pattern), MAX_BYTES)
        self._vocabulary = len(spelling.pieces)
        self._covers = [cover for cover in _covers(pattern[:MAX_BYTES], spelling) if len(cover.ids)]
        self._until_next_count = 0.0

    def candidates(self, tokens: NDArray[Any]) -> Ints:
        """Return candidate positions. Every occurrence that lies within `tokens` includes one of them."""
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


def _covers(pattern: bytes, spelling: "Spelling") -> Iterator[_Cover]:
    length = len(pattern)
    longest = max(map(len, spelling.pieces))
    yield _Cover(0, length, spelling.those_that("match_substring", pattern))
    for size in range(1, min(length - 1, longest) + 1):
        yield _Cover(0, size, spelling.those_that("ends_with", pattern[:size]))
        yield _Cover(length - size, length, spelling.those_that("starts_with", pattern[-size:]))
        for start in range(1, length - size):
            if ids := spelling.ids.get(pattern[start : start + size]):
                yield _Cover(start, start + size, np.array(ids))


class Spelling:
    """The bytes that each token stands for. Two ways to tokenize one text differ in their ids, and not in these.

    A special token has bytes that no text has, so that "text" is not found in <|endoftext|>.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.pieces = [*_pieces_of(tokenizer.backend), _NO_TEXT]  # the last is for ids beyond the vocabulary
        edges = np.cumsum([0, *map(len, self.pieces)])
        self._table = _arrow(pa.large_binary(), len(self.pieces), edges, b"".join(self.pieces))

    @cached_property
    def ids(self) -> dict[bytes, list[int]]:
        found = defaultdict(list)
        for index, piece in enumerate(self.pieces):
            found[piece].append(index)
        return dict(found)

    def patterns(self, text: str) -> list[bytes]:
        """Return a text's bytes as the tokenizer normalises it: read plainly, and with special tokens it spells."""
        readings = [self.tokenizer.encode(text)]
        if self.tokenizer.special_pattern.search(text):
            readings.append(self.tokenizer.encode_prompt(text))
        spelled = (b"".join(self.pieces[token] for token in tokens) for tokens in readings)
        return list(dict.fromkeys(filter(None, (_without_added_spaces(each, text) for each in spelled))))

    def those_that(self, test: Literal["match_substring", "starts_with", "ends_with"], part: bytes) -> Ints:
        found = pc.indices_nonzero(getattr(pc, test)(self._table, part))
        return np.frombuffer(found.buffers()[1] or b"", np.int64, len(found))

    def spell(self, tokens: NDArray[Any]) -> tuple[bytes, Ints]:
        """Return the tokens' bytes end to end, and the offset of each token, with the end last."""
        ids = np.minimum(tokens.astype(np.uint32), len(self.pieces) - 1)
        _, edges, content = self._table.take(_arrow(pa.uint32(), len(ids), ids)).buffers()
        edges = np.frombuffer(edges, np.int64, len(tokens) + 1)
        return content[: edges[-1]].to_pybytes(), edges


def _arrow(kind: Any, length: int, *buffers: Any) -> Any:
    """Wrap buffers in an Arrow array. `pa.array` would import pandas, which takes longer than many a search."""
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])


def _without_added_spaces(pattern: bytes, text: str) -> bytes:
    """Strip the spaces with which many tokenizers mark the start of a text, or the end of a word."""
    spelled = pattern.decode(errors="surrogateescape")
    while spelled.startswith(" ") and _leading_spaces(spelled) > _leading_spaces(text):
        spelled = spelled[1:]
    while spelled.endswith(" ") and _leading_spaces(spelled[::-1]) > _leading_spaces(text[::-1]):
        spelled = spelled[:-1]
    return spelled.encode(errors="surrogateescape")


def _leading_spaces(text: str) -> int:
    """Count leading whitespace of any kind, since a tokenizer may turn a line break into a space, or keep it."""
    return len(text) - len(text.lstrip())


def _pieces_of(backend: Any) -> list[bytes]:
    stages = repr([backend.pre_tokenizer, backend.decoder])
    added = backend.get_added_tokens_decoder()
    names = [backend.id_to_token(index) or "" for index in range(max(backend.get_vocab().values()) + 1)]
    if "ByteLevel(" in stages:
        pieces = [name.translate(_BYTE_OF).encode("latin-1", "replace") for name in names]
        for index, token in added.items():
            pieces[index] = token.content.encode()
    else:
        pieces = _decoded(backend, len(names))
    if "ByteFallback(" in stages or getattr(backend.model, "byte_fallback", False):
        for index, name in enumerate(names):
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                pieces[index] = bytes.fromhex(name[3:5])
    special = {index for index, token in added.items() if token.special}
    return [_symbol(index) if index in special or not piece else piece for index, piece in enumerate(pieces)]


def _decoded(backend: Any, count: int) -> list[bytes]:
    """Decode each token between two letters, since decoders treat the ends of a text apart."""
    letter = backend.token_to_id("a") or 0
    before, both = (len(backend.decode([letter] * times, False)) for times in (1, 2))
    texts = backend.decode_batch([[letter, index, letter] for index in range(count)], False)
    return [text[before : len(text) - (both - before)].encode() for text in texts]


def _symbol(index: int) -> bytes:
    return _NO_TEXT + f"{index:08o}".encode().translate(_DIGITS)


class Patterns:
    """A multi-pattern search, which finds many byte strings in one pass.

    The content is read as aligned words. A pattern that is long enough holds two whole words wherever it lies, so it is
    indexed by one such pair for each alignment: the pair that the fewest other patterns have.
    """

    def __init__(self, patterns: list[bytes]) -> None:
        self.patterns = patterns
        by_width = defaultdict(list)
        for number, pattern in enumerate(patterns):
            width = next((width for width in (8, 4, 2, 1) if len(pattern) >= 3 * width - 1), 0)
            by_width[width if len(patterns) > FEW else 0].append(number)
        self._one_by_one = by_width.pop(0, [])
        self._indexes = [_Index(patterns, numbers, width) for width, numbers in by_width.items()]

    def find(self, content: bytes) -> tuple[Ints, Ints]:
        """Return the pattern number and the offset of each occurrence, overlapping ones too."""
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
