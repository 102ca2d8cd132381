"""The quickstart's validation loss in fp32, bf16 and FP8, over three seeds, and the seconds of each whole command."""

import tempfile

from benchmarks.common import run_ostro, show
from ostro.runs.folder import RunFolder

SETTINGS = {
    "fp32, not compiled": (["train.precision=fp32", "runtime.compile=false"], 3),
    "bf16": (["train.precision=bf16"], 3),
    "fp8": (["train.precision=fp8"], 1),
}


def main() -> None:
    rows, curves = [], {}
    for name, (overrides, seeds) in SETTINGS.items():
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                done = run_ostro("train", "quickstart", *overrides, f"seed={seed}", f"run_dir={folder}/run")
                run = RunFolder(f"{folder}/run")
                validation = [line["loss"] for line in run.evals if line["task"] == "validation"]
                curves[name, seed] = [line["loss"] for line in run.metrics], validation
                rows.append([name, seed, validation[-1], round(done.seconds)])
    show(["", "seed", "validation loss", "seconds"], *rows)
    for kind, low, wide in zip(("training step", "validation"), curves["fp8", 0], curves["bf16", 0]):
        print(f"FP8 against bf16, at the worst {kind}: {max(abs(a / b - 1) for a, b in zip(low, wide)):.2%}")


if __name__ == "__main__":
    main()
