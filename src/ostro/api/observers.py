"""What watches the loop. Every rank measures; only the leader writes."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ostro.config.fields import is_due
from ostro.evals.generation import generate
from ostro.evals.scoring import Scorer
from ostro.evals.tasks import prepare_task
from ostro.evals.validation import validate
from ostro.probes.watch import Probes
from ostro.progress import Progress
from ostro.runs.folder import RunFolder
from ostro.train.inspection import probed
from ostro.train.state import StepRecord
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")
SAMPLE_TEMPERATURE, SAMPLE_TOP_K = 0.8, 40


class Recorder:
    """Writes each step's line and events, and shows progress."""

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run, self.trainer = run, trainer
        self._progress = Progress("training", trainer.steps, trainer.state.step)
        # A resume repeats the steps since the checkpoint, whose events are on record already.
        self._known = {self._identity(event) for event in run.events} if trainer.world.leads else set()

    def observe(self, record: StepRecord) -> None:
        if not self.trainer.world.leads:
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


class Evaluator:
    """Runs validation, tasks, probes and the final sample, each on its schedule."""

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run, self.trainer, self.recipe, self.corpus = run, trainer, run.recipe, trainer.batches.corpus
        self._scorer = Scorer(trainer.model, run.tokenizer, trainer.world, trainer.device, run.window)
        self._tasks = [
            (task, prepare_task(task, run.window, self.recipe.model.context)) for task in self.recipe.eval.tasks
        ]
        self._probes = Probes(trainer.model, self.recipe.probes, trainer.world)

    @contextmanager
    def probing(self, step: int) -> Iterator[None]:
        if not is_due(self.recipe.probes.every, step):
            yield
            return
        loss_scale = self.trainer.state.loss_scale
        with probed(self.trainer, self._probes, step):
            yield
        self._write_probes({"step": step, "phase": "train", "loss_scale": loss_scale})

    def observe(self, record: StepRecord) -> None:
        settings, step, last = self.recipe.eval, record.step, record.step == self.trainer.steps
        for name in self.corpus.validation:
            if is_due(self.recipe.probes.validation_every, step):
                with self._probes.attached() as watcher:
                    result = validate(self._scorer, self.recipe, self.corpus, name, watcher)
                self._write_probes({"step": step, "phase": "validation", "name": name})
                self._write(record, result)
            elif last or is_due(settings.every, step):
                self._write(record, validate(self._scorer, self.recipe, self.corpus, name))
        for task, evaluate in self._tasks:
            if last or is_due(settings.every if task.every is None else task.every, step):
                self._write(record, evaluate(self._scorer))
        if last and settings.sample_tokens:
            text = generate(
                self._scorer,
                settings.sample_prompt,
                settings.sample_tokens,
                SAMPLE_TEMPERATURE,
                SAMPLE_TOP_K,
                self.recipe.seed,
            )
            protocol = f"temperature {SAMPLE_TEMPERATURE}, top {SAMPLE_TOP_K}"
            self._write(
                record,
                {"task": "sample", "name": "sample", "protocol": protocol, "text": settings.sample_prompt + text},
            )

    def _write(self, record: StepRecord, result: dict[str, Any]) -> None:
        if self.trainer.world.leads:
            self.run.evals.append(record.ledger.totals() | result)
            if figures := [f"{key} {value:.4f}" for key, value in result.items() if isinstance(value, float)]:
                label = f"validation ({result['name']})" if result["task"] == "validation" else result["name"]
                log.info("Step %d, %s: %s", record.step, label, "  ".join(figures))

    def _write_probes(self, header: dict[str, Any]) -> None:
        records = self._probes.collect()
        if self.trainer.world.leads:
            self.run.probes.append(header | records)
