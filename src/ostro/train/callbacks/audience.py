"""A user's callbacks, called with plain values, so that they may live in another process than the main rank."""

import base64
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.choices import name_of
from ostro.config.recipe import Recipe
from ostro.config.timeline import Ledger
from ostro.errors import InputError
from ostro.plugins.options import bound
from ostro.runtime.launch import Exchange
from ostro.train.callbacks.interface import Callback, Fetch, Launch, Step
from ostro.train.state import StepRecord

if TYPE_CHECKING:
    from torch import Tensor

Message = dict[str, Any]
Audience = Callable[[Message, Fetch], Message]  # (an event, a way to the tensors) -> what they want done
HOOKS = [name for name in vars(Callback) if not name.startswith("_")]


class LocalAudience:
    def __init__(self, callbacks: Sequence[tuple[str, Callback]]) -> None:
        """With the name under which each one's state is kept."""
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
    def of_recipe(cls, recipe: Recipe) -> "LocalAudience":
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
        record = StepRecord(**event["value"] | {"ledger": Ledger(**event["value"]["ledger"])})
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


def serve(audience: Audience, event: Message, exchange: Exchange) -> Message:
    """The launcher's side, for callbacks that a script has given it."""

    def fetch(kind: str, name: str) -> "Tensor":
        from safetensors.torch import load

        reply = exchange({"fetch": [kind, name]})
        if "error" in reply:
            raise KeyError(reply["error"])
        return load(base64.b64decode(reply["tensor"]))["tensor"]

    return audience(event, fetch)


def in_launcher(exchange: Exchange) -> Audience:
    """The main rank's side."""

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
