"""Tries the blocks with plug-in parts on the host, for what would otherwise go wrong in silence."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.config.choices import name_of
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model.attention import contexts, positions_of
from ostro.model.auxiliary import collecting, set_current_step
from ostro.model.experts import Experts
from ostro.model.parameters import specs_of
from ostro.model.plugin_modules import construct_seeded, kinds_in, seeded
from ostro.model.transformer import Attention, Norm, make_block
from ostro.ops.kernels import Linear, compute_dtype
from ostro.parallel.splits import slice_parameters, split_regions
from ostro.plugins.options import bound, takes
from ostro.runtime.determinism import torch_defaults
from ostro.setup.context_trial import check_context_parallel

log = logging.getLogger("ostro")
MAX_LENGTH = 128


def layer_kinds(config: Architecture) -> list[Hashable]:
    """For each layer, something that is equal where the blocks are built alike."""
    by_layer = any(takes(bound(kind, choice, f"model.{kind}"), "layer") for kind, choice in config.plugin_parts.items())
    return [n if by_layer else (config.window_of(n), n in config.expert_layers) for n in range(config.layers)]


def try_blocks(recipe: Recipe) -> None:
    config = recipe.model.architecture
    length = min(MAX_LENGTH, recipe.data.seq_len)
    kinds = layer_kinds(recipe.model)
    parts = " and ".join(f"the {kind} {name_of(choice)}" for kind, choice in config.plugin_parts.items())
    used = {"norm"}
    is_causal = True
    rotates = not any(map(config.rope_of, range(config.layers)))
    set_current_step(1)
    with torch_defaults(), seeded(0):
        for layer in map(kinds.index, dict.fromkeys(kinds)):
            block = _trial_block(config, layer, parts)
            used |= kinds_in(block)
            _check_weights_stay(block, config, layer, length, parts)
            is_causal &= _check_reach(block, recipe, layer, length, parts)
            rotates = rotates or _rotates(block, config, layer, length)
            if recipe.parallel.tensor > 1:
                _check_splits(block, config, layer, length, recipe.parallel.tensor)
            if recipe.parallel.context > 1:
                check_context_parallel(block, recipe, layer, length, parts)
    if kind := min(config.plugin_parts.keys() - used, default=None):
        raise InputError(f"No block uses model.{kind}. Have yours build it with `extend.make_{kind}`, or leave it out.")
    if not is_causal:
        raise InputError(f"With {parts}, a token's output depends on later tokens, which it is to predict. Mask them.")
    if not rotates and length > 1:
        raise InputError(
            f"With {parts}, model.positions=rope has no effect. Apply `extend.rotate(x, *context.rotation)`, or for a "
            "model that needs no positions set model.rope_layers=[]."
        )


def run_each_kind(recipe: Recipe, wrap: Callable[[Any], Any] = lambda forward: forward) -> None:
    """Run each kind of block forward and backward in the recipe's precision, with its `forward` wrapped."""
    config, dtype = recipe.model.architecture, compute_dtype(recipe.train.precision)
    kinds, length = layer_kinds(config), min(MAX_LENGTH, recipe.data.seq_len)
    starts = (torch.arange(length) == length // 2).expand(2, -1) if recipe.data.has_document_masks else None
    with torch_defaults(), seeded(0):
        for layer in map(kinds.index, dict.fromkeys(kinds)):
            block = construct_seeded(partial(make_block, config, layer), 0)
            for experts in (module for module in block.modules() if isinstance(module, Experts)):
                experts.forward = lambda x, gates, _: x * gates[..., :1].to(x.dtype)  # type: ignore[method-assign, assignment]
            block.forward = wrap(block.forward)
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                output = _run(
                    block, config, layer, torch.randn(2, length, config.width, requires_grad=True).clone(), starts
                )
            output.float().sum().backward()


def _trial_block(config: Architecture, layer: int, parts: str) -> nn.Module:
    def plain_values(seed: int) -> tuple[nn.Module, dict[str, str]]:
        block = construct_seeded(partial(make_block, config, layer), seed)
        named = ((key, value) for each in block.named_modules() for key, value in _attributes(*each))
        return block, {key: repr(value) for key, value in named}

    other = plain_values(1)[1]
    block, own = plain_values(0)
    if drawn := [key for key in own if own[key] != other.get(key)]:
        raise InputError(f"With {parts}, {drawn[0]} is random, but is no tensor and is not saved. Make it a buffer.")
    for parameter in block.parameters():  # a gate that starts at zero would hide what lies behind it
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.02)
    return block.eval()


