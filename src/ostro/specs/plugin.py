"""The spec of a model with plug-in parts: dry runs on the host check each kind of its layers."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ostro.config.architecture import Counts
from ostro.config.fields import is_plugin, name_of
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.errors import InputError, first_line
from ostro.hf.families import Family
from ostro.hf.tensors import FileTensors
from ostro.model.attention import Context
from ostro.model.auxiliary import collecting, set_current_step
from ostro.model.experts import Experts
from ostro.model.parameters import specs_of
from ostro.model.plugin_modules import kinds_in, seeded
from ostro.model.transformer import Attention, Norm
from ostro.model.weights import WeightSource, read_like, skeleton, state_of
from ostro.ops.kernels import Linear, compute_dtype, portable_kernels, use_kernels
from ostro.ops.portable.functions import NotPortable
from ostro.ops.portable.mode import portable
from ostro.optim.torch_adapter import couples_parameters
from ostro.parallel.splits import slice_parameters, split_regions
from ostro.plugins.registry import bound
from ostro.runtime.determinism import torch_defaults
from ostro.specs.built_in import ModelSpec, Wrap
from ostro.specs.plugin_context import check_context_parallel
from ostro.specs.plugin_layers import Layer, distinct_layers, measure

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

    def file_tensors(self, family: Family, weights: WeightSource) -> FileTensors:
        state = {f"model.{name}": each for name, each in state_of(self.skeleton()).items()}

        def read(name: str) -> Tensor:
            return read_like(weights, name.removeprefix("model."), state[name]).contiguous()

        return FileTensors({name: tuple(each.shape) for name, each in state.items()}, read)

    def check_masks(self, recipe: ResolvedRecipe) -> None:
        try_blocks(recipe)

    def check_compiles(self, recipe: ResolvedRecipe, wrap: Wrap) -> None:
        if recipe.runtime.device == "cpu":  # a GPU gains even by parts of graphs
            if sum(layer.is_block for layer in distinct_layers(recipe.model.architecture)) > MAX_KINDS_OF_BLOCK:
                raise InputError("each layer would be compiled apart.")
            run_each_kind(recipe, wrap)


def try_blocks(recipe: Recipe) -> None:
    """Dry-run each kind of block, and refuse one that leaks, changes its weights or cannot be parallelised."""
    config = recipe.model.architecture
    length = min(MAX_LENGTH, recipe.data.seq_len)
    parts = " and ".join(f"the {kind} {name_of(choice)}" for kind, choice in config.plugin_parts.items())
    used = {"norm"}
    is_causal = True
    rotates = not any(map(config.rope_of, range(config.layers)))
    set_current_step(1)
    with torch_defaults(), seeded(0):
        for layer in distinct_layers(config):
            block = _dry_run_block(layer, parts)
            used |= kinds_in(block)
            _check_state_stays(block, layer, length, parts)
            for step in (recipe.train.steps or 1, 1):  # a gate may open late
                set_current_step(step)
                is_causal &= _check_reach(block, recipe, layer, length, parts)
            rotates = rotates or _rotates(block, layer, length)
            if recipe.parallel.tensor > 1:
                _check_splits(block, layer, length, recipe.parallel.tensor)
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
    length = min(MAX_LENGTH, recipe.data.seq_len)
    starts = (torch.arange(length) == length // 2).expand(2, -1) if recipe.data.has_document_masks else None
    with torch_defaults(), seeded(0):
        for layer in distinct_layers(config):
            block, x = layer.build(), layer.draw(length)
            for experts in (module for module in block.modules() if isinstance(module, Experts)):
                experts.forward = lambda x, gates, _: x * gates[..., :1].to(x.dtype)  # type: ignore[method-assign, assignment]
            block.forward = wrap(block.forward) if layer.is_block else block.forward
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                output = layer.run(block, x, layer.context(x, starts))
            output.float().sum().backward()


def _dry_run_block(layer: Layer, parts: str) -> nn.Module:
    other = dict(_plain_numbers(layer.build(1)))
    own = dict(_plain_numbers(block := layer.build(0)))
    if drawn := [key for key in own if own[key] != other.get(key)]:
        raise InputError(f"With {parts}, {drawn[0]} is random, but is no tensor and is not saved. Make it a buffer.")
    for parameter in block.parameters():  # a gate that starts at zero would hide what lies behind it
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.02)
    return block.eval()


def _plain_numbers(block: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each attribute that holds numbers outside a tensor."""
    for name, module in block.named_modules():
        for key, value in vars(module).items():
            is_numbers = isinstance(value, list | tuple) and all(isinstance(each, int | float) for each in value)
            if not key.startswith("_") and (is_numbers or isinstance(value, int | float | np.ndarray)):
                yield f"{name}.{key}".lstrip("."), repr(value)


