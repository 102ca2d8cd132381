"""Resolves MODEL: a run folder, one of its checkpoints, a Hugging Face folder or a hub id."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ostro.config.architecture import Architecture
from ostro.data.tokenizer import Tokenizer, load_tokenizer
from ostro.errors import InputError, RunError
from ostro.files import read_json
from ostro.hf.families import Family, family_of, read_config
from ostro.hub import fetch
from ostro.progress import Progress
from ostro.runs.checkpoint import MANIFEST, WEIGHTS, Checkpoint
from ostro.runs.folder import RunFolder

if TYPE_CHECKING:
    from ostro.hf.reading import StoredWeights
    from ostro.model.weights import WeightSource

PathLike = str | os.PathLike[str]
_COMPANIONS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
]


@dataclass(frozen=True)
class Trained:
    """A checkpoint of a run."""

    run: RunFolder
    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        return str(self.checkpoint.path.absolute())

    @property
    def architecture(self) -> Architecture:
        return self.run.recipe.model.architecture

    @property
    def family(self) -> Family:
        return family_of(self.architecture)

    @property
    def window(self) -> int:
        return self.run.window

    @property
    def totals(self) -> dict[str, int | None]:
        return {**self.checkpoint.ledger.totals()}

    @property
    def tokenizer(self) -> Tokenizer:
        return self.run.tokenizer

    @property
    def weights(self) -> "WeightSource":
        return self.checkpoint.source()


@dataclass(frozen=True)
class Published:
    """A Hugging Face model. From the hub, each part is downloaded when it is first needed."""

    name: str
    family: Family
    architecture: Architecture

    @property
    def window(self) -> int:
        return self.architecture.context

    @property
    def totals(self) -> dict[str, int | None]:
        return dict.fromkeys(("step", "tokens", "flops", "flops_non_embedding"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.name)

    @cached_property
    def folder(self) -> Path:
        from ostro.hf.reading import WEIGHT_FILES

        return fetch(self.name, ["config.json", *WEIGHT_FILES], "model")

    @property
    def companions(self) -> list[Path]:
        """Its own tokenizer, chat template and generation settings."""
        folder = fetch(self.name, _COMPANIONS, "model")
        return [folder / name for name in _COMPANIONS if (folder / name).is_file()]

    @cached_property
    def weights(self) -> "StoredWeights":
        from ostro.hf.reading import StoredWeights

        return StoredWeights(self.folder, self.family, self.architecture)


Model = Trained | Published


def open_model(model: PathLike, step: int | None = None, checked: bool = False) -> Model:
    """A run means its newest whole checkpoint, unless a step is given.

    Weights are checked by their hashes, but for those of a named checkpoint that has just been `checked`.
    """
    path = Path(model).expanduser()
    if (path / MANIFEST).exists() or RunFolder(path.resolve().parent.parent).checkpoints.holds(path):
        return _at_checkpoint(path.resolve(), step, checked)
    run = RunFolder(path)
    if run.exists() and step is not None:
        return _at_checkpoint(run.checkpoints.exactly(step).path, None, checked)
    if run.exists():
        if (checkpoint := run.checkpoints.newest_whole(slot=WEIGHTS)) is None:
            raise InputError(f"{model} has no whole checkpoint.")
        return Trained(run, checkpoint)
    if step is not None:
        raise InputError(f"A step chooses among a run's checkpoints, and {model} is not a run folder.")
    config = path if path.is_file() else fetch(os.fspath(model), ["config.json"], "model") / "config.json"
    if not config.is_file():
        raise InputError(f"{model} is neither a run folder nor a Hugging Face model: it has no config.json.")
    name = str(config.parent.absolute()) if path.exists() else os.fspath(model)
    return Published(name, *read_config(read_json(config), str(config)))


def _at_checkpoint(path: Path, step: int | None, checked: bool) -> Trained:
    run = RunFolder(path.parent.parent)
    if not run.exists() or not run.checkpoints.holds(path):
        raise InputError(f"{path} is not among a run's checkpoints. It needs its run's recipe and tokenizer.")
    checkpoint = Checkpoint(path)
    if step not in (None, checkpoint.step):
        raise InputError(f"{path} is the checkpoint of step {checkpoint.step}, not {step}.")
    if not checked and (damage := checkpoint.damage(slot=WEIGHTS)):
        raise RunError(f"The checkpoint of step {checkpoint.step} is damaged: {damage}. Choose another step.")
    return Trained(run, checkpoint)


def checkpoint_steps(model: PathLike) -> list[int]:
    """The steps of a run whose weights are whole. The others are named in the log."""
    checkpoints, steps = RunFolder.existing(os.fspath(model)).checkpoints, list[int]()
    progress = Progress("checking checkpoints", len(checkpoints.all()), quiet=True)
    while checkpoint := checkpoints.newest_whole(steps[0] - 1 if steps else None, slot=WEIGHTS):
        steps.insert(0, checkpoint.step)
        progress.update(len(steps))
    progress.update(progress.total)
    return steps
