"""Time and peak memory of a training step on one long sequence, on a CPU, under each kind of attention."""

import argparse
import tempfile
from typing import Any

from benchmarks.common import run_ostro, show
from ostro.runs.folder import RunFolder

MODEL = {"preset": "llama-2-7b", "layers": 2, "width": 64, "heads": 2, "kv_heads": 2}
KINDS: dict[str, dict[str, Any]] = {
    "plain causal": {},
    "window of 128": {"model.window": 128},
    "document mask": {"data.mask_documents": "true"},
    "soft cap": {"model.attention_cap": 50},
}


def measure(length: int, changes: dict[str, Any]) -> tuple[float, float]:
    """Seconds of the second step, and the megabytes of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {f"model.{key}": value for key, value in MODEL.items()} | changes
        settings |= {"run_dir": f"{folder}/run", "data.seq_len": length, "train.steps": 2, "train.batch_size": 1}
        settings |= {"eval.max_tokens": 1, "eval.sample_tokens": 0, "runtime.device": "cpu", "trackers.report": "false"}
        arguments = ["quickstart", *(f"{key}={value}" for key, value in settings.items())]
        run_ostro("prepare", *arguments)
        outcome = run_ostro("train", *arguments, "--nproc", 1)
        return length / list(RunFolder(f"{folder}/run").metrics)[-1]["tokens_per_second"], outcome.peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=32768)
    length = parser.parse_args().length
    found = {kind: measure(length, changes) for kind, changes in KINDS.items()}
    plain_seconds, plain_memory = found["plain causal"]
    rows = [
        [kind, round(seconds, 1), seconds / plain_seconds, round(memory), memory / plain_memory]
        for kind, (seconds, memory) in found.items()
    ]
    show([f"{length:,} tokens", "seconds", "of plain", "peak MB", "of plain"], *rows)


if __name__ == "__main__":
    main()
