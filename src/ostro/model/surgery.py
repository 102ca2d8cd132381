"""Makes one model's weights from another's: with new tokens, upcycled to a mixture, or with muP folded in."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.model.weights import WeightSource, initial_weights, skeleton, state_of

NewTokens = dict[int, list[int]]  # by id: the old tokens that spell it
_BLOCK = 4096  # rows that are read at once


def grown_weights(weights: WeightSource, tables: list[str], size: int, new: NewTokens) -> WeightSource:
    """Add rows to the `tables` of a vocabulary of `size`, and replace the rows of the `new` tokens within it.

    A head's new row is the mean of its others. Its logit is then the mean logit, so the token takes at most 1 / V of
    any prediction (Hewitt 2021). An embedding's is the mean of the pieces that used to spell the token, which tells new
    tokens apart. A tied row lies halfway between the two.
    """
    trained = min([size, *(token for token in new if 2 * token >= size)])  # later rows are spare, and may hold anything

    @cache
    def mean(name: str) -> Tensor:
        return _mean(weights, name, [range(first, min(first + _BLOCK, trained)) for first in range(0, trained, _BLOCK)])

    def row(name: str, token: int) -> Tensor:
        if name != tables[0] or not new.get(token):
            return mean(name)
        spelled = _mean(weights, name, [range(piece, piece + 1) for piece in new[token]])
        return spelled if any("head" in each for each in tables) else (spelled + mean(name)) / 2

    return _with_rows(weights, tables, size, new, row)


def grown_state(state: WeightSource, tables: list[str], size: int, new: NewTokens) -> WeightSource:
    """Add zero rows for new tokens to an optimizer's state, as for any token that has not been seen yet."""
    return _with_rows(state, tables, size, new, lambda name, _: torch.zeros_like(state(name, range(1))[0]))


def _with_rows(
    source: WeightSource, tables: list[str], size: int, new: NewTokens, row: Callable[[str, int], Tensor]
) -> WeightSource:
    def read(name: str, rows: range) -> Tensor:
        if name not in tables or not rows:
            return source(name, rows)
        kept = range(rows.start, min(rows.stop, size))
        parts = [source(name, kept).float()] if kept else []
        found = torch.cat([*parts, *(row(name, token)[None] for token in rows[len(kept) :])])
        for token in filter(kept.__contains__, new):
            found[token - rows.start] = row(name, token)
        return found

    return read


def _mean(weights: WeightSource, name: str, blocks: list[range]) -> Tensor:
    """Average rows in fp64 and in their order, so that the mean has the same bits on any rank and machine."""
    total = sum(np.cumsum(weights(name, block).float().numpy(), 0, np.float64)[-1] for block in blocks)
    return torch.from_numpy(np.asarray(total / sum(map(len, blocks)), np.float32))


def upcycled(weights: WeightSource, old: Architecture, new: Architecture, seed: int) -> WeightSource:
    """Return the weights of the mixture `new`, whose experts all start as the MLP of the dense model `old`.

    This is sparse upcycling (Komatsuzaki et al. 2022). Routers are drawn afresh, and shared experts start silent.
    """
    if not new.experts:
        return weights
    stored = state_of(skeleton(old))
    fresh = initial_weights(new, seed)

    def read(name: str, rows: range) -> Tensor:
        if name in stored:
            return weights(name, rows)
        if ".experts." in name:
            dense = f"{name.replace('.experts.', '.')}.weight"
            size = len(stored[dense])
            return weights(dense, range(size))[torch.arange(rows.start, rows.stop) % size]
        return torch.zeros_like(fresh(name, rows)) if ".shared.down." in name else fresh(name, rows)

    return read


def table_factor(config: Architecture) -> float:
    """Return the muP multiplier to fold into the embedding table.

    Under `scale_embeddings` transformers' class multiplies by the root of the width, and muP by that of the base.
    """
    return 1 / math.sqrt(config.width_ratio) if config.scale_embeddings else 1.0


def last_norm_factor(config: Architecture) -> float:
    """Return the muP multiplier to fold into the last norm. It takes the logits', which a tied head could not."""
    return 1 / config.width_ratio / (table_factor(config) if config.tie_embeddings else 1.0)


def folded(config: Architecture, weights: WeightSource) -> WeightSource:
    """Fold muP's multipliers into the weights of `config.without_mup`, so transformers' class gives the same logits."""
    query = "q_norm" if config.qk_norm else "q"
    factors = {f"blocks.{layer}.attention.{query}": config.query_factor for layer in range(config.layers)}
    factors |= {"norm": last_norm_factor(config), "embedding.tokens": table_factor(config)}

    def read(name: str, rows: range) -> Tensor:
        module = name.removesuffix(".weight").removesuffix(".bias")
        values = weights(name, rows)
        if (factor := factors.get(module, 1)) == 1:
            return values
        if config.norm == "rms_offset" and module.endswith("norm"):  # whose gain is 1 + w
            return (1 + values) * factor - 1
        return values * factor

    return read
