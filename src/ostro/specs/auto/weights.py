"""A transformers model's weights: fresh ones, and those in its files, converted piecewise by transformers' rules."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ostro.errors import InputError
from ostro.files import read_json
from ostro.hf.tensors import DTYPES, OLD_BUFFERS, FileTensors, list_tensors
from ostro.model.weights import WeightSource, read_like, state_of
from ostro.specs.auto.classes import Values, build_hf_model, draw, explaining
from ostro.specs.auto.model import AutoModel

INTEGERS = ("I64", "I32", "BOOL")


def unit_of(name: str) -> str:
    """Return the name of a tensor's block, or "" if it is in none."""
    return ".".join(name.split(".")[:2]) if name.startswith("blocks.") else ""


def by_unit(names: Iterable[str]) -> dict[str, list[str]]:
    units = defaultdict(list)
    for name in names:
        units[unit_of(name)].append(name)
    return units


def fresh_weights(model: AutoModel, seed: int) -> WeightSource:
    hf_model = build_hf_model(model.values)
    units = by_unit(state_of(model))
    buffers = dict(model.named_buffers())
    drawn: dict[str, Tensor] = {}  # of one unit, and the buffers so far, which are asked for last

    def read(name: str, rows: range) -> Tensor:
        if name not in drawn:
            for earlier in drawn.keys() - buffers.keys():
                del drawn[earlier]
            unit = units[unit_of(name)]
            values = draw(hf_model, model.values, list(map(model.stock_name, unit)), seed)
            drawn.update(zip(unit, map(torch.atleast_1d, values.values())))
        return drawn[name][rows.start : rows.stop]

    return read


def refuse_quantised(values: Values, origin: object) -> None:
    if (settings := values.get("quantization_config")) is not None:
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        raise InputError(
            f"{origin} has quantised weights (quantization_config{f', {method}' if method else ''}), which cannot be "
            "trained. Use a copy in bf16 or fp32, or take its shape with fresh weights by model.config."
        )


class _Origin(NamedTuple):
    """The source of some of the model's tensors: one stored tensor as it is, or several through a converter."""

    first: str
    converter: Any
    keys: dict[str, str | None]  # each with the converter's pattern that it matches


def _check_numbering(origin: _Origin, folder: Path) -> None:
    """Refuse gaps in the experts' numbers, since a converter stacks them in order whatever the numbers are."""
    for pattern in {each for each in origin.keys.values() if each and "*" in each}:
        for index, key in enumerate(key for key, each in origin.keys.items() if each == pattern):
            if re.findall(r"(?<=[._])\d+(?=\.|$)", key)[-1:] not in ([], [str(index)]):
                raise InputError(f"{folder} holds {key}, but not number {index} of {origin.first}.")


