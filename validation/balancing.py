"""How evenly `moe-tiny` loads its experts under each kind of balancing, and its loss beside a dense model's."""

import argparse
import tempfile
from statistics import mean

from benchmarks.common import PLAIN_ARGUMENTS, run_ostro, show
from ostro.runs.folder import RunFolder
from ostro.tools.scaling import final_loss

RUNS = {
    "loss": ["moe-tiny"],
    "bias": ["moe-tiny", "model.balance=bias"],
    "none": ["moe-tiny", "model.balance=none"],
    "dense": ["quickstart"],
}
LAST_STEPS = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RUNS, action="append")
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE, for every run")
    options = parser.parse_args()
    rows = []
    for name in options.only or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            run_ostro("train", *RUNS[name], *PLAIN_ARGUMENTS, *options.overrides, f"run_dir={folder}/run")
            run = RunFolder(f"{folder}/run")
            lines = list(run.metrics)[-LAST_STEPS:]
            loads = [[line[f"experts/{n}/max_load"] for line in lines] for n in run.recipe.model.expert_layers]
            busiest = [max(map(mean, loads)), max(map(max, loads))] if loads else ["", ""]
            rows.append([name, f"{lines[-1]['flops']:.4g}", *busiest, final_loss(run)])
    show(
        ["balancing", "FLOPs", f"busiest expert, last {LAST_STEPS} steps", "in the worst one", "validation loss"], *rows
    )


if __name__ == "__main__":
    main()
