"""The spec of a model with plug-in parts: dry runs on the host check its blocks and count their FLOPs."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from ostro.config.architecture import Architecture, Counts
from ostro.config.fields import is_plugin, name_of
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.errors import InputError, first_line
from ostro.model.attention import Attend, contexts, positions_of
from ostro.model.auxiliary import collecting, set_current_step
from ostro.model.cost import attended_pairs
from ostro.model.experts import Experts, MixtureOfExperts
from ostro.model.parameters import specs_of
from ostro.model.plugin_modules import at_layer, construct_seeded, kinds_in, seeded
from ostro.model.transformer import Attention, Norm, make_block, make_norm
from ostro.model.weights import skeleton
from ostro.ops.kernels import Linear, compute_dtype, portable_kernels, use_kernels
from ostro.ops.portable.functions import NotPortable
from ostro.ops.portable.mode import portable
from ostro.optim.torch_adapter import couples_parameters
from ostro.parallel.splits import slice_parameters, split_regions
from ostro.plugins.registry import bound, takes
from ostro.runtime.determinism import torch_defaults
from ostro.specs.built_in import ModelSpec, Wrap, attention_flops, parameter_count
from ostro.specs.plugin_context import check_context_parallel

log = logging.getLogger("ostro")
MAX_LENGTH = 128
MAX_KINDS_OF_BLOCK = 4  # each of which is compiled apart
MAX_PORTABLE_LENGTH = 32


class PluginSpec(ModelSpec):
    def counts(self, length: int) -> Counts:
        return measure(self.architecture, length)

    def check(self, recipe: ResolvedRecipe) -> Counts | None:
        try_blocks(recipe)
        if recipe.runtime.device == "cpu" and recipe.train.precision == "bf16":
            try:
                run_each_kind(recipe)
            except Exception as error:  # of other people's code
                raise InputError(f"A plug-in's block fails in bf16: {first_line(error)}") from None
        return self.architecture.counts

    def check_masks(self, recipe: ResolvedRecipe) -> None:
        try_blocks(recipe)

    def check_compiles(self, recipe: ResolvedRecipe, wrap: Wrap) -> None:
        if recipe.runtime.device == "cpu":  # a GPU gains even by parts of graphs
            if len(set(layer_kinds(recipe.model))) > MAX_KINDS_OF_BLOCK:
                raise InputError("each layer would be compiled apart.")
            run_each_kind(recipe, wrap)


def layer_kinds(config: Architecture) -> list[Hashable]:
    """Return a key for each layer, which is equal where the blocks are built alike."""
    by_layer = any(takes(bound(kind, choice, f"model.{kind}"), "layer") for kind, choice in config.plugin_parts.items())
    return [n if by_layer else (config.window_of(n), n in config.expert_layers) for n in range(config.layers)]


def try_blocks(recipe: Recipe) -> None:
    """Dry-run each kind of block, and refuse one that leaks, changes its weights or cannot be parallelised."""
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
            block = _dry_run_block(config, layer, parts)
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


def run_each_kind(recipe: Recipe, wrap: Wrap = lambda forward: forward) -> None:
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


def _dry_run_block(config: Architecture, layer: int, parts: str) -> nn.Module:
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
    """Refuse a block that ignores the document masks or the sliding window. Return whether it is causal."""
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
    """Tell whether a block applies RoPE, by the context or by a rotation of its own from the recipe's base."""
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
    """Return, for each token, whether some outputs depend on it."""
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
    # The ranks exchange for such a norm, which a dry run on one process cannot imitate.
    is_built_in = type(region) is Attention and isinstance(region.q_norm, Norm)
    return None if is_built_in else "model.qk_norm=all_heads is divided only in the built-in attention and norms"


def _split_changes(region: nn.Module, last: str, inputs: tuple[Any, ...], ways: int) -> str | None:
    """Simulate tensor parallelism on a region, summing the last projection's outputs, and say what goes wrong."""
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


def measure(config: Architecture, length: int) -> Counts:
    """Count the parameters and FLOPs of a model with plug-in parts, by running its blocks on the meta device."""
    kinds = layer_kinds(config)
    set_current_step(1)
    with torch_defaults(), seeded(0):
        found = {kind: _of_block(config, kinds.index(kind), length) for kind in set(kinds)}
        with torch.device("meta"), at_layer(config.layers):
            norm = make_norm(config, config.width)
    return Counts(
        layer_parameters=[found[kind][0] for kind in kinds],
        layer_flops=[found[kind][1] for kind in kinds],
        norm_parameters=parameter_count(norm),
    )


