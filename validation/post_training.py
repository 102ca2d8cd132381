"""Whether distillation, DPO and GRPO learn, on held-out data and over three seeds."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import PLAIN, show
from ostro import api

QUIET = PLAIN | {"eval.sample_tokens": 0, "trackers": {"report": False, "tensorboard": False}, "probes.every": 0}
WORDS = "apple river stone candle window garden horse paper silver cloud bread engine forest music ladder winter"


def written(path: Path, records: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(path)


def trained(recipe: Any, folder: Path, settings: dict[str, Any]) -> Any:
    return api.train(recipe, QUIET | settings | {"run_dir": str(folder)}, nproc=1)


def distill(folder: Path, seed: int) -> list[float]:
    """Give the validation loss of a small student alone, and with a teacher, on the same tokens."""
    teacher = trained("quickstart", folder.parent / "teacher", {"train.steps": 600})
    small = {"seed": seed, "model.layers": 2, "model.width": 64, "model.heads": 2, "train.steps": 300}
    objectives = None, {"name": "distill", "teacher": teacher.run_dir}
    runs = [
        trained("quickstart", folder / str(n), small | {"train.objective": each}) for n, each in enumerate(objectives)
    ]
    return [next(iter(each.validation.values())) for each in runs]


def dpo(folder: Path, seed: int) -> list[float]:
    """Give the share of held-out pairs whose chosen answer is the likelier, before and after. It is the middle word."""
    draw, model = random.Random(seed), "HuggingFaceTB/SmolLM2-135M-Instruct"
    lists = list({tuple(draw.sample(WORDS.split(), 3)): None for _ in range(260)})
    pairs = [
        {"prompt": f"Of {', '.join(each)}, I pick", "chosen": f" {each[1]}", "rejected": f" {draw.choice(each[::2])}"}
        for each in lists
    ]
    data = {"train": written(folder / "pairs.jsonl", pairs[64:]), "validation_fraction": 0, "seq_len": 16}
    settings = {
        "train.objective": "dpo",
        "train.steps": 16,
        "train.micro_batch_size": 8,
        "optim.lr": 2e-5,
        "seed": seed,
    }
    run = trained({"model": {"from": model}, "data": data}, folder / "run", settings)

    def accuracy(source: Any) -> float:
        texts = [each["prompt"] + each[side] for each in pairs[:64] for side in ("chosen", "rejected")]
        totals = [sum(each.logprobs) for each in api.score(source, texts)]
        return sum(chosen > rejected for chosen, rejected in zip(totals[::2], totals[1::2])) / 64

    return [accuracy(model), accuracy(run)]


def grpo(folder: Path, seed: int) -> list[float]:
    """Give the accuracy of sampled and greedy answers to held-out sums, after a little pretraining and after GRPO."""
    sums = [{"prompt": f"{a:02}+{b:02}=", "answer": f"{a + b:02}"} for a in range(30) for b in range(30)]
    random.Random(seed).shuffle(sums)
    text = written(folder / "text.jsonl", [{"text": each["prompt"] + each["answer"]} for each in sums[150:]])
    recipe: dict[str, Any] = {
        "seed": seed,
        "tokenizer": {"train": {"vocab_size": 257}},
        "model": {"layers": 2, "width": 64, "heads": 4},
    }
    recipe["data"] = {"train": text, "seq_len": 8, "pack": "documents", "validation_fraction": 0}
    settings: dict[str, Any] = {
        "train.steps": 300,
        "train.batch_size": 64,
        "train.micro_batch_size": 64,
        "optim.lr": 3e-3,
    }
    start = trained(recipe, folder / "start", settings)
    data = {"train": written(folder / "prompts.jsonl", sums[150:]), "seq_len": 8, "validation_fraction": 0}
    settings = {"train.steps": 400, "train.batch_size": 256, "train.micro_batch_size": 256, "optim.lr": 3e-4}
    settings["train.objective"] = {"name": "grpo", "reward": "exact", "max_tokens": 3}
    run = trained({"seed": seed, "model": {"from": start.run_dir}, "data": data}, folder / "run", settings)

    def accuracy(source: Any, temperature: float) -> float:
        found = api.sample(source, [each["prompt"] for each in sums[:150]], 4, 3, temperature)
        return sum(each.text == record["answer"] for record, own in zip(sums, found) for each in own) / 600

    return [accuracy(source, temperature) for temperature in (1, 0) for source in (start, run)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["distill", "dpo", "grpo"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for study in (each for each in (distill, dpo, grpo) if each.__name__ in options.methods):
        with tempfile.TemporaryDirectory() as scratch:
            print(study.__doc__)
            for seed in range(options.seeds):
                Path(scratch, str(seed)).mkdir()
                show([f"seed {seed}", *study(Path(scratch, str(seed)), seed)])
