"""Run by the released code: `make_fixture.py FOLDER` makes the run, the fork, the sweep and the cache of `format-2`."""

import os
import platform
import shutil
import sys
from pathlib import Path

from ostro import api
from tests.release.begin_runs import BASE, write_texts

SMALL = {"model.layers": 1, "model.width": 8, "checkpoint.every": 3, "probes.every": 0}
LLAMA = SMALL | {"model.preset": "llama-2-7b", "model.kv_heads": 1, "model.tie_embeddings": True}
# Each name's overrides, and the step at which the released code stops.
RUNS = {"run": (LLAMA, 3), "fork": (LLAMA | {"fork.from": "run", "data.seed": 1, "train.precision": "bf16"}, 4)}
GRID = ["optim.lr=1e-3,1e-2", "train.steps=2", *(f"{key}={value}" for key, value in SMALL.items())]

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["OSTRO_CACHE"] = str(Path("cache").absolute())
    platform.node = lambda: "example"
    write_texts(Path())
    for name, (overrides, stop_at) in RUNS.items():
        api.train(BASE, overrides | {"run_dir": name}, nproc=1, stop_at=stop_at)
        api.train(BASE, overrides | {"run_dir": "whole"}, nproc=1)
        shutil.move("whole/metrics.jsonl", f"finished-{name}.jsonl")
        shutil.rmtree("whole")
    api.sweep(BASE, [*GRID, "run_dir=sweep"], nproc=1)
    for leftover in [*Path().rglob("logs"), *Path().rglob("*.lock"), *Path().glob("*st.jsonl"), Path("second.jsonl")]:
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
