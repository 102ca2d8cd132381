"""What a cross-check costs, and that a healthy run raises no alarm.

`cost` times checked and plain steps in turn, with one micro-batch on each rank, which is the worst case.
`alarms` checks every step of a healthy run.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import PLAIN, show
from ostro import api
from ostro.config.recipe import GuardSection
from ostro.runs.folder import RunFolder

QUIET = {"eval.every": 0, "eval.max_tokens": 256, "eval.sample_tokens": 0, "probes.every": 0, "runtime.threads": 1}
QUIET |= {"trackers.tensorboard": False, "trackers.report": False}
SMALL = {"tokenizer.train": {"vocab_size": 300, "max_characters": 100_000}, "model.layers": 1, "model.width": 32}
SMALL |= {"model.heads": 2, "model.dropout": 0.1, "data.seq_len": 32}


def cost(folder: Path, steps: int, ranks: int) -> None:
    rows: list[list[object]] = [["shard", "plain step, ms", "checked step, ms", "cost at the default"]]
    for shard in ("none", "full"):
        settings = {"train.batch_size": 4 * ranks, "train.micro_batch_size": 4, "guard.crosscheck_every": 2}
        overrides = QUIET | PLAIN | settings | {"train.steps": steps, "tokenizer.train": SMALL["tokenizer.train"]}
        overrides |= {"parallel.shard": shard, "run_dir": str(folder / shard)}
        run = RunFolder(api.train("llama-tiny", overrides, nproc=ranks).run_dir)
        seconds = [4 * ranks * run.recipe.data.seq_len / line["tokens_per_second"] for line in run.metrics]
        plain, checked = median(seconds[2::2]), median(seconds[3::2])
        share = (checked - plain) / plain / GuardSection().crosscheck_every
        rows.append([shard, f"{1000 * plain:.1f}", f"{1000 * checked:.1f}", f"{share:.2%}"])
    show(*rows)


def alarms(folder: Path, steps: int, ranks: int) -> None:
    settings = {"train.batch_size": 2 * ranks, "train.micro_batch_size": 2, "guard.crosscheck_every": 1}
    overrides = QUIET | SMALL | settings | {"train.steps": steps, "run_dir": str(folder / "run")}
    result = api.train("llama-tiny", overrides, nproc=ranks)  # an alarm would raise
    print(f"{result.step:,} steps on {ranks} ranks, each cross-checked: no alarm.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "alarms"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    measure, usual = {"cost": (cost, 40), "alarms": (alarms, 5000)}[options.what]
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), options.steps or usual, options.ranks)
