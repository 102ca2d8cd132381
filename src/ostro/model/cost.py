"""Exact counts of parameters and FLOPs, from the architecture alone. Other people's modules have measured counts."""

from ostro.config.architecture import Architecture
from ostro.config.timeline import Totals


def _mlp_matrices(config: Architecture, hidden: int) -> int:
    return (3 if config.gated else 2) * config.width * hidden


def expert_parameters(config: Architecture, layer: int) -> int:
    """Count the parameters of a layer's routed experts."""
    return config.experts * _mlp_matrices(config, config.expert_width) if layer in config.expert_layers else 0


def _inactive_parameters(config: Architecture, layer: int) -> int:
    """Count the parameters of the experts that a token does not pass through."""
    return expert_parameters(config, layer) * (config.experts - config.experts_per_token) // max(1, config.experts)


def _plain_mlp_width(config: Architecture, layer: int) -> int:
    return config.shared_expert_width if layer in config.expert_layers else config.mlp_width


def router_parameters(config: Architecture, layer: int) -> int:
    rows = config.experts + (1 if config.shared_expert_gate else 0)
    return rows * config.width if layer in config.expert_layers else 0


def block_matrix_parameters(config: Architecture, layer: int = 0) -> int:
    if config.stock:
        return max(0, block_parameters(config, layer) - config.stock.idle_parameters // config.layers)
    attention = 2 * (config.heads + config.kv_heads) * config.head_size * config.width
    mixture = expert_parameters(config, layer) + router_parameters(config, layer)
    return attention + _mlp_matrices(config, _plain_mlp_width(config, layer)) + mixture


def _block_weight_flops(config: Architecture, layer: int, length: int) -> int:
    return 6 * length * (block_matrix_parameters(config, layer) - _inactive_parameters(config, layer))


def _norm_parameters(config: Architecture, size: int) -> int:
    return 2 * size if config.norm == "layer" else size


def block_parameters(config: Architecture, layer: int = 0) -> int:
    if config.counts:
        return config.counts.layer_parameters[layer]
    hidden = _plain_mlp_width(config, layer)
    biases = 0
    if config.qkv_bias:
        biases += (config.heads + 2 * config.kv_heads) * config.head_size
    if config.out_bias:
        biases += config.width
    if config.mlp_bias and hidden:
        biases += (2 if config.gated else 1) * hidden + config.width
    normalised = 2 * config.width * [config.pre_norms, config.post_norms].count(True)
    if config.qk_norm:
        normalised += (config.heads + config.kv_heads if config.qk_norm == "all_heads" else 2) * config.head_size
    return block_matrix_parameters(config, layer) + biases + _norm_parameters(config, normalised)


def non_embedding_parameters(config: Architecture) -> int:
    """Count all parameters but the token table, the position table and the head."""
    return sum(block_parameters(config, layer) for layer in range(config.layers)) + last_norm_parameters(config)


def active_non_embedding_parameters(config: Architecture) -> int:
    if config.stock:
        return non_embedding_parameters(config) - config.stock.idle_parameters
    return non_embedding_parameters(config) - sum(_inactive_parameters(config, layer) for layer in config.expert_layers)


def last_norm_parameters(config: Architecture) -> int:
    return config.counts.norm_parameters if config.counts else _norm_parameters(config, config.width)


def parameters(config: Architecture) -> int:
    """Count all parameters. A tied weight counts once."""
    if config.stock:
        return non_embedding_parameters(config) + config.stock.table_parameters
    rows = (1 if config.tie_embeddings else 2) * config.vocab_size
    rows += config.context if config.positions == "learned" else 0
    return non_embedding_parameters(config) + rows * config.width


def active_parameters(config: Architecture) -> int:
    """Count all parameters but those of the experts that a token does not pass through."""
    return parameters(config) - non_embedding_parameters(config) + active_non_embedding_parameters(config)


def describe_parameters(config: Architecture) -> str:
    is_sparse = config.experts or active_parameters(config) < parameters(config)
    active = f" ({active_parameters(config):,} active)" if is_sparse else ""
    return f"{parameters(config):,} parameters{active}"


def attended_pairs(length: int, window: int | None) -> int:
    """Count the (query, key) pairs that the causal mask and a window allow."""
    reach = min(window or length, length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


def head_flops(config: Architecture, length: int) -> int:
    """Count the head's FLOPs for a sequence: 2 for a multiply-add, and twice more going backward."""
    if config.stock:
        return config.stock.outer_flops
    return 6 * length * config.vocab_size * config.width


def weight_flops(config: Architecture, length: int) -> int:
    """Count a sequence's FLOPs in matmuls with weights, head included."""
    blocks = sum(_block_weight_flops(config, layer, length) for layer in range(config.layers))
    return blocks + head_flops(config, length)


def _layer_attention_flops(config: Architecture, layer: int, length: int) -> int:
    """Count the FLOPs of two dot products for each allowed pair and query head. GQA saves none."""
    return 12 * attended_pairs(length, config.window_of(layer)) * config.heads * config.head_size


def attention_flops(config: Architecture, length: int) -> int:
    return sum(_layer_attention_flops(config, layer, length) for layer in range(config.layers))


def block_flops(config: Architecture, layer: int, length: int) -> int:
    if config.counts:
        return config.counts.layer_flops[layer]
    return _block_weight_flops(config, layer, length) + _layer_attention_flops(config, layer, length)


def sequence_cost(config: Architecture, length: int) -> Totals:
    """Return the tokens and FLOPs that training on one sequence adds to the run's totals."""
    blocks = sum(block_flops(config, layer, length) for layer in range(config.layers))
    return Totals(
        sequences=1,
        tokens=length,
        flops=head_flops(config, length) + blocks,
        flops_non_embedding=6 * active_non_embedding_parameters(config) * length,
    )
