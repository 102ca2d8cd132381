"""The `size` key of a recipe: one number that stands for a model's shape and for how to train it."""

import math
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ostro.config.fields import Count
from ostro.errors import InputError

WIDTH_PER_LAYER = 64
HEAD_SIZE = 64
TOKENS_PER_PARAMETER = 20
TUNED_WIDTH, TUNED_LR = 128, 0.01


def settings_for(size: Any) -> dict[str, Any]:
    try:
        layers = TypeAdapter(Count).validate_python(size)
    except ValidationError:
        raise InputError(f"size is a number of layers, such as 12, not {size!r}.") from None
    width = WIDTH_PER_LAYER * layers
    seq_len = min(2048, _power_of_two(128 * layers))
    return {
        "model": {"layers": layers, "width": width, "heads": width // HEAD_SIZE},
        "data": {"seq_len": seq_len},
        "train": {
            "batch_size": _power_of_two(512 * layers**2) // seq_len,
            "tokens": TOKENS_PER_PARAMETER * 12 * layers * width**2,  # the blocks' parameters
        },
        "optim": {
            "name": "muon",
            "lr": _lr_at(width),
            "muon_momentum": min(0.95, round(1 - 0.6 / layers, 2)),  # a short run wants a short memory
        },
    }


def under_mup(settings: dict[str, Any], base_width: Any) -> dict[str, Any]:
    """A size's settings with the learning rate of the base width, from which muP carries it to the model's."""
    try:
        return settings | {"optim": settings["optim"] | {"lr": _lr_at(TypeAdapter(Count).validate_python(base_width))}}
    except ValidationError:  # which the recipe's own validation tells
        return settings


def _lr_at(width: int) -> float:
    """It keeps the singular values of Muon's updates what they were at the width that was tuned."""
    return float(f"{TUNED_LR * math.sqrt(TUNED_WIDTH / width):.2g}")


def _power_of_two(near: int) -> int:
    return 2 ** round(math.log2(near))
