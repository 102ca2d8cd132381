"""The first weights of a run that adds tokens to a model."""

from dataclasses import dataclass

from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.model.growing import NewTokens, grown_state, grown_weights
from ostro.model.weights import WeightSource
from ostro.runs.checkpoint import EMA, Checkpoint
from ostro.runs.folder import RunFolder
from ostro.train.restoring import restore
from ostro.train.state import State
from ostro.train.trainer import Trainer


@dataclass(frozen=True)
class _GrownCheckpoint:
    checkpoint: Checkpoint
    old: Architecture
    new: NewTokens

    def source(self, slot: str) -> WeightSource:
        grown = grown_weights if slot == EMA else grown_state
        return grown(self.checkpoint.source(slot), self.old, self.new)

    def whole(self, slot: str, name: str) -> Tensor:
        return self.checkpoint.whole(slot, name)


def with_new_tokens(weights: WeightSource, old: Architecture, run: RunFolder) -> WeightSource:
    return grown_weights(weights, old, _new_tokens(run)) if "new_tokens" in run.metadata else weights


def restore_from_parent(trainer: Trainer, run: RunFolder, parent: RunFolder, step: int) -> None:
    """Weights that have grown have no fingerprint on record. Their files were checked when the fork was opened."""
    checkpoint = parent.checkpoints.exactly(step)
    old = parent.recipe.model.architecture
    if "new_tokens" not in run.metadata:
        restore(trainer, checkpoint)
        return
    state = State.model_validate(checkpoint.manifest["state"])
    saved = _GrownCheckpoint(checkpoint, old, _new_tokens(run))
    trainer.restore(state, with_new_tokens(checkpoint.source(), old, run), saved)


def _new_tokens(run: RunFolder) -> NewTokens:
    return {int(token): pieces for token, pieces in run.metadata["new_tokens"].items()}
