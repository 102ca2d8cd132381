"""Writes the recipe reference and the JSON schema in `docs`, from the code."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ostro.config.mistakes import schema_keys
from ostro.config.recipe import Recipe

# The loader replaces these by other keys, so a `Recipe` never has them.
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


def reference() -> str:
    lines = ["# Recipe reference", "", "Generated from the schema by `make docs`. See also [recipes](recipes.md).", ""]
    lines += ["| Key | Default | Meaning |", "|---|---|---|"]
    lines += [f"| `{key}` | | {entry['description']} |" for key, entry in _SHORTHANDS.items()]
    for key, field in schema_keys():
        if key.startswith(("data.validation.", "model.counts.")):  # as those of data.train, and not for users
            continue
        meaning = " ".join((field.description or "").split())
        if isinstance(field.default, BaseModel):
            lines.append(f"| **`{key}`** | | {meaning} |")
        else:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def json_schema() -> str:
    """For editors. It knows each key's type and range, but not the rules that bind several keys."""
    schema = Recipe.model_json_schema()
    schema["properties"] = _SHORTHANDS | schema["properties"]
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | _plain(schema), indent=1) + "\n"


def _plain(node: Any) -> Any:
    """Without titles, which repeat the keys, and sections' defaults, which repeat those of their keys."""
    if isinstance(node, list):
        return list(map(_plain, node))
    if not isinstance(node, dict):
        return node
    idle = {"title", "default"} if isinstance(node.get("default"), dict) else {"title"}
    return {key: _plain(value) for key, value in node.items() if key not in idle}


GENERATED = {"recipe-reference.md": reference, "recipe.schema.json": json_schema}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        Path("docs", name).write_text(generate(), encoding="utf-8")
