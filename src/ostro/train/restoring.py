"""Between a trainer and the run folder: what a checkpoint and a start event hold."""

from dataclasses import asdict
from typing import Any

from ostro.errors import RunError
from ostro.runs.checkpoint import WEIGHTS, Checkpoint
from ostro.runs.saver import Saver
from ostro.runtime.devices import environment
from ostro.train.arithmetic import arithmetic_fingerprint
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
    if (found := trainer.fingerprint()) != (saved := checkpoint.manifest["fingerprint"]):
        raise RunError(
            f"The weights restored from {checkpoint.path} have the fingerprint {found}, and were saved with {saved}. "
            "Try again, as storage or memory may have failed. If it recurs, remove that checkpoint."
        )


def describe_launch(trainer: Trainer) -> dict[str, Any]:
    """What decides the bits besides the recipe and the data. Every rank must call it."""
    device, own = trainer.device, environment(trainer.device)
    own["arithmetic"] = arithmetic_fingerprint(device, trainer.model.precision)
    facts = {key: own[key] for key in ("host", "hardware", "arithmetic")}
    ranks = trainer.world.gather(facts | {"device": str(device)})
    layout = {
        key: getattr(trainer.sharding, key) for key in ("shard", "reduce", "replicas", "offload", "tensor", "pipeline")
    }
    layout |= {"device": device.type, "processes": trainer.world.size, "threads": trainer.recipe.runtime.threads}
    return own | layout | {"kernels": trainer.kernels(), "ranks": ranks}
