"""The memory that a rank needs, on paper."""

from dataclasses import dataclass

from ostro.config.recipe import Recipe, settled
from ostro.model import cost
from ostro.model.head import CHUNK_LOGITS

COMFORTABLE = 0.4  # of a device's memory, for all that is not activations


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank. The first three are exact when the ranks divide every parameter's rows."""

    weights: int  # fp32, as are the next two
    gradients: int
    optimizer: int
    working: int  # an estimate: gathered or low-precision weights, and a micro-batch's gradients in transit
    activations: int  # an estimate

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.working + self.activations


def memory_per_rank(recipe: Recipe, ranks: int, shard: str) -> Memory:
    """For a resolved recipe. With offloading, the first three parts lie in host memory."""
    model, element = recipe.model, 4 if recipe.train.precision == "fp32" else 2
    whole, block = cost.parameters(model), cost.block_parameters(model)
    outer = whole - model.layers * block  # embedding, last norm and head: always fp32, and gathered throughout
    if ranks == recipe.parallel.replicas:
        shard = "none"
    held = whole if shard == "none" else -(-whole * recipe.parallel.replicas // ranks)
    working = {
        "none": (element == 2) * 2 * (whole - outer),
        "optimizer": 4 * outer + element * (whole - outer),
        "full": 4 * outer + element * 2 * block,
    }[shard]
    working += 4 * outer + (ranks > 1) * 2 * 4 * max(outer, block)
    without_second_moment = model.layers * cost.block_matrix_parameters(model) * (recipe.optim.name == "muon")
    return Memory(
        4 * held, 4 * held, 8 * held - 4 * without_second_moment * held // whole, working, _activations(recipe, element)
    )


def _activations(recipe: Recipe, element: int) -> int:
    model, length = recipe.model, recipe.data.seq_len
    tokens = settled(recipe.train.micro_batch_size) * length
    projections = 2 * (model.heads + model.kv_heads) * model.head_size + (4 if model.gated else 2) * model.mlp_width
    per_token = (4 if model.post_norms else 2) * (4 + element) * model.width + element * projections
    compiled = recipe.runtime.compile is True
    flex = compiled and recipe.runtime.device == "cuda" and model.suits_flex_attention
    if model.attention_cap is not None and not flex:  # the one path that keeps its scores
        per_token += (8 + element) * model.heads * length
    recomputed = recipe.parallel.recomputed_blocks(model.layers)
    blocks = per_token * min(model.layers, model.layers - recomputed + 1) + 4 * model.width * recomputed
    logits = min(tokens * model.vocab_size, CHUNK_LOGITS[recipe.runtime.device])
    return tokens * blocks + logits * (4 + (element == 2) * 2 + (model.logit_cap is not None) * 4)


def least_sharding(recipe: Recipe, ranks: int, device_memory: int) -> str:
    settings = recipe.parallel
    for shard in ("optimizer",) if settings.offload or settings.replicas > 1 else ("none", "optimizer"):
        needed = memory_per_rank(recipe, ranks, shard)
        if ranks == 1 or needed.total - needed.activations <= COMFORTABLE * device_memory:
            return shard
    return "full"
