"""Step time and memory on 2 ranks, for shard x activation checkpointing x accumulation, and what the ordered
sum costs against the stock collectives. The two take steps in turn, so that they meet the same noise."""

import argparse
import resource
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common import show
from ostro import api
from ostro.model.weights import initial_weights
from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import repeatable
from ostro.runtime.launch import launch
from ostro.runtime.world import World
from ostro.train.trainer import Trainer

RANKS = 2


def measure(world: World, folder: str, settings: dict[str, Any], steps: int, against_native: bool) -> dict[str, Any]:
    run = RunFolder(folder)

    def trainer_for(reduce: str) -> Trainer:
        run.recipe = run.recipe.with_values(settings | {"parallel.reduce": reduce})
        trainer = Trainer(run.recipe, run.batches(), world)
        trainer.begin(initial_weights(run.recipe.model.architecture, 0))
        trainer.step()
        return trainer

    def timed(trainer: Trainer) -> float:
        began = time.perf_counter()
        trainer.step()
        return time.perf_counter() - began

    with repeatable(world.device("cpu"), 1):
        trainers = [trainer_for("ordered")]
        times = [[timed(trainers[0])]]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        if against_native:
            trainers.append(trainer_for("native"))
            orders = [1 if turn % 2 else -1 for turn in range(steps)]  # each goes first as often as the other
            times = [[timed(trainer) for trainer in trainers[::order]][::order] for order in orders]
    state = [shard.weight for shard in trainers[0].layout.shards]
    state += [tensor for slot in trainers[0].optimizer.state.values() for tensor in slot]
    return {"times": times, "peak": peak, "state": sum(tensor.nbytes for tensor in state) / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batch", type=int, default=8, help="sequences of 256 tokens")
    size, rows = parser.parse_args().micro_batch, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(Path(scratch, "run"))
        api.train("llama-tiny", {"run_dir": folder, "train.micro_batch_size": size}, nproc=1, stop_at=0)
        for shard, recomputed, rounds in product(("none", "optimizer", "full"), ("none", "all"), (1, 8)):
            settings = {"parallel.shard": shard, "parallel.activation_checkpointing": recomputed}
            order: dict[str, Any] = {
                "folder": folder,
                "settings": settings | {"train.batch_size": RANKS * size * rounds},
            }
            order |= {"steps": 10 if rounds == 1 else 6, "against_native": recomputed == "none"}
            found = launch("benchmarks.sharding:measure", order, RANKS)
            ratio = median(ordered / native for ordered, native in found["times"]) if recomputed == "none" else "-"
            seconds = median(each[0] for each in found["times"])
            rows.append([shard, recomputed, rounds, seconds, ratio, round(found["peak"]), found["state"]])
    show(["shard", "recomputed", "accumulation", "s/step", "ordered/native", "peak MB", "weights+Adam MB"], *rows)


if __name__ == "__main__":
    main()
