"""One timed run of `ostro train`, for `benchmarks.speed`. It uses only the public API, so it can time any release."""

import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from ostro import api
from ostro.runs.folder import RunFolder
from ostro.train.callbacks import Callback


class _Clock(Callback):
    def __init__(self, deterministic: bool) -> None:
        self.deterministic = deterministic
        self.times: list[float] = []
        self.settings = ExitStack()

    def on_start(self, launch: Any) -> None:
        if not self.deterministic:  # any kernel may be used, and cuDNN's attention comes first
            import torch
            from torch.nn.attention import SDPBackend, sdpa_kernel

            torch.use_deterministic_algorithms(False)
            order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
            self.settings.enter_context(sdpa_kernel(order, set_priority=True))
        self.times.append(time.perf_counter())

    def on_step(self, step: Any) -> None:
        if step.skipped:
            raise RuntimeError(f"Step {step.step} made no update, so its time would flatter.")
        self.times.append(time.perf_counter())


def train(recipe: Any, overrides: dict[str, Any], nproc: int | None, deterministic: bool) -> dict[str, Any]:
    """Return the seconds from each step's end to the next's, with all that a run does between, and what was chosen."""
    with tempfile.TemporaryDirectory() as folder:
        clock = _Clock(deterministic)
        result = api.train(recipe, overrides | {"run_dir": f"{folder}/run"}, nproc=nproc, callbacks=[clock])
        run = RunFolder(result.run_dir)
        return {
            "seconds": [later - earlier for earlier, later in pairwise(clock.times)],
            "losses": [line["loss"] for line in run.metrics],
            "fingerprint": result.fingerprint,
            "processes": next(iter(run.events))["processes"],
            "recipe": run.recipe.plain(),
        }
