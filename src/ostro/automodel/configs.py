"""Reads `model.config`: a config.json, with any changes, as plain values that a recipe can hold."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from ostro.automodel.stock import CAUSAL_TYPES, FLOAT_TAG, REFUSED, Values, config_class, refusal
from ostro.errors import InputError
from ostro.files import read_json
from ostro.hub import fetch

# These name code to fetch, or say how some weights were stored or how a model is to be called.
DROPPED = {"auto_map", "custom_pipelines", "dtype", "torch_dtype", "architectures", "transformers_version"}
DROPPED |= {"return_dict", "output_attentions", "output_hidden_states", "gradient_checkpointing"}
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
    kind = config_class(values)
    values = _cleaned(values)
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
    """An override arrives as text, and is read as a number or a flag where it is one."""
    if isinstance(new, dict):
        old = old if isinstance(old, dict) else {}
        return old | {key: _merged(old.get(key), each) for key, each in new.items()}
    if isinstance(new, str) and not isinstance(old, str):
        with suppress(ValueError):
            return json.loads(new.lower() if new in ("True", "False") else new)
    return new
