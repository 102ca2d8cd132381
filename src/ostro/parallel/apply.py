"""Turns a model on the meta device into one that trains: divide, compile, checkpoint, then shard."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from ostro.config.recipe import ParallelSection, ResolvedRecipe
from ostro.model.attention import Context
from ostro.model.auxiliary import collecting, real_tokens, with_real_tokens
from ostro.model.carry import Carry, carrying
from ostro.model.experts import Experts
from ostro.model.parameters import ParameterSpec, specs_of
from ostro.model.plugin_modules import seeded_beside_torch
from ostro.model.transformer import Transformer, generator_of, working_modules
from ostro.ops.compiling import start_afresh
from ostro.ops.kernels import PLAIN, Kernels, use_kernels
from ostro.parallel.ddp import DDP
from ostro.parallel.estimate import choose_layout, stages_of
from ostro.parallel.expert import WithExperts, divide_experts, expert_groups
from ostro.parallel.layout import Buffers, Layout, Mesh
from ostro.parallel.reducers import ExactReducer, NativeReducer, OrderedReducer, Reducer
from ostro.runtime import machine
from ostro.runtime.world import World


def parallelize(
    model: Transformer,
    world: World,
    device: torch.device,
    settings: ParallelSection,
    compiled: bool = False,
    micro_batch: tuple[int, int] = (1, 1),
    kernels: Kernels = PLAIN,
) -> Layout:
    """Divide, compile, checkpoint and shard `model` in place, and return its layout.

    Train the layout's `model`, whose weights are left for `Layout.load` to fill. `settings.shard` must not be `auto`. A
    pipeline needs to know a micro-batch's rows and length.
    """
    world.ready(world.group or torch.distributed.group.WORLD, device.type)
    specs = specs_of(model)
    buffers = Buffers(model, world, device)
    modules = list(working_modules(model))
    model.requires_grad_()  # what is frozen is left out by the optimizer, so that every layout treats it alike
    model.planned = kernels  # for the reducers; its modules get them once they have been divided
    if settings.ranks_per_model == 1:
        layout = _with_experts(model, world, device, settings, compiled, None, buffers)
    else:
        layout = _model_parallel(model, world, device, settings, compiled, micro_batch, specs, buffers)
    use_kernels(layout.model, kernels)
    layout.specs = specs
    layout.buffers = buffers
    layout.modules = modules
    return layout


def choose_sharding(recipe: ResolvedRecipe, world: World) -> ParallelSection:
    """Resolve `shard: auto` for the machines at hand. The choice changes no bit."""
    if recipe.parallel.shard != "auto":
        return recipe.parallel
    on_gpu = recipe.runtime.device == "cuda"
    memory = machine.memory(recipe.runtime.device) // (1 if on_gpu else world.local_size)
    memories, nodes = zip(*world.gather([memory, world.local_size]))  # ranks must agree
    return choose_layout(recipe, world.size, nodes[0] if len(set(nodes)) == 1 else world.size, min(memories))


def use_compiled_blocks(model: Transformer, wanted: bool) -> None:
    for block in model.blocks:
        if isinstance(block.forward, _TunedForward):
            block.forward.use_compiled = wanted


def _model_parallel(
    model: Transformer,
    world: World,
    device: torch.device,
    settings: ParallelSection,
    compiled: bool,
    micro_batch: tuple[int, int],
    specs: dict[str, ParameterSpec],
    buffers: Buffers,
) -> Layout:
    from ostro.parallel.context import ContextStage
    from ostro.parallel.pipeline import ModelParallel  # importing DTensor, like FSDP, takes over a second
    from ostro.parallel.stage import ModelStage

    mesh = Mesh(world, device.type, settings)
    rows, length = micro_batch
    kind = ContextStage if settings.context > 1 else ModelStage
    with torch.device("meta"):
        stage = kind(model, mesh, stages_of(model.config, length, settings.pipeline)[mesh.stage])
    inner = _with_experts(stage, mesh.holders, device, settings, compiled, mesh.sharding, buffers)
    return ModelParallel(stage, inner, world, specs, (rows, length // settings.context))


def _with_experts(
    model: Transformer,
    world: World,
    device: torch.device,
    settings: ParallelSection,
    compiled: bool,
    mesh: DeviceMesh | None,
    buffers: Buffers,
) -> Layout:
    if not (model.config.experts or model.balancing_biases):
        return _data_parallel(model, world, device, settings, compiled, mesh)
    names = [name for name, _ in model.named_parameters()]
    divided = []
    if settings.expert > 1:
        groups = expert_groups(buffers.world, device.type, settings)
        divided = divide_experts(model, groups, device, settings, partial(_reducer_for, settings, model))
    return WithExperts(_data_parallel(model, world, device, settings, compiled, mesh), divided, buffers, names)


def _data_parallel(
    model: Transformer,
    world: World,
    device: torch.device,
    settings: ParallelSection,
    compiled: bool,
    mesh: DeviceMesh | None,
) -> Layout:
    recomputed = settings.recomputed_blocks(len(model.layers))
    if compiled:
        start_afresh(graphs=8 * model.config.layers)
    for layer, block in enumerate(model.layers):
        block.forward = _TunedForward(block, model, compiled, layer < recomputed)
    reducer = _reducer_for(settings, model, world)
    if not settings.offload and (settings.shard == "none" or world.size == settings.replicas):
        return DDP(model, world, device, reducer)
    from ostro.parallel.fsdp import FSDP, ExactFSDP

    if isinstance(reducer, ExactReducer):
        return ExactFSDP(model, world, device, settings, reducer, mesh)
    return FSDP(model, world, device, settings, reducer, mesh)


def _reducer_for(settings: ParallelSection, model: Transformer, world: World) -> Reducer:
    """Choose the gradient reducer for `parallel.reduce`.

    `ordered` falls back to native on one rank, which adds in order by itself, and under hybrid sharding, where FSDP
    would follow the ordered exchange with a plain all-reduce.
    """
    kernel = model.planned.gradient_sum
    if settings.reduce == "exact":
        return ExactReducer(world, kernel)
    ordered = settings.reduce != "native" and settings.replicas == 1 and world.size > 1
    return (OrderedReducer if ordered else NativeReducer)(world, kernel)


class _TunedForward:
    """A block's forward pass, compiled and recomputed as the recipe says.

    Evaluation and probes never run the compiled form: they must not shape its graph, and it fires no hooks.
    An eager pass keeps more than a compiled one, so in a compiled run it is recomputed, to fit where the step does.
    """

    def __init__(self, block: nn.Module, model: Transformer, compiled: bool, recomputed: bool) -> None:
        self.layer = list(model.blocks).index(block)
        self.plugin = block if model.config.plugin_parts else None
        self.eager: Callable[..., Tensor] = block.forward
        experts = [module for module in block.modules() if isinstance(module, Experts)]
        if compiled:
            # Experts compile graphs of their own. The block's is cut around them whether or not their tokens travel
            # to other ranks, since where a graph is cut decides its bits.
            for module in experts:
                module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
        whole_graph = self.plugin is None and not experts  # a user's code may need graph breaks
        self.compiled = torch.compile(self.eager, dynamic=False, fullgraph=whole_graph) if compiled else self.eager
        self.auxiliary = model.auxiliary
        self.is_compiled = compiled
        self.recomputed = recomputed
        self.use_compiled = False

    def __call__(self, x: Tensor, context: Context) -> Tensor | tuple[Tensor, Carry]:
        forward: Callable[..., Any] = self.compiled if self.use_compiled else self.eager
        recomputed = self.recomputed or (self.is_compiled and not self.use_compiled)
        if self.plugin is not None:
            forward = partial(carrying, partial(_seeded, forward, generator_of(x.device).initial_seed()))
        if recomputed and torch.is_grad_enabled():  # in this order: compiling the checkpoint changes bf16 bits
            forward = partial(with_real_tokens, real_tokens(x), forward)
            output, emitted = checkpoint(collecting, forward, x, context, use_reentrant=False)
        else:
            output, emitted = collecting(forward, x, context)
        x, carry = (output, {}) if self.plugin is None else output
        x = self.auxiliary.attach(x, emitted, self.plugin, self.layer)
        return (x, carry) if self.plugin and (carry or context.carry) else x


def _seeded(forward: Callable[..., Tensor], seed: int, x: Tensor, context: Context) -> Tensor:
    """Run `forward` with Python's and NumPy's generators seeded like torch's, in a recomputation too."""
    with seeded_beside_torch(seed):
        return forward(x, context)
