"""Writes a Hugging Face folder, with one file of weights in memory at a time."""

import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ostro.config.architecture import Architecture
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError, RunError
from ostro.files import scratch_name, share_like_folder, write_json, write_text
from ostro.hf.families import Family
from ostro.hf.reading import WEIGHT_FILES
from ostro.hf.tensors import NAMINGS, places
from ostro.model.weights import WeightSource, parameter_shapes

FILE_BYTES = 4 * 10**9
CARD_MARK = "- ostro\n"  # a tag in the model card, by which an earlier export is known


def write_model(
    out: Path,
    family: Family,
    model: Architecture,
    weights: WeightSource,
    tokenizer: Tokenizer | None,
    facts: dict[str, Any],
    dtype: torch.dtype = torch.float32,
    carried: Sequence[Path] = (),
) -> None:
    """Nothing appears in `out` until all is written. Only an earlier export is ever overwritten.

    `carried` files are copied as they are, over those of the same name.
    """
    _check_target(out)
    staging = scratch_name(out.resolve())
    try:
        staging.mkdir(parents=True)
        _write_weights(staging, family, model, weights, dtype)
        _write_configs(staging, family.config_of(model), tokenizer, dtype)
        write_text(staging / "README.md", _model_card(family, facts))
        for file in carried:
            shutil.copyfile(file, staging / file.name)
        out.mkdir(exist_ok=True)
        for stale in [file for pattern in WEIGHT_FILES for file in out.glob(pattern)]:
            stale.unlink()
        for file in sorted(staging.iterdir()):
            shutil.move(file, out / file.name)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {out}: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _check_target(out: Path) -> None:
    card = out / "README.md"
    is_export = card.is_file() and CARD_MARK in card.read_text(encoding="utf-8", errors="replace")
    if out.exists() and not is_export and (not out.is_dir() or any(out.glob("[!.]*"))):
        raise InputError(f"{out} exists and is not an earlier export. Choose a new or an empty folder.")
    if is_export:
        logging.getLogger("ostro").info("Replacing the earlier export in %s.", out)


def _write_weights(
    folder: Path, family: Family, model: Architecture, weights: WeightSource, dtype: torch.dtype
) -> None:
    shapes = parameter_shapes(model)
    layout = places(NAMINGS[family.naming], shapes, model.heads)
    sizes = {name: math.prod(place.shape(shapes)) * dtype.itemsize for name, place in layout.items()}
    groups: list[list[str]] = [[]]
    for name in layout:
        if groups[-1] and sum(sizes[each] for each in [*groups[-1], name]) > FILE_BYTES:
            groups.append([])
        groups[-1].append(name)
    index: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else WEIGHT_FILES[0]
        tensors = {
            name: layout[name].pack([weights(ours, range(shapes[ours][0])) for ours in layout[name].ours]).to(dtype)
            for name in names
        }
        save_file(tensors, folder / file, {"format": "pt"})
        share_like_folder(folder / file)
        index |= dict.fromkeys(names, file)
    if len(groups) > 1:
        write_json(folder / WEIGHT_FILES[2], {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index})


def _write_configs(folder: Path, config: dict[str, Any], tokenizer: Tokenizer | None, dtype: torch.dtype) -> None:
    # A padding id would have its embedding frozen by some classes, so only generation gets one.
    ids: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if tokenizer is not None:
        tokenizer.save(folder)
        ids |= {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.eos_id}
        generation = ids | {"pad_token_id": tokenizer.eos_id}
        if spare_rows := list(range(tokenizer.size, config["vocab_size"])):
            generation["suppress_tokens"] = spare_rows
        write_json(folder / "generation_config.json", generation)
    write_json(folder / "config.json", config | ids | {"torch_dtype": str(dtype).removeprefix("torch.")})


def _model_card(family: Family, facts: dict[str, Any]) -> str:
    """Facts stand in an indented code block, where a user's text cannot become markup."""
    lines = [f"{label}: {f'{value:,}' if isinstance(value, int) else value}" for label, value in facts.items()]
    block = "\n".join(f"    {line}" for line in "\n".join(lines).splitlines())
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n{CARD_MARK}---\n\n"
        f"# A {family.class_name} exported by Ostro\n\n"
        "It loads with `AutoModelForCausalLM` and `AutoTokenizer`, and needs no custom code.\n\n"
        f"{block}\n"
    )


def push(folder: Path, repository: str, revision: str | None = None) -> None:
    """Upload an export. A repository that does not exist is made, as a private one."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        hub.create_repo(repository, private=True, exist_ok=True)
        if revision:
            hub.create_branch(repository, branch=revision, exist_ok=True)
        hub.upload_folder(repo_id=repository, folder_path=folder, revision=revision)
    except Exception as error:  # the hub's errors have no common base across its versions
        raise RunError(f"{folder} is written, but pushing it to {repository} failed: {error}") from None
