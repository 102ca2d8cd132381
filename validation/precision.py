"""The quickstart's validation loss by precision: fp32 over three seeds, and bf16 and FP8 on the first of them."""

import sys
import tempfile

from benchmarks.common import run_ostro, show
from ostro.runs.folder import RunFolder

RUNS = [("fp32", 0), ("fp32", 1), ("fp32", 2), ("bf16", 0), ("fp8", 0)]


def main(precisions: list[str]) -> None:
    """Only the given precisions, if any are."""
    rows, curves = [], {}
    for precision, seed in (run for run in RUNS if run[0] in precisions or not precisions):
        with tempfile.TemporaryDirectory() as folder:
            settings = f"train.precision={precision}", f"runtime.compile={precision != 'fp32'}".lower(), f"seed={seed}"
            run_ostro("train", "quickstart", *settings, f"run_dir={folder}/run")
            run = RunFolder(f"{folder}/run")
            validation = [line["loss"] for line in run.evals if line["task"] == "validation"]
            curves[precision] = [line["loss"] for line in run.metrics], validation
            rows.append([precision, seed, validation[-1]])
    show(["", "seed", "validation loss"], *rows)
    for kind, low, wide in zip(("training step", "validation"), curves.get("fp8", ()), curves.get("bf16", ())):
        print(f"FP8 against bf16, at the worst {kind}: {max(abs(a / b - 1) for a, b in zip(low, wide)):.2%}")


if __name__ == "__main__":
    main(sys.argv[1:])
