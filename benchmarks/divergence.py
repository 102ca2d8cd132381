"""A rate that warms up to far too much ruins a run with the guard off. With it on, how near does the run end
to a healthy one? The three runs differ only in the keys shown."""

import tempfile
from typing import Any

from benchmarks.common import show
from ostro import api
from ostro.errors import RunError
from ostro.runs.folder import RunFolder

RECIPE = {
    "extends": "llama-tiny",
    "tokenizer": {"train": {"vocab_size": 512}},
    "model": {"preset": "gpt2-small", "layers": 2, "width": 64, "heads": 2, "context": 64},
    "data": {"seq_len": 64},
    "train": {"steps": 1200, "micro_batch_size": 8},
    "optim": {"warmup_steps": 900, "clip_norm": 0},
    "runtime": {"threads": 1},
}
RUNS: dict[str, dict[str, Any]] = {
    "healthy": {"optim.lr": 0.01},
    "guard off": {"optim.lr": 3.0, "guard.enabled": False},
    "guard on": {"optim.lr": 3.0, "guard.lr_factor": 0.003},
}


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, settings in RUNS.items():
            run = RunFolder(f"{scratch}/{name}")
            try:
                (loss,) = api.train(RECIPE, settings | {"run_dir": str(run.path)}).validation.values()
            except RunError:
                loss = float("nan")
            rollbacks = [event["step"] for event in run.events if event["event"] == "rollback"]
            rows.append([name, settings, loss, rollbacks, sum("skipped" in line for line in run.metrics)])
    show(["run", "settings", "validation loss", "rollbacks at", "steps skipped"], *rows)


if __name__ == "__main__":
    main()
