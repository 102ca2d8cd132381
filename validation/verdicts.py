"""Sets of ten provoked failures, of five causes: does `replay` name each cause, and the step at which it began?

The step that is replayed is the one at which the guard gave up, or else the first that it skipped from a given step
on, or else the one with the highest loss from there on.
"""

import base64
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from benchmarks.common import show
from ostro import api
from ostro.runs.folder import RunFolder
from ostro.train.guard import Diverged
from ostro.train.trainer import Trainer

STDLIB = "builtin:python-stdlib"
RECIPE = {
    "extends": "llama-tiny",
    "tokenizer": {"train": {"vocab_size": 512}},
    "model": {"layers": 2, "width": 32, "heads": 2, "context": 32},
    "data": {"seq_len": 32},
    "train": {"steps": 200, "batch_size": 16, "micro_batch_size": 16},
    "optim": {"lr": 0.01, "warmup_steps": 20, "schedule": "constant"},
    "guard": {"max_rollbacks": 0, "crosscheck_every": 0},  # or the hardware's faults would be caught in the run
    "checkpoint": {"every": 25, "keep": 10},
    "probes": {"every": 50},
    "eval": {"every": 0, "max_tokens": 1024, "sample_tokens": 0},
    "trackers": {"report": False, "tensorboard": False},
    "runtime": {"threads": 1},
}
FP16 = {"tokenizer": None, "train.precision": "fp16"}


class Failure(NamedTuple):
    name: str
    cause: str
    from_step: int  # at which the fault is planted; for one that is there all along, at which the search begins
    settings: dict[str, Any]
    fault: Callable[[Trainer], None] | None = None  # strikes just before that step


def write_texts(path: Path, texts: list[str]) -> str:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def for_a_while(path: Path, texts: list[str], first: int, last: int) -> dict[str, Any]:
    """The settings of a run that has only these texts in some of its 100 steps."""
    sources = [STDLIB, write_texts(path, texts)]
    weights = [[[on, first - 1], [1 - on, last], [on, 100]] for on in (1, 0)]
    return {"data.train": [{"path": a, "weight": b} for a, b in zip(sources, weights)], "train.steps": 100}


def rescaled(parent: str, folder: Path, larger: str, smaller: str) -> str:
    """The same function, with one matrix of the last layer 65,536 times as large and another as much smaller."""
    api.export(parent, folder, verify=False)
    weights = load_file(folder / "model.safetensors")
    weights[f"model.layers.1.{larger}_proj.weight"] *= 2.0**16
    weights[f"model.layers.1.{smaller}_proj.weight"] /= 2.0**16
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def flip_an_exponent_bit_of_a_moment(trainer: Trainer) -> None:
    place = next(index for index, shard in enumerate(trainer.layout.shards) if shard.name == "norm.weight")
    trainer.optimizer.state["first_moment"][place].view(torch.int32)[5] ^= 1 << 30


