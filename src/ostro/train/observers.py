"""What watches the loop. Every rank measures; only the leader writes."""

import logging
import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ostro.config.fields import is_due
from ostro.data.batches import Batch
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
        self._known = {self._identity(event) for event in run.events} if trainer.world.is_main else set()

    def observe(self, record: StepRecord) -> None:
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


class Prober:
    """Probes the training steps and the validation passes that are due, and writes what it saw."""

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run, self.trainer = run, trainer
        self._probes = Probes(trainer.model, run.recipe.probes, trainer.world, trainer.layout)

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if not is_due(self._probes.settings.every, step):
            yield
            return
        loss_scale = self.trainer.state.loss_scale
        with probed(self.trainer, self._probes, step):
            yield
        self._write({"step": step, "phase": "train", "loss_scale": loss_scale})

    @contextmanager
    def validation(self, name: str) -> Iterator[Callable[[Batch], None]]:
        with self._probes.attached() as watcher:
            yield watcher
        self._write({"step": self.trainer.state.step, "phase": "validation", "name": name})

    def _write(self, header: dict[str, Any]) -> None:
        records = self._probes.collect()
        if self.trainer.world.is_main:
            self.run.probes.append(header | records)


class Evaluator:
    """Runs validation, tasks and the final sample, each on its schedule."""

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run, self.trainer, self.recipe, self.corpus = run, trainer, run.recipe, trainer.batches.corpus
        self._scorer = Scorer(trainer.model, run.tokenizer, trainer.layout.data, trainer.device, run.window)
        self._tasks = [
            (task, prepare_task(task, run.window, self.recipe.model.context)) for task in self.recipe.eval.tasks
        ]
        self.prober = Prober(run, trainer)

    def evaluate(self, done: Container[tuple[str, str]] = ()) -> None:
        """Whatever is due at the trainer's step, but for the (task, name) pairs that are `done`."""
        settings, step = self.recipe.eval, self.trainer.state.step
        last, probing = step == self.trainer.steps, is_due(self.recipe.probes.validation_every, step)
        for name in self.corpus.validation:
            if (last or probing or is_due(settings.every, step)) and ("validation", name) not in done:
                with self.prober.validation(name) if probing else nullcontext() as watcher:
                    result = validate(self._scorer, self.recipe, self.corpus, name, watcher)
                self._write(result)
        for task, evaluate in self._tasks:
            due = last or is_due(settings.every if task.every is None else task.every, step)
            if due and (task.task, task.label) not in done:
                self._write(evaluate(self._scorer))
        if last and settings.sample_tokens and ("sample", "sample") not in done:
            prompt, protocol = settings.sample_prompt, f"temperature {SAMPLE_TEMPERATURE}, top {SAMPLE_TOP_K}"
            text = generate(
                self._scorer, prompt, settings.sample_tokens, SAMPLE_TEMPERATURE, SAMPLE_TOP_K, self.recipe.seed
            )
            self._write({"task": "sample", "name": "sample", "protocol": protocol, "text": prompt + text})

    def catch_up(self) -> None:
        """A step is saved before it is evaluated, so a resume may find some of that left to do."""
        if self.trainer.state.step > self.run.timeline.origin.step:
            self.evaluate({(line["task"], line["name"]) for line in self._results()})

    def check_ending(self) -> None:
        for line in self._results():
            if line["task"] == "validation":
                loss = math.nan if line["loss"] is None else line["loss"]
                self.trainer.guard.check_ending(self.trainer.state.guard, loss, self.recipe.model.vocab_size)

    def _results(self) -> list[dict[str, Any]]:
        """Those of the trainer's step, on every rank."""
        lines = self.run.evals if self.trainer.world.is_main else ()
        return self.trainer.world.broadcast_json([line for line in lines if line["step"] == self.trainer.state.step])

    def _write(self, result: dict[str, Any]) -> None:
        if self.trainer.world.is_main:
            step = self.trainer.state.step
            self.run.evals.append(self.run.timeline.after(step).totals() | result)
            if figures := [f"{key} {value:.4f}" for key, value in result.items() if isinstance(value, float)]:
                label = f"validation ({result['name']})" if result["task"] == "validation" else result["name"]
                log.info("Step %d, %s: %s", step, label, "  ".join(figures))