class AutoWeights:
    """A `WeightSource` on a Hugging Face folder, whose names and shapes are checked against the config at once."""

    def __init__(self, folder: Path, model: AutoModel) -> None:
        refuse_quantised(read_json(folder / "config.json"), folder)
        self._hf_model = build_hf_model(model.values)
        self._stored = list_tensors(folder)
        self._origins: dict[str, _Origin] = {}
        self._converted = lru_cache(maxsize=1)(lambda name: self._convert(self._origins[name], self._read))
        shapes: dict[str, torch.Size] = {}
        for origin in self._match(folder):
            _check_numbering(origin, folder)
            with explaining(f"The tensors of {folder} do not make up its {origin.first}"):
                made = self._convert(origin, lambda key: torch.empty(self._stored[key][1], device="meta"))
            self._origins |= dict.fromkeys(made, origin)
            shapes |= {name: tensor.shape for name, tensor in made.items()}
        state = self._hf_model.state_dict(keep_vars=True)
        self._names = dict[str, str]()
        dtypes = set()
        for ours in state_of(model):
            name = model.stock_name(ours)
            present = [each for each, tensor in state.items() if tensor is state[name] and each in shapes]
            if not present:  # either of a tied pair may be the one saved
                raise InputError(f"{folder} has no tensor {name}, which its config calls for.")
            kinds = {self._stored[key][2] for key in self._origins[present[0]].keys}
            allowed = DTYPES if state[name].is_floating_point() else INTEGERS
            if shapes[present[0]] != state[name].shape or not kinds <= set(allowed):
                raise InputError(
                    f"{folder}: {name} is {', '.join(sorted(kinds))} {tuple(shapes[present[0]])}, but the config calls "
                    f"for {'floats' if allowed is DTYPES else 'integers'} {tuple(state[name].shape)}."
                )
            for other in present[1:]:
                if not torch.equal(self._full_tensor(other), self._full_tensor(present[0])):
                    raise InputError(f"{folder}: {other} differs from {present[0]}. Set tie_word_embeddings to false.")
            self._names[ours] = present[0]
            dtypes |= {
                DTYPES[kind] for kind in kinds & DTYPES.keys() if not _stays_fp32(self._hf_model, name, torch.float16)
            }
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def __call__(self, name: str, rows: range) -> Tensor:
        origin = self._origins[theirs := self._names[name]]
        path, shape, _ = self._stored[key := next(iter(origin.keys))]
        if origin.converter or not shape:
            return torch.atleast_1d(self._full_tensor(theirs))[rows.start : rows.stop]
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[rows.start : rows.stop]

    def _full_tensor(self, name: str) -> Tensor:
        return self._converted(name)[name]

    def _read(self, key: str) -> Tensor:
        with safe_open(self._stored[key][0], "pt") as file:
            return file.get_tensor(key)

    def _match(self, folder: Path) -> list[_Origin]:
        hf_model = self._hf_model
        state = hf_model.state_dict()
        rules = get_model_conversion_mapping(hf_model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        derived = dict(hf_model.named_buffers(remove_duplicate=False))
        origins: dict[str, _Origin] = {}
        in_files, in_model = (any("language_model." in key for key in keys) for keys in (self._stored, state))
        for key in sorted(self._stored, key=dot_natural_key):
            inner = key
            if in_files and not in_model:  # a multimodal folder, whose other towers are left behind
                if not re.search(r"(^|\.)(language_model|lm_head)\.", key):
                    continue
                inner = re.sub(r"^(model\.)?language_model\.(model\.)?(?=lm_head)", "", key)
                inner = re.sub(r"^(model\.)?language_model\.(model\.)?", f"{hf_model.base_model_prefix}.", inner)
            name, pattern = rename_source_key(inner, renamings, converters, hf_model.base_model_prefix, state)
            if name not in state and key in state:
                name = key
                pattern = None
            if name in state:
                origin = origins.setdefault(name, _Origin(name, by_pattern.get(pattern), {}))
                if origin.keys and not (origin.converter and pattern):
                    raise InputError(f"{folder} holds {name} twice: as {next(iter(origin.keys))} and as {key}.")
                origin.keys[key] = pattern
                continue
            ignored = hf_model._keys_to_ignore_on_load_unexpected or ()  # such as DeepSeek's multi-token prediction
            is_known = (
                name in derived or f"{hf_model.base_model_prefix}.{name}" in derived or OLD_BUFFERS.fullmatch(key)
            )
            if not (is_known or any(re.search(each, name) for each in ignored)):
                raise InputError(f"{folder} holds {key}, for which its config has no place.")
        return list(origins.values())

    def _convert(self, origin: _Origin, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if not origin.converter:
            return {origin.first: read(next(iter(origin.keys)))}
        converter = copy.deepcopy(origin.converter)
        for key, pattern in origin.keys.items():
            converter.add_tensor(origin.first, key, pattern, partial(read, key))
        made = converter.convert(origin.first, model=self._hf_model, config=self._hf_model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def as_in_files(model: AutoModel, weights: WeightSource) -> FileTensors:
    """Lay weights out as `save_pretrained` does, which is the layout of the family's released models."""
    hf_model = build_hf_model(model.values)
    units = by_unit(state_of(model))
    state = hf_model.state_dict()

    def reverted(unit: str, read: Callable[[str, Tensor], Tensor]) -> dict[str, Tensor]:
        tensors = {model.stock_name(name): read(name, state[model.stock_name(name)]) for name in units[unit]}
        return revert_weight_conversion(hf_model, tensors)

    @lru_cache(maxsize=1)
    def filled(unit: str) -> dict[str, Tensor]:
        return reverted(unit, partial(read_like, weights))

    found = {key: (unit, each.shape) for unit in units for key, each in reverted(unit, lambda _, meta: meta).items()}
    shapes = {key: tuple(shape) for key, (_, shape) in found.items()}
    return FileTensors(
        shapes,
        lambda key: filled(found[key][0])[key].clone(memory_format=torch.contiguous_format),
        partial(_stays_fp32, hf_model),
    )


def _stays_fp32(hf_model: Any, name: str, dtype: torch.dtype) -> bool:
    """Tell whether transformers keeps a tensor in fp32 when it loads a model in a lower precision."""
    kept = [
        *(hf_model._keep_in_fp32_modules_strict or ()),
        *((hf_model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()),
    ]
    return any(re.search(pattern, name) for pattern in kept)
