"""Step time and memory on 2 ranks, for shard x activation checkpointing."""

import resource
import tempfile
from itertools import product
from statistics import median
from typing import Any

from benchmarks.common import show
from benchmarks.reducers import MICRO_BATCH, timed, trainer_for
from ostro import api
from ostro.runtime.determinism import repeatable
from ostro.runtime.launch import launch
from ostro.runtime.world import World


def measure(world: World, folder: str, parallel: dict[str, Any]) -> list[float]:
    with repeatable(world.device("cpu"), 1):
        trainer = trainer_for(world, folder, parallel, 1, MICRO_BATCH)
        seconds = median(timed(trainer) for _ in range(5))
    state = [shard.weight for shard in trainer.layout.shards]
    state += [tensor for tensors in trainer.optimizer.state.values() for tensor in tensors]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return [seconds, round(peak), sum(tensor.nbytes for tensor in state) / 2**20]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        api.train("llama-tiny", {"run_dir": f"{scratch}/run"}, nproc=1, stop_at=0)
        for shard, recomputed in product(("none", "optimizer", "full"), ("none", "all")):
            parallel = {"shard": shard, "activation_checkpointing": recomputed, "reduce": "ordered"}
            found = launch("benchmarks.sharding:measure", {"folder": f"{scratch}/run", "parallel": parallel}, 2)
            rows.append([shard, recomputed, *found])
    show(["shard", "recomputed", "s/step", "peak MB", "weights+Adam MB"], *rows)


if __name__ == "__main__":
    main()
