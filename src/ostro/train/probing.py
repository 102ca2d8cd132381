"""Probes a step, without touching the pass that training learns from."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

from ostro.config.fields import is_due
from ostro.data.batches import Batch
from ostro.probes.watch import Probes
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.train.callbacks import Callback, Step
from ostro.train.trainer import HookObserver, Trainer

KIND = "gradient_noise"
SMOOTHED_OVER = 10  # probes


class Prober(Callback):
    """Probes the training steps and the validation passes that are due, and writes what it saw."""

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
        """Read the last training lines of probes.jsonl, which a resume and a rollback cut back.

        Lines of validation may lie between them.
        """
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


@contextmanager
def probed(trainer: Trainer, probes: Probes, step: int) -> Iterator[None]:
    """Probe the step inside the block. Activations are taken first, in a pass whose gradients it overwrites."""
    if probes.settings.activations or probes.settings.gradients:
        batch = trainer.batch(step)
        with probes.attached() as watcher:
            passes = trainer.layout.data_ranks.accumulation_steps(
                min(batch.micro_batches, probes.settings.micro_batches)
            )
            trainer.forward_backward(batch, passes, HookObserver(watcher))
    watched = [index for index, shard in enumerate(trainer.layout.shards) if probes.watches(shard)]
    before = {index: trainer.layout.shards[index].weight.clone() for index in watched}
    loss_scale = trainer.loss_scale
    yield
    for index in watched:
        shard = trainer.layout.shards[index]
        tensors = {"weight": shard.weight, "gradient": shard.gradient / loss_scale}
        tensors |= {slot: each[index] for slot, each in trainer.optimizer.state.items()}
        probes.observe_parameter(shard, tensors | {"update": shard.weight - before.pop(index)})


class PartGradient(NamedTuple):
    targets: float  # where an objective counts something else, such as pairs, its share of that in the step's targets
    norm: float  # of its mean gradient


def part_gradients(trainer: Trainer, step: int, parts: int) -> list[PartGradient]:
    """Measure the gradient norms of parts of a step's batch, or of none if it has one micro-batch.

    The step then overwrites these passes' gradients. Each part's is summed by the run's own reducer, so every layout
    serves.
    """
    batch = trainer.batch(step)
    count = batch.micro_batches
    parts = min(parts, count)
    if parts < 2:
        return []
    counts = batch.counts or [sum(batch.targets[batch.rows(index)]) for index in range(count)]
    found = []
    for first, stop in pairwise(count * part // parts for part in range(parts + 1)):
        if counted := sum(counts[first:stop]):
            own = trainer.layout.data_ranks.accumulation_steps(stop - first)
            trainer.forward_backward(batch, [(first + index, real) for index, real in own])
            targets = counted * sum(batch.targets) / sum(counts)
            found.append(PartGradient(targets, trainer.gradient_norm() * sum(counts) / counted))
    return found


def noise_record(parts: list[PartGradient], grad_norm: float, earlier: Iterable[Record]) -> dict[str, Any]:
    """Estimate the gradient noise scale (McCandlish et al. 2018) for a line of probes, given the `earlier` lines.

    A mean gradient over n targets has an expected squared norm of `signal + noise / n`. The parts give that for small n
    and the step for a large one. The entry is empty if there is nothing to estimate from.
    """
    if len(parts) < 2:
        return {}
    targets = sum(part.targets for part in parts)
    spread = math.fsum(part.targets * part.norm * part.norm for part in parts) - targets * grad_norm * grad_norm
    if not math.isfinite(spread):
        return {}
    noise = spread / (len(parts) - 1)
    values: dict[str, Any] = {"signal": grad_norm * grad_norm - noise / targets, "noise": noise}
    recent = [*(line[KIND]["model"]["noise_scale"] for line in earlier if KIND in line), values][-SMOOTHED_OVER:]
    return {KIND: {"model": {"noise_scale": values | {"latest": _ratio([values]), "smoothed": _ratio(recent)}}}}


def _ratio(estimates: list[dict[str, float]]) -> float | None:
    """Return the mean noise over the mean signal, or None if the signal comes out negative or zero.

    Both terms are unbiased and their ratio is not, so they are averaged apart.
    """
    signal, noise = (math.fsum(each[key] for each in estimates) for key in ("signal", "noise"))
    return noise / signal if signal > 0 else None
