"""The memory that a rank needs, on paper."""

import math
from dataclasses import dataclass

from ostro.config.architecture import Architecture
from ostro.config.recipe import ParallelSection, Recipe, settled
from ostro.model import cost
from ostro.model.loss import CHUNK_LOGITS
from ostro.parallel.division import split_sizes, stages_of

COMFORTABLE = 0.4  # of a device's memory, for all that is not activations
FITS = 0.9  # of it, for everything


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank. The first three are exact when the ranks divide every parameter's rows."""

    weights: int  # fp32, as are the next two
    gradients: int
    optimizer: int  # with the EMA, if there is one
    working: int  # an estimate: gathered or low-precision weights, and a micro-batch's gradients in transit
    activations: int  # an estimate
    offloaded: int = 0  # of all that, what lies in host memory

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.working + self.activations - self.offloaded


def memory_per_rank(recipe: Recipe, ranks: int, shard: str) -> Memory:
    """On the fullest rank, for a resolved recipe."""
    settings = recipe.parallel
    stages = stages_of(recipe.model, recipe.data.seq_len, settings.pipeline)
    each = [_on_stage(recipe, ranks // settings.model_parts, shard, stages, index) for index in range(len(stages))]
    return max(each, key=lambda memory: memory.total)


def _slice_of(model: Architecture, ways: int) -> Architecture:
    """A model with the shapes of one tensor rank's parameters."""
    sizes = {key: -(-getattr(model, key) // ways) for key in (*split_sizes(model), "vocab_size")}
    counts = model.counts and model.counts.model_copy(
        update={"layer_parameters": [-(-count // ways) for count in model.counts.layer_parameters]}
    )
    return model.model_copy(update=sizes | {"counts": counts})


def _on_stage(recipe: Recipe, ranks: int, shard: str, stages: list[range], stage: int) -> Memory:
    model, element = _slice_of(recipe.model, recipe.parallel.tensor), 4 if recipe.train.precision == "fp32" else 2
    layers, first, last = len(stages[stage]), stage == 0, stage == len(stages) - 1
    # Experts that are divided among ranks are no part of their block's layout.
    apart = {
        layer: cost.expert_parameters(model, layer) if recipe.parallel.expert > 1 else 0 for layer in stages[stage]
    }
    blocks = [cost.block_parameters(model, layer) - apart[layer] for layer in apart]
    matrices = sum(cost.block_matrix_parameters(model, layer) - cost.router_parameters(model, layer) for layer in apart)
    block, table = max(blocks), model.vocab_size * model.width
    # The embedding, the last norm and the head are always fp32, and gathered throughout.
    outer = first * (table + (model.positions == "learned") * model.context * model.width)
    outer += last * cost.last_norm_parameters(model)
    outer += (last and not (first and model.tie_embeddings)) * table
    if model.stock:
        outer = cost.parameters(model) - sum(blocks)
    if ranks == recipe.parallel.replicas:
        shard = "none"
    ways = 1 if shard == "none" else ranks // recipe.parallel.replicas
    experts = sum(apart.values()) // recipe.parallel.expert
    own_experts = experts if shard == "none" else sum(apart.values()) // ranks
    held = -(-(outer + sum(blocks)) // ways) + own_experts
    under_muon = (matrices - sum(apart.values())) // ways + own_experts if recipe.optim.name == "muon" else 0
    stored = 4 if model.plugin_parts or model.stock else element  # an element of the weights that a block computes with
    working = {
        "none": (stored == 2) * 2 * sum(blocks),
        "optimizer": 4 * outer + stored * sum(blocks),
        "full": 4 * outer + stored * 2 * block,
    }[shard]
    working += 4 * outer + (ranks > 1) * 2 * 4 * max(outer, block)
    # A rank computes with all of its experts and sums all their gradients, and a pass has one from each peer.
    working += stored * (experts + max(apart.values())) + 4 * (experts - own_experts)
    working += 8 * experts if recipe.parallel.reduce == "ordered" and ranks > recipe.parallel.expert else 0
    working += 4 * (experts - own_experts) if recipe.parallel.reduce == "exact" else 0

    size, stretches = settled(recipe.train.micro_batch_size), recipe.parallel.context
    tokens, turns = size * recipe.data.seq_len // stretches, -(-recipe.train.batch_size * stretches // (ranks * size))
    activations = min(turns, len(stages) - stage) * tokens * _kept_per_token(recipe, model, layers, element)
    activations += ((not first) + (not last)) * turns * tokens * 4 * model.width  # the schedule's buffers
    logits = last * min(tokens * model.vocab_size, CHUNK_LOGITS[recipe.runtime.device])
    if model.stock and model.stock.findings and not model.stock.findings.chunked_loss:
        logits = 2 * tokens * model.vocab_size  # and their gradient
    widened = 4 * (element == 2) + 4 * (model.logit_cap is not None)
    activations += logits * (element + (recipe.runtime.compile is not True) * widened)
    working += 4 * held if recipe.parallel.reduce == "exact" else 0  # the integers are twice the gradients' size
    state = 4 * held, 4 * held, (12 if recipe.train.ema_decay else 8) * held - 4 * under_muon
    offloaded = recipe.parallel.offload and recipe.runtime.device == "cuda"
    working += 4 * held if offloaded and recipe.parallel.reduce != "native" else 0  # the running sum stays on the GPU
    working += 4 * held * bool(recipe.probes.every and recipe.probes.parameters and not offloaded)  # to see an update
    return Memory(*state, working, activations, offloaded * sum(state))


def _kept_per_token(recipe: Recipe, model: Architecture, layers: int, element: int) -> int:
    hidden, routed = model.mlp_width, 0
    if model.experts:
        pairs = -(-model.experts_per_token // recipe.parallel.tensor)
        hidden = model.shared_expert_width
        routed = pairs * (2 if model.gated else 1) * model.expert_width + 8 * model.experts
        if recipe.runtime.device == "cuda":  # grouped matmuls also keep their inputs, some of them in fp32
            routed += model.experts_per_token * (model.width + 4 * model.expert_width)
        routed += pairs * model.width if recipe.parallel.expert > 1 else 0
    stretches = recipe.parallel.context  # whose ranks repeat key heads, and keep attention's output in both layouts
    heads = (2 if stretches == 1 else 3) * model.heads + 2 * math.lcm(model.kv_heads, stretches)
    projections = heads * model.head_size + (4 if model.gated else 2) * hidden + routed
    per_token = (4 if model.post_norms else 2) * (4 + element) * model.width + element * projections
    per_token += _kept_per_pair(recipe, model, element) * recipe.data.seq_len
    recomputed = recipe.parallel.recomputed_blocks(layers)
    return per_token * min(layers, layers - recomputed + 1) + 4 * model.width * recomputed


def _kept_per_pair(recipe: Recipe, model: Architecture, element: int) -> int:
    """What attention keeps for each query and key: nothing in the fused, flex and blocked kernels."""
    device, length = recipe.runtime.device, recipe.data.seq_len
    if model.takes_flex_attention(recipe.runtime.compile is True, device):
        return 0
    if model.takes_blocked_attention(length, device):
        return 0
    if model.attention_cap is not None or (device == "cpu" and model.dropout_of("attention")):
        return (8 + element) * model.heads  # the scores
    whole_mask = element * recipe.parallel.context  # each rank has that of all the queries
    return 0 if model.has_plain_attention(length, recipe.data.has_document_masks) else whole_mask


def choose_layout(recipe: Recipe, ranks: int, node: int, device_memory: int) -> ParallelSection:
    """`shard: auto` is the least sharding that leaves most memory to activations. Where the exact sum lets it choose
    the replicas too, it shards over as few nodes as will do, of `node` ranks each."""
    settings = recipe.parallel
    if settings.shard != "auto":
        return settings
    data_ranks, in_node = ranks // settings.model_parts, max(1, node // settings.tensor)
    replicas = [settings.replicas]
    if settings.reduce == "exact" and settings.replicas == 1:
        replicas = [data_ranks // size for size in range(in_node, data_ranks, in_node) if data_ranks % size == 0] + [1]
    choices = [] if settings.offload or settings.replicas > 1 else [("none", 1)]
    for shard, copies in [*choices, *((shard, copies) for copies in replicas for shard in ("optimizer", "full"))]:
        layout = settings.model_copy(update={"shard": shard, "replicas": copies})
        needed = memory_per_rank(recipe.model_copy(update={"parallel": layout}), ranks, shard)
        is_comfortable = needed.total - needed.activations <= COMFORTABLE * device_memory
        if data_ranks == 1 or is_comfortable or (shard == "full" and needed.total <= FITS * device_memory):
            break
    return layout
