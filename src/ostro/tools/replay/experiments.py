"""Scores other pairs of weights and batches, and reruns steps with one thing changed. Writes nothing."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ostro.config.recipe import ParallelSection, ResolvedRecipe, TrainSection
from ostro.data.batches import TrainingBatches
from ostro.parallel.layout import Shard
from ostro.probes.watch import NonFiniteTracer
from ostro.runs.checkpoint import Checkpoint
from ostro.runtime.world import World
from ostro.setup.tuning import with_plain_kernels
from ostro.tools.replay.findings import MAX_SHOWN, Score
from ostro.train.prefetch import StepBatch
from ostro.train.rerun import steps_up_to
from ostro.train.restoring import restore
from ostro.train.state import Rollback
from ostro.train.trainer import HookObserver, Trainer, open_trainer

QUERIES_AND_KEYS = re.compile(r".*\.(q|k|query|key)(_proj|_norm)?\.[^.]+")
HEADROOM = 64  # by which the loss scale is lowered, so that an odd batch's gradient can be measured in fp16


def score(trainer: Trainer, step: int, batches: Sequence[int]) -> Score:
    """Score the trainer's weights on the batches of some steps, in passes that are otherwise those of `step`."""
    losses, norms = [], []
    for batch in map(trainer.batch, batches):
        own = trainer.forward_backward(replace(batch, step=step), loss_scale=max(1.0, trainer.loss_scale / HEADROOM))
        losses.append(float(trainer.world.reduce(own).double().sum()) / max(1, sum(batch.targets)))
        norms.append(trainer.gradient_norm())
    return Score(*(fmean(values) if all(map(math.isfinite, values)) else math.inf for values in (losses, norms)))


@dataclass(frozen=True)
class Weights:
    """A copy of this rank's weights on the host."""

    sharding: ParallelSection
    shards: list[Tensor]
    buffers: dict[str, Tensor]

    @classmethod
    def of(cls, trainer: Trainer) -> "Weights":
        shards = [shard.weight.to("cpu", copy=True) for shard in trainer.layout.shards]
        return cls(trainer.sharding, shards, dict(trainer.layout.buffers.on_host))


@dataclass
class Reruns:
    """The verdict's experiments. Each has a trainer of its own, so that no two models are in memory at once.

    A rerun goes from `start` to just before the step in question, and gives its score on the other batches.
    """

    recipe: ResolvedRecipe
    batches: TrainingBatches
    world: World
    checkpoint: Checkpoint
    rollbacks: list[Rollback]
    start: int
    step: int
    other_batches: list[int]
    overflowed: Weights | None = None  # if the step was not finite in fp16

    def rerun_without(self, steps: list[int]) -> Score:
        changes = [Rollback(diverged_at=step, anchor=self.start, passed_from=step, lr_factor=1) for step in steps]
        return self._rerun("without the odd batches", changes)

    def rerun_with_lr(self, factor: float) -> Score:
        change = Rollback(diverged_at=0, anchor=self.start, passed_from=1, lr_factor=factor)
        return self._rerun("at a lower learning rate", [change])

    def rerun_with_qk_frozen(self) -> Score | None:
        """Rerun with queries and keys frozen. Return None if the model has none that are known by name."""
        if not any(map(QUERIES_AND_KEYS.fullmatch, self.checkpoint.manifest["shapes"])):
            return None
        return self._rerun("with queries and keys frozen", [], QUERIES_AND_KEYS)

    def in_fp32(self) -> tuple[Score, Score] | None:
        """Score the step's weights in fp32, on its batch and on the others, if it overflowed in fp16."""
        if (weights := self.overflowed) is None:
            return None
        unscaled = {key: getattr(TrainSection(), key) for key in ("loss_scale", "loss_scale_growth_steps")}
        sections = {
            "train": self.recipe.train.model_copy(update={"precision": "fp32"} | unscaled),
            "parallel": weights.sharding.model_copy(update={"activation_checkpointing": "all"}),  # to fit as fp16 did
        }
        recipe = with_plain_kernels(self.recipe.model_copy(update=sections))
        with open_trainer(recipe, self.batches, self.world) as trainer:
            trainer.layout.buffers.replace(weights.buffers, trainer.model)
            _put_back(trainer, list(zip(trainer.layout.shards, weights.shards, strict=True)))
            return score(trainer, self.step, [self.step]), score(trainer, self.step, self.other_batches)

    def fingerprint_at(self, step: int) -> str:
        """Replay a second time, and return the weights' fingerprint after `step`."""
        with self._restored([]) as trainer:
            for _ in steps_up_to(trainer, step, "replaying again"):
                trainer.step()
            return trainer.fingerprint()

    def _rerun(self, label: str, changes: list[Rollback], frozen: re.Pattern[str] | None = None) -> Score:
        with self._restored(changes) as trainer:
            held = []
            for current in steps_up_to(trainer, self.step - 1, f"rerunning {label}"):
                if frozen and current == self.start + 1:
                    held = [
                        (each, each.weight.clone()) for each in trainer.layout.shards if frozen.fullmatch(each.name)
                    ]
                trainer.step()
                if held:
                    _put_back(trainer, held)
            return score(trainer, self.step, self.other_batches)

    @contextmanager
    def _restored(self, changes: list[Rollback]) -> Iterator[Trainer]:
        with open_trainer(self.recipe, self.batches, self.world) as trainer:
            restore(trainer, self.checkpoint, [*self.rollbacks, *changes])
            yield trainer


