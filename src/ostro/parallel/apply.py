"""Turns a model on the meta device into one that trains: divide, compile, checkpoint, then shard."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ostro.config.recipe import ParallelSection, Recipe
from ostro.model.attention import Context
from ostro.model.transformer import Block, Transformer
from ostro.parallel.ddp import DDP
from ostro.parallel.division import stages_of
from ostro.parallel.layout import Layout
from ostro.parallel.memory import least_sharding
from ostro.runtime import machine
from ostro.runtime.world import World

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class _TunedForward:
    """A block's forward pass, compiled and recomputed as the recipe says.

    Evaluation and probes never run the compiled form: they must not shape its graph, and it fires no hooks.
    An eager pass keeps more than a compiled one, so in a compiled run it is recomputed, to fit where the step does.
    """

    def __init__(self, block: Block, compiled: bool, recomputed: bool) -> None:
        self.eager: Callable[..., Tensor] = block.forward
        self.compiled = torch.compile(self.eager, dynamic=False, fullgraph=True) if compiled else self.eager
        self.recomputed, self.use_compiled = recomputed, False

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        forward = self.compiled if self.use_compiled else self.eager
        recomputed = self.recomputed or forward is not self.compiled
        if recomputed and torch.is_grad_enabled():  # in this order: compiling the checkpoint changes bf16 bits
            return checkpoint(forward, x, context, use_reentrant=False)
        return forward(x, context)


def use_compiled_blocks(model: Transformer, wanted: bool) -> None:
    for block in model.blocks:
        if isinstance(block.forward, _TunedForward):
            block.forward.use_compiled = wanted


def choose_sharding(recipe: Recipe, world: World) -> ParallelSection:
    """Settle `shard: auto`: the least sharding that leaves most memory to activations. The bits are the same."""
    settings = recipe.parallel
    if settings.shard != "auto":
        return settings
    on_gpu = recipe.runtime.device == "cuda"
    memory = machine.memory(recipe.runtime.device) // (1 if on_gpu else world.local_size)
    memory = -int(world.reduce(torch.tensor(-memory), "max"))  # ranks must agree, so take the least
    shard = least_sharding(recipe, world.size, memory)
    return ParallelSection(**settings.plain() | {"shard": shard})


def parallelize(
    model: Transformer,
    world: World,
    device: torch.device,
    settings: ParallelSection,
    compiled: bool = False,
    micro_batch: tuple[int, int] = (1, 1),
) -> Layout:
    """Train the layout's `model`, whose weights are left uninitialised, for `Layout.load`.

    `settings.shard` must not be `auto`. A pipeline needs to know a micro-batch's rows and length.
    """
    if settings.ranks_per_model == 1:
        return _data_parallel(model, world, device, settings, compiled, None)
    from ostro.parallel.mesh import Mesh
    from ostro.parallel.model_parallel import ModelParallel  # importing DTensor, like FSDP, takes over a second
    from ostro.parallel.stage import ModelStage

    mesh = Mesh(world, device.type, settings)
    with torch.device("meta"):
        part = ModelStage(model, mesh, stages_of(model.config, micro_batch[1], settings.pipeline)[mesh.stage])
    return ModelParallel(
        part, _data_parallel(part, mesh.data, device, settings, compiled, mesh.sharding), world, micro_batch
    )


def _data_parallel(
    model: Transformer,
    world: World,
    device: torch.device,
    settings: ParallelSection,
    compiled: bool,
    mesh: "DeviceMesh | None",
) -> Layout:
    recomputed = settings.recomputed_blocks(len(model.layers))
    if compiled:
        torch.compiler.reset()  # all models share one `forward`, of which torch keeps only a few variants
    model.flex_attention = model.config.takes_flex_attention(compiled, device.type)
    for layer, block in enumerate(model.layers):
        block.forward = _TunedForward(block, compiled, layer < recomputed)  # type: ignore[method-assign]
    if not settings.offload and (settings.shard == "none" or world.size == settings.replicas):
        return DDP(model, world, device, ordered=settings.reduce == "ordered" and settings.replicas == 1)
    from ostro.parallel.fsdp import FSDP

    return FSDP(model, world, device, settings, mesh)
