"""What a run would cost, with nothing allocated."""

from dataclasses import asdict, dataclass

from ostro.config.recipe import Recipe, settled
from ostro.config.timeline import Ledger, Timeline
from ostro.errors import InputError
from ostro.model import cost
from ostro.parallel.division import stages_of
from ostro.parallel.memory import least_sharding, memory_per_rank
from ostro.runtime.utilisation import gpu_figures


@dataclass(frozen=True)
class Plan:
    parameters: int
    non_embedding_parameters: int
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
    utilisation: float  # of the GPU's dense bf16 peak, by these FLOPs
    hours: float
    tensor: int
    stages: list[int]  # the layers in each


def plan_run(recipe: Recipe, origin: Ledger, ranks: int, gpu: str, utilisation: float) -> Plan:
    if not 0 < utilisation <= 1:
        raise InputError(f"The utilisation is a share of the peak, such as 0.4, not {utilisation}.")
    (peak, capacity), model, length = gpu_figures(gpu), recipe.model, recipe.data.seq_len
    per_sequence = cost.sequence_cost(model, length)
    end = Timeline(recipe.train, per_sequence, origin).after(settled(recipe.train.steps))
    shard = least_sharding(recipe, ranks, capacity) if recipe.parallel.shard == "auto" else recipe.parallel.shard
    memory = memory_per_rank(recipe, ranks, shard)
    return Plan(
        parameters=cost.parameters(model),
        non_embedding_parameters=cost.non_embedding_parameters(model),
        flops_per_token=(per_sequence.flops + length // 2) // length,
        seq_len=length,
        steps=end.step,
        tokens=end.tokens,
        flops=end.flops,
        ranks=ranks,
        shard=shard,
        precision=recipe.train.precision,
        micro_batch_size=settled(recipe.train.micro_batch_size),
        memory_per_rank=asdict(memory) | {"total": memory.total},
        gpu=gpu.lower(),
        gpu_memory=capacity,
        utilisation=utilisation,
        hours=(end.flops - origin.flops) / (ranks * peak * utilisation) / 3600,
        tensor=recipe.parallel.tensor,
        stages=[len(layers) for layers in stages_of(model, length, recipe.parallel.pipeline)],
    )
