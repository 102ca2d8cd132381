"""`plan`: estimates the cost of a run before it starts."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

from ostro.config.architecture import MODEL_KINDS, Architecture
from ostro.config.loader import Overrides, RecipeLike, shipped_recipes
from ostro.config.presets import PRESETS
from ostro.config.recipe import ParallelSection, Recipe, ResolvedRecipe
from ostro.config.timeline import Timeline, Totals
from ostro.errors import InputError
from ostro.model import cost
from ostro.ops.plan import Hardware
from ostro.parallel.estimate import FITS, Memory, check_division, choose_layout, memory_per_rank, stages_of
from ostro.plugins.loading import loaded
from ostro.runs.folder import RunFolder
from ostro.runs.retention import ANCHORS_KEPT
from ostro.runtime.machine import gpu_figures
from ostro.setup.checks import check_names
from ostro.setup.forking import fork_point
from ostro.setup.models import Trained, open_model
from ostro.setup.new_tokens import starting_tokenizer
from ostro.setup.ranks import check_ranks, min_ranks
from ostro.setup.resolving import find_tokenizer, resolve, resolve_model, resolve_objective
from ostro.setup.trusting import load_trusted
from ostro.setup.tuning import local_hardware
from ostro.specs.built_in import check_context
from ostro.tools.text import Lines, duration, table

WORTH_CHANGING = 0.97  # another layout is recommended only if it takes less than this share of the time
Hiding = Literal["passes", "last pass", "nothing"]  # the compute that a collective can overlap with


@dataclass(frozen=True)
class Plan:
    parameters: int
    non_embedding_parameters: int
    active_parameters: int  # all but those of the experts that a token does not pass through
    flops_per_token: int  # forward and backward, at `seq_len`; rounded if a window makes it fractional
    seq_len: int
    steps: int
    tokens: int
    flops: int
    ranks: int
    shard: str
    precision: str
    micro_batch_size: int
    memory_per_rank: dict[str, int]
    gpu: str
    gpu_memory: int
    utilisation: float  # MFU: the share of the GPU's dense bf16 peak, while it computes
    hours: float
    tensor: int
    stages: list[int]  # the layers in each
    reduce: str
    replicas: int
    context: int
    nodes: int
    accumulation: int  # gradient accumulation steps: a rank's micro-batches in a step
    idle_ranks: int  # that never have a micro-batch
    hours_by_cause: dict[str, float]  # compute, recomputation, idle, bubble, network
    bytes_per_step: dict[str, int]  # that a rank sends: inside_node, between_nodes
    disk: dict[str, int]  # checkpoints, and tokens if the data is just enough for one epoch
    recommended: list[str] | None  # overrides for a better layout; empty if there is none, None if none fits


def plan(
    subject: RecipeLike,
    overrides: Overrides = (),
    *,
    nproc: int | None = None,
    gpu: str = "h100",
    utilisation: float = 0.4,
    gpus_per_node: int = 8,
    bandwidth: float = 400,
    node_bandwidth: float = 3600,
    trust_code: bool = False,
) -> Plan:
    """Estimate the cost of a recipe, model, config.json or preset on `nproc` GPUs of a kind (default: the fewest).

    The bandwidths are what one GPU can send, in Gb/s, to other nodes and inside its own.
    """
    recipe = load_trusted(_as_recipe(subject), overrides, trust_code, trains=False, needs=(*MODEL_KINDS, "objective"))
    nproc = min_ranks(recipe) if nproc is None else nproc
    check_ranks(recipe, nproc)
    with loaded(recipe.plugins):
        if recipe.plugins:
            check_names(recipe)
        parent, checkpoint = fork_point(recipe) if recipe.fork else (None, None)
        recipe = resolve_objective(resolve_model(recipe, _vocabulary(recipe)), parent, is_fork=True)
    origin = checkpoint.ledger if checkpoint else Totals()
    memory = gpu_figures(gpu)[1]
    hardware = local_hardware(recipe) if recipe.runtime.device == "cpu" else Hardware("cuda", memory, (9, 0))
    cluster = Cluster(nproc, gpu, utilisation, gpus_per_node, bandwidth, node_bandwidth)
    return plan_run(resolve(recipe, hardware, origin, parent=parent.recipe if parent else None), origin, cluster)


def _as_recipe(subject: RecipeLike) -> RecipeLike:
    if isinstance(subject, Mapping | Recipe):
        return subject
    name = os.fspath(subject)
    path = Path(subject).expanduser()
    is_yaml = path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and path.suffix.lower() != ".json")
    if is_yaml or name in shipped_recipes() or RunFolder(path).exists():
        return subject
    if name in PRESETS and not path.exists():
        return {"model": {"preset": name}}
    model = open_model(name)
    if isinstance(model, Trained):
        return model.run.recipe.model_copy(update={"plugins": model.run.plugins})
    return {"model": model.architecture.plain()}


def _vocabulary(recipe: Recipe) -> int | None:
    """Find the vocabulary size, without training or downloading a tokenizer unless nothing else tells."""
    if recipe.tokenizer.add_tokens and (recipe.fork or not recipe.tokenizer.train):
        recipe = recipe.with_values({"tokenizer.chat_template": None})
        return starting_tokenizer(recipe, fork_point(recipe)[0] if recipe.fork else None)[1].size
    if recipe.model.vocab_size or recipe.model.start_from:
        return None
    if recipe.tokenizer.train:
        return recipe.tokenizer.train.vocab_size + len(recipe.tokenizer.add_tokens)
    if recipe.tokenizer.path:
        return find_tokenizer(recipe).size
    if not recipe.data.train and (recipe.model.preset or not recipe.model.is_built_in):
        return None
    return PRESETS["gpt2-small"]["vocab_size"]


@dataclass(frozen=True)
class Cluster:
    ranks: int
    gpu: str
    utilisation: float
    gpus_per_node: int
    bandwidth: float  # Gb/s that each GPU can send to other nodes
    node_bandwidth: float  # and inside its own

    def __post_init__(self) -> None:
        if not 0 < self.utilisation <= 1:
            raise InputError(f"The utilisation is a share of the peak, such as 0.4, not {self.utilisation}.")
        if self.gpus_per_node < 1 or not (self.bandwidth > 0 and self.node_bandwidth > 0):
            raise InputError("A node has at least one GPU, and a bandwidth is a positive number of Gb/s.")


@dataclass(frozen=True)
class _Estimate:
    layout: ParallelSection
    memory: Memory
    hours: dict[str, float]

    @property
    def total_hours(self) -> float:
        return sum(self.hours.values())


def plan_run(recipe: ResolvedRecipe, origin: Totals, cluster: Cluster) -> Plan:
    model = recipe.model
    length = recipe.data.seq_len
    per_sequence = cost.sequence_cost(model, length)
    end = Timeline(recipe.train, per_sequence, origin).after(recipe.train.steps)
    estimate = _estimate(recipe, origin, cluster)
    data_ranks = cluster.ranks // recipe.parallel.ranks_per_model
    layout = estimate.layout
    micro_batches = recipe.train.batch_size // recipe.train.micro_batch_size
    passes = -(-micro_batches // data_ranks)
    inside, between, _ = zip(*traffic(recipe, layout, cluster.ranks, cluster.gpus_per_node, passes))
    return Plan(
        parameters=cost.parameters(model),
        non_embedding_parameters=cost.non_embedding_parameters(model),
        active_parameters=cost.active_parameters(model),
        flops_per_token=(per_sequence.flops + recipe.train.demands.flops + length // 2) // length,
        seq_len=length,
        steps=end.step,
        tokens=end.tokens,
        flops=end.flops,
        ranks=cluster.ranks,
        shard=layout.shard,
        precision=recipe.train.precision,
        micro_batch_size=recipe.train.micro_batch_size,
        memory_per_rank=asdict(estimate.memory) | {"total": estimate.memory.total},
        gpu=cluster.gpu.lower(),
        gpu_memory=gpu_figures(cluster.gpu)[1],
        utilisation=cluster.utilisation,
        hours=estimate.total_hours,
        tensor=layout.tensor,
        stages=[len(layers) for layers in stages_of(model, length, layout.pipeline)],
        reduce=layout.reduce,
        replicas=layout.replicas,
        context=layout.context,
        nodes=-(-cluster.ranks // cluster.gpus_per_node),
        accumulation=passes,
        idle_ranks=max(0, data_ranks - micro_batches) * layout.ranks_per_model,
        hours_by_cause=estimate.hours,
        bytes_per_step={"inside_node": round(sum(inside)), "between_nodes": round(sum(between))},
        disk={
            "checkpoints": _checkpoint_bytes(recipe, origin),
            "tokens": (end.tokens - origin.tokens) * (2 if model.vocab_size <= 2**16 else 4),
        },
        recommended=_recommend(recipe, origin, cluster, estimate),
    )


def _estimate(recipe: ResolvedRecipe, origin: Totals, cluster: Cluster) -> _Estimate:
    layout = choose_layout(recipe, cluster.ranks, cluster.gpus_per_node, gpu_figures(cluster.gpu)[1])
    memory = memory_per_rank(recipe.model_copy(update={"parallel": layout}), cluster.ranks, layout.shard)
    hours = dict[str, float]()
    start = origin.step
    last = recipe.train.steps
    for batch_size, until in [*(recipe.train.batch_ramp or ()), (recipe.train.batch_size, last)]:
        steps, start = max(0, min(until, last) - start), max(start, until)
        for cause, seconds in _step_seconds(recipe, layout, cluster, batch_size).items():
            hours[cause] = hours.get(cause, 0) + steps * seconds / 3600
    return _Estimate(layout, memory, hours)


def _step_seconds(
    recipe: ResolvedRecipe, layout: ParallelSection, cluster: Cluster, batch_size: int
) -> dict[str, float]:
    model = recipe.model
    length = recipe.data.seq_len
    size = recipe.train.micro_batch_size
    speed = layout.tensor * layout.context * gpu_figures(cluster.gpu)[0] * cluster.utilisation / size
    stages = [[cost.block_flops(model, n, length) for n in each] for each in stages_of(model, length, layout.pipeline)]
    repeated = [sum(flops[: layout.recomputed_blocks(len(flops))]) / 3 / speed for flops in stages]
    useful = [sum(flops) / speed for flops in stages]
    useful[-1] += cost.head_flops(model, length) / speed
    share = batch_size / size / (cluster.ranks // layout.ranks_per_model)  # of the micro-batches, for each rank
    passes = math.ceil(share)
    slowest = max(map(sum, zip(useful, repeated)))
    seconds = {"compute": share * sum(useful) / len(stages), "recomputation": share * sum(repeated) / len(stages)}
    seconds["idle"] = max(0.0, passes * slowest - sum(seconds.values()))
    seconds["bubble"] = (len(stages) - 1) * slowest

    backward = slowest * 2 / 3
    over = {"passes": -passes * backward, "last pass": -backward, "nothing": 0.0}  # what each can hide behind
    for each in traffic(recipe, layout, cluster.ranks, cluster.gpus_per_node, passes):
        over[each.hides] += 8e-9 * max(
            each.inside_node / cluster.node_bandwidth, each.between_nodes / cluster.bandwidth
        )
    return seconds | {"network": sum(max(0.0, each) for each in over.values())}


def _checkpoint_bytes(recipe: ResolvedRecipe, origin: Totals) -> int:
    """Estimate peak disk use: the first, permanent, recent and anchor checkpoints, and one that is being written."""
    policy = recipe.checkpoint
    last = recipe.train.steps
    alone = memory_per_rank(recipe.model_copy(update={"parallel": ParallelSection()}), 1, "none")
    full = alone.weights + alone.optimizer
    permanent = _times_due(policy.permanent, origin.step, last)
    anchors = min(ANCHORS_KEPT, _times_due(recipe.guard.anchor_every, origin.step, last)) if recipe.guard.enabled else 0
    recent = min(policy.keep + anchors + 1, 1 + anchors + _times_due(policy.every, origin.step, last))
    if policy.every_minutes:
        recent = policy.keep + anchors + 1
    first = full if origin.step else alone.weights
    lasting = alone.weights * (2 if recipe.train.ema_decay else 1)
    return first + recent * full + permanent * (lasting if policy.permanent_weights_only else full)


def _times_due(cadence: int | list[tuple[int, int]], start: int, last: int) -> int:
    stages = [*cadence[:-1], (cadence[-1][0], last)] if isinstance(cadence, list) else [(cadence, last)]
    count = 0
    for every, until in stages:
        stop = max(start, min(until, last))
        count = count + (stop // every - start // every if every else 0)
        start = stop
    return count


def _recommend(recipe: ResolvedRecipe, origin: Totals, cluster: Cluster, present: _Estimate) -> list[str] | None:
    """Return overrides for the fastest layout that fits, preferring those whose bits ignore the number of ranks."""
    room = FITS * gpu_figures(cluster.gpu)[1]
    for divided, context in _tiers(recipe):
        tried = [(_estimate(each, origin, cluster), each) for each in _candidates(recipe, cluster, divided, context)]
        if fitting := [pair for pair in tried if pair[0].memory.total <= room]:
            least = min(estimate.total_hours for estimate, _ in fitting)
            if present.memory.total <= room and least >= WORTH_CHANGING * present.total_hours:
                return []
            chosen = next(each for estimate, each in fitting if WORTH_CHANGING * estimate.total_hours <= least)
            old, new = (each.parallel.plain() for each in (recipe, chosen))
            overrides = [f"parallel.{key}={new[key]}" for key in new if new[key] != old[key]]
            if chosen.train.micro_batch_size != recipe.train.micro_batch_size:
                overrides.append(f"train.micro_batch_size={chosen.train.micro_batch_size}")
            return overrides
    return [] if present.memory.total <= room else None


def _tiers(recipe: Recipe) -> Iterator[tuple[bool, int]]:
    """Yield (tensor or pipeline parallel, context-parallel size) in order. A later tier is for when no earlier fits."""
    max_context = math.gcd(recipe.model.heads, recipe.data.seq_len) if recipe.runtime.arithmetic == "native" else 1
    more = [ways for ways in range(recipe.parallel.context + 1, max_context + 1) if max_context % ways == 0]
    for context in (recipe.parallel.context, *more):
        yield from ((False, context), (True, context))


def _candidates(recipe: ResolvedRecipe, cluster: Cluster, divided: bool, context: int) -> Iterator[ResolvedRecipe]:
    """Yield the layouts of one tier, with the simpler and the nearer to the recipe first."""
    size = recipe.train.micro_batch_size
    common = math.gcd(*recipe.train.batch_sizes)
    sizes = [each for each in range(size, 0, -1) if common % each == 0]
    powers = [2**n for n in range(5)] if divided else [1]
    for pipeline, tensor in product(powers, powers):
        ways = {"tensor": tensor, "pipeline": pipeline, "context": context}
        is_even = cluster.ranks % (tensor * pipeline * context * recipe.parallel.expert) == 0
        if (divided and tensor * pipeline == 1) or tensor > cluster.gpus_per_node or not is_even:
            continue
        try:
            check_division(recipe.model, ParallelSection(**ways))
            check_context(recipe.model, recipe.data.seq_len, ParallelSection(**ways))
        except InputError:
            continue
        reducers = dict.fromkeys([recipe.parallel.reduce.replace("native", "exact"), "exact", "ordered"])
        for reduce, recomputed, micro_batch_size in product(reducers, ("none", "all"), sizes):
            changes = ways | {"shard": "auto", "replicas": 1, "reduce": reduce, "activation_checkpointing": recomputed}
            train = recipe.train.model_copy(update={"micro_batch_size": micro_batch_size})
            yield recipe.model_copy(update={"parallel": recipe.parallel.model_copy(update=changes), "train": train})


class Traffic(NamedTuple):
    """The bytes that a rank sends in one collective of a step, inside its node and between nodes."""

    inside_node: float
    between_nodes: float
    hides: Hiding


@dataclass(frozen=True)
class _Group:
    """A process group. Ranks lie on the nodes in order, as torchrun places them."""

    size: int
    stride: int  # between its ranks
    node: int  # ranks on each

    @property
    def neighbours(self) -> int:
        """The number of the group's ranks on one node."""
        return max(1, min(self.size, self.node // self.stride))

    def ring(self, size: float, hides: Hiding) -> Traffic:
        """Estimate a ring all-gather or reduce-scatter; an all-reduce is both. One link of the ring leaves a node."""
        sent = size * (self.size - 1) / self.size
        leaving = sent / self.neighbours if self.neighbours < self.size else 0
        return Traffic(sent - leaving, leaving, hides)

    def all_to_all(self, size: float, hides: Hiding) -> Traffic:
        return Traffic(size * (self.neighbours - 1) / self.size, size * (1 - self.neighbours / self.size), hides)


def traffic(recipe: ResolvedRecipe, layout: ParallelSection, ranks: int, node: int, passes: int) -> Iterator[Traffic]:
    """Estimate what a rank sends in a step of `passes` micro-batches. The layout must have nothing left `auto`."""
    yield from _data_parallel_traffic(recipe, layout, ranks // layout.model_parts, node, passes)
    element = 4 if recipe.train.precision == "fp32" else 2
    tokens = passes * recipe.train.micro_batch_size * recipe.data.seq_len // layout.context
    hidden = tokens * recipe.model.width
    all_reduces = 4 * recipe.model.layers / layout.pipeline
    yield _Group(layout.tensor, 1, node).ring(2 * all_reduces * hidden * element, hides="nothing")
    if layout.pipeline > 1:
        stages = _Group(layout.pipeline, ranks // layout.pipeline, node)
        yield stages.ring(2 * 4 * hidden, hides="passes")
    if layout.context > 1:
        yield _context_traffic(recipe.model, layout, node, tokens * element)


def _context_traffic(model: Architecture, layout: ParallelSection, node: int, size: int) -> Traffic:
    """Estimate the all-to-alls of context parallelism. `size` is the bytes of one feature.

    Queries, keys, values and outputs are exchanged in each direction, and again in a recomputation.
    """
    heads = 2 * model.heads // layout.tensor + 2 * math.lcm(model.kv_heads // layout.tensor, layout.context)
    layers = -(-model.layers // layout.pipeline)
    trades = 2 * layers + layout.recomputed_blocks(layers)
    return _Group(layout.context, layout.tensor, node).all_to_all(trades * heads * model.head_size * size, "nothing")


def _expert_traffic(
    recipe: ResolvedRecipe, layout: ParallelSection, ranks: int, node: int, passes: int
) -> Iterator[Traffic]:
    """Estimate the traffic of expert parallelism.

    Tokens go to their experts and back, in both passes. Each peer's micro-batch is then summed by itself.
    """
    model = recipe.model
    element = 4 if recipe.train.precision == "fp32" else 2
    copies = _Group(ranks // layout.expert, layout.tensor, node)
    tokens = passes * recipe.train.micro_batch_size * recipe.data.seq_len
    rows = tokens * model.experts_per_token * len(model.expert_layers) / layout.ranks_per_model
    peers = _Group(layout.expert, copies.size * layout.tensor, node)
    yield peers.all_to_all(4 * rows * model.width * element, hides="nothing")
    held = _divided_experts(recipe, layout) / layout.expert
    if layout.reduce == "ordered" and layout.replicas == 1:
        yield copies.all_to_all(passes * layout.expert * 4 * held, hides="passes")
    yield copies.ring({"exact": 16, "native": 8}.get(layout.reduce, 4) * held, hides="nothing")
    if layout.shard != "none":
        yield copies.ring(element * held, hides="nothing")


def _divided_experts(recipe: Recipe, layout: ParallelSection) -> float:
    """Count the expert parameters of one stage and tensor rank, or return 0 without expert parallelism."""
    total = sum(cost.expert_parameters(recipe.model, layer) for layer in range(recipe.model.layers))
    return total / layout.model_parts if layout.expert > 1 else 0


def _data_parallel_traffic(
    recipe: ResolvedRecipe, layout: ParallelSection, ranks: int, node: int, passes: int
) -> Iterator[Traffic]:
    model = recipe.model
    ways = layout.model_parts
    apart = _divided_experts(recipe, layout)
    if apart:
        yield from _expert_traffic(recipe, layout, ranks, node, passes)
    everything = cost.parameters(model) / ways - apart
    blocks = (cost.non_embedding_parameters(model) - cost.last_norm_parameters(model)) / ways - apart
    element = 4 if recipe.train.precision == "fp32" or model.plugin_parts or model.stock else 2
    as_computed = element * blocks + 4 * (everything - blocks)  # the weights, and their gradients
    size = 1 if layout.shard == "none" else ranks // layout.replicas
    shards, copies = _Group(size, layout.tensor, node), _Group(ranks // size, size * layout.tensor, node)

    yield shards.ring(as_computed, hides="passes")
    if layout.shard == "full":
        yield shards.ring((2 * passes - 1) * element * blocks, hides="passes")
    if layout.reduce == "exact":
        yield shards.all_to_all(passes * as_computed, hides="passes")
        yield copies.ring(2 * 8 * everything / size, hides="last pass")
    elif layout.reduce == "ordered" and layout.replicas == 1:
        yield (copies if size == 1 else shards).all_to_all(passes * 4 * everything, hides="passes")
        yield copies.ring(4 * everything, hides="nothing")
    else:
        times = passes if layout.shard == "full" else 1
        yield shards.ring(times * 4 * everything, hides="passes" if layout.shard == "full" else "last pass")
        yield copies.ring(2 * 4 * everything / size, hides="last pass" if size > 1 else "nothing")
    if recipe.optim.name != "adamw":  # parts go to their owners and back, and from there to all copies
        updated = blocks if recipe.optim.name == "muon" else everything
        divided = apart + (updated if size > 1 else 0)
        yield _Group(ranks, layout.tensor, node).all_to_all(2 * 4 * divided / ranks, hides="nothing")
        yield copies.ring(4 * updated / size, hides="nothing")


def _bytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def describe(plan: Plan) -> Lines:
    memory = {part: _bytes(size) for part, size in plan.memory_per_rank.items() if size}
    total = memory.pop("total")
    sent, disk = ({key: _bytes(size) for key, size in each.items()} for each in (plan.bytes_per_step, plan.disk))
    shares = {cause: hours / plan.hours for cause, hours in plan.hours_by_cause.items()}
    ways = {"replicas": plan.replicas, "tensor": plan.tensor, "context": plan.context}
    layout = [f"shard: {plan.shard}", f"reduce: {plan.reduce}", *(f"{key}: {n}" for key, n in ways.items() if n > 1)]
    rows = [
        ["parameters", f"{plan.parameters:,} ({plan.non_embedding_parameters:,} without embeddings)"],
        *([["active parameters", f"{plan.active_parameters:,}"]] if plan.active_parameters < plan.parameters else []),
        ["FLOPs per token", f"{plan.flops_per_token:,} at {plan.seq_len:,} tokens a sequence"],
        ["run", f"{plan.steps:,} steps, {plan.tokens:,} tokens, {plan.flops:.4g} FLOPs"],
        ["layout", f"{plan.ranks} x {plan.gpu} on {plan.nodes} node(s); " + ", ".join(layout)],
        *([["layers in each stage", ", ".join(map(str, plan.stages))]] if len(plan.stages) > 1 else []),
        [
            "micro-batch",
            f"{plan.micro_batch_size} sequence(s) in {plan.precision}, {plan.accumulation} for a rank in a step",
        ],
        ["memory per rank", f"about {total} of {plan.gpu_memory / 2**30:.0f} GiB"],
        *([f"  {part}", size] for part, size in memory.items()),
        ["sent by a rank in a step", f"{sent['inside_node']} inside its node, {sent['between_nodes']} between nodes"],
        ["disk", f"up to {disk['checkpoints']} of checkpoints, and {disk['tokens']} for one epoch of as many tokens"],
        ["time", f"{duration(plan.hours)} at {plan.utilisation:.0%} of the dense bf16 peak while computing"],
        *([f"  {cause}", f"{share:.0%}"] for cause, share in shares.items() if share >= 0.005),
    ]
    yield from table(rows)
    if plan.idle_ranks:
        yield f"{plan.idle_ranks} ranks would never have a micro-batch."
    if plan.memory_per_rank["total"] > plan.gpu_memory:
        yield f"This {'will' if plan.memory_per_rank['total'] > 1.5 * plan.gpu_memory else 'may'} not fit."
    if plan.recommended is None:
        yield "No layout fits these GPUs with room to spare. Try a larger --nproc."
    elif plan.recommended:
        yield f"Recommended for this cluster: {' '.join(plan.recommended)}"
