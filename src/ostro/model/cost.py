"""Exact counts of parameters and FLOPs, from the architecture alone. With plug-in parts it has measured counts."""

from ostro.config.architecture import Architecture
from ostro.config.timeline import Ledger


def block_matrix_parameters(config: Architecture) -> int:
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    return config.width * (attention + (2 + config.gated) * config.mlp_width)


def _norm_parameters(config: Architecture, size: int) -> int:
    return 2 * size if config.norm == "layer" else size


def block_parameters(config: Architecture) -> int:
    """Where a plug-in makes the blocks differ, the largest's."""
    if config.counts:
        return max(config.counts.layer_parameters)
    biases = (
        config.qkv_bias * (config.heads + 2 * config.kv_heads) * config.head_size
        + config.out_bias * config.width
        + config.mlp_bias * ((1 + config.gated) * config.mlp_width + config.width)
    )
    normalised = (4 if config.post_norms else 2) * config.width + config.qk_norm * 2 * config.head_size
    return block_matrix_parameters(config) + biases + _norm_parameters(config, normalised)


def non_embedding_parameters(config: Architecture) -> int:
    """All but the token table, the position table and the head."""
    blocks = sum(config.counts.layer_parameters) if config.counts else config.layers * block_parameters(config)
    return blocks + last_norm_parameters(config)


def last_norm_parameters(config: Architecture) -> int:
    return config.counts.norm_parameters if config.counts else _norm_parameters(config, config.width)


def parameters(config: Architecture) -> int:
    """A tied weight counts once."""
    rows = (1 if config.tie_embeddings else 2) * config.vocab_size
    rows += config.context if config.positions == "learned" else 0
    return non_embedding_parameters(config) + rows * config.width


def attended_pairs(length: int, window: int | None) -> int:
    """The (query, key) pairs that the causal mask and a window allow."""
    reach = min(window or length, length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


def head_flops(config: Architecture, length: int) -> int:
    """2 FLOPs a multiply-add, and twice more going backward."""
    return 6 * length * config.vocab_size * config.width


def weight_flops(config: Architecture, length: int) -> int:
    """Products with weights, head included."""
    return 6 * length * config.layers * block_matrix_parameters(config) + head_flops(config, length)


def _layer_attention_flops(config: Architecture, layer: int, length: int) -> int:
    """Two products for each allowed pair and query head. Sharing keys and values saves none."""
    return 12 * attended_pairs(length, config.window_of(layer)) * config.heads * config.head_size


def attention_flops(config: Architecture, length: int) -> int:
    return sum(_layer_attention_flops(config, layer, length) for layer in range(config.layers))


def block_flops(config: Architecture, layer: int, length: int) -> int:
    if config.counts:
        return config.counts.layer_flops[layer]
    return 6 * length * block_matrix_parameters(config) + _layer_attention_flops(config, layer, length)


def sequence_cost(config: Architecture, length: int) -> Ledger:
    """What training on one sequence adds to the ledger."""
    return Ledger(
        sequences=1,
        tokens=length,
        flops=head_flops(config, length) + sum(block_flops(config, layer, length) for layer in range(config.layers)),
        flops_non_embedding=6 * non_embedding_parameters(config) * length,
    )
