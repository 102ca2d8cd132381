"""The bytes that each token stands for. Two ways to tokenize one text differ in their ids, and not in these."""

import re
from collections import defaultdict
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ostro.data.order import Ints
from ostro.data.tokenizer import Tokenizer

_NO_TEXT = b"\xff"  # which UTF-8 never has, nor the digits below
_DIGITS = bytes.maketrans(b"01234567", bytes(range(0xF5, 0xFD)))
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level tokenizers write a printable byte as itself, and number the others from 256.
_BYTE_OF = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256))


class Spelling:
    """A special token has bytes that no text has, so that "text" is not found in <|endoftext|>."""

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
        """A text as the tokenizer normalises it: read plainly, and with any special tokens that it spells."""
        readings = [self.tokenizer.encode(text)]
        if self.tokenizer.special_pattern.search(text):
            readings.append(self.tokenizer.encode_prompt(text))
        spelled = (b"".join(self.pieces[token] for token in tokens) for tokens in readings)
        return list(dict.fromkeys(filter(None, (_without_added_spaces(each, text) for each in spelled))))

    def those_that(self, test: Literal["match_substring", "starts_with", "ends_with"], part: bytes) -> Ints:
        found = pc.indices_nonzero(getattr(pc, test)(self._table, part))
        return np.frombuffer(found.buffers()[1] or b"", np.int64, len(found))

    def spell(self, tokens: NDArray[Any]) -> tuple[bytes, Ints]:
        """Their bytes end to end, and where each token begins, with the end last."""
        ids = np.minimum(tokens.astype(np.uint32), len(self.pieces) - 1)
        _, edges, content = self._table.take(_arrow(pa.uint32(), len(ids), ids)).buffers()
        edges = np.frombuffer(edges, np.int64, len(tokens) + 1)
        return content[: edges[-1]].to_pybytes(), edges


def _arrow(kind: Any, length: int, *buffers: Any) -> Any:
    """`pa.array` would import pandas, which takes longer than many a search."""
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])


def has_symbol(pattern: bytes) -> bool:
    """In a plain reading, that is the unknown token."""
    return _NO_TEXT in pattern


def _without_added_spaces(pattern: bytes, text: str) -> bytes:
    """Many tokenizers mark the start of a text, or the end of a word, with a space of their own."""
    spelled = pattern.decode(errors="surrogateescape")
    while spelled.startswith(" ") and _leading_spaces(spelled) > _leading_spaces(text):
        spelled = spelled[1:]
    while spelled.endswith(" ") and _leading_spaces(spelled[::-1]) > _leading_spaces(text[::-1]):
        spelled = spelled[:-1]
    return spelled.encode(errors="surrogateescape")


def _leading_spaces(text: str) -> int:
    """Of any kind, since a tokenizer may turn a line break into a space, or keep it."""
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
    """Each token between two letters, since decoders treat the ends of a text apart."""
    letter = backend.token_to_id("a") or 0
    before, both = (len(backend.decode([letter] * times, False)) for times in (1, 2))
    texts = backend.decode_batch([[letter, index, letter] for index in range(count)], False)
    return [text[before : len(text) - (both - before)].encode() for text in texts]


def _symbol(index: int) -> bytes:
    return _NO_TEXT + f"{index:08o}".encode().translate(_DIGITS)
