"""The `size` key of a recipe: one number that stands for a model's shape and for how to train it."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from ostro.config.fields import Count
from ostro.errors import InputError

WIDTH_PER_LAYER, TOKENS_PER_PARAMETER = 64, 20


def settings_for(size: Any) -> dict[str, Any]:
    try:
        layers = TypeAdapter(Count).validate_python(size)
    except ValidationError:
        raise InputError(f"size is a number of layers, such as 12, not {size!r}.") from None
    width = WIDTH_PER_LAYER * layers
    heads = width // 64
    return {
        "model": {"layers": layers, "width": width, "heads": heads, "kv_heads": heads, "head_size": 64},
        "data": {"seq_len": 256},
        "train": {"batch_size": 8, "tokens": TOKENS_PER_PARAMETER * 12 * layers * width**2},
        "optim": {"lr": 0.01},
    }
