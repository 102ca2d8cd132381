"""`export`: writes a model in Hugging Face's format, to a folder or a URL, and checks it against transformers."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import torch

from ostro.config.architecture import Architecture
from ostro.data.tokenizer_files import CARD, NOTICES, is_export
from ostro.errors import InputError, OstroError
from ostro.files import local_path
from ostro.hf import writing
from ostro.hf.writing import LOADED_FILES, carried_notices
from ostro.model.surgery import folded
from ostro.model.weights import WeightSource
from ostro.plugins.loading import loaded
from ostro.runs.checkpoint import EMA
from ostro.runs.events import refuse_suspect
from ostro.runs.folder import RunFolder
from ostro.runs.store import Store
from ostro.setup.models import (
    Model,
    PathLike,
    Published,
    Trained,
    ema_of,
    intact_checkpoints,
    is_loaded,
    mean_of,
    open_model,
)
from ostro.tools.hf_folder import results_by_step, write_folder
from ostro.tools.text import Lines
from ostro.tools.verify import check_export
from ostro.urls import hide, is_url

log = logging.getLogger("ostro")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CONFIG = "config.json"  # removed first and uploaded last: without it nothing takes the folder for a model


@dataclass(frozen=True)
class Exported:
    path: str
    step: int | None
    architecture: str
    max_abs_diff: float | None  # from transformers' logits; None if the export was not verified
    averaged: str | None = None  # which average the weights are, if any


def export(
    model: PathLike,
    out: PathLike,
    *,
    step: int | None = None,
    all_checkpoints: bool = False,
    average: int | None = None,
    ema: bool = False,
    dtype: str | None = None,
    push: str | None = None,
    verify: bool = True,
    trust_code: bool = False,
) -> list[Exported]:
    """Write a Hugging Face folder, or one under `out` for each checkpoint. `out` may be an fsspec URL.

    `average` writes the mean of so many checkpoints up to `step`, and `ema` the average that the run has kept.
    `dtype` defaults to that of the source. `push` names a hub repository; each checkpoint becomes a
    revision, and the last also the main one. `verify` checks against transformers, where that is possible.
    """
    trust_code |= is_loaded(model)
    model = model if is_loaded(model) else hide(model)
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"The dtype is one of {', '.join(DTYPES)}, not {dtype}.")
    if all_checkpoints and step is not None:
        raise InputError("Ask for one step or for all checkpoints, not both.")
    if average is not None and (ema or all_checkpoints):
        raise InputError(f"Ask for --average or for {'--ema' if ema else '--all-checkpoints'}, not both.")
    if RunFolder(os.fspath(out)).exists() and not Path(model).exists() and not is_url(model):
        raise InputError(f"The model comes first, and then the folder to write: export {out} {model}")
    url = hide(out).rstrip("/") if is_url(out) else None
    exported = []
    with _uploaded_to(url, all_checkpoints) if url else nullcontext(local_path(out, "The export's folder")) as target:
        sources = _sources(model, step, all_checkpoints, average, ema)
        folders = [target / f"step-{each.totals['step']:08}" if all_checkpoints else target for each in sources]
        if all_checkpoints:
            _check_parent(target, folders)
        results = results_by_step(sources[0])
        for source, folder in zip(sources, folders):
            at = source.totals["step"]
            chosen = DTYPES[dtype] if dtype else _stored_dtype(source)
            as_rounded = _as_rounded(source, chosen)
            log.info("Writing %s.", folder)
            with loaded(source.plugins(trust_code)):
                write_folder(source, folder, chosen, results=results)
            difference = check_export(as_rounded, folder, chosen) if verify else None
            averaged = source.averaged if isinstance(source, Trained) else None
            place = url + str(folder).removeprefix(str(target)) if url else str(folder)
            exported.append(Exported(place, at, source.family.class_name, difference, averaged))
            if push and all_checkpoints:
                writing.push(folder, push, f"step{at}")
        if push:
            writing.push(folders[-1], push)
    return exported


def _sources(model: PathLike, step: int | None, every: bool, average: int | None, ema: bool) -> Sequence[Model]:
    sources: Sequence[Model] = intact_checkpoints(model) if every else [open_model(model, step)]
    if not sources:
        raise InputError(f"{model} has no whole checkpoint.")
    if isinstance(sources[-1], Trained):
        refuse_suspect(sources[-1].run, sources[-1].checkpoint.step)
    if ema:
        updated = [each for each in sources if isinstance(each, Trained) and each.checkpoint.has(EMA)]
        return [ema_of(model, each) for each in updated or sources[-1:]]
    return sources if average is None else [mean_of(model, sources[0], average)]


@dataclass(frozen=True)
class _Folded(Trained):
    """A model as it is exported, with muP's multipliers in its weights."""

    source: Trained

    @property
    def architecture(self) -> Architecture:
        return self.source.architecture.without_mup

    @cached_property
    def weights(self) -> WeightSource:
        return folded(self.source.architecture, self.source.weights)


