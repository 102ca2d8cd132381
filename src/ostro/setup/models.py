"""Opens a MODEL: a run, a checkpoint, an average of some, a Hugging Face folder, a URL of one of those, or a hub id."""

import logging
import os
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ostro.config.architecture import MODEL_KINDS, Architecture
from ostro.config.recipe import Plugin
from ostro.data.storage import content_hash
from ostro.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from ostro.data.tokenizer_files import MODEL_FILES, TOKENIZER_EXTRAS, TOKENIZER_SETTINGS, Files, read_files
from ostro.errors import InputError, RunError
from ostro.files import read_json
from ostro.hf.families import Family, family_of
from ostro.hub import fetch, is_hub_id
from ostro.progress import Progress
from ostro.runs.checkpoint import EMA, MANIFEST, WEIGHTS, Checkpoint
from ostro.runs.events import refuse_foreign, suspicion
from ostro.runs.folder import RunFolder
from ostro.setup.downloading import download_model, download_up_to
from ostro.setup.trusting import plugins_for
from ostro.specs import open_config, spec_of
from ostro.urls import is_url

if TYPE_CHECKING:
    from torch import Tensor

    from ostro.evals.scoring import Scorer
    from ostro.hf.tensors import FolderWeights
    from ostro.model.weights import WeightSource

log = logging.getLogger("ostro")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Trained:
    """A checkpoint of a run."""

    run: RunFolder
    checkpoint: Checkpoint
    averaged: str | None = field(default=None, kw_only=True)  # describes weights that are not the checkpoint's own

    @property
    def name(self) -> str:
        return str(self.checkpoint.path.absolute())

    @property
    def architecture(self) -> Architecture:
        return self.run.recipe.model.architecture

    @cached_property
    def family(self) -> Family:
        patched = [name for event in self.run.events.undamaged() for name in event.get("patched", ())]
        if name := next((name for name in patched if name.startswith("ostro.model")), None):
            raise InputError(f"No Hugging Face class computes this model: the script that trained it replaced {name}.")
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

    @cached_property
    def weights(self) -> "WeightSource":
        return self.checkpoint.source()

    def describes(self, result: dict[str, object]) -> bool:
        """Tell whether a line of the run's evaluations was scored with this kind of weights."""
        return "weights" not in result and not self.averaged

    def plugins(self, trust_code: bool, asked: bool = False) -> list[Plugin]:
        """Return the plug-ins to load before the model is built, or all of them if they are `asked` for."""
        return plugins_for(self.run, trust_code, MODEL_KINDS, asked)


@dataclass(frozen=True)
class Averaged(Trained):
    """The mean of the weights of some of a run's checkpoints."""

    members: tuple[Checkpoint, ...]  # oldest first; the last is `checkpoint`

    @cached_property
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


@dataclass(frozen=True)
class Ema(Trained):
    """The exponential moving average of the weights that a checkpoint holds."""

    @cached_property
    def weights(self) -> "WeightSource":
        average, last = self.checkpoint.source(EMA), self.checkpoint.source()
        files = [file for file in self.checkpoint.manifest["files"].values() if file["slot"] == EMA]
        averaged = {name for file in files for name in file["rows"]}  # buffers are not
        return lambda name, rows: average(name, rows) if name in averaged else last(name, rows)

    def describes(self, result: dict[str, object]) -> bool:
        return result.get("weights") == EMA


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
        from ostro.hf.tensors import ADAPTER, WEIGHT_FILES

        return fetch(self.name, ["config.json", ADAPTER, *WEIGHT_FILES], "model")

    @cached_property
    def small_files(self) -> Files:
        """Its configs, tokenizer, chat templates and licence."""
        patterns = [*TOKENIZER_SETTINGS, *TOKENIZER_EXTRAS, *MODEL_FILES]
        return read_files(fetch(self.name, patterns, "model"), patterns, strict=True)

    @cached_property
    def weights(self) -> "FolderWeights":
        return spec_of(self.architecture).stored_weights(self.folder, self.family)

    def plugins(self, trust_code: bool, asked: bool = False) -> list[Plugin]:
        return []


Model = Trained | Published


def tokenizer_of(source: Model) -> Tokenizer | None:
    return source.tokenizer if isinstance(source, Trained) or has_tokenizer(source.name) else None


def weights_hash(source: Model | Checkpoint) -> object:
    """Identify a model's weights by their content. A hub model's name has its commit."""
    if not isinstance(source, Published):
        return (source.checkpoint if isinstance(source, Trained) else source).manifest["fingerprint"]
    if is_hub_id(source.name):
        return source.name
    return [
        content_hash(file) for file in sorted([source.folder / "config.json", *source.folder.glob("*.safetensors")])
    ]


