"""Operators in a step of GPT-2 small on the GPU path, outside the forward and backward passes. It needs no GPU.

Counted is every call of an ATen operator in `Trainer.step` but not in `Trainer.backpropagate`, on the host or the
pretend GPU, in the second step of one process. An operator over a list of tensors is one call.
"""

import argparse
from collections import Counter
from typing import Any
from unittest.mock import patch

from benchmarks.common import run_function, show
from benchmarks.gpu import OFFLINE
from tests.pretend_gpu import process, shim

LIMIT = 300
SHORT = ["data.train=builtin:python-stdlib", "data.seq_len=8", "train.batch_size=1"]


def count(layers: int) -> dict[str, Any]:
    """Needs the pretend GPU."""
    from benchmarks.gpu_jobs import trainer_for
    from tests.pretend_gpu.counting import Counts

    with trainer_for("gpt2-small", [*OFFLINE, *SHORT, f"model.layers={layers}"]) as trainer:
        trainer.step()  # which also makes the optimizer's lists
        passes = Counts()
        backpropagate = trainer.backpropagate

        def counted_apart(*arguments: Any) -> Any:
            with passes:
                return backpropagate(*arguments)

        with Counts() as step, patch.object(trainer, "backpropagate", counted_apart):
            record = trainer.step()
    if record.skipped or not passes.operators:
        raise RuntimeError("The step was not a whole one.")
    outside = step.operators - passes.operators
    views = sum(calls for operator, calls in outside.items() if operator.is_view)
    return {"calls": {str(key): calls for key, calls in outside.items()}, "views": views, "waits": len(step.waits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="also list the calls of each operator")
    options = parser.parse_args()
    if reason := shim.obstacle():
        parser.error(reason)
    rows, calls = [], []
    for layers in (12, 24):
        found = run_function("benchmarks.operators:count", layers, PYTHONPATH=process.search_path()).result
        calls.append(Counter(found["calls"]))
        rows.append([layers, calls[-1].total() - found["views"], calls[-1].total(), found["waits"]])
    show(["layers", "operators but views", "with views", "waits in the whole step"], *rows)
    if options.each:
        names = [name for name, _ in (calls[0] | calls[1]).most_common()]
        show(["operator", "12 layers", "24 layers"], *([name, calls[0][name], calls[1][name]] for name in names))
    if not rows[1][1] <= rows[0][1] <= LIMIT:
        raise SystemExit(f"Views aside, there should be at most {LIMIT}, and no more for twice the layers.")


if __name__ == "__main__":
    main()
