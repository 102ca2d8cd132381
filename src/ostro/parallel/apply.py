"""Turns a model on the meta device into one that trains: compile, then checkpoint, then shard."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ostro.config.recipe import ParallelSection, Recipe
from ostro.model.attention import Context
from ostro.model.transformer import Block, Transformer
from ostro.parallel import machine
from ostro.parallel.layout import Layout
from ostro.parallel.memory import least_sharding
from ostro.parallel.replicated import Replicated
from ostro.parallel.world import World


class _TrainingForward:
    """A block's forward pass with the tuning that only training gets.

    Evaluation and probes run the block as it is written: they must not shape the compiled graph, and
    recomputation would fire their hooks twice.
    """

    def __init__(self, block: Block, compiled: bool, recomputed: bool) -> None:
        self.plain: Callable[..., Tensor] = block.forward
        self.tuned, self.enabled = self.plain, False
        if compiled:
            self.tuned = torch.compile(self.tuned, dynamic=False, fullgraph=True)
        if recomputed:  # in this order: compiling the checkpoint instead changes bf16 bits
            self.tuned = partial(checkpoint, self.tuned, use_reentrant=False)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        return (self.tuned if self.enabled else self.plain)(x, context)


def use_tuned_blocks(model: Transformer, enabled: bool) -> None:
    for block in model.blocks:
        if isinstance(block.forward, _TrainingForward):
            block.forward.enabled = enabled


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
    model: Transformer, world: World, device: torch.device, settings: ParallelSection, compiled: bool = False
) -> Layout:
    """The weights are left uninitialised, for `Layout.load`. `settings.shard` must not be `auto`."""
    recomputed = settings.recomputed_blocks(len(model.blocks))
    for layer, block in enumerate(model.layers):
        block.forward = _TrainingForward(block, compiled, layer < recomputed)  # type: ignore[method-assign]
    if not settings.offload and (settings.shard == "none" or world.size == settings.replicas):
        return Replicated(model, world, device, ordered=settings.reduce == "ordered" and settings.replicas == 1)
    from ostro.parallel.sharded import Sharded  # importing FSDP takes over a second

    return Sharded(model, world, device, settings)
