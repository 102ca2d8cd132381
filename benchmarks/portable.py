"""The time of a whole training step under the portable arithmetic, over that of a native one, on 2 CPU cores.

The two take turns in one process, so that both meet the same machine.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import show
from benchmarks.training import CORES, WORKLOADS, Workload
from ostro import api
from ostro.model.weights import initial_weights
from ostro.runs.folder import RunFolder
from ostro.runtime.world import World
from ostro.train.process import open_trainer

ARITHMETICS = "native", "portable"


def begun(work: Workload, arithmetic: str, folder: Path) -> RunFolder:
    recipe = {
        "run_dir": str(folder / arithmetic),
        "tokenizer": {"train": {"vocab_size": 4096}},
        "model": work.model.plain(),
        "data": {"train": "builtin:python-stdlib", "seq_len": work.seq_len},
        "train": {"steps": 100, "batch_size": work.batch_size, "micro_batch_size": work.batch_size},
        "runtime": {"device": "cpu", "threads": CORES, "compile": False, "arithmetic": arithmetic},
    }
    api.train(recipe, nproc=1, stop_at=0)
    return RunFolder(folder / arithmetic)


def step_seconds(run: RunFolder, steps: int) -> float:
    """The median of some steps after the first, which allocates."""
    with open_trainer(run.recipe, run.batches(), World()) as trainer:
        trainer.begin(initial_weights(run.recipe.model.architecture, 0))
        times = []
        for _ in range(1 + steps):
            began = time.perf_counter()
            trainer.step()
            times.append(time.perf_counter() - began)
    return median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = [begun(WORKLOADS[options.workload], arithmetic, Path(folder)) for arithmetic in ARITHMETICS]
        rounds = [[step_seconds(run, options.steps) for run in runs] for _ in range(options.rounds)]
    ratio = median(portable / native for native, portable in rounds)
    show(["", "native, s", "portable, s", "ratio"], [options.workload, *map(median, zip(*rounds)), ratio])


if __name__ == "__main__":
    main()
