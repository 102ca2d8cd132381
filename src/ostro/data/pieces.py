"""Cuts a long text into pieces that tokenize as it would, so that memory stays bounded."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from ostro.data.tokenizer import Tokenizer

PIECE = 2**16  # characters. A tokenizer needs over 100 bytes of memory for each, and one core for each text.
MARGIN = 256  # characters on each side of a cut that are checked
ENDLESS = 16  # pieces; a word this long is cut even if that may spell it with other tokens
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")
_SHORTEST = 512  # characters that any text counts as, so that a batch of short ones is bounded too
T = TypeVar("T")


def pieces(parts: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, int]]:
    """Cut a long document into pieces that tokenize as it would. Yield each with the number of first tokens to drop.

    A later piece begins with the end of the one before, whose tokens are dropped, so that a tokenizer
    which marks the start of a text (as SentencePiece does) cannot mark a cut.
    """
    text = ""
    drop = 0
    cut_from = PIECE
    for part in parts:
        for start in range(0, len(part), PIECE):
            text += part[start : start + PIECE]
            if len(text) < cut_from + 4 * MARGIN:
                continue
            if (found := _clean_cut(text, cut_from, tokenizer)) is None:
                cut_from = len(text)
                continue
            yield text[: found[0]], drop
            text = text[found[0] - MARGIN :]
            drop = found[1]
            cut_from = PIECE
    yield text, drop


def _clean_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Find a cut where the text that follows changes no token before it. Return it and the margin's token count."""
    word_ends = (match.start() for match in _WORD_END.finditer(text, start, len(text) - MARGIN))
    for cut in chain(islice(word_ends, 32), range(start, start + 32)):
        before = tokenizer.encode(text[cut - MARGIN : cut])
        across = tokenizer.encode(text[cut - MARGIN : cut + MARGIN])
        # Within one endless word, tokens may depend on where it began: a second start must agree.
        shifted = tokenizer.encode(text[cut - MARGIN - 1 : cut + MARGIN])
        after = across[len(before) :]
        steady = shifted[len(shifted) - len(after) - 1 :] == before[-1:] + after or start > ENDLESS * PIECE
        if across[: len(before)] == before and steady:
            return cut, len(before)
    return None


def in_batches(items: Iterable[T], text_of: Callable[[T], str], characters: int) -> Iterator[list[T]]:
    """Group items into batches for a tokenizer, each with about this many characters."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += max(len(text_of(item)), _SHORTEST)
        if size >= characters:
            yield batch
            batch, size = [], 0
    yield batch


def encode_in_pieces(text: str, tokenizer: Tokenizer) -> list[int]:
    return [token for piece, drop in pieces([text], tokenizer) for token in tokenizer.encode(piece)[drop:]]
