"""A rate that warms up to far too much ruins a run with the guard off. With the guard's defaults, how near does the
run end to a healthy one? And is the guard quiet on healthy runs?

`rescue` has runs that differ only in the keys shown, `quiet` has five seeds of the healthy one, and `llama-tiny` five
of that recipe. With `--keep FOLDER` the runs stay there, and a second call goes on with them.
"""

import argparse
import math
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.common import show
from ostro import api
from ostro.errors import RunError
from ostro.runs.folder import RunFolder

SMALL = {
    "extends": "llama-tiny",
    "tokenizer": {"train": {"vocab_size": 512}},
    "model": {"preset": "gpt2-small", "layers": 2, "width": 64, "heads": 2, "context": 64},
    "data": {"seq_len": 64},
    "train": {"steps": 1200, "micro_batch_size": 8},
    "optim": {"warmup_steps": 900, "clip_norm": 0},
}
LLAMA_TINY = {"extends": "llama-tiny"}
UNWATCHED = {"runtime.threads": 1, "probes.every": 0, "eval.every": 0, "trackers.report": False}
PARTS: dict[str, tuple[dict[str, Any], dict[str, dict[str, Any]]]] = {
    "rescue": (
        SMALL,
        {
            "healthy": {"optim.lr": 0.01},
            "guard-off": {"optim.lr": 3.0, "guard.enabled": False},
            "guard-on": {"optim.lr": 3.0},
            "rate-30": {"optim.lr": 30.0},
        },
    ),
    "quiet": (SMALL, {f"healthy-{seed}": {"optim.lr": 0.01, "seed": seed} for seed in range(5)}),
    "llama-tiny": (LLAMA_TINY, {f"seed-{seed}": {"seed": seed} for seed in range(5)}),
}


def rows_of(part: str, folder: str) -> Iterator[list[Any]]:
    recipe, runs = PARTS[part]
    for name, settings in runs.items():
        run = RunFolder(f"{folder}/{name}")
        try:
            (loss,) = api.train(recipe, UNWATCHED | settings | {"run_dir": str(run.path)}, nproc=1).validation.values()
        except RunError:
            loss = math.nan
        rollbacks = [event["rollback"] for event in run.events if event["event"] == "rollback"]
        told = ", ".join(f"{each['diverged_at']} (x{each['lr_factor']:.3g})" for each in rollbacks) or "none"
        yield [name, settings, f"{loss:.3f}", told, sum("skipped" in line for line in run.metrics)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(PARTS), default="rescue")
    parser.add_argument("--keep", metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = rows_of(options.part, options.keep or scratch)
        show(["run", "settings", "validation loss", "rollbacks at (rate)", "steps skipped"], *rows)


if __name__ == "__main__":
    main()
