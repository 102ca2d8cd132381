"""Reads `model.config`: a config.json with any changes, of which each must have an effect."""

import inspect
import json
import math
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, modeling_rope_utils

from ostro.config.differences import flatten
from ostro.errors import InputError, nearest
from ostro.files import read_json
from ostro.hub import fetch
from ostro.specs.auto.classes import CAUSAL_TYPES, FLOAT_TAG, REFUSED, Values, config_class, hf_config, refusal

# These name code to fetch, or say how some weights were stored or how a model is to be called.
DROPPED = {"auto_map", "custom_pipelines", "dtype", "torch_dtype", "architectures", "transformers_version"}
DROPPED |= {"return_dict", "output_attentions", "output_hidden_states", "gradient_checkpointing"}
KERNELS = {"attn_implementation": ("sdpa", "eager"), "experts_implementation": ("grouped_mm", "eager")}
OTHER_MODALITIES = ("vision_config", "audio_config", "text_config", "audio_encoder_config", "audio_encoder")
ROPE_SECTIONS = ("rope_parameters", "rope_scaling")


def read_values(path: str) -> Values:
    """Read a config.json from a file, a model's folder or the hub."""
    file = Path(path).expanduser()
    if not file.is_file():
        file = fetch(path, ["config.json"], "config") / "config.json"
    if not file.is_file():
        raise InputError(f"model.config is {path}, which has no config.json.")
    return text_model(read_json(file))


def text_model(values: Values) -> Values:
    """Return the cleaned config. Of a multimodal one, return the text part, if that is a language model."""
    kind = config_class(values)
    values = _cleaned(values)
    if values["model_type"] in REFUSED:
        raise refusal(values["model_type"], REFUSED[values["model_type"]])
    text = kind.sub_configs.get("text_config")
    if getattr(text, "model_type", "") in CAUSAL_TYPES:
        kept = {key: values[key] for key in ("quantization_config",) if key in values}
        kept |= {key: values[key] for key in ("tie_word_embeddings", "eos_token_id") if key in values}
        return text_model((values.get("text_config") or {}) | kept | {"model_type": text.model_type})
    if any(key in kind.sub_configs for key in OTHER_MODALITIES):
        raise refusal(values["model_type"], "it is not a model of text alone. Use its text model's config and weights")
    return values


def _cleaned(value: Any) -> Any:
    """Drop private and `DROPPED` keys, and kernels other than torch's own, which may be code on the hub."""
    if isinstance(value, dict):
        return {
            str(key): _cleaned(each)
            for key, each in value.items()
            if (key == FLOAT_TAG or not str(key).startswith("_"))
            and key not in DROPPED
            and (key not in KERNELS or each in KERNELS[key])
        }
    if isinstance(value, float) and not math.isfinite(value):
        return {FLOAT_TAG: json.dumps(value)}
    return list(map(_cleaned, value)) if isinstance(value, list | tuple) else value


def with_changes(base: Values, changes: Values) -> Values:
    for key, choices in KERNELS.items():
        if changes.get(key, choices[0]) not in choices:
            raise InputError(f"model.config.{key} is {' or '.join(choices)}, not {changes[key]}.")
    return text_model(_merged(base, changes))


def _merged(old: Any, new: Any) -> Any:
    """Merge changes into a config. An override arrives as text, and becomes a number or a flag where it is one."""
    if isinstance(new, dict):
        old = old if isinstance(old, dict) else {}
        return old | {key: _merged(old.get(key), each) for key, each in new.items()}
    if isinstance(new, str) and not isinstance(old, str):
        with suppress(ValueError):
            return json.loads(new.lower() if new in ("True", "False") else new)
    return new


def changed_keys(old: Values, new: Values) -> set[str]:
    before = _with_rope_keys(old)
    return {key for key, value in _with_rope_keys(new).items() if key not in before or before[key] != value}


def idle_keys(values: Values) -> dict[str, str]:
    """Map each key that has no effect to the reason and the fix. transformers accepts any key in silence."""
    config = hf_config(values)
    known = _keys_read_by(config_class(values)) | config.attribute_map.keys()
    resolved = flatten(config.to_dict())
    own = resolved.keys() | config.attribute_map.keys()
    nested = {leaf: name for name in resolved if (leaf := name.rpartition(".")[2]) not in own}
    unused = {}
    for key in _with_rope_keys(values):
        if key.rpartition(".")[2] not in known and key not in KERNELS:
            guess = nearest(key, resolved.keys() - {key})
            unused[key] = f"is no key of {type(config).__name__}, and would have no effect. Did you mean {guess}?"
        elif key in nested and resolved[nested[key]] != values[key]:
            unused[key] = f"is overruled by the config's own {nested[key]}. Set model.config.{nested[key]}."
    newer = flatten(values.get("rope_parameters") or {}, "rope_parameters")
    if values.get("rope_scaling") and any(resolved.get(key) != value for key, value in newer.items()):
        unused["rope_parameters"] = "is overruled by the config's own rope_scaling. Make the change there."
        unused["rope_scaling"] = "would replace the config's own rope_parameters. Make the change there."
    return unused


def overruled_keys(values: Values) -> dict[str, str]:
    """Find the keys that the class overrules, because it derives the value or has the key under two names."""
    config = hf_config(values)
    resolved = config.to_dict()
    overruled = {}
    for key, value in values.items():
        name = config.attribute_map.get(key, key)
        taken = resolved.get(name, value)
        if isinstance(value, int | float | str) and taken != value:
            overruled[key] = f"would have no effect: by its other keys, {type(config).__name__} takes {name}={taken}."
    return overruled


def _with_rope_keys(values: Values) -> Values:
    """Add the keys inside RoPE's sections, which no class of their own checks."""
    return values | flatten({key: values[key] for key in ROPE_SECTIONS if isinstance(values.get(key), dict)})


@cache
def _keys_read_by(kind: Any) -> set[str]:
    """Scan the source for the keys in use: a config class's fields, what its model reads of it, and quoted words.

    A dictionary's keys do not count: in a config's class they name modules, for parallelism. Nor does the source of the
    bases that all configs share, which mentions keys that only some models have.
    """
    of_config = _source_of(kind.__mro__)
    of_model = _source_of([MODEL_FOR_CAUSAL_LM_MAPPING[kind]]) + inspect.getsource(modeling_rope_utils)
    fields = re.findall(r"(?<=self\.)\w+|(?<=^    )\w+(?=: )", of_config, re.MULTILINE)
    read = re.findall(r"""(?<=config\.)\w+|(?<=["'])\w+(?=["'](?!:))""", of_config + of_model)
    return {*fields, *read, *dir(PreTrainedConfig())}


def _source_of(classes: Iterable[type]) -> str:
    modules = {each.__module__ for each in classes if each.__module__.startswith("transformers.models.")}
    return "".join(inspect.getsource(sys.modules[name]) for name in modules)
