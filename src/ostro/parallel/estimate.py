"""Estimates how a model is divided, and the memory that a rank needs. Imports no torch."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise

from ostro.config.architecture import Architecture
from ostro.config.recipe import ParallelSection, Recipe, ResolvedRecipe
from ostro.errors import InputError
from ostro.model import cost
from ostro.ops.plan import CHUNK_LOGITS, has_plain_attention

COMFORTABLE = 0.4  # of a device's memory, for all that is not activations
FITS = 0.9  # of it, for everything


def split_sizes(model: Architecture) -> dict[str, int]:
    """Return the model's sizes that tensor parallelism divides. A single expert is never split."""
    keys = ["heads", "kv_heads", "experts", "shared_expert_width"]
    if len(model.expert_layers) < model.layers:
        keys.append("mlp_width")
    return {key: getattr(model, key) for key in keys}


def share(size: int, ways: int, index: int) -> range:
    """Return one of `ways` nearly equal spans of `range(size)`. The last is never the shorter."""
    return range(size * index // ways, size * (index + 1) // ways)


def stages_of(model: Architecture, length: int, count: int) -> list[range]:
    """Assign layers to pipeline stages, such that the busiest stage has the fewest FLOPs.

    Each has at least one layer, and the last has the head.
    """
    flops = [cost.block_flops(model, layer, length) for layer in range(model.layers)]
    flops[-1] += cost.head_flops(model, length)
    return list(_balanced(tuple(flops), count))


@lru_cache
def _balanced(flops: tuple[int, ...], count: int) -> list[range]:
    @cache
    def best(start: int, stages: int) -> tuple[list[int], list[int]]:
        """Return the best split from `start` on: the stages' FLOPs, largest first, and their first layers."""
        if stages == 1:
            return [sum(flops[start:])], [start]
        rests = {stop: best(stop, stages - 1) for stop in range(start + 1, len(flops) - stages + 2)}
        return min(
            (sorted([sum(flops[start:stop]), *loads], reverse=True), [start, *starts])
            for stop, (loads, starts) in rests.items()
        )

    return [range(*pair) for pair in pairwise([*best(0, count)[1], len(flops)])]


def _check_expert_ranks(model: Architecture, settings: ParallelSection) -> None:
    if settings.expert > 1 and not model.experts:
        raise InputError("parallel.expert has no effect on a dense model. Set model.experts, or leave it out.")
    held = model.experts // settings.tensor
    if held % settings.expert:
        whose = f"the {held} experts of a tensor rank" if settings.tensor > 1 else f"model.experts ({held})"
        fitting = ", ".join(str(ways) for ways in range(1, held + 1) if held % ways == 0)
        raise InputError(f"parallel.expert ({settings.expert}) does not divide {whose}. It may be {fitting}.")


def check_division(model: Architecture, settings: ParallelSection) -> None:
    """Refuse parallel degrees that do not divide the model, and suggest some that do."""
    for key in ("tensor", "pipeline", "expert", "context"):
        if getattr(settings, key) > 1 and not model.is_built_in:
            raise InputError(f"parallel.{key} cannot divide a model of transformers. Use parallel.shard instead.")
    sizes = split_sizes(model)
    uneven = [f"model.{key} ({size})" for key, size in sizes.items() if size % settings.tensor]
    problems = [f"parallel.tensor ({settings.tensor}) does not divide {' or '.join(uneven)}."] if uneven else []
    if settings.pipeline > model.layers:
        problems.append(f"parallel.pipeline ({settings.pipeline}) has more stages than model.layers ({model.layers}).")
    if not problems:
        _check_expert_ranks(model, settings)
        return
    tensors = [ways for ways in range(1, model.heads + 1) if not any(size % ways for size in sizes.values())]
    ranks = settings.tensor * settings.pipeline
    fitting = [(t, p) for t in tensors for p in range(1, model.layers + 1) if ranks % (t * p) == 0]
    layouts = sorted(fitting, key=lambda pair: (-pair[0] * pair[1], abs(pair[0] - settings.tensor)))[:3]
    raise InputError(
        f"{' '.join(problems)} This model takes a tensor of {', '.join(map(str, tensors))} and a pipeline of up to "
        f"{model.layers}. On the same processes, these would work:"
        + "".join(f"\n  parallel.tensor={t} parallel.pipeline={p}" for t, p in layouts)
    )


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


def memory_per_rank(recipe: ResolvedRecipe, ranks: int, shard: str) -> Memory:
    """Estimate the memory of the fullest rank."""
    settings = recipe.parallel
    stages = stages_of(recipe.model, recipe.data.seq_len, settings.pipeline)
    each = [_on_stage(recipe, ranks // settings.model_parts, shard, stages, index) for index in range(len(stages))]
    return max(each, key=lambda memory: memory.total)


def activations_of_one_sequence(recipe: ResolvedRecipe) -> int:
    """Estimate what a pass keeps for each sequence, on the fullest rank and with nothing recomputed.

    It ignores the keys that change no bit, since the size of a micro-batch follows from it.
    """
    kept = {key: getattr(recipe.parallel, key) for key in ("tensor", "pipeline", "context")}
    plain = recipe.model_copy(update={"parallel": ParallelSection(**kept)})
    model = _slice_of(recipe.model, recipe.parallel.tensor)
    # A first stage has fewer layers, and as many more micro-batches under way.
    return recipe.data.seq_len // kept["context"] * _kept_per_token(plain, model, model.layers, _element_size(recipe))


def _slice_of(model: Architecture, ways: int) -> Architecture:
    """Return an architecture with the shapes of one tensor rank's parameters."""
    sizes = {key: -(-getattr(model, key) // ways) for key in (*split_sizes(model), "vocab_size")}
    counts = model.counts and model.counts.model_copy(
        update={"layer_parameters": [-(-count // ways) for count in model.counts.layer_parameters]}
    )
    return model.model_copy(update=sizes | {"counts": counts})


def _on_stage(recipe: ResolvedRecipe, ranks: int, shard: str, stages: list[range], stage: int) -> Memory:
    settings = recipe.parallel
    model = _slice_of(recipe.model, settings.tensor)
    layers = stages[stage]
    if ranks == settings.replicas:
        shard = "none"
    ways = 1 if shard == "none" else ranks // settings.replicas

    demands, is_last = recipe.train.demands, stage == len(stages) - 1

    # Counts of parameters. Experts that are divided among ranks are no part of their block's layout.
    apart = [cost.expert_parameters(model, layer) if settings.expert > 1 else 0 for layer in layers]
    blocks = [cost.block_parameters(model, layer) - count for layer, count in zip(layers, apart)]
    if model.stock:
        outer = cost.parameters(model) - sum(blocks)
    else:
        outer = _outer_parameters(model, is_first=stage == 0, is_last=is_last)
    outer += demands.parameters if is_last else 0
    experts = sum(apart) // settings.expert
    own_experts = experts if shard == "none" else sum(apart) // ranks
    held = -(-(outer + sum(blocks)) // ways) + own_experts

    optimizer = (12 if recipe.train.ema_decay else 8) * held
    if recipe.optim.name == "muon":  # which keeps one moment of a matrix, where AdamW keeps two
        matrices = sum(cost.block_matrix_parameters(model, n) - cost.router_parameters(model, n) for n in layers)
        optimizer -= 4 * ((matrices - sum(apart)) // ways + own_experts)

    stored = 4 if model.plugin_parts or model.stock else _element_size(recipe)  # bytes of a block's weight in a pass
    working = {
        "none": 0 if stored == 4 else stored * sum(blocks),
        "optimizer": 4 * outer + stored * sum(blocks),
        "full": 4 * outer + stored * 2 * max(blocks),
    }[shard]
    working += 4 * outer  # a pass's gradients
    if ranks > 1:  # one unit's, going out and coming in
        working += 2 * 4 * max(outer, *blocks)
    # A rank computes with all of its experts and sums all their gradients, and a pass has one from each peer.
    working += stored * (experts + max(apart)) + 4 * (experts - own_experts)
    if settings.reduce == "ordered" and ranks > settings.expert:
        working += 8 * experts
    if settings.reduce == "exact":  # the integers are twice the gradients' size
        working += 4 * (held + experts - own_experts)
    is_offloaded = settings.offload and recipe.runtime.device == "cuda"
    if is_offloaded and settings.reduce != "native":  # the running sum stays on the GPU
        working += 4 * held
    if recipe.probes.every and recipe.probes.parameters and not is_offloaded:  # a copy, to see an update
        working += 4 * held

    if is_last:  # a sharded frozen model has fp32 rows
        is_whole = shard == "none" or settings.ranks_per_model > 1
        working += demands.frozen_parameters * stored if is_whole else 4 * demands.frozen_parameters // ways
    if demands.reads == "prompts" and shard == "full":  # sampling gathers all the blocks
        working += stored * sum(blocks)

    state = 4 * held, 4 * held, optimizer
    activations = _activations(recipe, model, ranks, stages, stage)
    return Memory(*state, working, activations, sum(state) if is_offloaded else 0)


def _element_size(recipe: Recipe) -> int:
    return 4 if recipe.train.precision == "fp32" else 2


def _outer_parameters(model: Architecture, is_first: bool, is_last: bool) -> int:
    """Count a stage's parameters in the embedding, the last norm and the head.

    These are always fp32, and stay gathered throughout.
    """
    table = model.vocab_size * model.width
    count = 0
    if is_first:
        count += table + (model.context * model.width if model.positions == "learned" else 0)
    if is_last:
        count += cost.last_norm_parameters(model) + (0 if is_first and model.tie_embeddings else table)
    return count


def _activations(recipe: ResolvedRecipe, model: Architecture, ranks: int, stages: list[range], stage: int) -> int:
    element = _element_size(recipe)
    size = recipe.train.micro_batch_size
    tokens = size * recipe.data.seq_len // recipe.parallel.context
    accumulation = -(-recipe.train.batch_size * recipe.parallel.context // (ranks * size))
    in_flight = min(accumulation, len(stages) - stage)
    kept = in_flight * tokens * _kept_per_token(recipe, model, len(stages[stage]), element)
    neighbours = sum(1 for other in (stage - 1, stage + 1) if 0 <= other < len(stages))
    receive_buffers = neighbours * accumulation * tokens * 4 * model.width

    logits = 0
    if model.stock and model.stock.findings and not model.stock.findings.chunked_loss:
        logits = 2 * tokens * model.vocab_size  # and their gradient
    elif stage == len(stages) - 1:
        logits = min(tokens * model.vocab_size, CHUNK_LOGITS[recipe.runtime.device])
    per_logit = element
    if recipe.runtime.kernels["cross_entropy"] != "compiled":  # which has no fp32 copy, nor a soft cap's slope
        per_logit += (4 if element == 2 else 0) + (0 if model.logit_cap is None else 4)
    return kept + receive_buffers + logits * per_logit


def _kept_per_token(recipe: ResolvedRecipe, model: Architecture, layers: int, element: int) -> int:
    hidden = model.mlp_width
    routed = 0
    if model.experts:
        pairs = -(-model.experts_per_token // recipe.parallel.tensor)
        hidden = model.shared_expert_width
        routed = pairs * (2 if model.gated else 1) * model.expert_width + 8 * model.experts
        if recipe.runtime.device == "cuda":  # grouped matmuls also keep their inputs, some of them in fp32
            routed += model.experts_per_token * (model.width + 4 * model.expert_width)
        if recipe.parallel.expert > 1:
            routed += pairs * model.width
    spans = recipe.parallel.context  # whose ranks repeat KV heads, and keep attention's output in both layouts
    heads = (2 if spans == 1 else 3) * model.heads + 2 * math.lcm(model.kv_heads, spans)
    projections = heads * model.head_size + (4 if model.gated else 2) * hidden + routed
    per_token = (4 if model.post_norms else 2) * (4 + element) * model.width + element * projections
    per_token += _kept_per_pair(recipe, model, element) * recipe.data.seq_len
    recomputed = recipe.parallel.recomputed_blocks(layers)
    return recipe.train.demands.rows * (per_token * min(layers, layers - recomputed + 1) + 4 * model.width * recomputed)


def _kept_per_pair(recipe: ResolvedRecipe, model: Architecture, element: int) -> int:
    """Estimate attention's activation bytes per query and key: none, unless SDPA needs a mask or cannot be used."""
    device = recipe.runtime.device
    kernel = recipe.runtime.kernels["attention"]
    if kernel not in ("sdpa", "reference"):
        return 0
    if kernel == "reference" or model.attention_cap is not None or (device == "cpu" and model.dropout_of("attention")):
        return (8 + element) * model.heads  # the scores
    full_mask = element * recipe.parallel.context  # each rank has that of all the queries
    return 0 if has_plain_attention(recipe) else full_mask


def choose_layout(recipe: ResolvedRecipe, ranks: int, node: int, device_memory: int) -> ParallelSection:
    """Resolve `shard: auto` to the least sharding that leaves most memory to activations.

    Where the exact sum lets it choose the replicas too, it shards over as few nodes as will do, of `node` ranks each.
    """
    settings = recipe.parallel
    if settings.shard != "auto":
        return settings
    data_ranks = ranks // settings.model_parts
    in_node = max(1, node // settings.tensor)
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
