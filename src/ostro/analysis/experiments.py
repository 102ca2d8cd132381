"""Scores other pairs of weights and batches, and reruns a stretch with one thing changed. Writes nothing."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from torch import Tensor

from ostro.analysis.findings import Score
from ostro.config.recipe import ParallelSection, Recipe, TrainSection
from ostro.data.batches import TrainingBatches
from ostro.parallel.layout import Shard
from ostro.parallel.sums import total_norm
from ostro.progress import Progress
from ostro.runs.checkpoint import Checkpoint
from ostro.runtime.world import World
from ostro.setup.kernels import with_plain_kernels
from ostro.train.process import open_trainer
from ostro.train.restoring import restore
from ostro.train.state import Rollback
from ostro.train.trainer import Trainer

QUERIES_AND_KEYS = re.compile(r".*\.(q|k|query|key)(_proj|_norm)?\.[^.]+")
HEADROOM = 64  # by which the loss scale is lowered, so that an odd batch's gradient can be measured in fp16


def score(trainer: Trainer, step: int, batches: Sequence[int]) -> Score:
    """Of the trainer's weights on the batches of some steps, in passes that are otherwise those of `step`."""
    state = trainer.state
    scale = trainer.state.loss_scale
    trained = [not settings.frozen for _, settings in trainer.optimizer.parameters]
    losses, norms = [], []
    state.loss_scale = scale and max(1.0, scale / HEADROOM)
    for windows in map(trainer.batches.windows, batches):
        total = trainer.world.reduce(trainer.backpropagate(step, windows)).double().sum()
        losses.append(float(total) / max(1, sum(trainer.targets(windows))))
        norms.append(total_norm(compress(trainer.sums.gradient_norms().tolist(), trained)) / trainer.loss_scale)
    state.loss_scale = scale
    return Score(*(fmean(values) if all(map(math.isfinite, values)) else math.inf for values in (losses, norms)))


@dataclass(frozen=True)
class Weights:
    """This rank's, on the host."""

    sharding: ParallelSection
    shards: list[Tensor]
    buffers: dict[str, Tensor]

    @classmethod
    def of(cls, trainer: Trainer) -> "Weights":
        shards = [shard.weight.to("cpu", copy=True) for shard in trainer.layout.shards]
        return cls(trainer.sharding, shards, dict(trainer.layout.buffers.on_host))


@dataclass
class Reruns:
    """Each experiment has a trainer of its own, so that no two models are in memory at once."""

    recipe: Recipe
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
        if not any(map(QUERIES_AND_KEYS.fullmatch, self.checkpoint.manifest["shapes"])):
            return None
        return self._rerun("with queries and keys frozen", [], QUERIES_AND_KEYS)

    def in_fp32(self) -> tuple[Score, Score] | None:
        if (weights := self.overflowed) is None:
            return None
        unscaled = {key: getattr(TrainSection(), key) for key in ("loss_scale", "loss_scale_growth_steps")}
        sections = {
            "train": self.recipe.train.model_copy(update={"precision": "fp32"} | unscaled),
            "parallel": weights.sharding.model_copy(update={"activation_checkpointing": "all"}),  # to fit as fp16 did
        }
        with open_trainer(
            with_plain_kernels(self.recipe.model_copy(update=sections)), self.batches, self.world
        ) as trainer:
            trainer.layout.buffers.replace(weights.buffers, trainer.model)
            _put_back(trainer, list(zip(trainer.layout.shards, weights.shards, strict=True)))
            return score(trainer, self.step, [self.step]), score(trainer, self.step, self.other_batches)

    def fingerprint_at(self, step: int) -> str:
        with self._restored([]) as trainer:
            for _ in self._steps(trainer, "replaying again", step):
                trainer.step()
            return trainer.fingerprint()

    def _rerun(self, label: str, changes: list[Rollback], frozen: re.Pattern[str] | None = None) -> Score:
        with self._restored(changes) as trainer:
            held = []
            for current in self._steps(trainer, f"rerunning {label}", self.step - 1):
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
            restore(trainer, self.checkpoint)
            trainer.state.guard.rollbacks = [*self.rollbacks, *changes]
            yield trainer

    def _steps(self, trainer: Trainer, label: str, last: int) -> Iterator[int]:
        progress = Progress(label, last, trainer.state.step, quiet=True)
        for current in range(trainer.state.step + 1, last + 1):
            yield current
            progress.update(current)


def _put_back(trainer: Trainer, weights: list[tuple[Shard, Tensor]]) -> None:
    for shard, values in weights:
        shard.weight.copy_(values)
    trainer.layout.publish()
