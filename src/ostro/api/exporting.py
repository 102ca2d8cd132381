"""`export`: to Hugging Face's format, and checked against transformers."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ostro.api.converting import results_by_step, write_folder
from ostro.api.uploading import uploaded_to
from ostro.api.verifying import check_export
from ostro.data.companions import is_export
from ostro.errors import InputError
from ostro.files import is_url, local_path
from ostro.hf import writing
from ostro.runs.folder import RunFolder
from ostro.runtime.devices import DTYPES
from ostro.setup.models import Model, PathLike, Published, open_model, whole_checkpoints

log = logging.getLogger("ostro")


@dataclass(frozen=True)
class Exported:
    path: str
    step: int | None
    architecture: str
    max_abs_diff: float | None  # from transformers' logits; None if the export was not verified


def export(
    model: PathLike,
    out: PathLike,
    *,
    step: int | None = None,
    all_checkpoints: bool = False,
    dtype: str | None = None,
    push: str | None = None,
    verify: bool = True,
) -> list[Exported]:
    """Write a Hugging Face folder, or one under `out` for each checkpoint. `out` may be an fsspec URL.

    `dtype` defaults to that of the source. `push` names a hub repository; each checkpoint becomes a
    revision, and the last also the main one. `verify` checks against transformers, where that is possible.
    """
    if is_url(out):
        options: dict[str, Any] = {"step": step, "dtype": dtype, "push": push, "verify": verify}
        with uploaded_to(url := str(out).rstrip("/"), all_checkpoints) as local:
            written = export(model, local, all_checkpoints=all_checkpoints, **options)
        return [replace(each, path=url + each.path.removeprefix(str(local))) for each in written]
    target = local_path(out, "The export's folder")
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"The dtype is one of {', '.join(DTYPES)}, not {dtype}.")
    if all_checkpoints and step is not None:
        raise InputError("Ask for one step or for all checkpoints, not both.")
    if RunFolder(os.fspath(out)).exists() and not Path(model).exists() and not is_url(model):
        raise InputError(f"The model comes first, and then the folder to write: export {out} {model}")
    sources: Sequence[Model] = whole_checkpoints(model) if all_checkpoints else [open_model(model, step)]
    if not sources:
        raise InputError(f"{model} has no whole checkpoint.")
    folders = [target / f"step-{each.totals['step']:08}" if all_checkpoints else target for each in sources]
    if all_checkpoints:
        _check_parent(target, folders)
    exported, results = [], results_by_step(sources[0])
    for source, folder in zip(sources, folders):
        at = source.totals["step"]
        chosen = DTYPES[dtype] if dtype else source.weights.dtype if isinstance(source, Published) else torch.float32
        log.info("Writing %s.", folder)
        write_folder(source, folder, chosen, results=results)
        difference = check_export(source, folder, chosen) if verify else None
        exported.append(Exported(str(folder), at, source.family.class_name, difference))
        if push and all_checkpoints:
            writing.push(folder, push, f"step{at}")
    if push:
        writing.push(Path(exported[-1].path), push)
    return exported


def _check_parent(target: Path, folders: list[Path]) -> None:
    """An earlier export of a step that has since been pruned may be the only copy, so it stays."""
    if is_export(target):
        raise InputError(f"{target} is the export of one model, which would stay. Choose a new or an empty folder.")
    if others := sorted(set(target.glob("step-*")) - set(folders)):
        log.warning(
            "%s also holds %d step(s) that this export leaves, such as %s.", target, len(others), others[0].name
        )