def _of_block(config: Architecture, layer: int, length: int) -> tuple[int, int]:
    with torch.device("meta"):
        block = make_block(config, layer)
    if layer in config.expert_layers and not isinstance(getattr(block, "mlp", None), MixtureOfExperts):
        raise InputError(
            "model.experts needs a block that keeps the `mlp` of `extend.Block`. Leave one of the two out."
        )
    try:
        with torch.device("meta"):
            flops = _forward_flops(block, config, layer, length)
    except Exception:  # such as a router, whose shapes depend on values; a real mistake fails again
        flops = _forward_flops(construct_seeded(partial(make_block, config, layer), 0), config, layer, length)
    return parameter_count(block), 3 * flops  # the backward pass has twice the forward's matmuls


class _CountedAttention(TorchFunctionMode):
    """Counts attention as for built-in models, by the pairs that the mask allows, without computing it."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.flops = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.fused if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})

    def fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: object = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: object,
    ) -> Tensor:
        queries = query.shape[-2]
        keys = key.shape[-2]
        pairs = attended_pairs(queries, None) if is_causal and queries == keys else queries * keys
        if isinstance(attn_mask, Tensor):  # which the meta device cannot count
            allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -1e4
            pairs = round(queries * keys * float(allowed.double().mean()))
        elif attn_mask is not None:
            pairs = attended_pairs(queries, self.window)
        self.flops += attention_flops(pairs, query, value)
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: object) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return self.fused(q, k, v, attn_mask="the layer's").transpose(1, 2)


def _forward_flops(block: nn.Module, config: Architecture, layer: int, length: int) -> int:
    attention = _CountedAttention(config.window_of(layer))
    x = torch.randn(1, length, config.width)
    routed = 0
    for module in block.modules():
        if isinstance(module, Attend):
            module.forward = attention.attend  # type: ignore[method-assign]
        elif isinstance(module, Experts):  # whose kernels pad, and whose shapes depend on values
            module.forward = lambda x, *_: x  # type: ignore[method-assign]
            routed = 2 * length * config.experts_per_token * (parameter_count(module) // config.experts)
    context = contexts(config, positions_of(x[..., 0], None, None), None, None)[layer]
    with torch.no_grad(), FlopCounterMode(display=False) as counter, attention:
        checked_output(collecting(block, x, context)[0], x)
    return counter.get_total_flops() + attention.flops + routed


def try_portably(recipe: Recipe) -> None:
    """Dry-run a recipe's plug-ins under the portable arithmetic, to refuse an operator that has no portable form.

    One that only a later step reaches is refused there.
    """
    with torch_defaults(), seeded(0), portable():
        for dry_run in (_try_block, _try_loss, _try_optimizer):
            try:
                dry_run(recipe)
            except NotPortable:
                raise
            except Exception:  # the ordinary checks, and the first step, explain other mistakes better
                continue


def _try_block(recipe: Recipe) -> None:
    config = recipe.model.architecture
    if config.plugin_parts:
        block = construct_seeded(partial(make_block, config, 0), 0)
        use_kernels(block, portable_kernels())
        x = torch.randn(2, min(MAX_PORTABLE_LENGTH, recipe.data.seq_len), config.width, requires_grad=True)
        context = contexts(config, positions_of(x[..., 0], None, None), None, None, portable_kernels())[0]
        output, emitted = collecting(block, x.clone(), context)
        _differentiate([output, *(each.value for each in emitted)])


def _try_loss(recipe: Recipe) -> None:
    if recipe.train.loss:
        logits = torch.randn(2, recipe.model.architecture.vocab_size, requires_grad=True)
        _differentiate([collecting(bound("loss", recipe.train.loss, "train.loss"), logits, torch.arange(2))[0]])


def _try_optimizer(recipe: Recipe) -> None:
    if is_plugin("optimizer", recipe.optim.name):
        specs = specs_of(skeleton(recipe.model.architecture))
        couples_parameters(recipe.optim, {len(spec.shape) for spec in specs.values()})


def _differentiate(outputs: list[Tensor]) -> None:
    torch.stack([output.sum() for output in outputs]).sum().backward()