def zero_a_stretch_of_weights(trainer: Trainer) -> None:
    embedding = trainer.layout.shards[0].weight
    embedding[: len(embedding) // 2] = 0
    trainer.layout.sync_compute_weights()


def lose_the_second_moments(trainer: Trainer) -> None:
    for moment in trainer.optimizer.state["second_moment"]:
        moment.zero_()


def write_a_nan(trainer: Trainer) -> None:
    trainer.layout.shards[7].weight.view(-1)[3] = torch.nan
    trainer.layout.sync_compute_weights()


def flip_the_last_norms_signs(trainer: Trainer) -> None:
    next(shard for shard in trainer.layout.shards if shard.name == "norm.weight").weight[:16].neg_()
    trainer.layout.sync_compute_weights()


def swap_two_pages(trainer: Trainer) -> None:
    pages = trainer.layout.shards[0].weight.view(-1, 1024)
    pages[[0, 8]] = pages[[8, 0]]
    trainer.layout.sync_compute_weights()


def first_set(folder: Path) -> Iterator[Failure]:
    draw = random.Random(1)
    parent = str(folder / "parent")
    api.train(RECIPE, {"run_dir": parent}, nproc=1)
    blobs = write_texts(folder / "blobs.jsonl", [base64.b64encode(draw.randbytes(300)).decode() for _ in range(200)])
    greek = ["".join(draw.choices("αβγδεζηθικλμνξοπρστυφχψω ", k=300)) for _ in range(200)]
    words = ["".join(draw.sample("BDFGHJKQ", 4)) * 40 for _ in range(400)]

    muon = {"name": "muon", "lr": 2.0, "warmup_steps": 0, "schedule": [[1, 0.002], [100, 0.005], [200, 1]]}
    yield Failure("Muon's rate climbs", "learning rate", 101, {"optim": muon})
    fork = {"fork.from": parent, "train.steps": 240}
    yield Failure("a fork at 50 times the rate", "learning rate", 201, fork | {"optim.lr": 0.5})
    gpt2 = {"model.preset": "gpt2-small", "optim": {"lr": 8.0, "warmup_steps": 200, "clip_norm": 0}}
    yield Failure("GPT-2 warms up to 8", "learning rate", 1, gpt2)

    phases = [{"path": STDLIB, "weight": 1}, {"path": blobs, "weight": [[0, 150], [3, 165], [0, 200]]}]
    yield Failure("15 steps of mostly base64", "data", 151, {"data.train": phases})
    rare = [{"path": STDLIB, "weight": 300}, {"path": write_texts(folder / "greek.jsonl", greek), "weight": 1}]
    small = {"train": {"batch_size": 2, "micro_batch_size": 2, "steps": 300}, "optim.lr": 0.003}
    yield Failure("a rare source in Greek", "data", 100, small | {"data.train": rare})

    groups = [{"match": f"*.attention.{name}", "lr_factor": 1000} for name in "qk"]
    repeats = {"data.train": write_texts(folder / "words.jsonl", words), "train.steps": 150}
    api.train(RECIPE, repeats | {"run_dir": str(folder / "copier")}, nproc=1)
    slowly = {"optim": {"groups": groups, "warmup_from": "fork", "warmup_steps": 40}, "train.steps": 200}
    fork = {"fork.from": str(folder / "copier")}
    yield Failure("queries and keys warm up too far", "attention logits", 151, repeats | fork | slowly)

    loud = FP16 | {"model.from": rescaled(parent, folder / "loud", "self_attn.v", "self_attn.o")}
    yield Failure("values too large for fp16", "overflow", 1, loud)
    growing = {"train": {"precision": "fp16", "loss_scale": 1024, "loss_scale_growth_steps": 8, "steps": 100}}
    yield Failure("the loss scale outgrows fp16", "overflow", 1, growing)

    yield Failure("a bit flips in Adam's state", "hardware", 140, {}, flip_an_exponent_bit_of_a_moment)
    yield Failure("half of the embedding is zeroed", "hardware", 170, {}, zero_a_stretch_of_weights)


def second_set(folder: Path) -> Iterator[Failure]:
    """It forks from the runs that the first set leaves."""
    draw = random.Random(2)
    parent = str(folder / "parent")
    fork = {"fork.from": parent, "train.steps": 240}

    yield Failure("a rate of 30 with no warm-up", "learning rate", 1, {"optim": {"lr": 30, "warmup_steps": 0}})
    spike = {"lr": 1.0, "warmup_steps": 10, "schedule": [[1, 0.01], [60, 0.01], [61, 1], [63, 1], [64, 0.01]]}
    yield Failure("three steps at 100 times the rate", "learning rate", 61, {"optim": spike, "train.steps": 80})
    muon = {"name": "muon", "lr": 1.5, "warmup_from": "fork", "warmup_steps": 40}
    yield Failure("a fork warms Muon up to 1.5", "learning rate", 201, fork | {"optim": muon})

    tildes = for_a_while(folder / "rules.jsonl", ["~" * 500] * 100, 61, 80)
    yield Failure("20 steps of one character", "data", 61, tildes)
    digits = [",".join(str(draw.randrange(10**6)) for _ in range(60)) for _ in range(100)]
    in_bf16 = for_a_while(folder / "digits.jsonl", digits, 71, 78) | {"train.precision": "bf16"}
    yield Failure("8 steps of numbers, in bf16", "data", 71, in_bf16)

    copier = {"fork.from": str(folder / "copier"), "data.train": str(folder / "words.jsonl"), "train.steps": 180}
    keys = {"optim.groups": [{"match": "*.attention.k", "lr_factor": 2000}]}
    yield Failure("keys alone at 2,000 times the rate", "attention logits", 151, copier | keys)

    gated = {"model.from": rescaled(parent, folder / "gated", "mlp.up", "mlp.down"), "train.steps": 20}
    yield Failure("an MLP too large for fp16", "overflow", 1, FP16 | gated)
    steep = {"model.from": rescaled(parent, folder / "steep", "self_attn.o", "self_attn.v"), "train.steps": 5}
    yield Failure("a gradient too large for fp16", "overflow", 1, FP16 | steep)

    yield Failure("Adam's second moments are lost", "hardware", 210, fork, lose_the_second_moments)
    yield Failure("a weight turns to NaN", "hardware", 215, fork, write_a_nan)


def third_set(folder: Path) -> Iterator[Failure]:
    """It forks from the runs that the first set leaves."""
    draw = random.Random(3)
    parent = str(folder / "parent")
    fork = {"fork.from": parent, "train.steps": 230}

    yield Failure("a rate of 3e4, for 3e-4", "learning rate", 1, {"optim.lr": 3e4})
    fast = {"optim.groups": [{"match": "*.mlp", "lr_factor": 300}]}
    yield Failure("the MLPs at 300 times the rate", "learning rate", 201, fork | fast)
    cycle = {"lr": 2.0, "warmup_steps": 0, "schedule": [[1, 0.004], [50, 0.004], [90, 1]]}
    gemma = {"model.preset": "gemma-2-2b", "model.kv_heads": 1, "optim": cycle, "train.steps": 90}
    yield Failure("Gemma's rate climbs to 2", "learning rate", 51, gemma)

    hanzi = ["".join(chr(draw.randrange(0x4E00, 0x9FFF)) for _ in range(150)) for _ in range(100)]
    yield Failure("3 steps of random Chinese", "data", 81, for_a_while(folder / "hanzi.jsonl", hanzi, 81, 83))
    genes = ["".join(draw.choices("ACGT", k=400)) for _ in range(100)]
    under_muon = for_a_while(folder / "genes.jsonl", genes, 56, 85) | {"optim.name": "muon"}
    yield Failure("30 steps of DNA, under Muon", "data", 56, under_muon)

    copier = {"fork.from": str(folder / "copier"), "data.train": str(folder / "words.jsonl"), "train.steps": 175}
    groups = [{"match": f"*.attention.{name}", "lr_factor": 150, "weight_decay": 0} for name in "qk"]
    undecayed = copier | {"optim.groups": groups}
    yield Failure("queries and keys at 150 times the rate, with no decay", "attention logits", 151, undecayed)

    keys = {"model.from": rescaled(parent, folder / "keys", "self_attn.k", "self_attn.q"), "train.steps": 8}
    yield Failure("keys too large for fp16", "overflow", 1, FP16 | keys)
    scaled = {"train": {"precision": "fp16", "loss_scale": 2**28, "steps": 210}}
    yield Failure("a fork into fp16 at a scale of 2^28", "overflow", 201, {"fork.from": parent} | scaled)

    yield Failure("signs flip in the last norm", "hardware", 207, fork, flip_the_last_norms_signs)
    yield Failure("two pages of the embedding change places", "hardware", 222, fork, swap_two_pages)


@contextmanager
def striking(fault: Callable[[Trainer], None], step: int) -> Iterator[None]:
    take_step = Trainer.next_batch

    def faulty(trainer: Trainer) -> Any:
        if trainer.state.step + 1 == step:
            fault(trainer)
        return take_step(trainer)

    with patch.object(Trainer, "next_batch", faulty):
        yield


def provoke(failure: Failure, run: RunFolder) -> int:
    """Returns the step to replay."""
    with suppress(Diverged), striking(failure.fault, failure.from_step) if failure.fault else nullcontext():
        api.train(RECIPE, failure.settings | {"run_dir": str(run.path)}, nproc=1)
    lines = [line for line in run.metrics if line["step"] >= failure.from_step]
    if any(event["event"] == "failure" for event in run.events):
        return lines[-1]["step"]
    return next((line for line in lines if "skipped" in line), max(lines, key=lambda line: line["loss"] or 0))["step"]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, failure in enumerate(chain(*(each(Path(scratch)) for each in (first_set, second_set, third_set)))):
            run = RunFolder(f"{scratch}/{number}")
            step = provoke(failure, run)
            verdict = api.replay(run.path, step, nproc=1).verdict
            rows.append([*failure[:3], step, verdict.cause, str(verdict.confident), verdict.began_at])
    show(["failure", "cause", "from step", "replayed", "verdict", "confident", "began at"], *rows)


if __name__ == "__main__":
    main()
