"""Where weights come from. A source gives any rows of any parameter, so a rank reads only its own."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.model.parameters import assign, declaration_of
from ostro.model.plugin_modules import construct_seeded, constructors_in
from ostro.model.transformer import Transformer
from ostro.seeds import derive_seed

WeightSource = Callable[[str, range], Tensor]  # (a parameter's or a buffer's name, rows) -> those rows
ROWS_PER_DRAW = 128


def skeleton(config: Architecture, precision: torch.dtype = torch.float32) -> Transformer:
    """Build the model on the meta device, where it takes no memory."""
    with torch.device("meta"):
        return Transformer(config, precision)


def parameter_shapes(config: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in skeleton(config).named_parameters()}


def state_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and buffers, by name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def read_like(source: WeightSource, name: str, tensor: Tensor) -> Tensor:
    """Read all of a parameter or a buffer, in the shape of `tensor`. A scalar is stored as one row."""
    return source(name, range(len(torch.atleast_1d(tensor)))).reshape(tensor.shape)


def filled(model: Transformer, source: WeightSource, device: torch.device | str = "cpu") -> Transformer:
    """Give a skeleton all of its weights, and put it in evaluation mode."""
    # A copy, since a source may hand out views of a mapped file.
    own = {
        name: read_like(source, name, tensor).to(device, tensor.dtype, copy=True).contiguous()
        for name, tensor in state_of(model).items()
    }
    assign(model, own)
    return model.eval()


def initial_weights(config: Architecture, seed: int) -> WeightSource:
    """Return the initial weights: a function of (seed, name, block of rows), drawn on the host, alike on any layout.

    What a plug-in's constructor has set is a function of (seed, the module's name).
    """
    return initial_weights_of(skeleton(config), seed)


def initial_weights_of(model: torch.nn.Module, seed: int) -> WeightSource:
    constructors = constructors_in(model)
    buffers = dict(model.named_buffers())

    @lru_cache(maxsize=1)
    def constructed(owner: str) -> dict[str, Tensor]:
        module = construct_seeded(constructors[owner], derive_seed(seed, "module", owner))
        own = {}
        for name, tensor in state_of(module).items():
            as_declared = declaration_of(module, name).filled_with
            if as_declared is None or not torch.equal(as_declared, tensor):
                own[f"{owner}.{name}"] = torch.atleast_1d(tensor.detach())
        return own

    def draw(name: str, rows: range) -> Tensor:
        owner = next((owner for owner in constructors if name.startswith(f"{owner}.")), None)
        if owner and name in constructed(owner):
            return constructed(owner)[name][rows.start : rows.stop]
        if name in buffers:  # a built-in module's, which starts at zero
            return torch.zeros(len(rows), *buffers[name].shape[1:], dtype=buffers[name].dtype)
        declared = declaration_of(model, name)
        row_shape = model.get_parameter(name).shape[1:]
        if declared.std is None:
            return torch.full((len(rows), *row_shape), declared.value or 0.0)
        return _normal(seed, name, rows, math.prod(row_shape), declared.std).view(len(rows), *row_shape)

    return draw


def _normal(seed: int, name: str, rows: range, width: int, std: float) -> Tensor:
    values = np.empty((len(rows), width), np.float32)
    for first in range(rows.start - rows.start % ROWS_PER_DRAW, rows.stop, ROWS_PER_DRAW):
        generator = np.random.Generator(np.random.Philox(key=derive_seed(seed, name, first)))
        start = max(first, rows.start)
        stop = min(first + ROWS_PER_DRAW, rows.stop)
        # Drawn in float64 and then rounded, which hides the last-bit differences between C libraries.
        block = generator.standard_normal((stop - first, width))
        values[start - rows.start : stop - rows.start] = block[start - first :] * std
    return torch.from_numpy(values)
