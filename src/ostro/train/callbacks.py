"""The callback interface, and the calling of a user's callbacks. Imports no torch."""

import base64
import json
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.fields import name_of
from ostro.config.recipe import ResolvedRecipe
from ostro.config.timeline import Totals
from ostro.errors import InputError
from ostro.plugins.registry import bound
from ostro.runtime.launch import Exchange, Message
from ostro.train.state import StepRecord

if TYPE_CHECKING:
    from torch import Tensor

Fetch = Callable[[str, str], "Tensor"]  # ("weight" or "gradient", a parameter's name) -> all of it, on the host
# Runs a user's callbacks on an event, and returns what they want done. Both are plain values, so that the callbacks
# may live in another process than the main rank.
CallbackRunner = Callable[[Message, Fetch], Message]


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
        """Return a copy of a full parameter after the update, however it is sharded."""
        return self.fetch("weight", name)

    def gradient(self, name: str) -> "Tensor":
        """Return a copy of a parameter's full gradient, before clipping."""
        return self.fetch("gradient", name)

    def stop(self) -> None:
        """Save and exit after this step. The same command goes on from there."""
        self.wants_stop = True


class Callback:
    """Hooks into the training loop. Override any: each is called once for each event, whatever the number of ranks."""

    def on_start(self, launch: Launch) -> None:
        """Called before the first step of each launch."""

    def before_step(self, step: int) -> None:
        pass

    def on_step(self, step: Step) -> None:
        """Called after each step: also one that was skipped, and again one that a resume or a rollback repeats."""

    def on_evaluation(self, result: dict[str, Any]) -> None:
        """Called with each line of evals.jsonl."""

    def on_end(self, reason: str) -> None:
        """Called when a launch has saved its last step and is about to exit."""


HOOKS = [name for name in vars(Callback) if not name.startswith("_")]


class LocalRunner:
    """Runs a user's callbacks in this process. Each comes with the name under which its state is kept."""

    def __init__(self, callbacks: Sequence[tuple[str, Callback]]) -> None:
        self.callbacks = {
            f"{name} {[n for n, _ in callbacks[:i]].count(name)}": each for i, (name, each) in enumerate(callbacks)
        }
        for name, callback in callbacks:
            if not isinstance(callback, Callback):
                raise InputError(f"The callback {name} should be an instance of a subclass of ostro.extend.Callback.")
            if unknown := [each for each in dir(type(callback)) if each.startswith("on_") and each not in HOOKS]:
                raise InputError(
                    f"The callback {name} has {unknown[0]}, which is never called. Use {', '.join(HOOKS)}."
                )

    @classmethod
    def of_recipe(cls, recipe: ResolvedRecipe) -> "LocalRunner":
        return cls([(name_of(each), bound("callback", each, "callbacks")()) for each in recipe.callbacks])

    def __call__(self, event: Message, fetch: Fetch) -> Message:
        if event["hook"] == "on_step":
            return self._on_step(event, fetch)
        value = event["value"]
        if event["hook"] == "on_start":
            value = Launch(Path(value["run_dir"]), value["step"], value["steps"])
        for callback in self.callbacks.values():
            getattr(callback, event["hook"])(value)
        return {}

    def _on_step(self, event: Message, fetch: Fetch) -> Message:
        record = StepRecord(**event["value"] | {"ledger": Totals(**event["value"]["ledger"])})
        step = Step(record, fetch)
        states = {}
        for name, callback in self.callbacks.items():
            step.state = event["states"].get(name, {})
            callback.on_step(step)
            try:
                states[name] = json.loads(json.dumps(step.state, allow_nan=False))
            except (TypeError, ValueError) as error:
                raise InputError(f"A callback's step.state should hold JSON values only: {error}.") from None
        return {"logged": record.logged, "stop": step.wants_stop, "states": states}


def serve(runner: CallbackRunner, event: Message, exchange: Exchange) -> Message:
    """Run a script's callbacks on an event in the launcher, fetching any tensor from the main rank."""

    def fetch(kind: str, name: str) -> "Tensor":
        from safetensors.torch import load

        reply = exchange({"fetch": [kind, name]})
        if "error" in reply:
            raise KeyError(reply["error"])
        return load(base64.b64decode(reply["tensor"]))["tensor"]

    return runner(event, fetch)


def in_launcher(exchange: Exchange) -> CallbackRunner:
    """Return the main rank's runner, which sends each event to the launcher and answers its requests for tensors."""

    def call(event: Message, fetch: Fetch) -> Message:
        from safetensors.torch import save

        reply = exchange(event)
        while "fetch" in reply:
            try:
                answer = {"tensor": base64.b64encode(save({"tensor": fetch(*reply["fetch"])})).decode()}
            except KeyError as error:
                answer = {"error": error.args[0]}
            reply = exchange(answer)
        return reply

    return call
