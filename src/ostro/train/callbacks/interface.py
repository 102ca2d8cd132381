"""The callback interface. Imports no torch."""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.train.state import StepRecord

if TYPE_CHECKING:
    from torch import Tensor

Fetch = Callable[[str, str], "Tensor"]  # ("weight" or "gradient", a parameter's name) -> all of it, on the host


@dataclass(frozen=True)
class Launch:
    run_dir: Path
    step: int  # the last one done: 0 for a new run
    steps: int


class Step:
    """A step that has just been taken. Its line has yet to be written."""

    def __init__(self, record: StepRecord, fetch: Fetch) -> None:
        self.record = record
        self.fetch = fetch
        self.wants_stop = False
        self.step = record.step
        self.loss = record.loss
        self.lr = record.lr
        self.grad_norm = record.grad_norm
        self.tokens = record.ledger.tokens
        self.flops = record.ledger.flops
        self.fingerprint = record.fingerprint
        self.skipped = record.skipped
        self.logged = record.logged
        self.state: dict[str, Any] = {}  # the callback's own JSON values, kept across resumes and rollbacks

    def log(self, **values: Any) -> None:
        """Add keys to this step's line of metrics.jsonl. Trackers chart the numbers."""
        plain = {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}
        if odd := [key for key, value in plain.items() if not isinstance(value, numbers.Real | str | None)]:
            raise TypeError(f"{odd[0]} should be one number, or text")
        self.record.log(plain)

    def weight(self, name: str) -> "Tensor":
        """A copy of a whole parameter after the update, however it is sharded."""
        return self.fetch("weight", name)

    def gradient(self, name: str) -> "Tensor":
        """A copy of its whole gradient, before clipping."""
        return self.fetch("gradient", name)

    def stop(self) -> None:
        """Save and exit after this step. The same command goes on from there."""
        self.wants_stop = True


class Callback:
    """Override any of these. A user's callback is called once for each event, whatever the number of ranks."""

    def on_start(self, launch: Launch) -> None:
        """Before the first step of each launch."""

    def before_step(self, step: int) -> None:
        pass

    def on_step(self, step: Step) -> None:
        """Also for a step that was skipped, and again for one that a resume or a rollback repeats."""

    def on_evaluation(self, result: dict[str, Any]) -> None:
        """With a line of evals.jsonl."""

    def on_end(self, reason: str) -> None:
        """When a launch has saved its last step and is about to exit."""


class Callbacks(Callback):
    """Several, in order."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self.callbacks = list(callbacks)

    def on_start(self, launch: Launch) -> None:
        for callback in self.callbacks:
            callback.on_start(launch)

    def before_step(self, step: int) -> None:
        for callback in self.callbacks:
            callback.before_step(step)

    def on_step(self, step: Step) -> None:
        for callback in self.callbacks:
            callback.on_step(step)

    def on_evaluation(self, result: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback.on_evaluation(result)

    def on_end(self, reason: str) -> None:
        for callback in self.callbacks:
            callback.on_end(reason)
