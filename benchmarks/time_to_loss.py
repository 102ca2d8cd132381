"""The time that the modern recipe needs to reach the final validation loss of GPT-2 under AdamW.

Both have 2 layers of width 128 and about a million parameters, and see the same batches. Each was tuned on seed 0,
and is timed on three other seeds, in turn.
"""

import tempfile
from statistics import mean, stdev
from typing import Any

from benchmarks.common import PLAIN_ARGUMENTS, run_ostro, show
from ostro import api
from ostro.runs.folder import RunFolder

_QUIET = ["eval={every: 0, max_tokens: 1e6, sample_tokens: 0}", "probes.every=0", "checkpoint.every=0"]
_GPT2 = "model={preset: gpt2-small, layers: 2, width: 128, heads: 2, tie_embeddings: true}"
RECIPES = {
    "GPT-2, AdamW": ["llama-tiny", _GPT2, "train.steps=700", "optim={lr: 5e-3, warmup_steps: 280}", *_QUIET],
    "modern": ["quickstart", "train.steps=220", *_QUIET],
}


def race(name: str, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_ostro("train", *RECIPES[name], *PLAIN_ARGUMENTS, f"seed={seed}", f"run_dir={folder}/run")
        lines = list(RunFolder(f"{folder}/run").metrics)
    in_steps = sum(lines[0]["tokens"] / line["tokens_per_second"] for line in lines)
    return [*outcome.result["validation"].values(), outcome.seconds, in_steps, lines[-1]["tokens"], lines[-1]["flops"]]


def main() -> None:
    api.prepare("quickstart")
    results: dict[str, list[list[float]]] = {name: [] for name in RECIPES}
    for seed in (1, 2, 3):
        for name, found in results.items():
            found.append(race(name, seed))
    rows: list[list[Any]] = []
    for name, found in results.items():
        losses, whole, in_steps, tokens, flops = zip(*found)
        rows.append([name, " ".join(f"{loss:.3f}" for loss in losses), mean(losses), stdev(losses)])
        rows[-1] += [round(mean(whole)), round(mean(in_steps)), tokens[0], flops[0]]
    show(["", "validation losses", "mean", "deviation", "seconds", "in steps", "tokens", "FLOPs"], *rows)


if __name__ == "__main__":
    main()
