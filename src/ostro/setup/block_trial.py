"""Tries one block with plug-in parts on the host, for what would otherwise go wrong in silence."""

import copy
import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.config.choices import name_of
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model.attention import contexts, positions_of
from ostro.model.auxiliary import collecting
from ostro.model.parameters import specs_of
from ostro.model.plugin_modules import construct_seeded, seeded
from ostro.model.transformer import make_block
from ostro.parallel.splits import slice_parameters, split_regions
from ostro.runtime.determinism import torch_defaults

log = logging.getLogger("ostro")
MAX_LENGTH = 128


def try_block(recipe: Recipe) -> None:
    config, length = recipe.model.architecture, min(MAX_LENGTH, recipe.data.seq_len)
    parts = " and ".join(f"the {kind} {name_of(choice)}" for kind, choice in config.plugin_parts.items())
    with torch_defaults(), seeded(0):
        block = construct_seeded(partial(make_block, config, 0), 0).eval()
        for parameter in block.parameters():  # a gate that starts at zero would hide what lies behind it
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.02)
        half = length // 2
        if half and _reach(block, config, length, None, slice(half))[half:].any():
            log.warning(
                "With %s, a token's output depends on later tokens. The loss may be too good to be true.", parts
            )
        starts = (torch.arange(length) == half).expand(2, -1)
        if recipe.data.mask_documents and _reach(block, config, length, starts, slice(half, None))[:half].any():
            raise InputError(_ignores(parts, "data.mask_documents"))
        narrow = config.model_copy(update={"window": 2, "window_layers": "all"})
        if config.window and length >= 8 and _reach(block, narrow, length, None, slice(-1, None))[0]:
            raise InputError(_ignores(parts, "model.window"))
        if recipe.parallel.tensor > 1:
            _check_splits(block, config, length, recipe.parallel.tensor)


def _ignores(parts: str, key: str) -> str:
    return f"With {parts}, tokens see past {key}. Pass `context.mask` to `extend.Attend`, or leave that key out."


def _run(block: nn.Module, config: Architecture, x: Tensor, starts: Tensor | None) -> Tensor:
    context = contexts(config, positions_of(x[..., 0], starts, None), starts, None)[0]
    output, _ = collecting(block, x, context)
    return checked_output(output, x)


def checked_output(output: Any, x: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"A plug-in's module should return one tensor shaped like its input {list(x.shape)}, not {found}."
        )
    return output


def _reach(block: nn.Module, config: Architecture, length: int, starts: Tensor | None, outputs: slice) -> Tensor:
    """For each token, whether some outputs depend on it."""
    x = torch.randn(2, length, config.width, requires_grad=True)
    chosen = _run(block, config, x.clone(), starts)[:, outputs]
    (gradient,) = torch.autograd.grad(chosen, x, torch.randn_like(chosen))
    sizes = gradient.abs().amax((0, 2))
    return sizes > 1e-6 * sizes.max()  # a convolution by FFT leaks rounding errors


def _check_splits(block: nn.Module, config: Architecture, length: int, ways: int) -> None:
    regions, specs, advice = split_regions(block), specs_of(block), "or use parallel.shard or parallel.pipeline instead"
    for kind in config.plugin_parts.keys() - {"norm"}:
        label = f"parallel.tensor cannot divide the {kind} {name_of(config.plugin_parts[kind])}"
        if not any(kind == "block" or f"{name}.".startswith(f"{kind}.") for name in regions) or "" in regions:
            raise InputError(f"{label}, which declares no split. Declare one with `extend.declare`, {advice}.")
    for name, spec in specs.items():
        region = next((region for region in regions if name.startswith(f"{region}.")), None)
        if bool(region) != bool(spec.split) and name != f"{region}.{regions.get(region or '')}.bias":
            problem = "declares no split" if region else "is split, but no projection after it is split by its inputs"
            raise InputError(f"parallel.tensor cannot divide a block whose {name} {problem}. Mend that, {advice}.")
    inputs: dict[str, Any] = {}
    hooks = [
        block.get_submodule(name).register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given}))
        for name in regions
    ]
    with torch.no_grad():
        _run(block, config, torch.randn(2, length, config.width), None)
        for hook in hooks:
            hook.remove()
        for name, given in inputs.items():
            if change := _split_changes(block.get_submodule(name), regions[name], given, ways):
                raise InputError(f"parallel.tensor cannot divide a block's {name}: {change}. Mend that, {advice}.")


def _split_changes(region: nn.Module, last: str, inputs: tuple[Any, ...], ways: int) -> str | None:
    """Computes what the ranks would: each its own part, with the last projection's outputs summed."""
    whole, emitted = collecting(region.train(False), *inputs)
    if emitted:
        return "it adds a loss or logs a value, of which each rank would have only a part"
    parts, terms = [copy.deepcopy(region) for _ in range(ways)], list[Tensor]()
    for index, part in enumerate(parts):
        slice_parameters(part, ways, index)
    bias = getattr(region, last).bias
    try:
        for part in parts:
            with getattr(part, last).register_forward_hook(lambda _, __, output: terms.append(output)):
                part(*inputs)
        total = torch.stack(terms).sum(0) - (0 if bias is None else (ways - 1) * bias)
        with getattr(parts[0], last).register_forward_hook(lambda *_: total):
            divided = parts[0](*inputs)
    except RuntimeError as error:
        return f"on a part of its parameters it fails ({error})"
    return None if (divided - whole).norm() <= 1e-4 * whole.norm() else "the sum of its parts is not the whole"