def _check_state_stays(block: nn.Module, layer: Layer, length: int, parts: str) -> None:
    before = {name: parameter.detach().clone() for name, parameter in block.named_parameters()}
    x = layer.draw(length)
    output = layer.run(block.train(), x)
    if output.requires_grad:
        output.sum().backward()
    block.eval().zero_grad()
    if changed := [name for name, parameter in block.named_parameters() if not torch.equal(parameter, before[name])]:
        raise InputError(
            f"With {parts}, a pass changes the parameter {changed[0]}, so the run would depend on the number of ranks. "
            "Compute with a changed copy, or change it in an optimizer."
        )
    if _differ(_run_seeded(block, layer, x), _run_seeded(block, layer, x)):
        raise InputError(
            f"With {parts}, the same input does not give the same output twice, so the run would depend on the "
            "number of ranks. Keep nothing between passes, and take the step from `extend.current_step()`."
        )


def _run_seeded(block: nn.Module, layer: Layer, x: Tensor, context: Context | None = None) -> Tensor:
    with seeded(0):
        return layer.run(block, x, context)


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() > 1e-5 * one.abs().max())


def _check_reach(block: nn.Module, recipe: Recipe, layer: Layer, length: int, parts: str) -> bool:
    """Refuse a block that mixes rows, or ignores the document masks or the window. Return whether it is causal.

    No chunks of any size end at both of two neighbouring cuts.
    """
    cuts = [cut for cut in (length // 2, length // 2 + 1) if 0 < cut < length]
    if _depends(block, layer, length, None, np.s_[:1], np.s_[1:]):
        raise InputError(f"With {parts}, a sequence's output depends on the others in its batch. Keep the rows apart.")
    for cut in cuts if recipe.data.has_document_masks else ():
        starts = (torch.arange(length) == cut).expand(2, -1)
        if _depends(block, layer, length, starts, np.s_[:, cut:], np.s_[:, :cut]):
            raise InputError(
                f"With {parts}, tokens see past the start of their document, which data.mask_documents and packed "
                "conversations forbid. Attend under `context.mask`, and look no further back than `context.positions`."
            )
    if layer.is_block and layer.config.window_of(layer.index) and length >= 8:
        narrow = replace(layer, config=layer.config.model_copy(update={"window": 2}))
        if _depends(block, narrow, length, None, np.s_[:, -1:], np.s_[:, :1]):
            raise InputError(
                f"With {parts}, tokens see past model.window. Attend under `context.mask`, or leave it out."
            )
    return not any(_depends(block, layer, length, None, np.s_[:, :cut], np.s_[:, cut:]) for cut in cuts)


def _depends(block: nn.Module, layer: Layer, length: int, starts: Tensor | None, outputs: Any, inputs: Any) -> bool:
    """Tell whether the outputs at some places of [B, T] depend on the stream, the carry or the tokens at others."""
    x = layer.draw(length)
    context = layer.context(x, starts)
    ids = context.ids.clone()
    ids[inputs] = (ids[inputs] + 1) % layer.config.vocab_size
    found = [_run_seeded(block, layer, x, each)[outputs] for each in (context, layer.context(x, starts, ids))]
    try:
        (gradient,) = torch.autograd.grad(found[0], x, torch.randn_like(found[0]), materialize_grads=True)
    except RuntimeError as error:
        raise InputError(f"A plug-in's module cannot be differentiated as Ostro needs: {error}") from None
    sizes = gradient.abs().amax(2)
    by_stream = sizes[inputs].max() > 1e-6 * sizes.max()  # a convolution by FFT leaks rounding errors
    return bool(by_stream) or _differ(*found)


@torch.no_grad()
def _rotates(block: nn.Module, layer: Layer, length: int) -> bool:
    """Tell whether a block applies RoPE, by the context or by a rotation of its own from the recipe's base."""
    x = layer.draw(length)
    outputs = []
    for base in (layer.config.rope_base, 3.0):
        changed = replace(layer, config=layer.config.model_copy(update={"rope_base": base}))
        twin = changed.build().eval()
        for ours, theirs in zip(twin.parameters(), block.parameters()):
            ours.copy_(theirs)
        outputs.append(_run_seeded(twin, changed, x))
    return not torch.equal(*outputs)


def _check_splits(block: nn.Module, layer: Layer, length: int, ways: int) -> None:
    config = layer.config
    regions = split_regions(block)
    specs = specs_of(block)
    advice = "or use parallel.shard or parallel.pipeline instead"
    streams = (config.counts and config.counts.streams) or ()
    if config.embedding or config.head or any(each.keys() - {""} for each in streams):
        raise InputError(
            f"parallel.tensor cannot divide a carry, a model.embedding or a model.head. Leave it out, {advice}."
        )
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
        layer.run(block, layer.draw(length))
        for hook in hooks:
            hook.remove()
        for name, given in inputs.items():
            if change := _split_changes(block.get_submodule(name), regions[name], given, ways):
                raise InputError(f"parallel.tensor cannot divide a block's {name}: {change}. Mend that, {advice}.")


def _split_changes(region: nn.Module, last: str, inputs: tuple[Any, ...], ways: int) -> str | None:
    """Simulate tensor parallelism on a region, summing the last projection's outputs, and say what goes wrong."""
    if isinstance(region, Attention) and region.norms_span_heads:
        # The ranks exchange for such a norm, which a dry run on one process cannot imitate.
        is_built_in = type(region) is Attention and isinstance(region.q_norm, Norm)
        return None if is_built_in else "model.qk_norm=all_heads is divided only in the built-in attention and norms"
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


def try_portably(recipe: Recipe) -> None:
    """Dry-run a recipe's plug-ins under the portable arithmetic, to refuse an operator that has no portable form.

    One that only a later step reaches is refused there.
    """
    with torch_defaults(), seeded(0), portable():
        try:
            _run_plugins(recipe)
        except NotPortable:
            raise
        except Exception:  # the ordinary checks, and the first step, explain other mistakes better
            return


def _run_plugins(recipe: Recipe) -> None:
    config = recipe.model.architecture
    for layer in distinct_layers(config) if config.plugin_parts else ():
        block, x = layer.build(), layer.draw(min(MAX_PORTABLE_LENGTH, recipe.data.seq_len))
        use_kernels(block, portable_kernels())
        output, emitted = layer.run_with_emitted(block, x, layer.context(x, kernels=portable_kernels()))
        torch.stack([output.sum(), *(each.value.sum() for each in emitted)]).sum().backward()
    if recipe.train.loss:
        logits = torch.randn(2, config.vocab_size, requires_grad=True)
        collecting(bound("loss", recipe.train.loss, "train.loss"), logits, torch.arange(2))[0].sum().backward()
    if is_plugin("optimizer", recipe.optim.name):
        couples_parameters(recipe.optim, {len(spec.shape) for spec in specs_of(skeleton(config)).values()})
