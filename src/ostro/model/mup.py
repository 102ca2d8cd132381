"""muP's multipliers, folded into the weights, so that a stock class computes the same logits."""

import math

from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.model.weights import WeightSource


def table_factor(config: Architecture) -> float:
    """Under `scale_embeddings` a stock class multiplies by the root of the width, and muP by that of the base."""
    return 1 / math.sqrt(config.width_ratio) if config.scale_embeddings else 1.0


def last_norm_factor(config: Architecture) -> float:
    """It takes the logits' multiplier, which a tied head could not."""
    return 1 / config.width_ratio / (table_factor(config) if config.tie_embeddings else 1.0)


def folded(config: Architecture, weights: WeightSource) -> WeightSource:
    """The weights of `config.without_mup`."""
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
