"""Tokens/s of whole training steps on one GPU, and what torch's deterministic kernels cost."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch

from benchmarks.common import matrix_product_peak, show
from ostro.config.loader import load_recipe
from ostro.model import cost
from ostro.model.weights import initial_weights
from ostro.runs.folder import RunFolder
from ostro.runtime.world import World
from ostro.setup.opening import opened
from ostro.train.trainer import Trainer, open_trainer


def _workload(preset: str, vocabulary: int, length: int, batch: int, micro_batch: int, **model: Any) -> dict[str, Any]:
    return {
        "model": {"preset": preset, "vocab_size": vocabulary} | model,
        "data.seq_len": length,
        "train": {"batch_size": batch, "micro_batch_size": micro_batch},
    }


WORKLOADS = {
    "gpt2-small": _workload("gpt2-small", 50257, 1024, 512, 64),
    "llama-1b": _workload("llama-3.2-1b", 128256, 4096, 32, 4),
    "gemma-2-2b": _workload("gemma-2-2b", 256000, 8192, 8, 1, layers=8),
}
# The text is there on every machine. Its few ids make the embedding's backward pass no easier.
RECIPE = {"tokenizer": {"train": {"vocab_size": 4096}}, "data": {"train": "builtin:python-stdlib"}}


@contextmanager
def trainer_for(overrides: dict[str, Any]) -> Iterator[Trainer]:
    """As `ostro train` makes it, but with no checkpoints to wait for."""
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(folder)
        recipe = load_recipe(RECIPE, overrides | {"run_dir": folder, "runtime.device": "cuda"})
        with run.claimed(), opened(run, recipe), open_trainer(run.recipe, run.batches(), World()) as trainer:
            trainer.begin(initial_weights(run.recipe.model.architecture, 0))
            yield trainer


def measure(name: str, rounds: int) -> list[Any]:
    speeds: dict[bool, list[float]] = {True: [], False: []}
    with trainer_for(WORKLOADS[name]) as trainer:
        torch.cuda.reset_peak_memory_stats()
        for _ in range(1 + rounds):  # the first compiles
            for deterministic, found in speeds.items():
                torch.use_deterministic_algorithms(deterministic)
                record = trainer.step()
                assert not record.skipped
                found.append(record.tokens_per_second)
        length = trainer.recipe.data.seq_len
        flops = cost.sequence_cost(trainer.recipe.model, length).flops / length
    speed, free = median(speeds[True][1:]), median(speeds[False][1:])
    memory = torch.cuda.max_memory_allocated() / 2**30
    return [name, round(speed), round(speed * flops / 1e12), round(memory), round(free), f"{free / speed - 1:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2-small", "llama-1b"], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    peak = matrix_product_peak("cuda") / 1e12
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a matrix product runs at {peak:.0f} TFLOP/s")
    for name in options.workloads:
        header = ["bf16", "tokens/s", "TFLOP/s", "peak GiB", "without determinism", "its cost"]
        show(header, measure(name, options.rounds))


if __name__ == "__main__":
    main()
