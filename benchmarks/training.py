"""Tokens/s and peak memory of `ostro train` on 2 CPU cores, against transformers' Trainer and litgpt.

The first round tries every trainer in each of its settings, and later rounds repeat those that may be its fastest.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.common import matrix_product_peak, run_function, run_ostro, show
from ostro.config.architecture import Architecture, override, settle
from ostro.config.presets import PRESETS
from ostro.config.yaml_text import dump_yaml
from ostro.model import cost
from ostro.runs.folder import RunFolder
from ostro.runtime.matmul import fastest_matmuls, onednn_is_faster

CORES = 2
DEFAULT = ("Ostro", "default settings")
BY_HAND = "Ostro, set by hand"
CLOSE = 0.9  # of a trainer's fastest setting; one round is too noisy to tell closer ones apart


class Workload(NamedTuple):
    model: Architecture
    batch_size: int
    seq_len: int
    steps: int  # the first is not counted


WORKLOADS = {
    "mini": Workload(
        settle(override(PRESETS["gpt2-small"], {"layers": 4, "width": 256, "heads": 4, "context": 256})), 8, 256, 6
    ),
    "gpt2-small": Workload(settle(PRESETS["gpt2-small"]), 2, 1024, 3),
    "smollm2": Workload(settle(PRESETS["smollm2-135m"]), 2, 1024, 3),
}


class Sample(NamedTuple):
    speed: float
    memory: float


def ostro(work: Workload, processes: int | None = None, compiled: bool = False) -> Sample:
    """The whole command, with its fingerprints, guard and checkpoints. Memory is the largest process's, for each.

    Without `processes`, they and the threads and the micro-batch are left to Ostro.
    """
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "run_dir": f"{folder}/run",
            "tokenizer": {"train": {"vocab_size": 4096}},
            "model": work.model.plain(),
            "data": {"train": "builtin:python-stdlib", "seq_len": work.seq_len},
            "train": {"steps": work.steps, "batch_size": work.batch_size},
            "eval": {"max_tokens": work.seq_len, "sample_tokens": 0},
            "runtime": {"device": "cpu", "compile": compiled},
        }
        Path(folder, "recipe.yaml").write_text(dump_yaml(recipe))
        run_ostro("prepare", folder)
        chosen = []
        if processes:
            chosen = [f"train.micro_batch_size={work.batch_size // processes}", f"runtime.threads={CORES // processes}"]
        outcome = run_ostro("train", folder, *chosen)
        run = RunFolder(f"{folder}/run")
        speeds = [line["tokens_per_second"] for line in run.metrics]
        return Sample(median(speeds[1:]), next(iter(run.events))["processes"] * outcome.peak_mb)


def peer(python: str, function: str, work: Workload, compiled: bool) -> Sample:
    shape = work.model.plain() | {"batch_size": work.batch_size, "seq_len": work.seq_len, "threads": CORES}
    shape["onednn"] = onednn_is_faster()
    outcome = run_function(f"benchmarks.peers:{function}", shape, work.steps, compiled, python=python)
    return Sample(work.batch_size * work.seq_len / median(outcome.result[1:]), outcome.peak_mb)


def contenders(work: Workload, python: str) -> dict[tuple[str, str], Callable[[], Sample]]:
    found: dict[tuple[str, str], Callable[[], Sample]] = {
        DEFAULT: partial(ostro, work),
        (BY_HAND, "compiled"): partial(ostro, work, 1, compiled=True),
        (BY_HAND, f"{CORES} processes"): partial(ostro, work, CORES),
    }
    for name, function in (("transformers", "transformers_trainer"), ("litgpt", "litgpt_pretrain")):
        for setting in ("eager", "compiled"):
            found[name, setting] = partial(peer, python, function, work, setting == "compiled")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that has the peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--by-hand", action="store_true", help="also Ostro in settings other than its own choice")
    options = parser.parse_args()
    work = WORKLOADS[options.workload]
    peaks = []
    running = contenders(work, options.peers)
    if not options.by_hand:
        running = {key: measure for key, measure in running.items() if key[0] != BY_HAND}
    samples: dict[tuple[str, str], list[Sample]] = {key: [] for key in running}
    for _ in range(options.rounds):
        with fastest_matmuls():
            peaks.append(matrix_product_peak("cpu", CORES))
        for key, measure in running.items():
            samples[key].append(measure())
            print(*key, samples[key][-1], file=sys.stderr, flush=True)
        speeds = {key: median(sample.speed for sample in samples[key]) for key in running}
        fastest = {key[0]: key for key in sorted(speeds, key=speeds.__getitem__)}
        running = {key: running[key] for key in running if speeds[key] >= CLOSE * speeds[fastest[key[0]]]}

    peak = median(peaks)
    ours = samples[DEFAULT]
    rows = list[list[Any]]()
    flops = cost.sequence_cost(work.model, work.seq_len).flops / work.seq_len
    for key, found in samples.items():
        speed, memory = (median(column) for column in zip(*found))
        ratio = median(mine.speed / theirs.speed for mine, theirs in zip(ours, found))  # within each round
        rows.append([", ".join(key), len(found), round(speed), f"{speed * flops / peak:.0%}", round(memory), ratio])
    show(
        [options.workload, "rounds", "tokens/s", f"of {peak / 1e9:.0f} GFLOP/s", "peak MB", "default's speed, x"], *rows
    )


if __name__ == "__main__":
    main()
