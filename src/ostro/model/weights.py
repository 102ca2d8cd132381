"""Where weights come from. A source gives any rows of any parameter, so a rank reads only its own."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.model.transformer import Transformer
from ostro.seeds import derive_seed

WeightSource = Callable[[str, range], Tensor]  # (parameter name, rows) -> those rows
ROWS_PER_DRAW = 128


def skeleton(config: Architecture, precision: torch.dtype = torch.float32) -> Transformer:
    """The model on the meta device, where it takes no memory."""
    with torch.device("meta"):
        return Transformer(config, precision)


def parameter_shapes(config: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in skeleton(config).named_parameters()}


def build_model(config: Architecture, source: WeightSource, device: torch.device | str = "cpu") -> Transformer:
    """A whole fp32 model in one process, in evaluation mode."""
    model = skeleton(config)
    weights = {name: source(name, range(len(p))) for name, p in model.named_parameters()}
    # A copy, since a source may hand out views of a mapped file.
    own = {name: weights.pop(name).to(device, torch.float32, copy=True).contiguous() for name in list(weights)}
    model.load_state_dict(own, assign=True)
    return model.eval()


def initial_weights(config: Architecture, seed: int) -> WeightSource:
    """A function of (seed, parameter name, block of rows), drawn on the host: the same on any layout."""
    shapes = parameter_shapes(config)

    def draw(name: str, rows: range) -> Tensor:
        if len(shapes[name]) == 1:
            is_gain = name.endswith(".weight") and config.norm != "rms_offset"
            return torch.full((len(rows),), float(is_gain))
        into_residual = name.endswith(("attention.out.weight", "mlp.down.weight"))
        std = config.init_std / math.sqrt(2 * config.layers) if into_residual else config.init_std
        values = np.empty((len(rows), shapes[name][1]), np.float32)
        for first in range(rows.start - rows.start % ROWS_PER_DRAW, rows.stop, ROWS_PER_DRAW):
            generator = np.random.Generator(np.random.Philox(key=derive_seed(seed, name, first)))
            start, stop = max(first, rows.start), min(first + ROWS_PER_DRAW, rows.stop)
            # Drawn in float64 and then rounded, which hides the last-bit differences between C libraries.
            block = generator.standard_normal((stop - first, values.shape[1]))
            values[start - rows.start : stop - rows.start] = block[start - first :] * std
        return torch.from_numpy(values)

    return draw
