"""The recipe's schema in words: messages for its mistakes, and the reference in `docs` (`make docs`)."""

import difflib
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ostro.config.fields import T, Trait
from ostro.config.recipe import Recipe

MAX_SHOWN = 5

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

_SHORTHANDS: dict[str, dict[str, Any]] = {
    "extends": {
        "description": "A path or a shipped recipe, or a list of them, whose keys this recipe overrides.",
        "type": ["string", "array"],
        "items": {"type": "string"},
    },
    "size": {
        "description": "Sets the layers, width, heads, sequence length, batch and tokens, and Muon to suit them.",
        "type": "integer",
        "minimum": 1,
    },
}


def schema_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key of the recipe, sections before their keys."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        for inner in _sections_in(field.annotation):
            yield from schema_keys(inner, key + ".")


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in _sections_in(argument)]


@cache
def _properties() -> dict[str, list[Any]]:
    def within(annotation: Any) -> list[Any]:
        own = getattr(annotation, "__metadata__", ())
        return [*own, *(each for argument in get_args(annotation) for each in within(argument))]

    return {key: [*field.metadata, *within(field.annotation)] for key, field in schema_keys()}


@cache
def properties(kind: type[T], section: str | None = None) -> list[tuple[str, T]]:
    """List the keys that have a kind of property, each with it. Those of one `section` are named from there."""
    found = [(key, each) for key, own in _properties().items() for each in own if isinstance(each, kind)]
    if section is None:
        return found
    return [(key.rpartition(".")[2], each) for key, each in found if key.rpartition(".")[0] == section]


@cache
def keys_with(trait: Trait) -> list[str]:
    return [key for key, each in properties(Trait) if each is trait]


def has_trait(key: str, trait: Trait) -> bool:
    """Tell whether a dotted key, which may index lists, or a section around it has a trait."""
    return any(f"{_general(key)}.".startswith(f"{each}.") for each in keys_with(trait))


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
    """Return the dotted key that the user wrote, without the labels that pydantic adds for unions."""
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
    """Return the valid key whose last part is most alike, with a preference for the same section."""
    section, _, name = _general(key).lower().rpartition(".")
    name = _USUAL_NAMES.get(name, name)

    def likeness(candidate: str) -> float:
        its_section, _, its_name = candidate.rpartition(".")
        alike = max(difflib.SequenceMatcher(None, name, whole).ratio() for whole in (its_name, candidate))
        return alike + 0.2 * (its_section == section) - 0.01 * candidate.count(".")

    return max(["extends", "size", *(candidate for candidate, _ in schema_keys())], key=likeness)


def reference() -> str:
    """Return the recipe reference, in Markdown."""
    everyday = [f"| `{key}` | | {entry['description']} |" for key, entry in _SHORTHANDS.items()]
    rare, written = list[str](), list[str]()
    for key, field in schema_keys():
        if key.startswith(("data.validation.", "model.counts.")):  # as those of data.train, and not for users
            continue
        rows = everyday if key in keys_with(Trait.EVERYDAY) else rare
        rows = written if has_trait(key, Trait.WRITTEN_BY_OSTRO) else rows
        meaning = " ".join((field.description or "").split())
        if isinstance(field.default, BaseModel):
            rows.append(f"| **`{key}`** | | {meaning} |")
        else:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            rows.append(f"| `{key}` | {default} | {meaning} |")
    lines = ["# Recipe reference", "", "Generated from the schema by `make docs`. See also [recipes](recipes.md)."]
    for heading, rows in (("Everyday keys", everyday), ("Other keys", rare), ("Keys that Ostro writes", written)):
        lines += ["", f"## {heading}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def json_schema() -> str:
    """Return the JSON schema for editors. It has each key's type and range, but no rules that bind several keys."""
    schema = Recipe.model_json_schema()
    schema["properties"] = _SHORTHANDS | schema["properties"]
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | _plain(schema), indent=1) + "\n"


def _plain(node: Any) -> Any:
    """Strip a schema's titles, which repeat the keys, and sections' defaults, which repeat those of their keys."""
    if isinstance(node, list):
        return list(map(_plain, node))
    if not isinstance(node, dict):
        return node
    redundant = {"title", "default"} if isinstance(node.get("default"), dict) else {"title"}
    return {key: _plain(value) for key, value in node.items() if key not in redundant}


GENERATED = {"recipe-reference.md": reference, "recipe.schema.json": json_schema}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        Path("docs", name).write_text(generate(), encoding="utf-8")
