"""Probes the training steps and the validation passes that are due, and writes what it saw."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ostro.config.fields import is_due
from ostro.data.batches import Batch
from ostro.probes.watch import Probes
from ostro.runs.folder import RunFolder
from ostro.train.callbacks.interface import Callback, Step
from ostro.train.inspection import probed
from ostro.train.trainer import Trainer


class Prober(Callback):
    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run, self.trainer = run, trainer
        self._probes = Probes(trainer.model, run.recipe.probes, trainer.world, trainer.layout)
        self._around_step = ExitStack()

    def before_step(self, step: int) -> None:
        if is_due(self._probes.settings.every, step):
            self._around_step.enter_context(probed(self.trainer, self._probes, step))

    def on_step(self, step: Step) -> None:
        if is_due(self._probes.settings.every, step.step):
            self._around_step.close()
            self._write({"step": step.step, "phase": "train", "loss_scale": step.record.loss_scale})

    @contextmanager
    def validation(self, name: str) -> Iterator[Callable[[Batch], None]]:
        with self._probes.attached() as watcher:
            yield watcher
        self._write({"step": self.trainer.state.step, "phase": "validation", "name": name})

    def _write(self, header: dict[str, Any]) -> None:
        records = self._probes.collect()
        if self.trainer.world.is_main:
            self.run.probes.append(header | records)
