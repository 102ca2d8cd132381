"""Validation, tasks and the final sample, each on its schedule."""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from ostro.config.data import Source
from ostro.config.fields import is_due
from ostro.config.recipe import EvalTask
from ostro.data.batches import Batch, read_pairs
from ostro.data.chat.conversations import chat_of
from ostro.data.downloads import commit_of
from ostro.data.validation import packed_validation_windows, text_scored
from ostro.evals.generation import generate
from ostro.evals.scoring import Scorer, validate
from ostro.evals.tasks import Evaluate, prepare_task
from ostro.model.auxiliary import merge_rows
from ostro.runs.checkpoint import EMA
from ostro.runs.folder import RunFolder
from ostro.runtime.world import World
from ostro.train.prefetch import as_tensors
from ostro.train.probing import Prober
from ostro.train.rollouts import Rollouts
from ostro.train.trainer import Trainer

SAMPLE_TEMPERATURE, SAMPLE_TOP_K = 0.8, 40
GREETING = "Hello!"  # what a chat model is asked, with no `eval.sample_prompt`
OF_EMA = ":ema"  # ends the name of a result of the averaged weights


def _prepared_tasks(run: RunFolder, world: World) -> list[tuple[EvalTask, Evaluate]]:
    """Find the tasks' data. The main rank asks the hub once in a run, and one rank fills each machine's cache."""
    events = run.events.undamaged() if world.is_main else ()
    pinned = {each["dataset"]: each["commit"] for each in events if each["event"] == "pin"}

    def commits(source: Source) -> str | None:
        name = "@".join(filter(None, [source.dataset, source.revision]))
        if name not in pinned and world.is_main and (commit := commit_of(source)):
            pinned[name] = commit
            run.record_event("pin", run.last_step(), dataset=name, commit=commit)
        return pinned.get(name)

    recipe, own_turn = run.recipe, 0 if world.is_main else 2 if world.local_rank else 1
    for turn in range(3):
        if turn == own_turn:
            tasks = [
                (task, prepare_task(task, run.window, recipe.model.context, commits)) for task in recipe.eval.tasks
            ]
        world.barrier()
        pinned |= world.broadcast(pinned)
    return tasks


