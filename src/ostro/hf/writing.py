"""Writes a Hugging Face folder with its model card, and pushes it to the hub."""

import glob
import json
import logging
import math
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.data import tokenizer_files
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokenizer_files import CARD, CARD_MARK, NOTICES, TOKENIZER_EXTRAS, TOKENIZER_SETTINGS, Files
from ostro.errors import InputError, RunError
from ostro.files import scratch_name, share_like_folder, write_json, write_text
from ostro.hf.config import as_list, generation_settings, settings_in, with_end_of_turn
from ostro.hf.families import MODELLING_FILE, OWN_CODE, Family
from ostro.hf.tensors import WEIGHT_FILES, FileTensors
from ostro.plugins.code import Code
from ostro.urls import redacted

_NOTICES = "notices carried over"
log = logging.getLogger("ostro")

FILE_BYTES = 4 * 10**9
# Any of these that outlived an earlier export would be loaded as part of the new model.
LOADED_FILES = [*WEIGHT_FILES, *TOKENIZER_SETTINGS, *TOKENIZER_EXTRAS, "generation_config.json", f"{MODELLING_FILE}.py"]
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_model(
    out: Path,
    family: Family,
    model: Architecture,
    tensors: FileTensors,
    tokenizer: Tokenizer | None,
    metadata: dict[str, Any],
    dtype: torch.dtype = torch.float32,
    carried: Sequence[Path] = (),
    original: Files | None = None,
    code: str | None = None,
) -> None:
    """Write a Hugging Face folder, with one file of weights in memory at a time.

    Nothing appears in `out` until all is written. Only an earlier export is ever overwritten.
    `original` holds the small files of a Hugging Face model that is written again, in place of a tokenizer.
    `carried` files are copied as they are, over those of the same name. `code` is the model's own modelling code.
    """
    base = original or (tokenizer.model_files if tokenizer else {})
    notices = {name: content for name, content in base.items() if name in NOTICES}
    stale = _check_target(out, notices)
    staging = scratch_name(out.resolve())
    try:
        staging.mkdir(parents=True)
        _write_weights(staging, tensors, dtype)
        tokenizer_files.write_files(staging, original or notices)
        ids = _write_original(staging, original) if original else _write_tokenizer(staging, tokenizer, model)
        config = family.config_of(model, ids) | {"torch_dtype": str(dtype).removeprefix("torch.")}
        if code:
            write_text(staging / f"{MODELLING_FILE}.py", code)
            config |= {"ostro_step": metadata.get("step"), "tie_word_embeddings": False}
        write_json(staging / "config.json", config)
        write_text(staging / CARD, model_card(family.class_name, metadata, base.get(CARD, b""), notices))
        for file in carried:
            shutil.copyfile(file, staging / file.name)
        _move_in(staging, out, stale)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {out}: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def modelling_code(plugins: list[Code]) -> str:
    """Write the module that transformers runs for a model with plug-in parts.

    transformers copies no other file, so their source is in it.
    """
    lines = [
        '"""A model that was trained with Ostro, and the source of its plug-ins. It needs Ostro to be installed."""',
        "",
    ]
    lines += ["from ostro.remote_code import Config, Model", "", "PLUGINS = {"]
    for code in plugins:
        lines.append(f"    {code.module!r}: {{")
        for name, text in code.files.items():
            quoted = [f"            {line!r}" for line in text.splitlines(keepends=True) or [b""]]
            lines += [f"        {name!r}: (", *quoted, "        ),"]
        lines.append("    },")
    lines += ["}", "", "", "class OstroConfig(Config):", '    model_type = "ostro"', "", ""]
    return "\n".join(
        [*lines, "class OstroForCausalLM(Model):", "    config_class = OstroConfig", "    plugins = PLUGINS", ""]
    )


def _check_target(out: Path, notices: Files) -> list[Path]:
    """Refuse a folder that cannot be exported to, and return any earlier export's files, without the user's own."""
    if not tokenizer_files.is_export(out):
        if out.exists() and (not out.is_dir() or any(out.glob("[!.]*"))):
            raise InputError(f"{out} exists and is not an earlier export. Choose a new or an empty folder.")
        return []
    ours = _own_files(out)
    for name, content in notices.items():
        if out / name not in ours and (out / name).is_file() and (out / name).read_bytes() != content:
            raise InputError(f"{out / name} is not the export's, and the model's own would replace it. Move it away.")
    log.info("Replacing the earlier export in %s.", out)
    return ours


def _own_files(export: Path) -> list[Path]:
    """List an export's files but for its card. A user's own are not among them."""
    notices = [name for name in carried_notices((export / CARD).read_text("utf-8", "replace")) if name in NOTICES]
    return tokenizer_files.matching(export, [*LOADED_FILES, "config.json", *notices])


def _move_in(staging: Path, out: Path, stale: list[Path]) -> None:
    """Move the files into `out`, card first and config.json last: a partial export can be replaced but not loaded."""
    names = [file.relative_to(staging) for file in tokenizer_files.matching(staging, ["**/*"])]
    if gone := [str(file.relative_to(out)) for file in stale if file.relative_to(out) not in names]:
        log.info("Removing what is no part of this model: %s.", ", ".join(gone))
    tokenizer_files.remove_files(out, sorted(stale, key=lambda file: file.name != "config.json"))
    for name in sorted(names, key=lambda name: (name.name != CARD, name.name == "config.json")):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staging / name, out / name)


