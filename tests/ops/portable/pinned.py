"""Three small runs whose portable bits are pinned. They need no file, so any machine can repeat them:

    python -m tests.ops.portable.pinned [--steps N] [KEY=VALUE ...]

prints what they gave as JSON, and exits with 1 unless that is what is pinned.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from ostro import api
from ostro.data.tokenizer import train_bpe
from ostro.runs.folder import RunFolder
from tests.support import write_jsonl

STEPS = 50
MODELS = {
    "gpt2": {"model.dropout": 0.1, "train.z_loss": 1e-3, "optim.schedule": "cosine"},
    "llama": {
        "model.preset": "llama-3.1-8b",
        "model.heads": 4,
        "model.kv_heads": 2,
        "optim.name": "muon",
        "data.mask_documents": True,
    },
    "gemma2": {
        "model.preset": "gemma-2-2b",
        "model.kv_heads": 2,
        "model.head_size": 8,
        "model.window": 24,
        "model.attention_cap": 2,
        "model.logit_cap": 3,
    },
}
# Version 1 of the arithmetic: the fingerprint after some steps, and a loss after the last.
# These never change. A change that moves them is a new version, beside this one.
PINNED = {
    "gpt2": {"2": "cb0fe59c81f9eb91", "50": "21d3bf441800267d", "perplexity": 2.2582410329275127},
    "llama": {"2": "0516687768be0cd2", "50": "38e7380f87de6b72", "perplexity": 1.636449835880558},
    "gemma2": {"2": "59f5adb1319b5b4f", "50": "926a4462194a124e", "perplexity": 2.5594335900856784},
}


def recipe_in(folder):
    """Its sequences span two blocks of queries, and its 3 micro-batches are the fewest whose order matters."""
    words = [
        "the cat",
        "a heron",
        "sees",
        "paints",
        "rivers",
        "two boats",
        "snow",
        "my aunt",
        "forgets",
        "the café",
        ".",
    ]
    texts = [" ".join(words[(n * n + 3 * n * i + i**3) % 11] for i in range(4 + n % 23)) for n in range(400)]
    train_bpe(texts, 257, None, None).save(folder)  # bytes, with no merges to learn
    scored = str(write_jsonl(folder / "scored.jsonl", texts[380:]))
    return {
        "tokenizer": str(folder),
        "model": {"layers": 2, "width": 32, "heads": 2, "mlp_width": 48, "context": 136, "init_std": 0.05},
        "data": {
            "train": str(write_jsonl(folder / "train.jsonl", texts[:380])),
            "validation_fraction": 0,
            "seq_len": 136,
        },
        "train": {"steps": STEPS, "batch_size": 3, "micro_batch_size": 1, "precision": "fp32"},
        "optim": {"lr": 5e-3, "warmup_steps": 4},
        "eval": {"sample_tokens": 0, "tasks": [{"task": "perplexity", "data": scored}]},
        "trackers": {"tensorboard": False, "report": False},
        "runtime": {"device": "cpu", "threads": 1, "compile": False, "arithmetic": "portable"},
    }


def outcome(run):
    found = {str(line["step"]): line["fingerprint"] for line in run.metrics if line["step"] in (2, STEPS)}
    return found | {line["task"]: line["loss"] for line in run.evals if line["step"] == STEPS}


def pinned_after(steps):
    return PINNED if steps == STEPS else {name: {"2": each["2"]} for name, each in PINNED.items()}


def train_all(folder, overrides, steps):
    recipe = recipe_in(folder)
    for name, model in MODELS.items():
        api.train(recipe, model | overrides | {"run_dir": str(folder / name)}, nproc=1, stop_at=steps)
    return {name: outcome(RunFolder(folder / name)) for name in MODELS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, choices=(2, STEPS), default=STEPS)
    parser.add_argument("--onednn", action="store_true", help="allow oneDNN for products, on any CPU")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if options.onednn:
        from ostro.runtime import determinism

        determinism.onednn_is_faster = lambda: True
    overrides = dict(each.split("=") for each in options.overrides)
    overrides = {key: int(value) if value.isdigit() else value for key, value in overrides.items()}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OSTRO_CACHE"] = f"{folder}/cache"
        found = train_all(Path(folder), overrides, options.steps)
    is_pinned = found == pinned_after(options.steps)
    machine = {"torch": torch.__version__, "cpu": f"{os.uname().machine} {torch.backends.cpu.get_cpu_capability()}"}
    print(json.dumps(machine | {"is_pinned": is_pinned, "runs": found}))
    return 0 if is_pinned else 1


if __name__ == "__main__":
    sys.exit(main())
