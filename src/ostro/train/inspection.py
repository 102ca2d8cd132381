"""Probes one step, without touching the pass that training learns from."""

from collections.abc import Iterator
from contextlib import contextmanager

from ostro.probes.watch import Probes
from ostro.train.trainer import Trainer


@contextmanager
def probed(trainer: Trainer, probes: Probes, step: int) -> Iterator[None]:
    """Enclose a step. Activations are taken first, in a pass whose gradients the step then overwrites."""
    if probes.settings.activations or probes.settings.gradients:
        with probes.attached() as watcher:
            trainer.backpropagate(step, trainer.batches.windows(step), probes.settings.micro_batches, watcher)
    watched = [index for index, shard in enumerate(trainer.layout.shards) if probes.watches(shard)]
    before = {index: trainer.layout.shards[index].weight.clone() for index in watched}
    loss_scale = trainer.loss_scale
    yield
    for index in watched:
        shard = trainer.layout.shards[index]
        tensors = {"weight": shard.weight, "gradient": shard.gradient / loss_scale}
        tensors |= {slot: each[index] for slot, each in trainer.optimizer.state.items()}
        probes.observe_parameter(shard, tensors | {"update": shard.weight - before.pop(index)})
