"""Reads `model.config`: a config.json, with any changes, as plain values that a recipe can hold."""

import inspect
import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, modeling_rope_utils

from ostro.automodel.stock import CAUSAL_TYPES, FLOAT_TAG, REFUSED, Values, config_class, refusal, stock_config
from ostro.config.differences import flatten
from ostro.errors import InputError, nearest
from ostro.files import read_json
from ostro.hub import fetch

# These name code to fetch, or say how some weights were stored or how a model is to be called.
DROPPED = ("auto_map", "custom_pipelines", "dtype", "torch_dtype", "architectures", "transformers_version")
DROPPED_TOO = ("return_dict", "output_attentions", "output_hidden_states", "gradient_checkpointing")
KERNELS = {"attn_implementation": ("sdpa", "eager"), "experts_implementation": ("grouped_mm", "eager")}
OTHER_MODALITIES = ("vision_config", "audio_config", "text_config", "audio_encoder_config", "audio_encoder")


def read_values(path: str) -> Values:
    """From a file, a model's folder or the hub."""
    file = Path(path).expanduser()
    if not file.is_file():
        file = fetch(path, ["config.json"], "config") / "config.json"
    if not file.is_file():
        raise InputError(f"model.config is {path}, which has no config.json.")
    return text_model(read_json(file))


def text_model(values: Values) -> Values:
    """Of a model with other modalities, the text part, where that is what AutoModelForCausalLM takes."""
    kind, values = config_class(values), _cleaned(values)
    if values["model_type"] in REFUSED:
        raise refusal(values["model_type"], REFUSED[values["model_type"]])
    text = kind.sub_configs.get("text_config")
    if getattr(text, "model_type", "") in CAUSAL_TYPES and MODEL_FOR_CAUSAL_LM_MAPPING[kind].config_class is text:
        kept = {key: values[key] for key in ("quantization_config",) if key in values}
        return text_model((values.get("text_config") or {}) | kept | {"model_type": text.model_type})
    if any(key in kind.sub_configs for key in OTHER_MODALITIES):
        raise refusal(values["model_type"], "it is not a model of text alone. Use its text model's config and weights")
    return values


def _cleaned(value: Any) -> Any:
    """A kernel other than torch's own may be code on the hub, so none is taken from a file."""
    if isinstance(value, dict):
        return {
            str(key): _cleaned(each)
            for key, each in value.items()
            if (key == FLOAT_TAG or not str(key).startswith("_"))
            and key not in (*DROPPED, *DROPPED_TOO)
            and (key not in KERNELS or each in KERNELS[key])
        }
    if isinstance(value, float) and not math.isfinite(value):
        return {FLOAT_TAG: json.dumps(value)}
    return list(map(_cleaned, value)) if isinstance(value, list | tuple) else value


def with_changes(base: Values, changes: Values, checked: bool) -> Values:
    """transformers takes any key in silence, so unless they have been `checked`, those that it never reads are told."""
    for key, choices in KERNELS.items():
        if changes.get(key, choices[0]) not in choices:
            raise InputError(f"model.config.{key} is {' or '.join(choices)}, not {changes[key]}.")
    values = text_model(_merged(base, changes))
    if not checked:
        added = [key for key in changes if key in values and key not in base and key not in KERNELS]
        _refuse_unread(added, values)
        _refuse_overruled(added if base else [], values)
    return values


def _merged(old: Any, new: Any) -> Any:
    """An override arrives as text, and is read as a number or a flag where it is one."""
    if isinstance(new, dict):
        old = old if isinstance(old, dict) else {}
        return old | {key: _merged(old.get(key), each) for key, each in new.items()}
    if isinstance(new, str) and not isinstance(old, str):
        with suppress(ValueError):
            return json.loads(new.lower() if new in ("True", "False") else new)
    return new


def _refuse_unread(keys: list[str], values: Values) -> None:
    kind = config_class(values)
    classes = [*kind.__mro__[:-1], MODEL_FOR_CAUSAL_LM_MAPPING[kind]]
    modules = {sys.modules[each.__module__] for each in classes} | {modeling_rope_utils}
    sources = [inspect.getsource(module) for module in modules if module.__name__.startswith("transformers")]
    for key in keys:
        spellings = f'"{key}"', f".{key}\n", f".{key} ", f".{key},", f".{key})", f" {key}: "
        if not any(each in source for source in sources for each in spellings):
            known = stock_config(values).to_dict().keys() - {key}
            raise InputError(
                f"model.config.{key} is no key of {kind.__name__}, and would have no effect. "
                f"Did you mean {nearest(key, known)}?"
            )


def _refuse_overruled(keys: list[str], values: Values) -> None:
    """Such as `rope_theta`, beside a `rope_parameters` that has one."""
    for key in keys:
        config = stock_config(values)
        found = {name.rpartition(".")[2]: (name, value) for name, value in flatten(config.to_dict()).items()}
        name, value = found.get(key, (key, values[key]))
        if name != key and value != values[key] and not hasattr(config, key):
            raise InputError(f"model.config.{key} is overruled by the config's own {name}. Set model.config.{name}.")