def open_model(
    model: PathLike, step: int | None = None, checked: bool = False, implementation: str | None = None
) -> Model:
    """Open a model by path, URL or hub id. A run means its newest intact checkpoint, unless a step is given.

    Weights are checked by their hashes, but for those of a named checkpoint that has just been `checked`. What
    `api.load` has returned is taken with the weights that it now has.
    """
    if is_loaded(model, step):
        return _as_it_is_now(cast("Scorer", model))
    if is_url(model):
        model = download_model(str(model), step)
    path = Path(model).expanduser()
    if (path / MANIFEST).exists() or RunFolder(path.resolve().parent.parent).checkpoints.holds(path):
        return _at_checkpoint(path.resolve(), step, checked)
    run = RunFolder(path)
    if run.exists() and step is not None:
        return _at_checkpoint(run.checkpoints.exactly(step).path, None, checked)
    if run.exists():
        if (checkpoint := run.checkpoints.newest_intact(slot=WEIGHTS)) is None:
            raise InputError(f"{model} has no whole checkpoint.")
        _check_origin(run, [checkpoint])
        return Trained(run, checkpoint)
    if step is not None:
        raise InputError(f"A step chooses among a run's checkpoints, and {model} is not a run folder.")
    config = path if path.is_file() else fetch(os.fspath(model), ["config.json"], "model") / "config.json"
    if not config.is_file():
        raise InputError(f"{model} is neither a run folder nor a Hugging Face model: it has no config.json.")
    name = str(config.parent.absolute()) if path.exists() else os.fspath(model)
    return Published(name, *open_config(read_json(config), str(config), implementation))


def still_names(name: str, pinned: str) -> bool:
    """Tell whether `name` is a model that has been `pinned`, or the run of that checkpoint. Neither need exist."""
    path = Path(name).expanduser().absolute()
    return name == pinned or path == Path(pinned) or path / "checkpoints" == Path(pinned).parent


def is_loaded(model: object, step: int | None = None) -> bool:
    if hasattr(model, "source") and step is not None:
        raise InputError("A model that is loaded has its step already. Give the step to `load`.")
    return hasattr(model, "source")


def _as_it_is_now(scorer: "Scorer") -> Model:
    from ostro.model.weights import read_like, state_of

    source, state = copy(scorer.source), state_of(scorer.model)
    now = {name: tensor.detach().cpu() for name, tensor in state.items()}
    if not all(each.equal(read_like(source.weights, name, each).to(each.dtype)) for name, each in now.items()):
        weights: Any = lambda name, rows: now[name].reshape(-1, *now[name].shape[1:])[rows.start : rows.stop]  # noqa: E731
        weights.dtype = next(iter(now.values())).dtype
        vars(source).update(weights=weights, averaged="weights that were changed after loading")
    return source


def _at_checkpoint(path: Path, step: int | None, checked: bool) -> Trained:
    run = RunFolder(path.parent.parent)
    if not run.exists() or not run.checkpoints.holds(path):
        raise InputError(f"{path} is not among a run's checkpoints. It needs its run's recipe and tokenizer.")
    checkpoint = Checkpoint(path)
    if step not in (None, checkpoint.step):
        raise InputError(f"{path} is the checkpoint of step {checkpoint.step}, not {step}.")
    if not checked and (damage := checkpoint.damage(slot=WEIGHTS)):
        raise RunError(f"The checkpoint of step {checkpoint.step} is damaged: {damage}. Choose another step.")
    if not checked:
        _check_origin(run, [checkpoint])
    return Trained(run, checkpoint)


def _check_origin(run: RunFolder, checkpoints: list[Checkpoint]) -> None:
    refuse_foreign(run, checkpoints)
    if checkpoints and (reason := suspicion(run, checkpoints[-1].step)):
        log.warning("%s", reason)


def intact_checkpoints(model: PathLike) -> list[Trained]:
    """List a run's checkpoints whose weights are intact, oldest first. The others are named in the log."""
    if is_url(model):
        model = download_model(str(model), every_step=True)
    run = RunFolder.existing(os.fspath(model))
    whole = []
    checkpoints = run.checkpoints.all()
    progress = Progress("checking checkpoints", len(checkpoints), quiet=True)
    for done, checkpoint in enumerate(checkpoints, 1):
        if damage := checkpoint.damage(slot=WEIGHTS):
            log.warning("Passing over the damaged checkpoint of step %d: %s.", checkpoint.step, damage)
        else:
            whole.append(Trained(run, checkpoint))
        progress.update(done)
    _check_origin(run, [each.checkpoint for each in whole])
    return whole


def mean_of(model: PathLike, last: Model, count: int) -> Averaged:
    """Average `count` checkpoints, up to the one that `model` has been opened at."""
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
    words = f"the mean of steps {', '.join(str(member.step) for member in members)}"
    if len({later.step - earlier.step for earlier, later in pairwise(members)}) > 1:
        log.warning("Taking %s. They are unevenly spaced, and each counts the same.", words)
    return Averaged(last.run, last.checkpoint, tuple(members), averaged=words)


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
    return Ema(source.run, checkpoint, averaged=f"the EMA with decay {source.run.recipe.train.ema_decay}")
