"""Run by the released code: `begin_runs.py FOLDER` trains each scenario to its end, and once more to half way.

With `--fixture` it makes the one small run that is kept in `format-1`.
"""

import json
import os
import sys
from pathlib import Path

from ostro import api
from tests.support import documents, write_jsonl

BASE = {
    "tokenizer": {"train": {"vocab_size": 300}},
    "model": {"layers": 2, "width": 16, "heads": 2},
    "data": {"train": "first.jsonl", "seq_len": 16, "validation_fraction": 0.05},
    "train": {"steps": 6, "batch_size": 6, "micro_batch_size": 2},
    "optim": {"lr": 3e-3, "warmup_steps": 2},
    "checkpoint": {"every": 2},
    "eval": {"sample_tokens": 4, "max_tokens": 256, "every": 2},
    "probes": {"every": 2},
    "trackers": {"tensorboard": False, "report": False},
    "runtime": {"device": "cpu", "threads": 1},
}
MIXTURE = [{"path": "first.jsonl", "weight": [[1, 4], [3, 6]]}, {"path": "second.jsonl", "weight": 2}]
UNSTABLE = {
    "train.steps": 60,
    "optim": {"lr": 3.0, "warmup_steps": 60, "clip_norm": 0, "weight_decay": 0},
    "guard": {"anchor_every": 10, "history": 8, "lookback": 2, "patience": 3, "lr_factor": 0.002, "sigmas": 3},
    "probes.every": 0,
    "eval.every": 20,
}
GEMMA = {"preset": "gemma-2-2b", "window": 40, "attention_cap": 2, "context": 1024}

# Each name's overrides, and the step at which the released code stops.
SCENARIOS = {
    "adamw": ({"model.dropout": 0.1}, 3),
    "muon": ({"optim.name": "muon", "model.preset": "llama-2-7b", "model.kv_heads": 1, "train.precision": "bf16"}, 3),
    "mixture": ({"data.train": MIXTURE, "data.mask_documents": True, "train.batch_ramp": [[2, 1]]}, 3),
    "before-a-rollback": (UNSTABLE, 8),
    "after-a-rollback": (UNSTABLE, 55),
    "fork": ({"fork": {"from": "whole/mixture", "step": 4}, "data.train": MIXTURE[::-1], "train.steps": 9}, 6),
    "long-window": ({"model": GEMMA, "data.seq_len": 1024, "train.batch_size": 2, "probes.every": 0}, 3),
}
FIXTURE = {"model.layers": 1, "model.width": 8, "checkpoint.every": 3, "probes.every": 0}, 3


def write_texts(folder):
    write_jsonl(folder / "first.jsonl", documents(200))
    write_jsonl(folder / "second.jsonl", documents(100, seed=1))


def begin(scenarios):
    for name, (overrides, stop_at) in scenarios.items():
        api.train(BASE, overrides | {"run_dir": f"whole/{name}"}, nproc=1)
        api.train(BASE, overrides | {"run_dir": f"begun/{name}"}, nproc=1, stop_at=stop_at)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_texts(Path())
    begin({"run": FIXTURE} if "--fixture" in sys.argv else SCENARIOS)
    print(json.dumps(api.__file__))
