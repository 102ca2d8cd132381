"""Writes the run's journals, on the main rank, and shows progress."""

import logging
import math
from typing import Any

from ostro.progress import Progress
from ostro.runs.folder import RunFolder
from ostro.train.announcing import announce_start
from ostro.train.callbacks.interface import Callback, Launch, Step
from ostro.train.state import StepRecord
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")


class Recorder(Callback):
    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run = run
        self.trainer = trainer

    def on_start(self, launch: Launch) -> None:
        announce_start(self.run, self.trainer)
        self._progress = Progress("training", launch.steps, launch.step)
        # A resume repeats the steps since the checkpoint, whose events are on record already.
        self._known = {self._identity(event) for event in self.run.events} if self.trainer.world.is_main else set()

    def on_evaluation(self, result: dict[str, Any]) -> None:
        if self.trainer.world.is_main:
            self.run.evals.append(result)
            if figures := [f"{key} {value:.4f}" for key, value in result.items() if isinstance(value, float)]:
                label = f"validation ({result['name']})" if result["task"] == "validation" else result["name"]
                log.info("Step %d, %s: %s", result["step"], label, "  ".join(figures))

    def on_step(self, step: Step) -> None:
        record = step.record
        if not self.trainer.world.is_main:
            return
        self.run.metrics.append(record.line())
        detail = (
            f"step {record.step}/{self.trainer.steps}  loss {record.loss:.4f}  {record.tokens_per_second:,.0f} tokens/s"
        )
        self._progress.update(record.step, detail)
        if record.loss_scale not in (None, self.trainer.loss_scale):
            self._event(
                "loss scale", record, old=record.loss_scale, new=self.trainer.loss_scale, skipped=bool(record.skipped)
            )
        elif record.skipped:
            self._event("skip", record, reason=record.skipped, loss=record.loss, grad_norm=record.grad_norm)
            if not self.trainer.guard.passes_over(self.trainer.state.guard, record.step):
                figures = f"loss {record.loss:.4g}, gradient norm {record.grad_norm:.4g}"
                log.info("Skipped step %d: %s (%s).", record.step, record.skipped, figures)
        self._note_epochs(record)

    def _note_epochs(self, record: StepRecord) -> None:
        batches = self.trainer.batches
        for source, before, after in zip(
            batches.corpus.train, batches.epochs(record.step - 1), batches.epochs(record.step)
        ):
            # A tiny source wraps at every step, so after the first few only doublings are told.
            old, new = math.ceil(before), math.ceil(after)
            if new > max(old, 1) and (old < 4 or (new - 1).bit_length() > (old - 1).bit_length()):
                self._event("epoch", record, source=source.name, epoch=new)
                log.info("Step %d: %s has wrapped round, into epoch %d.", record.step, source.name, new)

    def _event(self, kind: str, record: StepRecord, **details: Any) -> None:
        details["attempt"] = record.attempt
        if self._identity({"event": kind, "step": record.step, **details}) not in self._known:
            self.run.record_event(kind, record.step, **details)

    @staticmethod
    def _identity(event: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(event.get(key) for key in ("event", "step", "attempt", "source"))
