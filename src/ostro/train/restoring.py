"""Between a trainer and the run folder: what a checkpoint and a start event hold."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from ostro.errors import RunError
from ostro.optim.foreign import SLOT
from ostro.plugins.patches import patched_by_script
from ostro.runs.checkpoint import EMA, WEIGHTS, Checkpoint
from ostro.runs.saver import Rows, Saver, Slots
from ostro.runtime.devices import environment
from ostro.train.arithmetic import arithmetic_fingerprint
from ostro.train.state import Rollback, State
from ostro.train.trainer import Trainer


def tensors_to_save(trainer: Trainer) -> Slots:
    """This rank's, weights first. The optimizer's state is left out until it has made an update."""
    state, layout = trainer.state, trainer.layout
    sharded = {WEIGHTS: [shard.weight for shard in layout.shards]} | (trainer.optimizer.state if state.updates else {})
    if trainer.ema and state.ema_total:
        sharded[EMA] = trainer.ema.tensors
    slots: Slots = {}
    for slot, tensors in sharded.items():
        counted = [(shard, layout.whole_rows(shard, tensor)) for shard, tensor in zip(layout.shards, tensors)]
        slots[slot] = {shard.name: Rows(rows, shard.counted.start) for shard, rows in counted if len(rows)}
    if trainer.world.is_main:
        for name, buffer in layout.buffers.tensors.items():
            slots[WEIGHTS][name] = Rows(torch.atleast_1d(buffer), must_be_finite=False)
    if state.updates:
        slots[SLOT] = {name: Rows(tensor) for name, tensor in trainer.optimizer.other_state().items()}
    return slots


def save(trainer: Trainer, saver: Saver) -> None:
    state = trainer.state
    layout = trainer.layout
    slots = tensors_to_save(trainer)
    shapes = {shard.name: shard.shape for shard in layout.shards}
    header = {
        "ledger": asdict(trainer.batches.timeline.after(state.step)),
        "fingerprint": trainer.fingerprint(),
        "state": state.model_dump(),
        "shapes": shapes | {name: tuple(buffer.shape) for name, buffer in layout.buffers.tensors.items()},
    }
    saver.save(state.step, slots, header | _ema_fingerprint(trainer))


def _ema_fingerprint(trainer: Trainer) -> dict[str, str]:
    if not (trainer.ema and trainer.state.ema_total):
        return {}
    return {"ema_fingerprint": trainer.sums.fingerprint(weights=trainer.ema.tensors)}


def restore(trainer: Trainer, checkpoint: Checkpoint, rollbacks: Sequence[dict[str, Any]] = ()) -> None:
    """`rollbacks` are the run's, for repeating steps on which one bears that came after the checkpoint."""
    trainer.restore(State.model_validate(checkpoint.manifest["state"]), checkpoint.source(), checkpoint)
    if rollbacks:
        trainer.state.guard.rollbacks = [Rollback(**each) for each in rollbacks]
    for key, found in ({"fingerprint": trainer.fingerprint()} | _ema_fingerprint(trainer)).items():
        if found != (saved := checkpoint.manifest[key]):
            raise RunError(
                f"The weights restored from {checkpoint.path} have the {key} {found}, and were saved with {saved}. "
                "Try again, as storage or memory may have failed. If it recurs, remove that checkpoint."
            )


def describe_launch(trainer: Trainer) -> dict[str, Any]:
    """What decides the bits besides the recipe and the data. Every rank must call it."""
    device = trainer.device
    own = environment(trainer.device)
    own["arithmetic"] = arithmetic_fingerprint(device, trainer.model.precision)
    if not trainer.recipe.model.is_built_in:
        own["versions"]["transformers"] = version("transformers")
    device_setup = {key: own[key] for key in ("host", "hardware", "arithmetic")}
    ranks = trainer.world.gather(device_setup | {"device": str(device)})
    layout = {
        key: getattr(trainer.sharding, key)
        for key in ("shard", "reduce", "replicas", "offload", "tensor", "pipeline", "expert", "context")
    }
    layout |= {"device": device.type, "processes": trainer.world.size, "threads": trainer.recipe.runtime.threads}
    if patched := patched_by_script():
        own["patched"] = patched
    return own | layout | {"kernels": trainer.recipe.runtime.kernels, "ranks": ranks}
