"""`export`: to Hugging Face's format, and checked against transformers."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from ostro.api.converting import write_folder
from ostro.api.models import PathLike, Published, checkpoint_steps, open_model
from ostro.api.verifying import check_export
from ostro.errors import InputError
from ostro.hf import writing
from ostro.parallel.runtime import DTYPES
from ostro.runs.folder import RunFolder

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
    """Write a Hugging Face folder, or one under `out` for each checkpoint.

    `dtype` defaults to that of the source. `push` names a hub repository; each checkpoint becomes a
    revision, and the last also the main one. `verify` checks against transformers, where that is possible.
    """
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"The dtype is one of {', '.join(DTYPES)}, not {dtype}.")
    if all_checkpoints and step is not None:
        raise InputError("Ask for one step or for all checkpoints, not both.")
    if RunFolder(os.fspath(out)).exists() and not Path(model).exists():
        raise InputError(f"The model comes first, and then the folder to write: export {out} {model}")
    exported = []
    for each in checkpoint_steps(model) if all_checkpoints else [step]:
        source = open_model(model, each, checked=all_checkpoints)
        folder = Path(out).expanduser() / (f"step-{each:08}" if all_checkpoints else "")
        chosen = DTYPES[dtype] if dtype else source.weights.dtype if isinstance(source, Published) else torch.float32
        log.info("Writing %s.", folder)
        write_folder(source, folder, chosen)
        difference = check_export(source, folder, chosen) if verify else None
        exported.append(Exported(str(folder), source.totals["step"], source.family.class_name, difference))
        if push and all_checkpoints:
            writing.push(folder, push, f"step{each}")
    if push and exported:
        writing.push(Path(exported[-1].path), push)
    return exported
