"""muP against the standard parameterisation: do activations keep their size, and does the best rate stay put?

Finished runs in the folder are used again, so a sweep can be made in parts.
"""

import argparse
import math
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.common import show
from ostro import api
from ostro.runs.folder import RunFolder

BASE_WIDTH, HEAD_SIZE = 64, 32
KINDS = {"muP": BASE_WIDTH, "control": None}
RECIPE = {
    "extends": "modern",
    "size": 2,
    "tokenizer": {"train": {"vocab_size": 257}},  # bytes, of which even so short a run learns more than the frequencies
    "data": {"seq_len": 32},
    "train": {"steps": 120, "batch_size": 16, "micro_batch_size": 16},
    "optim": {"warmup_steps": 24},
    "eval": {"every": 0, "max_tokens": 8192, "sample_tokens": 0},
    "probes": {"every": 0},
    "guard": {"enabled": False, "crosscheck_every": 0},
    "trackers": {"tensorboard": False, "report": False},
    "runtime": {"device": "cpu", "threads": 1, "compile": False},
}
COORDINATES = {"train.steps": 10, "optim.schedule": "constant", "optim.warmup_steps": 0, "probes.every": 10}
COORDINATES |= {"eval.max_tokens": 64, "probes.parameters": {}, "probes.gradients": {}}
WATCHED = ["blocks.0.attention", "blocks.0.mlp", "blocks.1.attention", "blocks.1.mlp", "blocks.1"]


def train(options: argparse.Namespace, kind: str, width: int, lr: float, changes: dict[str, Any]) -> RunFolder:
    folder = options.folder / f"{options.check}-{options.optimizer}-{kind}-{width}-{lr:g}-{changes.get('seed', 0)}"
    settings = {"run_dir": str(folder), "data.train": options.train, "data.validation": options.validation}
    settings |= {"model.width": width, "model.heads": width // HEAD_SIZE, "model.base_width": KINDS[kind]}
    settings |= {"optim.name": options.optimizer, "optim.lr": lr, "model.layers": options.layers}
    if not (RunFolder(folder).exists() and RunFolder(folder).status() == "finish"):
        api.train(RECIPE, settings | changes, nproc=1)
    return RunFolder(folder)


def coordinates(options: argparse.Namespace) -> None:
    """The root mean square of some outputs in step 10, and of the logits after it."""
    import torch

    widths = options.widths or [64, 128, 256, 512]
    probes = {name: ["moments"] for name in WATCHED}
    for kind in KINDS:
        sizes: dict[str, list[float]] = {name: [] for name in [*WATCHED, "logits"]}
        for width in widths:
            run = train(options, kind, width, 2.0**-7, COORDINATES | {"probes.activations": probes})
            for name, statistics in list(run.probes)[-1]["activation"].items():
                sizes[name].append(statistics["moments"]["rms"])
            batches = run.batches()
            with torch.no_grad():
                logits = api.load(run.path).model(torch.from_numpy(batches.read(batches.sequences(11)).inputs))
            sizes["logits"].append(float(logits.square().mean().sqrt()))
        rows = [[name, *found, max(found) / min(found)] for name, found in sizes.items()]
        show([f"{options.optimizer}, {kind}", *map(str, widths), "largest / smallest"], *rows)


def transfer(options: argparse.Namespace) -> None:
    """The last validation loss, as the mean over seeds, for each width and rate."""

    def loss(kind: str, width: int, power: int) -> float:
        runs = (train(options, kind, width, 2.0**power, {"seed": seed}) for seed in range(options.seeds))
        return mean(list(run.evals)[-1]["loss"] or math.inf for run in runs)

    rows = []
    for kind, width in product(options.kinds, options.widths or [64, 128, 256, 512]):
        losses = {power: loss(kind, width, power) for power in options.powers}
        best = min(losses, key=losses.__getitem__)
        rows.append([kind, width, *(f"{each:.3f}" for each in losses.values()), f"2^{best}"])
    show([options.optimizer, "width", *(f"2^{power}" for power in options.powers), "best"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["coordinates", "transfer"])
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("--folder", type=Path, default=Path("runs/mup"))
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--widths", nargs="+", type=int)
    parser.add_argument("--powers", nargs="+", type=int, default=range(-8, -5), help="the rates, as powers of 2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    {"coordinates": coordinates, "transfer": transfer}[options.check](options)


if __name__ == "__main__":
    main()
