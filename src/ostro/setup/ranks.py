"""How many ranks a run gets, and whether those that it has been given will do."""

import logging
import math
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ostro.config.recipe import R, Recipe, ResolvedRecipe
from ostro.errors import LESS_MEMORY, InputError, Unavailable
from ostro.model import cost
from ostro.parallel.estimate import memory_per_rank
from ostro.runtime import machine

if TYPE_CHECKING:
    from ostro.runtime.world import World

log = logging.getLogger("ostro")
MAX_RANKS_PER_GPU = 4
SHARING_TIMEOUT = 10  # seconds for a network file system to show a new file


def processes_for(recipe: ResolvedRecipe, nproc: int | None) -> int:
    """Return the number of processes to launch: `nproc`, or else enough to fill the cores or the GPUs."""
    on_gpu = recipe.runtime.device == "cuda"
    least = min_ranks(recipe)
    room = machine.gpus() if on_gpu else machine.cores() // recipe.runtime.threads
    if on_gpu and not room:
        raise InputError("This run needs a GPU, and torch sees none here.")
    useful = room if on_gpu else min(room, micro_batches(recipe) * recipe.parallel.ranks_per_model)
    return nproc or max(1, useful // least) * least


def micro_batches(recipe: ResolvedRecipe) -> int:
    return recipe.train.batch_size // recipe.train.micro_batch_size


def min_ranks(recipe: Recipe) -> int:
    return math.lcm(recipe.parallel.replicas, recipe.parallel.expert) * recipe.parallel.ranks_per_model


def fitted(recipe: R, ranks: int) -> R:
    """Lower the degrees that change no bit, so that a run's steps can be taken again on so many ranks."""
    settings, room = recipe.parallel, max(1, ranks // recipe.parallel.ranks_per_model)
    keys = ("expert", "replicas") if settings.reduce == "exact" else ("expert",)
    lowered = settings.model_copy(update={key: math.gcd(getattr(settings, key), room) for key in keys})
    return recipe.model_copy(update={"parallel": lowered})


def check_ranks(recipe: Recipe, ranks: int) -> None:
    if ranks < 1:
        raise InputError(f"The number of processes must be at least 1, not {ranks}.")
    if ranks % (least := min_ranks(recipe)):
        keys = "replicas", "expert", "context", "tensor", "pipeline"
        factors = {key: getattr(recipe.parallel, key) for key in keys}
        product = " x ".join(f"parallel.{key} ({ways})" for key, ways in factors.items() if ways > 1)
        nearest = sorted({max(1, ranks // least) * least, (ranks // least + 1) * least})
        raise InputError(f"{product} must divide the {ranks} process(es). Use {' or '.join(map(str, nearest))}.")


def check_gpus(recipe: Recipe, local_ranks: int) -> None:
    """Refuse too few GPUs. Processes that share one talk over gloo, which cannot carry model parallelism."""
    if recipe.runtime.device == "cuda" and local_ranks > (gpus := machine.gpus()):
        if recipe.parallel.ranks_per_model > 1 or local_ranks > MAX_RANKS_PER_GPU * gpus:
            raise InputError(f"This run needs a GPU for each of {local_ranks} processes, and there are {gpus}.")
        log.warning("%d processes share %d GPU(s), over gloo. That is slower than one process each.", local_ranks, gpus)


def check_machines(recipe: Recipe, machines: Sequence[tuple[str, int, int]]) -> None:
    """Name a machine that lacks GPUs, from each rank's host, its GPUs and its processes. Another node may have them."""
    most = max((gpus for _, gpus, _ in machines), default=0)
    for host, gpus, processes in machines if recipe.runtime.device != "cpu" else ():
        is_needed = recipe.runtime.device == "cuda" and recipe.runtime.arithmetic != "portable"
        if gpus < min(processes, max(most, is_needed)):
            raise Unavailable(f"{host} has {gpus} GPU(s) for its {processes} processes. Mend it, or use another node.")


def check_memory(recipe: ResolvedRecipe, ranks: int, local_ranks: int, warns: bool = False) -> None:
    """Refuse a CPU run too large for the host, which would kill it silently. A GPU raises an error of its own."""
    if recipe.runtime.device != "cpu":
        return
    shard = "full" if recipe.parallel.shard == "auto" else recipe.parallel.shard
    each = memory_per_rank(recipe, ranks, shard)
    there = machine.memory("cpu")
    state, total = local_ranks * (each.weights + each.gradients + each.optimizer), local_ranks * each.total
    if state > there:
        raise InputError(
            f"The weights, gradients and moments of {cost.parameters(recipe.model):,} parameters need {state >> 30:,} "
            f"GiB here, and the machine has {there >> 30}. Choose a smaller model, or shard it over more machines."
        )
    if total > there and warns:
        log.warning(f"This may need {total >> 30} GiB, and the machine has {there >> 30}. {LESS_MEMORY}")


def check_shared(folder: Path, world: "World") -> None:
    token = folder / world.broadcast_json(f".shared-{uuid.uuid4().hex}")
    if world.is_main:
        token.touch()
    world.barrier()
    deadline = time.monotonic() + SHARING_TIMEOUT
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(world.gather(token.exists())) if not sees]
    if world.is_main:
        token.unlink()
    if blind:
        raise InputError(
            f"Rank(s) {', '.join(map(str, blind[:8]))} cannot see what rank 0 writes in {folder}. "
            "Set run_dir to a folder that all the machines share."
        )


def judge_ranks(recipe: ResolvedRecipe, ranks: int, local_ranks: int) -> None:
    check_gpus(recipe, local_ranks)
    per_model = recipe.parallel.ranks_per_model
    if ranks > per_model * (count := micro_batches(recipe)):
        log.warning(
            "There are %d ranks but only %d micro-batch(es) in a step, so %d will idle. Use fewer processes, "
            "or a smaller train.micro_batch_size in a new run.",
            *(ranks, count, ranks - per_model * count),
        )
