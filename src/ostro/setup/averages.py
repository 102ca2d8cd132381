"""Models that are averages of a run's weights: the mean of some checkpoints, or the EMA that one of them holds."""

import logging
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from ostro.errors import InputError, RunError
from ostro.runs.checkpoint import EMA, WEIGHTS, Checkpoint
from ostro.runs.provenance import refuse_foreign
from ostro.setup.downloading import download_model, download_up_to
from ostro.setup.models import Model, PathLike, Trained
from ostro.urls import is_url

if TYPE_CHECKING:
    from torch import Tensor

    from ostro.model.weights import WeightSource

log = logging.getLogger("ostro")


@dataclass(frozen=True)
class Mean(Trained):
    members: tuple[Checkpoint, ...]  # oldest first; the last is `checkpoint`

    @property
    def weights(self) -> "WeightSource":
        sources = [member.source() for member in self.members]

        def read(name: str, rows: range) -> "Tensor":
            last = sources[-1](name, rows)
            if not last.is_floating_point():
                return last
            total = last.double()
            for source in sources[:-1]:
                total += source(name, rows)
            return (total / len(sources)).to(last.dtype)

        return read

    @property
    def averaged(self) -> str:
        return f"the mean of steps {', '.join(str(member.step) for member in self.members)}"

    def describes(self, result: dict[str, object]) -> bool:
        return False


@dataclass(frozen=True)
class Ema(Trained):
    @property
    def weights(self) -> "WeightSource":
        average, last = self.checkpoint.source(EMA), self.checkpoint.source()
        files = [file for file in self.checkpoint.manifest["files"].values() if file["slot"] == EMA]
        averaged = {name for file in files for name in file["rows"]}  # buffers are not
        return lambda name, rows: average(name, rows) if name in averaged else last(name, rows)

    @property
    def averaged(self) -> str:
        return f"the EMA with decay {self.run.recipe.train.ema_decay}"

    def describes(self, result: dict[str, object]) -> bool:
        return result.get("weights") == EMA


def mean_of(model: PathLike, last: Model, count: int) -> Mean:
    """The mean of `count` checkpoints, up to the one that `model` has been opened at."""
    if count < 1:
        raise InputError(f"--average takes a number of checkpoints, at least 1, not {count}.")
    if not isinstance(last, Trained):
        raise InputError(f"--average takes the mean of a run's checkpoints, and {model} is not a run.")
    if is_url(model):
        download_up_to(str(model), last.checkpoint.step, count)
    start = last.run.timeline.origin.step  # whose weights are random, or have yet to learn what this run teaches
    usable = [each for each in last.run.checkpoints.all() if start < each.step <= last.checkpoint.step]
    if len(usable) < count:
        raise InputError(
            f"{model} has {len(usable)} checkpoint(s) after its start and up to step {last.checkpoint.step}, too few "
            f"for --average {count}. Lower that. A run keeps more with checkpoint.keep or checkpoint.permanent."
        )
    members = usable[-count:]
    for member in members[:-1]:
        if damage := member.damage(slot=WEIGHTS):
            raise RunError(f"Cannot average step {member.step}: {damage}. Lower --average, or remove that checkpoint.")
    refuse_foreign(last.run, members)
    mean = Mean(last.run, last.checkpoint, tuple(members))
    if len({later.step - earlier.step for earlier, later in pairwise(members)}) > 1:
        log.warning("Taking %s. They are unevenly spaced, and each counts the same.", mean.averaged)
    return mean


def ema_of(model: PathLike, source: Model) -> Ema:
    if not isinstance(source, Trained):
        raise InputError(f"--ema takes the average that a run has kept, and {model} is not a run.")
    checkpoint = source.checkpoint
    if not source.run.recipe.train.ema_decay:
        raise InputError(
            f"{model} was trained without train.ema_decay, so it has no EMA. --average N takes the mean of checkpoints."
        )
    if not checkpoint.has(EMA):
        raise InputError(f"{model} has no EMA at step {checkpoint.step}, before its first update. Choose a later step.")
    if is_url(model):
        download_model(str(model), checkpoint.step, slot=None)
    if damage := checkpoint.damage(slot=EMA):
        raise RunError(f"The EMA of step {checkpoint.step} is damaged: {damage}. Choose another step.")
    return Ema(source.run, checkpoint)
