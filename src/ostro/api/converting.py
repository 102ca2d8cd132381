"""Writes any model as a Hugging Face folder, with what is known of its training."""

import logging
from pathlib import Path
from typing import Any

import torch

from ostro import __version__
from ostro.api.models import Model, Published, Trained
from ostro.data.tokenizer import Tokenizer, has_tokenizer
from ostro.errors import InputError
from ostro.hf import writing
from ostro.model import cost

log = logging.getLogger("ostro")


def write_folder(source: Model, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    if isinstance(source, Published) and folder.exists() and folder.samefile(source.folder):
        raise InputError(f"{folder} is the model that is being exported. Choose another folder.")
    carried = source.companions if isinstance(source, Published) else []
    if (tokenizer := tokenizer_of(source)) is None and not carried:
        log.info("%s has no tokenizer, so its export has none.", source.name)
    writing.write_model(
        folder, source.family, source.architecture, source.weights, tokenizer, _facts(source), dtype, carried
    )


def tokenizer_of(source: Model) -> Tokenizer | None:
    return source.tokenizer if isinstance(source, Trained) or has_tokenizer(source.name) else None


def _facts(source: Model) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "parameters": cost.parameters(source.architecture),
        "exported with": f"Ostro {__version__}",
    }
    if not isinstance(source, Trained):
        return facts | {"converted from": Path(source.name).name}
    recipe, step = source.run.recipe, source.checkpoint.step
    facts |= source.totals | {"fingerprint": source.checkpoint.manifest["fingerprint"], "seed": recipe.seed}
    facts["data"] = ", ".join(Path(each.location).name for each in recipe.data.train)
    facts["batch"] = f"{recipe.train.batch_size} x {recipe.data.seq_len} tokens, {recipe.train.precision}"
    facts["optimizer"] = (
        f"{recipe.optim.name}, rate {recipe.optim.lr:g}, {recipe.optim.schedule} over {recipe.train.steps} steps"
    )
    if recipe.model.start_from:
        facts["continued from"] = f"{Path(recipe.model.start_from).name} (its tokens and FLOPs are not counted)"
    for line in source.run.evals:
        if line["step"] == step:
            facts |= {f"{line['name']} {key}": f"{line[key]:.4f}" for key in ("loss", "accuracy") if line.get(key)}
    return facts
