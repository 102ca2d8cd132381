"""Saves and restores a trainer, and describes a launch for its start event."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ostro.config.architecture import Architecture, derive_sizes, override
from ostro.config.presets import PRESETS
from ostro.config.recipe import OptimSection, ParallelSection
from ostro.errors import RunError
from ostro.model.loss import LossSettings
from ostro.model.surgery import grown_state, grown_weights
from ostro.model.transformer import Transformer
from ostro.model.weights import WeightSource, initial_weights, skeleton
from ostro.ops.arithmetic import arithmetic
from ostro.ops.kernels import PLAIN, portable_kernels
from ostro.optim.adamw import AdamW
from ostro.optim.base import Parameter, settings_of
from ostro.optim.torch_adapter import SLOT
from ostro.parallel.apply import parallelize
from ostro.parallel.norms import ParameterSums
from ostro.plugins.loading import patched_by_script
from ostro.runs.checkpoint import EMA, WEIGHTS, Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.saver import Rows, Saver, Slots
from ostro.runtime.world import World, environment
from ostro.specs import spec_of
from ostro.train.state import Rollback, State
from ostro.train.trainer import Trainer

# The inputs of `arithmetic_fingerprint`. Frozen, since its result is compared with what earlier launches recorded.
FAMILIES = ("gpt2-small", "llama-2-7b")
SHAPE = {"layers": 1, "width": 64, "heads": 2, "kv_heads": 2, "mlp_width": 256, "vocab_size": 256, "context": 64}
OPTIMIZER = OptimSection(betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
PORTABLE = {1: "50fc18e818a70eed"}  # what each version of the portable arithmetic gives, everywhere


def tensors_to_save(trainer: Trainer) -> Slots:
    """Collect this rank's tensors, weights first. The optimizer's state is left out until it has made an update."""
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


def restore(trainer: Trainer, checkpoint: Checkpoint, rollbacks: Sequence[Rollback] = ()) -> None:
    """Load a checkpoint, and check its fingerprints. To rerun steps, give the `rollbacks` that bear on them."""
    trainer.restore(State.model_validate(checkpoint.manifest["state"]), checkpoint.source(), checkpoint)
    if rollbacks:
        trainer.state.guard.rollbacks = list(rollbacks)
    for key, found in ({"fingerprint": trainer.fingerprint()} | _ema_fingerprint(trainer)).items():
        if found != (saved := checkpoint.manifest[key]):
            raise RunError(
                f"The weights restored from {checkpoint.path} have the {key} {found}, and were saved with {saved}. "
                "Try again, as storage or memory may have failed. If it recurs, remove that checkpoint."
            )


def describe_launch(trainer: Trainer) -> dict[str, Any]:
    """Describe what decides the bits besides the recipe and the data. Every rank must call it."""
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


@dataclass(frozen=True)
class _GrownCheckpoint:
    """A checkpoint's optimizer state and EMA, with rows added for new tokens."""

    checkpoint: Checkpoint
    old: Architecture
    run: RunFolder

    def source(self, slot: str) -> WeightSource:
        grown = grown_weights if slot == EMA else grown_state
        return with_new_tokens(self.checkpoint.source(slot), self.old, self.run, grown)

    def whole(self, slot: str, name: str) -> Tensor:
        return self.checkpoint.whole(slot, name)


def with_new_tokens(
    weights: WeightSource, old: Architecture, run: RunFolder, grown: Callable[..., WeightSource] = grown_weights
) -> WeightSource:
    """Return the weights with rows for the tokens that the run adds, if any."""
    if run.metadata.new_tokens is None:
        return weights
    new = {int(token): pieces for token, pieces in run.metadata.new_tokens.items()}
    return grown(weights, spec_of(old).vocabulary_parameters(), old.vocab_size, new)


def restore_from_parent(trainer: Trainer, run: RunFolder, parent: RunFolder, step: int) -> None:
    """Restore a fork's trainer from its parent's checkpoint.

    Weights that have grown have no fingerprint on record. Their files were checked when the fork was opened.
    """
    checkpoint = parent.checkpoints.exactly(step)
    old = parent.recipe.model.architecture
    if run.metadata.new_tokens is None:
        restore(trainer, checkpoint)
        return
    state = State.model_validate(checkpoint.manifest["state"])
    trainer.restore(state, with_new_tokens(checkpoint.source(), old, run), _GrownCheckpoint(checkpoint, old, run))


def arithmetic_fingerprint(device: torch.device, precision: torch.dtype) -> str:
    """Hash one eager training step of two tiny models, in this process alone.

    The hash changes with the kernels, for whatever reason they do: a library's environment variable, a driver, or a
    release of Ostro.
    """
    tokens = torch.from_numpy(np.arange(2 * 65).reshape(2, 65) * 37 % SHAPE["vocab_size"]).to(device)
    kernels = portable_kernels() if arithmetic().is_portable else PLAIN
    results = []
    for family in FAMILIES:
        config = derive_sizes(override(PRESETS[family], SHAPE))
        layout = parallelize(
            skeleton(config, precision), World(), device, ParallelSection(shard="none"), kernels=kernels
        )
        layout.load(initial_weights(config, seed=0))
        layout.run(World().accumulation_steps(1), 1, partial(_loss, layout.model, tokens), False, 1.0)
        layout.close()
        settings = settings_of(layout.specs, OPTIMIZER)
        optimizer = AdamW([Parameter(shard, settings[shard.name]) for shard in layout.shards], OPTIMIZER)
        optimizer.update(1, lr=0.01, gradient_factor=1e-8)  # or it would be only a sign
        sums = ParameterSums(layout.shards, World())
        results += [sums.gradient_norms().tolist(), sums.fingerprint()]
    found = hashlib.sha256(repr(results).encode()).hexdigest()[:16]
    version = arithmetic().version
    if version is not None and found != PORTABLE[version]:
        raise RunError(
            f"The portable arithmetic gave {found} for a fixed computation on {device}, and must give "
            f"{PORTABLE[version]} everywhere. This device is faulty, a script has patched the model, or torch "
            f"{torch.__version__} or NumPy {np.__version__} computes unlike those that were tested. Try another "
            "machine or other versions, or use runtime.arithmetic=native."
        )
    return found


def _loss(model: Transformer, tokens: Tensor, *_: object) -> Tensor:
    return model.loss(tokens[:, :-1], tokens[:, 1:], None, LossSettings(1.0))[0]
