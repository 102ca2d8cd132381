"""A model in which only one block of each kind runs, so that one of any depth can be counted and tried on the host."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ostro.automodel.model import AutoModel
from ostro.automodel.weights import fresh_weights, unit_of
from ostro.errors import InputError
from ostro.model.parameters import assign
from ostro.model.weights import read_like, state_of
from ostro.runtime import machine

NOISE = 0.02
HEADROOM = 2  # times the weights: for the gradients of the tables, and copies in low precision


def thin_out(model: AutoModel) -> list[int]:
    """Returns, for each block, the first of its kind. The others now pass the stream on as it is."""
    types = getattr(model.stock.config, "layer_types", None) or ()
    kinds = [(types[layer : layer + 1], _build_of(block, layer)) for layer, block in enumerate(model.blocks)]
    firsts = list(map(kinds.index, kinds))
    outputs = dict[int, Any]()

    def keep(layer: int, _: nn.Module, __: object, output: Any) -> None:
        outputs[layer] = output

    def pass_on(layer: int, x: Tensor, _: object) -> Any:
        return type(outputs[layer])([x, *outputs[layer][1:]]) if isinstance(outputs[layer], tuple | list) else x

    for layer, block in enumerate(model.blocks):
        if firsts[layer] == layer:
            block.register_forward_hook(partial(keep, layer))
        else:
            block.forward = partial(pass_on, firsts[layer])
    return firsts


def _build_of(block: nn.Module, layer: int) -> list[object]:
    """Its modules' classes, shapes and settings, but for its own number."""
    build: list[object] = [(name, tensor.shape) for name, tensor in state_of(block).items()]
    for module in block.modules():
        plain = {key: value for key, value in vars(module).items() if isinstance(value, int | str | None)}
        build += [type(module), {key: value for key, value in plain.items() if not _is_number(key, value, layer)}]
    return build


def _is_number(key: str, value: object, layer: int) -> bool:
    return "layer" in key and type(value) is int and value in (layer, layer + 1)


def fill(model: AutoModel, firsts: list[int]) -> None:
    """With fresh weights and some noise, since a gate that starts at zero would hide what lies behind it."""
    source = fresh_weights(model, seed=0)
    generator = torch.Generator().manual_seed(0)
    wanted = {"", *(f"blocks.{layer}" for layer in firsts)}
    state = {name: like for name, like in state_of(model).items() if unit_of(name) in wanted}
    needed = HEADROOM * sum(like.nbytes for like in state.values())
    if needed > machine.memory("cpu"):
        raise InputError(
            f"Ostro tries {model.name} on the host, with its tables and one layer of each kind. That takes about "
            f"{needed / 1e9:.0f} GB, and this machine has {machine.memory('cpu') / 1e9:.0f}. Use a larger one."
        )
    for name, like in state.items():
        values = read_like(source, name, like).to(like.dtype)
        if isinstance(like, nn.Parameter) and not name.startswith(("embedding.", "head.")) and _is_flat(values):
            values = values + NOISE * torch.randn(values.shape, generator=generator)
        assign(model, {name: values})


def _is_flat(values: Tensor) -> bool:
    return bool(values.max() - values.min() < NOISE)
