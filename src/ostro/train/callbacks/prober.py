"""Probes the training steps and the validation passes that are due, and writes what it saw."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ostro.config.fields import is_due
from ostro.data.batches import Batch
from ostro.probes.watch import Probes
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.train.callbacks.interface import Callback, Step
from ostro.train.inspection import probed
from ostro.train.noise_scale import SMOOTHED_OVER, PartGradient, noise_record, part_gradients
from ostro.train.trainer import Trainer


class Prober(Callback):
    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run = run
        self.trainer = trainer
        self._probes = Probes(trainer.model, run.recipe.probes, trainer.world, trainer.layout)
        self._around_step = ExitStack()
        self._parts: list[PartGradient] = []

    def before_step(self, step: int) -> None:
        settings = self._probes.settings
        if is_due(settings.every, step):
            if settings.noise_scale:
                self._parts = part_gradients(self.trainer, step, settings.noise_scale_parts)
            self._around_step.enter_context(probed(self.trainer, self._probes, step))

    def on_step(self, step: Step) -> None:
        if is_due(self._probes.settings.every, step.step):
            self._around_step.close()
            header = {"step": step.step, "phase": "train", "loss_scale": step.record.loss_scale}
            if self._parts and self.trainer.world.is_main:
                header |= noise_record(self._parts, step.grad_norm, self._last_of_training(SMOOTHED_OVER - 1))
            self._write(header)

    @contextmanager
    def validation(self, name: str) -> Iterator[Callable[[Batch], None]]:
        with self._probes.attached() as watcher:
            yield watcher
        self._write({"step": self.trainer.state.step, "phase": "validation", "name": name})

    def _last_of_training(self, count: int) -> list[Record]:
        """From the journal, which a resume and a rollback cut back. Lines of validation may lie between them."""
        wanted = count
        while True:
            lines = self.run.probes.tail(wanted)
            found = [line for line in lines if line["phase"] == "train"]
            if len(found) >= count or len(lines) < wanted:
                return found[-count:]
            wanted *= 2

    def _write(self, header: dict[str, Any]) -> None:
        records = self._probes.collect()
        if self.trainer.world.is_main:
            self.run.probes.append(header | records)