def _put_back(trainer: Trainer, weights: list[tuple[Shard, Tensor]]) -> None:
    for shard, values in weights:
        shard.weight.copy_(values)
    trainer.layout.sync_compute_weights()


def inspect_batch(trainer: Trainer, step: int) -> tuple[tuple[str, str] | None, list[dict[str, Any]]]:
    """Run a step eagerly. Return what went non-finite first, and the documents with the highest loss."""
    tracer = NonFiniteTracer(trainer.model)
    batch = trainer.batch(step)
    shards = trainer.layout.shards
    with tracer.attached():
        losses = trainer.forward_backward(batch, observer=HookObserver(lambda _: tracer.next_micro_batch()))
    losses = trainer.world.reduce(losses)
    culprit = tracer.first(trainer.world)
    if not losses.isfinite().all() and (culprit is None or culprit[1] == "backward"):
        culprit = "head", "forward"
    norms = trainer.sums.gradient_norms().tolist()
    overflowed = [shard.name for shard, norm in zip(shards, norms) if math.isinf(norm)]
    if culprit is None and overflowed:
        culprit = overflowed[-1], "backward"
    return culprit, _documents(trainer, batch, losses, usual=0.0)


def odd_documents(trainer: Trainer, step: int, usual: float) -> list[dict[str, Any]]:
    """Return a step's documents whose loss is furthest from the usual. Repetitive text may have a very low one."""
    batch = trainer.batch(step)
    losses = trainer.world.reduce(trainer.forward_backward(batch))
    return [{"step": step} | each for each in _documents(trainer, batch, losses, usual)]


def _documents(trainer: Trainer, batch: StepBatch, losses: Tensor, usual: float) -> list[dict[str, Any]]:
    documents: list[dict[str, Any]] = []
    samples = [each for group in batch.samples for each in group["samples"]]
    for number, (row, window) in enumerate(zip(losses.nan_to_num(torch.inf, torch.inf), batch.windows)):
        scored = trainer.batches.scored(window)
        for file, record, places, tokens in trainer.batches.excerpts(window):
            if trainer.reads == "text":
                own = row[[place - 1 for place in places if scored[place]]]
            else:  # the row is all of one record
                own = (row.sum() / batch.targets[number]).expand(batch.targets[number])
            if len(own):
                found = {"file": file, "record": record, "loss": float(own.mean()), "targets": len(own), "text": tokens}
                if samples:
                    found |= {"text": tokens + samples[number]["tokens"], "reward": samples[number]["reward"]}
                documents.append(found)
    # A mean over a few tokens says little, so short scraps come last.
    enough = min(8, trainer.recipe.data.seq_len // 2)
    documents.sort(key=lambda each: (each["targets"] >= enough, abs(each["loss"] - usual)), reverse=True)
    return [each | {"text": trainer.batches.corpus.tokenizer.decode(each["text"])} for each in documents[:MAX_SHOWN]]
