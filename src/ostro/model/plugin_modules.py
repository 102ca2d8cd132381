"""Builds a plug-in's module, which may be any `nn.Module`, so that it fits where a built-in one does."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.config.fields import Choice, name_of
from ostro.errors import InputError
from ostro.model.parameters import assign, forget_values
from ostro.plugins.registry import bound, size_parameter
from ostro.torch_private import has_gradient_hooks

Constructor = Callable[[], nn.Module]
LAYER = ContextVar("layer", default=0)  # whose block is being built; `layers` for the last norm
_OPTIONS = "_ostro_options"
_CONSTRUCTOR, _TAKEN, _KINDS = "_ostro_constructor", "_ostro_taken", "_ostro_kinds"


def plugin_module(kind: str, config: Architecture, size: int | None = None, choice: Choice | None = None) -> nn.Module:
    """Build the recipe's plug-in module of this kind.

    A constructor may compute with its tensors, so it runs on the host even for a model on the meta device.
    """
    constructor = partial(_construct, kind, choice := choice or config.plugin_parts[kind], config, size, LAYER.get())
    if torch.get_default_device().type != "meta":  # within another plug-in's constructor
        return constructor()
    module = construct_seeded(constructor, 0)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if shared := [name for name, tensor in module.named_parameters() if tensor.is_meta or hasattr(tensor, _TAKEN)]:
        raise InputError(
            f"The {kind} {name_of(choice)} shares {shared[0]} with another layer. Make it in the constructor."
        )
    for parameter in module.parameters():
        setattr(parameter, _TAKEN, True)
    assign(module, {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()})
    forget_values(module)
    vars(module)[_CONSTRUCTOR] = constructor
    return module


def constructors_in(model: nn.Module) -> dict[str, Constructor]:
    """Return the constructors of the outermost plug-in modules, by name."""
    return {name: vars(module)[_CONSTRUCTOR] for name, module in model.named_modules() if _CONSTRUCTOR in vars(module)}


def options_of(module: nn.Module) -> dict[str, Any]:
    """Return the options that a plug-in's module was made with."""
    return vars(module)[_OPTIONS]


def kinds_in(model: nn.Module) -> set[str]:
    """Return the kinds of plug-in module that a model contains."""
    return {kind for module in model.modules() for kind in vars(module).get(_KINDS, ())}


def construct_seeded(constructor: Constructor, seed: int) -> nn.Module:
    with torch.device("cpu"), seeded(seed):
        return constructor()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed, and afterwards restore, every global generator that a user's code may draw from."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus), seeded_beside_torch(seed):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


@contextmanager
def seeded_beside_torch(seed: int) -> Iterator[None]:
    """Seed, and afterwards restore, the global generators of Python and NumPy."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def at_layer(layer: int) -> Iterator[None]:
    token = LAYER.set(layer)
    try:
        yield
    finally:
        LAYER.reset(token)


def _construct(kind: str, choice: Choice, config: Architecture, size: int | None, layer: int) -> nn.Module:
    make = bound(kind, choice, "train.objective" if kind == "objective" else f"model.{kind}")
    label = f"The {kind} {name_of(choice)}"
    names = [each.name for each in inspect.signature(make.func).parameters.values() if each.kind != each.VAR_KEYWORD]
    supplied: dict[str, Any] = {"layer": layer} | ({size_parameter(make.func) or "": size} if kind == "norm" else {})
    takes_config = bool(names) and names[0] not in supplied and names[0] != "args"
    with at_layer(layer):
        module = make(
            *([config] if takes_config else []), **{name: supplied[name] for name in supplied if name in names}
        )
    if not isinstance(module, nn.Module):
        raise InputError(f"{label} should be a torch.nn.Module, and is a {type(module).__name__}.")
    _adopt_tensors(module, label)
    vars(module)[_OPTIONS] = make.keywords
    vars(module).setdefault(_KINDS, set()).add(kind)
    others = list(inspect.signature(module.forward).parameters.values())[1:]
    takes_context = any(each.name == "context" or each.default is each.empty for each in others)
    if kind in ("attention", "block", "embedding", "head") and not takes_context:
        module.__class__ = _ignoring_context(type(module))
    return module


def _adopt_tensors(module: nn.Module, label: str) -> None:
    """Check a plug-in module's tensors, and make them fit for sharding and saving.

    Plain tensors become buffers, to be moved and saved. A scalar parameter gets a row, for a shard to hold.
    """
    for owner in module.modules():
        for name, value in list(vars(owner).items()):
            if isinstance(value, Tensor):
                delattr(owner, name)
                owner.register_buffer(name, value.detach())
            elif not name.startswith("_") and isinstance(value, list | tuple | dict):
                items = value.values() if isinstance(value, dict) else value
                modules = set(map(id, module.modules()))
                if any(isinstance(each, nn.Module | Tensor) and id(each) not in modules for each in items):
                    raise InputError(
                        f"{label} keeps tensors in the plain {type(value).__name__} `{name}`, where they would be "
                        "neither trained nor saved. Use nn.ModuleList, nn.ParameterList or a buffer."
                    )
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.dtype != torch.float32 or not parameter.numel():
            raise InputError(f"{label}: the parameter {name} should be fp32, with a size that is known and not 0.")
        if has_gradient_hooks(parameter):
            raise InputError(f"{label}: a hook on {name} would be lost in sharding. Hook a view of it, in `forward`.")
    for name, buffer in module.named_buffers():
        if buffer.dtype == torch.bfloat16 or not buffer.numel():
            raise InputError(f"{label}: the buffer {name} is empty or in bf16. Make it in fp32, in the constructor.")
    assign(module, {name: p.detach().view(1) for name, p in module.named_parameters() if not p.dim()})


def _ignoring_context(kind: type[nn.Module]) -> type[nn.Module]:
    def forward(self: nn.Module, x: Tensor, context: object = None) -> Tensor:
        return kind.forward(self, x)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
