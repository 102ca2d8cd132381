"""DPO and GRPO against TRL: the same model, records, batch and precision, each in a process of its own, in turns."""

import argparse
import json
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from benchmarks.common import run_function, show

PAIRS, SAMPLES, PROMPTS, NEW_TOKENS, STEPS = 8, 8, 2, 32, 4
REWARD = "from ostro import extend\nextend.reward('length')(lambda completion, record: len(completion))\n"


def records(method: str) -> list[dict[str, str]]:
    """Cut prompts and answers of 10 to 40 words out of Python's language reference."""
    words, draw = [word for word in " ".join(topics.values()).split() if word.isalpha()], random.Random(0)

    def passage() -> str:
        start = draw.randrange(len(words) - 40)
        return " " + " ".join(words[start : start + draw.randint(10, 40)])

    keys = ("prompt", "chosen", "rejected") if method == "dpo" else ("prompt",)
    return [{key: passage() for key in keys} for _ in range(PAIRS * STEPS)]


def in_ostro(method: str, model: str, precision: str) -> list[float]:
    from benchmarks.timed_run import train

    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data.jsonl")).write_text("".join(json.dumps(each) + "\n" for each in records(method)))
        (plugin := Path(folder, "reward.py")).write_text(REWARD)
        grpo = {"name": "grpo", "reward": "length", "samples": SAMPLES, "max_tokens": NEW_TOKENS}
        size = PAIRS if method == "dpo" else PROMPTS * SAMPLES
        settings: dict[str, object] = {"train.objective": grpo if method == "grpo" else "dpo", "train.batch_size": size}
        settings |= {"optim.lr": 1e-6}
        settings |= {"train.steps": STEPS, "train.precision": precision, "plugins": [str(plugin)], "probes.every": 0}
        recipe = {"model": {"from": model}, "data": {"train": str(data), "seq_len": 128, "validation_fraction": 0}}
        return train(recipe, settings | {"eval.sample_tokens": 0, "trackers.report": False}, 1, True)["seconds"]


def in_trl(method: str, model: str, precision: str) -> list[float]:
    import transformers
    import trl
    from datasets import Dataset

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        common: dict[str, Any] = {
            "output_dir": folder,
            "max_steps": STEPS,
            "learning_rate": 1e-6,
            "save_strategy": "no",
        }
        common |= {"use_cpu": True, "bf16": precision == "bf16", "gradient_checkpointing": False, "disable_tqdm": True}
        common["model_init_kwargs"] = {"dtype": "float32"}
        given: dict[str, Any] = {"train_dataset": Dataset.from_list(records(method)), "callbacks": [Clock()]}
        if method == "dpo":
            trainer: Any = trl.DPOTrainer(
                model, args=trl.DPOConfig(per_device_train_batch_size=PAIRS, **common), **given
            )
        else:
            common |= {"num_generations": SAMPLES, "max_completion_length": NEW_TOKENS}
            settings = trl.GRPOConfig(per_device_train_batch_size=PROMPTS * SAMPLES, **common)
            trainer = trl.GRPOTrainer(
                model, lambda completions, **_: [float(len(each)) for each in completions], settings, **given
            )
        times.append(time.perf_counter())
        trainer.train()
    return [later - earlier for earlier, later in pairwise(times)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["dpo", "grpo"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    rows = []
    for method in options.methods:
        jobs = [f"benchmarks.post_training:in_{name}" for name in ("ostro", "trl")] * options.rounds
        done = [run_function(job, method, options.model, options.precision) for job in jobs]
        seconds = [median(sum(each.result[1:]) / (STEPS - 1) for each in done[side::2]) for side in (0, 1)]
        rows.append([method, *seconds, seconds[1] / seconds[0], *(round(done[side].peak_mb) for side in (0, 1))])
    show(["", "Ostro, s a step", "TRL", "Ostro's speed, x", "Ostro, MB", "TRL"], *rows)
