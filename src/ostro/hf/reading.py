"""Reads a Hugging Face model's weights, tensor by tensor, and only the rows that are asked for."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.errors import InputError
from ostro.files import read_json
from ostro.hf.families import Family
from ostro.hf.tensors import NAMINGS, Place, places
from ostro.model.implementations import FolderWeights, implementation_of
from ostro.model.weights import parameter_shapes

WEIGHT_FILES = ["model.safetensors", "model-*[0-9]-of-[0-9]*.safetensors", "model.safetensors.index.json"]
ADAPTER = "adapter_config.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# Masks and frequencies that old versions saved, though they are no parameters.
OLD_BUFFERS = re.compile(r".*\.(attn|attention)\.(bias|masked_bias)|.*\.inv_freq")


def stored_weights(folder: Path, family: Family, model: Architecture) -> FolderWeights:
    other = implementation_of(model)
    return other.stored_weights(folder, model) if other else StoredWeights(folder, family, model)


class StoredWeights:
    """A `WeightSource`. The files' names and shapes are checked against the config at once."""

    def __init__(self, folder: Path, family: Family, model: Architecture) -> None:
        naming = NAMINGS[family.naming]
        shapes = parameter_shapes(model)
        stored = list_tensors(folder)
        if any(key.endswith(".experts.gate_up_proj") for key in stored):
            naming = naming.in_memory
        self._found: dict[str, list[tuple[Path, str, Place]]] = {name: [] for name in shapes}
        dtypes = set()
        heads = [f"{naming.module('head')}.weight", "lm_head.weight"]
        for name, place in places(naming, shapes, model.heads).items():
            spellings = [name, name.removeprefix(f"{naming.body}.")]
            is_tied = place.ours == ["embedding.tokens"] and model.tie_embeddings
            if place.ours == ["head"] or is_tied:  # either of a tied pair may be the one saved
                spellings += heads
            key = next((spelling for spelling in spellings if spelling in stored), None)
            if key is None:
                raise InputError(f"{folder} has no tensor {name}, which its config calls for.")
            file, shape, dtype = stored.pop(key)
            if shape != place.shape(shapes) or dtype not in DTYPES:
                raise InputError(
                    f"{file}: {key} is {dtype} {shape}, but the config calls for floats {place.shape(shapes)}."
                )
            for ours in place.ours:
                self._found[ours].append((file, key, place))
            dtypes.add(DTYPES[dtype])
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if model.tie_embeddings and (head := next((key for key in heads if key in stored), None)):
            self._check_tied(stored.pop(head)[0], head, model.vocab_size)
        if unused := [key for key in stored if not OLD_BUFFERS.fullmatch(key)]:
            raise InputError(f"{folder} holds {unused[0]}, for which its config has no place.")

    def __call__(self, name: str, rows: range) -> Tensor:
        parts = []
        for path, key, place in self._found[name]:
            start, stop = (min(max(edge - place.rows.start, 0), len(place.rows)) for edge in (rows.start, rows.stop))
            if start < stop:
                parts.append(_read_rows(path, key, place, name, range(start, stop)))
        if not parts:
            return _read_rows(*self._found[name][0], name, range(1))[:0]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _check_tied(self, path: Path, key: str, vocab_size: int) -> None:
        with safe_open(path, "pt") as file:
            if not torch.equal(file.get_tensor(key), self("embedding.tokens", range(vocab_size))):
                raise InputError(f"{path}: {key} differs from the embedding. Set tie_word_embeddings to false.")


def _read_rows(path: Path, key: str, place: Place, name: str, rows: range) -> Tensor:
    with safe_open(path, "pt") as file:
        if place.stacked:
            each = len(place.rows) // place.groups
            experts = file.get_slice(key)[rows.start // each : -(-rows.stop // each)]
            return place.unpack(experts, name)[rows.start % each :][: len(rows)]
        if len(place.ours) == 1 and not place.transposed:
            return file.get_slice(key)[rows.start : rows.stop]
        return place.unpack(file.get_tensor(key), name)[rows.start : rows.stop]


def list_tensors(folder: Path) -> dict[str, tuple[Path, tuple[int, ...], str]]:
    if (folder / ADAPTER).exists():
        raise InputError(
            f"{folder} has an {ADAPTER}, and Ostro applies no adapter. Merge it with PEFT's merge_and_unload, "
            "or remove that file to use the weights without it."
        )
    index = folder / WEIGHT_FILES[2]
    names = {WEIGHT_FILES[0]}
    if not (folder / WEIGHT_FILES[0]).exists():
        if not index.exists():
            raise InputError(
                f"{folder} has no model.safetensors. Ostro never unpickles a pytorch_model.bin; if you trust "
                "one, load it with transformers and call save_pretrained."
            )
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise InputError(f"{index} has no weight_map from tensors to files. Fetch it again.")
        names = {Path(name).name for name in shards.values()}
    stored: dict[str, tuple[Path, tuple[int, ...], str]] = {}
    for path in sorted(folder / name for name in names):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    if key in stored:
                        raise InputError(f"{key} is in both {stored[key][0]} and {path}. Fetch the model again.")
                    view = file.get_slice(key)
                    stored[key] = path, tuple(view.get_shape()), view.get_dtype()
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}. Fetch it again.") from None
    return stored
