"""Turns the schema's complaints into messages that name the key, its file and the nearest valid key."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ostro.config.recipe import Recipe

MAX_SHOWN = 5


def schema_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of the recipe, sections before their keys."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        for inner in _sections_in(field.annotation):
            yield from schema_keys(inner, key + ".")


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in _sections_in(argument)]


def describe_mistakes(error: ValidationError, values: dict[str, Any], origins: dict[str, str]) -> str:
    by_key: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key_of(detail, values), []).append(detail)
    # Where a value may take several forms, the form that got furthest says the most.
    inside_lists = [key for key in by_key if key.rpartition(".")[2].isdigit()]
    keys = [key for key in by_key if not any(other.startswith(key + ".") for other in inside_lists)]
    lines = [f"{_origin_of(key, origins)}: {_complaint(key, by_key[key])}" for key in keys[:MAX_SHOWN]]
    if len(keys) > MAX_SHOWN:
        lines.append(f"There are {len(keys) - MAX_SHOWN} more mistakes.")
    return "\n".join(lines)


def _key_of(detail: ErrorDetails, values: Any) -> str:
    """The dotted key that the user wrote, without the labels that pydantic adds for unions."""
    parts = []
    for part in detail["loc"]:
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if in_list or (isinstance(values, dict) and part in values):
            parts.append(str(part))
            values = values[part]
    if detail["type"] == "missing":
        parts.append(str(detail["loc"][-1]))
    return ".".join(parts)


def _origin_of(key: str, origins: dict[str, str]) -> str:
    within = [origin for written, origin in origins.items() if f"{written}.".startswith(f"{key}.")]
    if within:
        return "overrides" if "overrides" in within else origins.get(key, within[0])
    return _origin_of(key.rpartition(".")[0], origins) if key else origins.get("", "overrides")


def _complaint(key: str, details: list[ErrorDetails]) -> str:
    kind = details[0]["type"]
    value = details[0]["input"]
    if kind == "extra_forbidden":
        return f"unknown key {key}. Did you mean {_nearest_key(key)}?"
    if kind == "missing":
        return f"{key} is missing."
    if kind == "model_type":
        return f"{key} should hold keys and values, not {value!r}."
    wishes = [
        d["msg"].removeprefix("Value error, ").removeprefix("Input ") for d in details if d["type"] != "list_type"
    ]
    wish = ", or ".join(dict.fromkeys(wishes)) or "should be a list"
    if isinstance(value, dict):
        return f"{key} {wish}."
    description = dict(schema_keys()).get(_general(key), FieldInfo()).description
    return f"{key}: {repr(value)[:80]} {wish}." + (f" ({description})" if description else "")


def _general(key: str) -> str:
    return ".".join(part for part in key.split(".") if not part.isdigit())


def _nearest_key(key: str) -> str:
    """The valid key whose last part is most alike, with a preference for the same section."""
    section, _, name = _general(key).lower().rpartition(".")
    name = _USUAL_NAMES.get(name, name)

    def likeness(candidate: str) -> float:
        its_section, _, its_name = candidate.rpartition(".")
        alike = max(difflib.SequenceMatcher(None, name, whole).ratio() for whole in (its_name, candidate))
        return alike + 0.2 * (its_section == section) - 0.01 * candidate.count(".")

    return max(["extends", "size", *(candidate for candidate, _ in schema_keys())], key=likeness)


# What other trainers call the same thing.
_USUAL_NAMES = {
    "learning_rate": "lr",
    "min_lr": "final_lr_fraction",
    "lr_scheduler_type": "schedule",
    "gradient_accumulation_steps": "micro_batch_size",
    "per_device_train_batch_size": "micro_batch_size",
    "global_batch_size": "batch_size",
    "gradient_checkpointing": "activation_checkpointing",
    "mixed_precision": "precision",
    "fsdp": "shard",
    "output_dir": "run_dir",
    "n_layer": "layers",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "intermediate_size": "mlp_width",
    "rope_theta": "rope_base",
    "sliding_window": "window",
    "grad_clip": "clip_norm",
    "n_embd": "width",
    "hidden_size": "width",
    "d_model": "width",
    "block_size": "seq_len",
    "max_grad_norm": "clip_norm",
    "text_field": "field",
}
