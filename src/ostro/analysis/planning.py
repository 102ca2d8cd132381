"""What a run would cost on a cluster, with nothing allocated."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import product

from ostro.analysis.network import traffic
from ostro.config.recipe import ParallelSection, Recipe, settled
from ostro.config.timeline import Ledger, Timeline
from ostro.errors import InputError
from ostro.model import cost
from ostro.parallel.division import check_division, stages_of
from ostro.parallel.memory import FITS, Memory, choose_layout, memory_per_rank
from ostro.runs.retention import ANCHORS_KEPT
from ostro.runtime.utilisation import gpu_figures
from ostro.setup.context_checks import check_context

WORTH_CHANGING = 0.97  # of the time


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
    reduce: str = "ordered"
    replicas: int = 1
    context: int = 1
    nodes: int = 1
    accumulation: int = 1  # gradient accumulation steps: a rank's micro-batches in a step
    idle_ranks: int = 0  # that never have a micro-batch
    hours_by_cause: dict[str, float] = field(default_factory=dict)  # compute, recomputation, idle, bubble, network
    bytes_per_step: dict[str, int] = field(default_factory=dict)  # that a rank sends: inside_node, between_nodes
    disk: dict[str, int] = field(default_factory=dict)  # checkpoints, tokens
    recommended: list[str] | None = None  # overrides for a better layout; empty if there is none, None if none fits


@dataclass(frozen=True)
class _Estimate:
    layout: ParallelSection
    memory: Memory
    hours: dict[str, float]

    @property
    def total_hours(self) -> float:
        return sum(self.hours.values())


def plan_run(recipe: Recipe, origin: Ledger, cluster: Cluster) -> Plan:
    model = recipe.model
    length = recipe.data.seq_len
    per_sequence = cost.sequence_cost(model, length)
    end = Timeline(recipe.train, per_sequence, origin).after(settled(recipe.train.steps))
    estimate = _estimate(recipe, origin, cluster)
    data_ranks = cluster.ranks // recipe.parallel.ranks_per_model
    layout = estimate.layout
    micro_batches = recipe.train.batch_size // settled(recipe.train.micro_batch_size)
    passes = -(-micro_batches // data_ranks)
    inside, between, _ = zip(*traffic(recipe, layout, cluster.ranks, cluster.gpus_per_node, passes))
    return Plan(
        parameters=cost.parameters(model),
        non_embedding_parameters=cost.non_embedding_parameters(model),
        active_parameters=cost.active_parameters(model),
        flops_per_token=(per_sequence.flops + length // 2) // length,
        seq_len=length,
        steps=end.step,
        tokens=end.tokens,
        flops=end.flops,
        ranks=cluster.ranks,
        shard=layout.shard,
        precision=recipe.train.precision,
        micro_batch_size=settled(recipe.train.micro_batch_size),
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
            "tokens": _token_bytes(recipe, end.tokens - origin.tokens),
        },
        recommended=_recommend(recipe, origin, cluster, estimate),
    )


def _estimate(recipe: Recipe, origin: Ledger, cluster: Cluster) -> _Estimate:
    layout = choose_layout(recipe, cluster.ranks, cluster.gpus_per_node, gpu_figures(cluster.gpu)[1])
    memory = memory_per_rank(recipe.model_copy(update={"parallel": layout}), cluster.ranks, layout.shard)
    hours = dict[str, float]()
    start = origin.step
    last = settled(recipe.train.steps)
    for batch_size, until in [*(recipe.train.batch_ramp or ()), (recipe.train.batch_size, last)]:
        steps, start = max(0, min(until, last) - start), max(start, until)
        for cause, seconds in _step_seconds(recipe, layout, cluster, batch_size).items():
            hours[cause] = hours.get(cause, 0) + steps * seconds / 3600
    return _Estimate(layout, memory, hours)


def _step_seconds(recipe: Recipe, layout: ParallelSection, cluster: Cluster, batch_size: int) -> dict[str, float]:
    model = recipe.model
    length = recipe.data.seq_len
    size = settled(recipe.train.micro_batch_size)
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


def _checkpoint_bytes(recipe: Recipe, origin: Ledger) -> int:
    """At the most: the first, the permanent ones, the recent ones, the anchors, and one that is being written."""
    policy = recipe.checkpoint
    last = settled(recipe.train.steps)
    alone = memory_per_rank(recipe.model_copy(update={"parallel": ParallelSection()}), 1, "none")
    whole = alone.weights + alone.optimizer
    permanent = _times_due(policy.permanent, origin.step, last)
    anchors = min(ANCHORS_KEPT, _times_due(recipe.guard.anchor_every, origin.step, last)) if recipe.guard.enabled else 0
    recent = min(policy.keep + anchors + 1, 1 + anchors + _times_due(policy.every, origin.step, last))
    if policy.every_minutes:
        recent = policy.keep + anchors + 1
    first = whole if origin.step else alone.weights
    lasting = alone.weights * (2 if recipe.train.ema_decay else 1)
    return first + recent * whole + permanent * (lasting if policy.permanent_weights_only else whole)


def _times_due(cadence: int | list[tuple[int, int]], start: int, last: int) -> int:
    stages = [*cadence[:-1], (cadence[-1][0], last)] if isinstance(cadence, list) else [(cadence, last)]
    count = 0
    for every, until in stages:
        stop = max(start, min(until, last))
        count = count + (stop // every - start // every if every else 0)
        start = stop
    return count


def _token_bytes(recipe: Recipe, tokens: int) -> int:
    """If the data is just enough for one epoch."""
    return tokens * (2 if recipe.model.vocab_size <= 2**16 else 4)


def _recommend(recipe: Recipe, origin: Ledger, cluster: Cluster, present: _Estimate) -> list[str] | None:
    """The fastest that fits, among the layouts that keep the promise if any of them fits."""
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
    """Whether the weights are divided, and among how many ranks a sequence is: more only if nothing else fits."""
    max_context = math.gcd(recipe.model.heads, recipe.data.seq_len) if recipe.runtime.arithmetic == "native" else 1
    more = [ways for ways in range(recipe.parallel.context + 1, max_context + 1) if max_context % ways == 0]
    for context in (recipe.parallel.context, *more):
        yield from ((False, context), (True, context))


def _candidates(recipe: Recipe, cluster: Cluster, divided: bool, context: int) -> Iterator[Recipe]:
    """The simpler and the nearer to the recipe come first."""
    size = settled(recipe.train.micro_batch_size)
    common = math.gcd(*recipe.train.batch_sizes)
    sizes = [each for each in range(size, 0, -1) if common % each == 0]
    powers = [2**n for n in range(5)] if divided else [1]
    for pipeline, tensor in product(powers, powers):
        ways = {"tensor": tensor, "pipeline": pipeline, "context": context}
        if (
            (divided and tensor * pipeline == 1)
            or tensor > cluster.gpus_per_node
            or cluster.ranks % (tensor * pipeline * context * recipe.parallel.expert)
        ):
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
