"""Whether `parallel.context` can divide a recipe's sequences, on paper. Imports no torch."""

import math

from ostro.config.architecture import Architecture
from ostro.config.recipe import ParallelSection
from ostro.errors import InputError


def check_context(model: Architecture, seq_len: int, settings: ParallelSection) -> None:
    """For a model that `parallel.tensor` divides."""
    heads = "model.heads" if settings.tensor == 1 else "the heads of a tensor rank"
    sizes = {heads: model.heads // settings.tensor, "data.seq_len": seq_len}
    if model.positions == "learned":  # evaluation pads its sequences, and the padding needs positions too
        sizes["model.context"] = model.context
    if uneven := [f"{name} ({size})" for name, size in sizes.items() if size % settings.context]:
        common = math.gcd(*sizes.values())
        fitting = ", ".join(str(ways) for ways in range(1, common + 1) if common % ways == 0)
        raise InputError(
            f"parallel.context ({settings.context}) does not divide {' or '.join(uneven)}. It may be {fitting}."
        )