class Evaluator:
    def __init__(self, run: RunFolder, trainer: Trainer, prober: Prober) -> None:
        self.run = run
        self.trainer = trainer
        self.recipe = run.recipe
        self.corpus = trainer.batches.corpus
        self._scorer = Scorer(trainer.model, run.tokenizer, trainer.layout.data_ranks, trainer.device, run.window)
        self._tasks = _prepared_tasks(run, trainer.world) if self.recipe.eval.tasks else []
        self.prober = prober

    def due(self, done: Container[tuple[str, str]] = ()) -> Iterator[dict[str, Any]]:
        """Run the evaluations that are due and yield their lines, but for the (task, name) pairs that are `done`."""
        totals = self.trainer.batches.timeline.after(self.trainer.state.step).totals()
        settings = self.recipe.eval
        step = self.trainer.state.step
        last = step == self.trainer.steps
        probing = is_due(self.recipe.probes.validation_every, step)
        sets = list(self.corpus.validation) if last or probing or is_due(settings.every, step) else []
        tasks = [
            (task, evaluate)
            for task, evaluate in self._tasks
            if last or is_due(settings.every if task.every is None else task.every, step)
        ]
        if sets or tasks:
            self.trainer.layout.workspace().release()  # scoring has logits of its own
        for name in sets:
            if ("validation", name) not in done:
                is_probed = probing and not self.corpus.validation[name].records_are
                with self.prober.validation(name) if is_probed else nullcontext() as watcher:
                    result = self._validate(name, watcher)
                if last and self.trainer.world.is_main and not self.corpus.validation[name].records_are:
                    spelt = text_scored(self.recipe, self.corpus, name)
                    nats = result["loss"] * result["targets"]
                    result |= {"bits_per_byte": nats / max(1, spelt["bytes"]) / math.log(2), **spelt}
                yield totals | result
        for task, evaluate in tasks:
            if (task.task, task.label) not in done:
                yield totals | evaluate(self._scorer)
        for result in self._of_the_ema(sets, tasks, done):
            yield totals | result | {"name": result["name"] + OF_EMA, "weights": EMA}
        if last and settings.sample_tokens and ("sample", "sample") not in done:
            prompt = settings.sample_prompt
            protocol = f"temperature {SAMPLE_TEMPERATURE}, top {SAMPLE_TOP_K}"
            is_chat = all(source.chat is True for source in self.recipe.data.train)
            asked = chat_of(prompt or GREETING) if is_chat else prompt
            text = generate(
                self._scorer, asked, settings.sample_tokens, SAMPLE_TEMPERATURE, SAMPLE_TOP_K, self.recipe.seed
            )
            prompt = f"{prompt or GREETING}\n" if is_chat else prompt
            yield totals | {"task": "sample", "name": "sample", "protocol": protocol, "text": prompt + text}

    def _validate(self, name: str, watcher: Callable[[Batch], None] | None = None) -> dict[str, Any]:
        kind, source = self.corpus.validation[name].records_are, self.trainer.source
        if kind is None:
            return validate(self._scorer, self.recipe, self.corpus, name, watcher)
        return {"task": "validation", "name": name} | (
            source.validate(name) if isinstance(source, Rollouts) else self._on_pairs(name)
        )

    @torch.no_grad()
    def _on_pairs(self, name: str) -> dict[str, Any]:
        """Compute the objective, and what it logs, on a validation set's preference pairs."""
        trainer, stream, length = self.trainer, self.corpus.validation[name], self.recipe.data.seq_len
        windows = packed_validation_windows(stream, length, self.recipe.eval.max_tokens)
        size, auxiliary = self.recipe.train.micro_batch_size, trainer.model.auxiliary
        assert trainer.objective
        trainer.load_frozen()
        auxiliary.clear()
        for index, real in trainer.world.accumulation_steps(-(-len(windows) // size)):
            some = windows[index * size : (index + 1) * size]
            batch = trainer.source.finished(read_pairs([stream] * len(some), some, length), some, stream)
            count = float(trainer.objective.count(as_tensors(batch, torch.device("cpu"))))
            trainer.run_objective(batch, 1.0, count, real, None)
        rows = [row for rank in trainer.world.gather(auxiliary.take_rows(trainer.device)) for row in rank]
        found = merge_rows(rows, 1)
        protocol = "the objective on whole preference pairs"
        return {"protocol": protocol, "loss": found.pop("objective"), **found, "targets": len(windows)}

    def _of_the_ema(
        self, sets: list[str], tasks: list[tuple[EvalTask, Evaluate]], done: Container[tuple[str, str]]
    ) -> list[dict[str, Any]]:
        """Evaluate the averaged weights, all at once, since nothing else may see the model while it has them."""
        sets = [name for name in sets if ("validation", name + OF_EMA) not in done]
        evaluations = [evaluate for task, evaluate in tasks if (task.task, task.label + OF_EMA) not in done]
        if not (self.trainer.ema and self.trainer.state.ema_total and (sets or evaluations)):
            return []
        with self.trainer.ema.in_the_model():
            results = [self._validate(name) for name in sets]
            return results + [evaluate(self._scorer) for evaluate in evaluations]

    def has_work(self) -> bool:
        """Tell whether a validation or a task is on schedule at the trainer's step."""
        cadences = [self.recipe.eval.every, *(task.every or 0 for task in self.recipe.eval.tasks)]
        return any(is_due(cadence, self.trainer.state.step) for cadence in cadences)

    def left_undone(self) -> Iterator[dict[str, Any]]:
        """Run the evaluations that a resume finds missing, since a step is saved before it is evaluated."""
        if self.trainer.state.step > self.run.timeline.origin.step:
            yield from self.due({(line["task"], line["name"]) for line in self._results()})

    def check_ending(self) -> None:
        """Raise `Diverged` if the final validation loss is absurd."""
        for line in self._results():
            if line["task"] == "validation" and line.get("weights") != EMA:
                loss = math.nan if line["loss"] is None else line["loss"]
                self.trainer.guard.check_ending(self.trainer.state.guard, loss, self.recipe.model.vocab_size)

    def _results(self) -> list[dict[str, Any]]:
        """Return the recorded results of the trainer's step, on every rank."""
        lines = self.run.evals if self.trainer.world.is_main else ()
        return self.trainer.world.broadcast_json([line for line in lines if line["step"] == self.trainer.state.step])
