"""Between a trainer and the run folder: what a checkpoint and a start event hold."""

from dataclasses import asdict
from typing import Any

from ostro.parallel.runtime import environment
from ostro.runs.checkpoint import WEIGHTS, Checkpoint
from ostro.runs.saver import Saver
from ostro.train.state import State
from ostro.train.trainer import Trainer


def save(trainer: Trainer, saver: Saver) -> None:
    """The optimizer's slots are left out while they are still zero."""
    state, shards = trainer.state, trainer.layout.shards
    slots = {WEIGHTS: [shard.weight for shard in shards]} | (trainer.optimizer.slots if state.updates else {})
    slots = {slot: list(map(trainer.layout.whole_rows, shards, tensors)) for slot, tensors in slots.items()}
    header = {
        "ledger": asdict(trainer.batches.timeline.after(state.step)),
        "fingerprint": trainer.fingerprint(),
        "state": state.model_dump(),
    }
    saver.save(state.step, shards, slots, header)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    trainer.restore(State.model_validate(checkpoint.manifest["state"]), checkpoint.source(), checkpoint.source)


def describe_launch(trainer: Trainer) -> dict[str, Any]:
    layout = {
        key: getattr(trainer.sharding, key) for key in ("shard", "reduce", "replicas", "offload", "tensor", "pipeline")
    }
    return (
        environment(trainer.device)
        | layout
        | {"device": trainer.device.type, "processes": trainer.world.size, "threads": trainer.recipe.runtime.threads}
    )
