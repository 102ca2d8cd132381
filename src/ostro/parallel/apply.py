"""Turns a model on the meta device into one that trains: divide, compile, checkpoint, then shard."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from ostro.config.recipe import ParallelSection, ResolvedRecipe
from ostro.model.attention import Context
from ostro.model.auxiliary import collecting, real_tokens, with_real_tokens
from ostro.model.carry import Carry, carrying
from ostro.model.experts import Experts
from ostro.model.parameters import specs_of
from ostro.model.plugin_modules import seeded_beside_torch
from ostro.model.transformer import Transformer, generator_of, working_modules
from ostro.ops.compiling import compile_untimed, start_afresh
from ostro.ops.kernels import PLAIN, Kernels, use_kernels
from ostro.parallel.ddp import DDP
from ostro.parallel.estimate import choose_layout, stages_of
from ostro.parallel.expert import DividedExperts, WithExperts, expert_groups
from ostro.parallel.layout import Buffers, Layout, Mesh
from ostro.parallel.reducers import reducer_for
from ostro.runtime import machine
from ostro.runtime.world import World

if TYPE_CHECKING:
    from ostro.parallel.stage import ModelStage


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
    holders, sharding, stage = world, None, None
    if settings.ranks_per_model > 1:
        model = stage = _stage_of(model, Mesh(world, device.type, settings), settings, micro_batch[1])
        holders, sharding = stage.mesh.holders, stage.mesh.sharding
    names = [name for name, _ in model.named_parameters()]
    divided = []
    if settings.expert > 1:
        groups = expert_groups(world, device.type, settings)
        divided = [
            DividedExperts(name, module, groups, device, model, settings)
            for name, module in model.named_modules()
            if isinstance(module, Experts)
        ]

    if compiled:
        start_afresh(graphs=8 * model.config.layers)
    recomputed = settings.recomputed_blocks(len(model.layers))
    for layer, block in enumerate(model.layers):
        block.forward = _TunedForward(block, model, compiled, layer < recomputed)

    layout = _data_parallel(model, holders, device, settings, sharding)
    if model.config.experts or model.balancing_biases:
        layout = WithExperts(layout, divided, buffers, names)
    if stage is not None:
        from ostro.parallel.pipeline import ModelParallel

        layout = ModelParallel(stage, layout, world, specs, (micro_batch[0], micro_batch[1] // settings.context))
    use_kernels(model, kernels)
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


def _stage_of(model: Transformer, mesh: Mesh, settings: ParallelSection, length: int) -> "ModelStage":
    from ostro.parallel.context import ContextStage  # importing DTensor, like FSDP, takes over a second
    from ostro.parallel.stage import ModelStage

    kind = ContextStage if settings.context > 1 else ModelStage
    with torch.device("meta"):
        return kind(model, mesh, stages_of(model.config, length, settings.pipeline)[mesh.stage])


def _data_parallel(
    model: Transformer, world: World, device: torch.device, settings: ParallelSection, mesh: DeviceMesh | None
) -> Layout:
    if not settings.offload and (settings.shard == "none" or world.size == settings.replicas):
        return DDP(model, world, device, reducer_for(settings, world, model.planned.gradient_sum))
    from ostro.parallel.fsdp import FSDP, ExactFSDP

    return (ExactFSDP if settings.reduce == "exact" else FSDP)(model, world, device, settings, mesh)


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
        self.compiled = compile_untimed(self.eager, fullgraph=whole_graph) if compiled else self.eager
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