def _attributes(name: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    for key, value in vars(module).items():
        is_numbers = isinstance(value, list | tuple) and all(isinstance(each, int | float) for each in value)
        if not key.startswith("_") and (is_numbers or isinstance(value, int | float | np.ndarray)):
            yield f"{name}.{key}".lstrip("."), value


def _check_weights_stay(block: nn.Module, config: Architecture, layer: int, length: int, parts: str) -> None:
    before = {name: parameter.detach().clone() for name, parameter in block.named_parameters()}
    output = _run(block.train(), config, layer, torch.randn(2, length, config.width, requires_grad=True).clone(), None)
    if output.requires_grad:
        output.sum().backward()
    block.eval().zero_grad()
    if changed := [name for name, parameter in block.named_parameters() if not torch.equal(parameter, before[name])]:
        raise InputError(
            f"With {parts}, a pass changes the parameter {changed[0]}, so the run would depend on the number of ranks. "
            "Compute with a changed copy, or change it in an optimizer."
        )


def _check_reach(block: nn.Module, recipe: Recipe, layer: int, length: int, parts: str) -> bool:
    """Refuses a block that ignores the document masks or the sliding window. Returns whether it is causal."""
    config = recipe.model.architecture
    half = length // 2
    starts = (torch.arange(length) == half).expand(2, -1)
    if recipe.data.has_document_masks and _reach(block, config, layer, length, starts, slice(half, None))[:half].any():
        raise InputError(_ignores(parts, "data.mask_documents"))
    narrow = config.model_copy(update={"window": 2})
    if config.window_of(layer) and length >= 8 and _reach(block, narrow, layer, length, None, slice(-1, None))[0]:
        raise InputError(_ignores(parts, "model.window"))
    return not (half and _reach(block, config, layer, length, None, slice(half))[half:].any())


@torch.no_grad()
def _rotates(block: nn.Module, config: Architecture, layer: int, length: int) -> bool:
    """By the context, or by the recipe's base and a rotation of its own."""
    x = torch.randn(2, length, config.width)
    outputs = []
    for base in (config.rope_base, 3.0):
        changed = config.model_copy(update={"rope_base": base})
        twin = construct_seeded(partial(make_block, changed, layer), 0).eval()
        for ours, theirs in zip(twin.parameters(), block.parameters()):
            ours.copy_(theirs)
        with seeded(0):
            outputs.append(_run(twin, changed, layer, x.clone(), None))
    return not torch.equal(*outputs)


def _ignores(parts: str, key: str) -> str:
    return (
        f"With {parts}, tokens see past {key}. Mix tokens only in an attention or a block, under its `context.mask` "
        "as `extend.Attend` does, or leave that key out."
    )


def _run(block: nn.Module, config: Architecture, layer: int, x: Tensor, starts: Tensor | None) -> Tensor:
    context = contexts(config, positions_of(x[..., 0], starts, None), starts, None)[layer]
    output, _ = collecting(block, x, context)
    return checked_output(output, x)


def checked_output(output: Any, x: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"A plug-in's module should return one tensor shaped like its input {list(x.shape)}, not {found}."
        )
    return output


def _reach(
    block: nn.Module, config: Architecture, layer: int, length: int, starts: Tensor | None, outputs: slice
) -> Tensor:
    """For each token, whether some outputs depend on it."""
    x = torch.randn(2, length, config.width, requires_grad=True)
    chosen = _run(block, config, layer, x.clone(), starts)[:, outputs]
    try:
        (gradient,) = torch.autograd.grad(chosen, x, torch.randn_like(chosen))
    except RuntimeError as error:
        raise InputError(f"A plug-in's module cannot be differentiated as Ostro needs: {error}") from None
    sizes = gradient.abs().amax((0, 2))
    return sizes > 1e-6 * sizes.max()  # a convolution by FFT leaks rounding errors


def _check_splits(block: nn.Module, config: Architecture, layer: int, length: int, ways: int) -> None:
    regions = split_regions(block)
    specs = specs_of(block)
    advice = "or use parallel.shard or parallel.pipeline instead"
    for kind in config.plugin_parts.keys() - {"norm"}:
        label = f"parallel.tensor cannot divide the {kind} {name_of(config.plugin_parts[kind])}"
        if not any(kind == "block" or f"{name}.".startswith(f"{kind}.") for name in regions) or "" in regions:
            raise InputError(f"{label}, which declares no split. Declare one with `extend.declare`, {advice}.")
    for name, spec in specs.items():
        if isinstance(block.get_submodule(name.rpartition(".")[0]), Experts):  # of which each rank takes whole ones
            continue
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
        _run(block, config, layer, torch.randn(2, length, config.width), None)
        for hook in hooks:
            hook.remove()
        for name, given in inputs.items():
            if change := _obstacle(block.get_submodule(name), regions[name], given, ways):
                raise InputError(f"parallel.tensor cannot divide a block's {name}: {change}. Mend that, {advice}.")


def _obstacle(region: nn.Module, last: str, inputs: tuple[Any, ...], ways: int) -> str | None:
    if not (isinstance(region, Attention) and region.norms_span_heads):
        return _split_changes(region, last, inputs, ways)
    # The ranks exchange for such a norm, which a trial on one process cannot imitate.
    is_built_in = type(region) is Attention and isinstance(region.q_norm, Norm)
    return None if is_built_in else "model.qk_norm=all_heads is divided only in the built-in attention and norms"


def _split_changes(region: nn.Module, last: str, inputs: tuple[Any, ...], ways: int) -> str | None:
    """Computes what the ranks would: each its own part, with the last projection's outputs summed."""
    if type(getattr(region, last)).forward not in (nn.Linear.forward, Linear.forward):
        return f"`{last}` has a forward of its own, and the ranks compute their last projection as a plain nn.Linear"
    whole, emitted = collecting(region.train(False), *inputs)
    if emitted:
        return "it adds a loss or logs a value, of which each rank would have only a part"
    parts = [copy.deepcopy(region) for _ in range(ways)]
    terms = list[Tensor]()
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
