"""Calls a user's callbacks on the main rank, while the others stand by to send it any tensor that they ask for."""

from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from ostro.config.plugin_uses import TRAINING_KINDS, plugin_uses
from ostro.errors import InputError, nearest
from ostro.ops.portable.scope import natively
from ostro.plugins.loading import shared_values
from ostro.train.callbacks.audience import Audience, Message
from ostro.train.callbacks.interface import Callback, Fetch, Launch, Step
from ostro.train.trainer import Trainer


class OnMainRank(Callback):
    def __init__(self, trainer: Trainer, audiences: list[Audience]) -> None:
        """Other ranks have no audiences."""
        self.trainer = trainer
        self.world = trainer.world
        self.audiences = audiences
        if any(use.kind in TRAINING_KINDS for use in plugin_uses(trainer.recipe)):
            self.audiences = [partial(_only_watching, audience) for audience in audiences]
        self._early: list[dict[str, Any]] | None = []  # evaluations that a resume made up for, before the start

    def on_start(self, launch: Launch) -> None:
        self._tell("on_start", asdict(launch) | {"run_dir": str(launch.run_dir)})
        early = self._early
        self._early = None
        for result in early or ():
            self.on_evaluation(result)

    def before_step(self, step: int) -> None:
        self._tell("before_step", step)

    def on_step(self, step: Step) -> None:
        if not self.world.is_main:
            while request := self.world.broadcast(None):
                step.fetch(*request)
            return

        def fetch(kind: str, name: str) -> Tensor:
            if name not in (names := self.trainer.layout.specs):
                raise KeyError(f"There is no parameter {name}. Did you mean {nearest(name, names)}?")
            return step.fetch(*self.world.broadcast([kind, name]))

        states = self.trainer.state.callbacks
        for audience in self.audiences:
            with natively():
                reply = audience({"hook": "on_step", "value": asdict(step.record), "states": states}, fetch)
            step.record.log(reply["logged"])
            step.wants_stop |= reply["stop"]
            states.update({name: state for name, state in reply["states"].items() if state or name in states})
        self.world.broadcast(None)

    def on_evaluation(self, result: dict[str, Any]) -> None:
        if self._early is None:
            self._tell("on_evaluation", result)
        else:
            self._early.append(result)

    def on_end(self, reason: str) -> None:
        self._tell("on_end", reason)

    def _tell(self, hook: str, value: Any) -> None:
        event: Message = {"hook": hook, "value": value}
        for audience in self.audiences:
            with natively():
                audience(event, self.trainer.whole)


def _only_watching(audience: Audience, event: Message, fetch: Fetch) -> Message:
    before = shared_values()
    reply = audience(event, fetch)
    if changed := [name for name, value in shared_values().items() if before.get(name) != value]:
        raise InputError(
            f"A callback has changed {changed[0]}, which the other ranks and a replay would not see. A module or a "
            "loss reads the step from `extend.current_step()`, and a callback keeps its own values in `step.state`."
        )
    return reply
