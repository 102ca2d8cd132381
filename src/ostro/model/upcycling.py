"""Sparse upcycling (Komatsuzaki et al. 2022): a mixture whose experts all start as a dense model's MLP."""

import torch
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.model.weights import WeightSource, initial_weights, skeleton, state_of


def upcycled(weights: WeightSource, old: Architecture, new: Architecture, seed: int) -> WeightSource:
    """The weights of `new` from those of `old`. Routers are drawn afresh, and shared experts start silent."""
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