def _stored_dtype(source: Model) -> torch.dtype:
    return source.weights.dtype if isinstance(source, Published) else torch.float32


def _as_rounded(source: Model, dtype: torch.dtype) -> Model:
    """Return the model whose weights the export rounds. Under muP these have the multipliers folded in."""
    is_folded = source.architecture.base_width and not source.architecture.plugin_parts
    if isinstance(source, Published) or not is_folded or dtype == torch.float32:
        return source
    if source.architecture.norm == "rms_offset" and source.architecture.width_ratio > 1:
        raise InputError(
            "muP makes the last norm's gain small, and this class stores it as 1 + w, which only fp32 keeps well. "
            "Export with --dtype fp32."
        )
    return _Folded(source.run, source.checkpoint, source)


def _check_parent(target: Path, folders: list[Path]) -> None:
    """Check the folder of an export of all checkpoints. Earlier steps stay, as a pruned one may have no other copy."""
    if is_export(target):
        raise InputError(f"{target} is the export of one model, which would stay. Choose a new or an empty folder.")
    if others := sorted(set(target.glob("step-*")) - set(folders)):
        log.info("%s also holds %d step(s) that this export leaves, such as %s.", target, len(others), others[0].name)


@contextmanager
def _uploaded_to(url: str, several: bool) -> Iterator[Path]:
    """Yield a local folder to write an export in, or `several` under. Each replaces an earlier export."""
    store = Store(url)
    with tempfile.TemporaryDirectory(prefix="ostro-") as scratch:
        folder = Path(scratch, "export")
        if not several:
            _earlier_files(store, Path(scratch))  # so that a refusal comes before the work
        elif CONFIG in store.files(depth=1):
            raise InputError(f"{url} is the export of one model, which would stay. Choose another URL.")
        try:
            yield folder
        except OstroError as error:
            if str(folder) not in str(error):
                raise
            words = str(error).replace(" is written", " is made").replace(str(folder), f"the export for {store.url}")
            raise type(error)(f"Nothing is uploaded: {words}") from None
        for each in sorted(folder.glob("step-*")) if several else [folder]:
            _upload(each, Store(f"{store.url}/{each.name}") if several else store, Path(scratch))


def _earlier_files(store: Store, scratch: Path) -> list[str]:
    """List the files of an earlier export at a URL. As in a local folder, a user's own are not among them."""
    if not (names := store.files()):
        return []
    if CARD in names:
        store.download(CARD, scratch / CARD)
    if CARD not in names or not is_export(scratch):
        raise InputError(f"{store.url} holds files that are no export of Ostro's, such as {names[0]}. Choose another.")
    notices = [name for name in carried_notices((scratch / CARD).read_text("utf-8", "replace")) if name in NOTICES]
    patterns = [f"/{pattern}" for pattern in (*LOADED_FILES, CONFIG, *notices)]
    return [name for name in names if any(map(PurePosixPath("/", name).match, patterns))]


def _upload(folder: Path, store: Store, scratch: Path) -> None:
    """Replace the export at a URL. The card goes first, so that an interrupted upload is known for Ostro's own."""
    earlier = _earlier_files(store, scratch)
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    log.info("Uploading to %s.", store.url)
    for name in earlier:
        if name == CONFIG or name not in names:
            store.delete(name)
    for name in sorted(names, key=lambda name: (name != CARD, name == CONFIG)):
        store.upload(folder / name, name)


def describe(results: list[Exported]) -> Lines:
    for each in results:
        step = "" if each.step is None else f" from step {each.step}"
        average = f" ({each.averaged})" if each.averaged else ""
        line = f"Wrote {each.path}, a {each.architecture}{step}{average}."
        if each.max_abs_diff is not None:
            line += f" transformers gives the same logits to {each.max_abs_diff:.1e}."
        yield line
