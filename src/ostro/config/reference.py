"""Prints docs/recipe-reference.md from the schema."""

import json

from pydantic import BaseModel

from ostro.config.mistakes import schema_keys


def reference() -> str:
    lines = ["# Recipe reference", "", "Generated from the schema by `make docs`. See also [recipes](recipes.md).", ""]
    lines += ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in schema_keys():
        if key.startswith("data.validation."):  # the same keys as those of data.train
            continue
        meaning = " ".join((field.description or "").split())
        if isinstance(field.default, BaseModel):
            lines.append(f"| **`{key}`** | | {meaning} |")
        else:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