def _rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if rounded is not tensor and (lost := rounded.isinf() & tensor.isfinite()).any():
        raise InputError(
            f"{name} holds {float(tensor[lost].abs().max()):.3g}, which {str(dtype).removeprefix('torch.')} "
            "would make infinite. Export with --dtype bf16 or fp32."
        )
    return rounded


def _write_weights(folder: Path, tensors: FileTensors, dtype: torch.dtype) -> None:
    shapes, read, stays_fp32 = tensors
    dtypes = {name: torch.float32 if stays_fp32(name, dtype) else dtype for name in shapes}
    sizes = {name: math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=FILE_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: _rounded(name, read(name), dtypes[name]) for name in names}, folder / file, {"format": "pt"})
        share_like_folder(folder / file)
    if split.is_sharded:
        write_json(folder / WEIGHT_FILES[2], {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def _write_original(folder: Path, original: Files) -> dict[str, Any]:
    """Move generation settings out of config.json, as transformers does, and return that file's special ids."""
    config = json.loads(original.get("config.json", b"{}"))
    if "generation_config.json" not in original:
        write_json(folder / "generation_config.json", settings_in(config))
    return {key: config[key] for key in (*_IDS, "tokenizer_class") if key in config}


def _write_tokenizer(folder: Path, tokenizer: Tokenizer | None, model: Architecture) -> dict[str, Any]:
    """Write the tokenizer and the generation settings, and return the special ids for config.json.

    A continued model keeps its generation settings and every EOS.
    """
    if tokenizer is None:
        return dict.fromkeys(_IDS)
    tokenizer.save(folder, model_files=False)

    def ids(earlier: dict[str, Any]) -> dict[str, Any]:
        ends = as_list(earlier.get("eos_token_id"))
        ends = ends if tokenizer.eos_id in ends else [tokenizer.eos_id, *ends]
        return {"bos_token_id": tokenizer.start_id, "eos_token_id": ends if len(ends) > 1 else ends[0]}

    generation = generation_settings(tokenizer)
    generation = {"pad_token_id": tokenizer.eos_id} | generation | ids(generation)
    if spare_rows := range(tokenizer.size, model.vocab_size):
        generation["suppress_tokens"] = sorted({*as_list(generation.get("suppress_tokens")), *spare_rows})
    write_json(folder / "generation_config.json", generation)
    # A padding id would have its embedding frozen by some classes, so only generation gets one.
    return ids(with_end_of_turn(tokenizer.model_config("config.json"), tokenizer)) | {"pad_token_id": None}


def push(folder: Path, repository: str, revision: str | None = None) -> None:
    """Upload an export, without any files of the user's. A repository that does not exist is made, as a private one.

    The same commit removes what an earlier export would leave behind. A new branch begins with the main one's files.
    """
    from huggingface_hub import HfApi

    hub = HfApi()
    names = [glob.escape(path.relative_to(folder).as_posix()) for path in (*_own_files(folder), folder / CARD)]
    try:
        repository = hub.create_repo(repository, private=True, exist_ok=True).repo_id
        if revision:
            hub.create_branch(repository, branch=revision, exist_ok=True)
        there = set(hub.list_repo_files(repository, revision=revision)) - {".gitattributes"}
        card = hub.hf_hub_download(repository, CARD, revision=revision) if CARD in there else None
        if there and not (card and tokenizer_files.is_export(Path(card).parent)):
            raise InputError(f"{repository} holds files that are no export of Ostro's, such as {min(there)}.")
        hub.upload_folder(
            repo_id=repository,
            folder_path=folder,
            revision=revision,
            allow_patterns=names,
            delete_patterns=LOADED_FILES,
        )
    except InputError as error:
        raise InputError(f"{folder} is written, but not pushed: {error} Choose another repository.") from None
    except Exception as error:  # the hub's errors have no common base across its versions
        raise RunError(redacted(f"{folder} is written, but pushing it to {repository} failed: {error}")) from None


def model_card(class_name: str, metadata: dict[str, Any], base_card: bytes, notices: Iterable[str]) -> str:
    """Return an export's model card. The metadata is in a code block, where a user's text cannot become markup."""
    if listed := ", ".join(notices):
        metadata = metadata | {_NOTICES: listed}
    lines = [f"{label}: {f'{value:,}' if isinstance(value, int) else value}" for label, value in metadata.items()]
    block = "\n".join(f"    {_printable(line)}" for line in lines)
    needs = "`trust_remote_code=True` and Ostro" if class_name == OWN_CODE.class_name else "no custom code"
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-generation\n{_licence(base_card)}"
        f"tags:\n{CARD_MARK}---\n\n"
        f"# A {class_name} exported by Ostro\n\n"
        f"It loads with `AutoModelForCausalLM` and `AutoTokenizer`, and needs {needs}.\n\n"
        f"{block}\n"
    )


def carried_notices(card: str) -> list[str]:
    """List the licence files that an export wrote, as against any that its user has added."""
    found = re.search(rf"^    {_NOTICES}: (.*)$", card, re.MULTILINE)
    return found[1].split(", ") if found else []


def _licence(card: bytes) -> str:
    """Extract the licence entries of a model card, the only place where many models state theirs."""
    entries = re.findall(r"(?m)^license(?:_name|_link)?:.*\n(?:[ -].*\n)*", tokenizer_files.front_matter(card))
    return "".join(f"{_printable(line)}\n" for entry in entries for line in entry.splitlines())


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
