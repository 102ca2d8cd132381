"""Writes any model as a Hugging Face folder, with what is known of its training."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ostro import __version__
from ostro.config.architecture import Architecture
from ostro.config.fields import name_of
from ostro.errors import InputError, OstroError
from ostro.hf import writing
from ostro.hf.writing import modelling_code
from ostro.model import cost
from ostro.model.surgery import folded
from ostro.plugins.code import read_code
from ostro.runs import record
from ostro.runs.folder import RunFolder
from ostro.setup.long_context import trained_length
from ostro.setup.models import Model, Published, Trained
from ostro.specs import spec_of
from ostro.tools.text import listed
from ostro.urls import bare, redacted

log = logging.getLogger("ostro")
Results = dict[int, dict[str, str]]  # a run's evaluations, as its card shows them at each step
MAX_FILE_NAMES = 12  # on a card


def write_folder(
    source: Model,
    folder: Path,
    dtype: torch.dtype = torch.float32,
    *,
    context: int | None = None,
    results: Results | None = None,
) -> None:
    """Write a model and its card as a Hugging Face folder. `context` defaults to the length that it was trained at.

    Its plug-ins must be loaded.
    """
    if isinstance(source, Published) and folder.exists() and folder.samefile(source.folder):
        raise InputError(f"{folder} is the model that is being exported. Choose another folder.")
    if isinstance(source, Published):
        original = source.small_files
        tokenizer = None
        if original and not any(name.startswith(("tokenizer", "vocab")) for name in original):
            log.info("%s has no tokenizer, so its export has none.", source.name)
    else:
        original = None
        tokenizer = source.tokenizer
        start = source.run.recipe.model.start_from
        if start and not source.tokenizer.model_files and "/checkpoints/step-" not in start:
            log.warning("This run kept no templates, generation settings or licence of %s. Copy any from there.", start)
    model, weights, code = source.architecture, source.weights, None
    if model.plugin_parts:
        code = modelling_code(list(map(read_code, source.plugins(trust_code=True))))
    else:
        weights = folded(model, weights)
        model = model.without_mup.model_copy(update={"context": context or trained_length(source)})
    metadata = _card_metadata(source, model, results_by_step(source) if results is None else results)
    tensors = spec_of(model).file_tensors(source.family, weights)
    writing.write_model(folder, source.family, model, tensors, tokenizer, metadata, dtype, original=original, code=code)


def results_by_step(source: Model) -> Results:
    if not isinstance(source, Trained):
        return {}
    results: Results = {}
    for line in filter(source.describes, source.run.evals):
        keys = [key for key in ("loss", "accuracy") if line.get(key) is not None]
        figures = {f"{line['name']} {key}": f"{line[key]:.4f}" for key in keys}
        results.setdefault(line["step"], {}).update(figures)
    return results


def _card_metadata(source: Model, model: Architecture, results: Results) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "parameters": cost.parameters(model),
        **({"active parameters": cost.active_parameters(model)} if model.experts else {}),
        "exported with": f"Ostro {__version__}",
    }
    if not isinstance(source, Trained):
        return metadata | {"converted from": Path(source.name).name}
    recipe = source.run.recipe
    step = source.checkpoint.step
    metadata |= source.totals | {"fingerprint": source.checkpoint.manifest["fingerprint"], "seed": recipe.seed}
    if source.averaged:
        metadata["weights"] = f"{source.averaged}; the fingerprint is that of step {step} itself"
    metadata["data"] = ", ".join(Path(bare(each.location)).name for each in recipe.data.train)
    with suppress(record.Unreadable):  # the weights are to stay usable
        metadata["files"] = _file_names(source.run)
    metadata["batch"] = f"{recipe.train.batch_size} x {recipe.data.seq_len} tokens, {recipe.train.precision}"
    schedule = f"{recipe.optim.schedule} over {recipe.train.steps} steps"
    metadata["optimizer"] = f"{recipe.optim.name}, learning rate {recipe.optim.lr:g}, {schedule}"
    if recipe.train.objective:
        metadata["objective"] = name_of(recipe.train.objective)
    if recipe.model.start_from:
        metadata["continued from"] = f"{Path(recipe.model.start_from).name} (its tokens and FLOPs are not counted)"
    with suppress(record.Unreadable):
        for number, link in enumerate(source.run.metadata.lineage, 1):
            metadata |= _fork_metadata(f"fork {number}", link)
    return metadata | results.get(step, {})


def _fork_metadata(label: str, link: dict[str, Any]) -> dict[str, str]:
    """Describe a fork for the model card. A card is published, so it names files and runs without their folders."""
    parent = RunFolder(link["run"])
    changes = [re.sub(r"(?<![\w.])/[^>]*/|\?\S+", "", redacted(change)) for change in link["changes"]]
    metadata = {
        f"{label} from": f"{parent.path.name} at step {link['step']}, fingerprint {link['fingerprint']}",
        f"{label} changes": "; ".join(changes) or "none in the recipe",
    }
    if not link["same_data"]:
        names = "not on record here, as that run is gone"
        with suppress(OstroError):
            names = _file_names(parent)
        metadata[f"{label} data"] = f"not as its parent's, whose files are {names}"
    return metadata


def _file_names(run: RunFolder) -> str:
    return listed((Path(bare(name)).name for source in run.metadata.data for name in source["files"]), MAX_FILE_NAMES)
