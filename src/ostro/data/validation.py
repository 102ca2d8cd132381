"""Which tokens of a validation set are scored, and the text that they spell."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostro.config.data import IGNORED
from ostro.config.recipe import Recipe
from ostro.data.batches import Batch, read_batch
from ostro.data.corpus import Corpus
from ostro.data.order import SequenceRef, windows_in
from ostro.data.packing import Packing
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import TokenStream
from ostro.files import digest


def validation_windows(stream: TokenStream, seq_len: int, max_tokens: int) -> list[SequenceRef]:
    """Cut a validation set so that every token is a target once, or sample it evenly if it is too large."""
    count = windows_in(stream.size, seq_len)
    taken = min(count, windows_in(max_tokens, seq_len))
    firsts = (index * count // taken * seq_len for index in range(taken))
    return [SequenceRef(0, (first - 1) % stream.size, min(seq_len, stream.size - first)) for first in firsts]


def packed_validation_windows(stream: TokenStream, seq_len: int, max_tokens: int) -> list[SequenceRef]:
    """Pack a validation set as whole documents. The plan goes by length, so an even sample has every length."""
    packing = Packing(stream, seq_len)
    taken = min(packing.sequences, windows_in(max_tokens, seq_len))
    numbers = np.arange(taken) * packing.sequences // max(1, taken)
    return packing.sequences_at(0, numbers, np.zeros(taken, np.int64)) if taken else []


def windows_of(recipe: Recipe, stream: TokenStream) -> list[SequenceRef]:
    cut = packed_validation_windows if recipe.data.packs(stream.is_chat) else validation_windows
    return cut(stream, recipe.data.seq_len, recipe.eval.max_tokens)


def read_validation(recipe: Recipe, corpus: Corpus, name: str, windows: list[SequenceRef]) -> Batch:
    stream, tokenizer = corpus.validation[name], corpus.tokenizer
    batch = read_batch([stream] * len(windows), windows, recipe.data, corpus)
    if tokenizer.bos_id is not None and not stream.is_chat:  # a BOS always follows an EOS, which proves nothing
        batch.targets[(batch.inputs == tokenizer.eos_id) & (batch.targets == tokenizer.bos_id)] = IGNORED
    return batch


def text_scored(recipe: Recipe, corpus: Corpus, name: str) -> dict[str, Any]:
    """Count and hash the bytes that a set's targets spell. Where the hashes agree, bits per byte compare."""
    targets = read_validation(recipe, corpus, name, windows_of(recipe, corpus.validation[name])).targets
    texts = documents_in(targets[targets != IGNORED], corpus.tokenizer)
    return {"bytes": sum(len(each.encode()) for each in texts), "text_hash": digest(sorted(texts))[:16]}


def documents_in(tokens: NDArray[np.int64], tokenizer: Tokenizer) -> list[str]:
    parts = np.split(tokens, np.flatnonzero(tokens == tokenizer.eos_id) + 1)
    return list(filter(None, (tokenizer.decode(part.tolist(), True) for part in parts)))
