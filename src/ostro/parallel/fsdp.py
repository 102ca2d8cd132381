"""`shard: optimizer` and `shard: full`, on FSDP2, with the reducer's reduce-scatter."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

from ostro.config.recipe import ParallelSection
from ostro.model.parameters import assign
from ostro.model.transformer import Transformer
from ostro.parallel.layout import Layout, Shard, device_mesh
from ostro.parallel.reducers import Bucket, ExactReducer, OrderedReducer, OrderedReduceScatter, reducer_for
from ostro.runtime.world import World


def shard_model(
    model: Transformer, device: str, world: World, settings: ParallelSection, mesh: DeviceMesh | None = None
) -> None:
    """Apply `fully_shard`, by rows: each block is a unit and the rest another. Nothing is allocated."""
    copies = {"copy": settings.replicas} if settings.replicas > 1 else {}
    mesh = mesh or device_mesh(world, device, copies | {"shard": world.size // settings.replicas})
    offload = CPUOffloadPolicy(pin_memory=device == "cuda") if settings.offload else OffloadPolicy()
    lowered = MixedPrecisionPolicy(model.block_precision, torch.float32, cast_forward_inputs=False)
    reshard = settings.shard == "full"
    for block in model.layers:
        fully_shard(block, mesh=mesh, reshard_after_forward=reshard, mp_policy=lowered, offload_policy=offload)
    fully_shard(model, mesh=mesh, reshard_after_forward=False, offload_policy=offload)
    for method in ("loss", "score"):
        register_fsdp_forward_method(model, method)
    for unit in cast(list[FSDPModule], [*model.layers, model]):
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)


class FSDP(Layout):
    def __init__(
        self, model: Transformer, world: World, device: torch.device, settings: ParallelSection, mesh: DeviceMesh | None
    ) -> None:
        super().__init__(model, world, device)
        ranks = world.size // settings.replicas
        self._keeps_weights = settings.shard == "optimizer"
        self._units = cast(list[FSDPModule], [*model.layers, model])
        shard_model(model, device.type, world, settings, mesh)
        reducer = self._reducer = reducer_for(settings, world, model.planned.gradient_sum)
        is_native = not isinstance(reducer, OrderedReducer | ExactReducer)
        self._reduces_once = is_native and self._keeps_weights and world.size > 1
        if isinstance(reducer, OrderedReducer):
            for unit in self._units:
                unit.set_custom_reduce_scatter(cast(Any, OrderedReduceScatter(reducer)))

        buffers = dict(model.named_buffers())
        model.to_empty(device="cpu" if settings.offload else device)
        assign(model, buffers)  # which stay on the meta device until they are loaded, and are never offloaded
        self._parameters = cast(list[DTensor], list(model.parameters()))
        self.shards = []
        for name, parameter in model.named_parameters():
            each = -(-len(parameter) // ranks)
            weight = cast(DTensor, parameter.detach()).to_local()
            rows = range(len(parameter))[world.rank % ranks * each :][:each]
            counted = rows if world.rank < ranks else rows[:0]
            self.shards.append(Shard(name, tuple(parameter.shape), rows, weight, torch.empty(0), counted))

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        self._reducer.begin_step(micro_batches, loss_scale)
        for shard in self.shards:
            shard.gradient = torch.empty(0)

    def begin_backward(self) -> None:
        self._reducer.begin_backward()
        root = self._units[-1]
        last = self._reducer.is_last
        if self._reducer.is_first or isinstance(self._reducer, OrderedReducer):  # whose sum replaces the gradient
            for parameter in self._parameters:
                parameter.grad = None
        root.set_reshard_after_backward(last or not self._keeps_weights)
        # The next pass begins with the root and the first block, while the root's exchange is under way.
        for unit in (root, self._units[0]):
            unit.set_reshard_after_backward(last, recurse=False)
        root.set_is_last_backward(last)
        root.set_requires_gradient_sync(last or not self._reduces_once)
        root.set_requires_all_reduce(last)

    def end_step(self) -> None:
        for shard, parameter in zip(self.shards, self._parameters):
            shard.gradient = cast(DTensor, parameter.grad).to_local()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        with torch.no_grad():
            for block in self._units[:-1]:
                block.set_reshard_after_forward(False, recurse=False)
            self.model(torch.zeros(1, 1, dtype=torch.long, device=self.device))  # the one pass that they make together
        yield
        for block in self._units[:-1]:
            block.set_reshard_after_forward(not self._keeps_weights, recurse=False)
        self.distribute()

    def distribute(self) -> None:
        for unit in self._units:
            unit.reshard()  # drops gathered weights that a forward pass left behind


class ExactFSDP(FSDP):
    """FSDP for the weights alone. The exact reducer takes each gathered parameter's gradient before FSDP can."""

    def __init__(
        self, model: Transformer, world: World, device: torch.device, settings: ParallelSection, mesh: DeviceMesh | None
    ) -> None:
        super().__init__(model, world, device, settings, mesh)
        reducer = cast(ExactReducer, self._reducer)
        mesh = self._parameters[0].device_mesh
        reducer.divide(mesh.get_group(mesh.ndim - 1), mesh.get_group(0) if mesh.ndim > 1 else None)
        names = {parameter: name for name, parameter in model.named_parameters()}
        # The root's parameters have been gathered by the time that its embedding runs.
        units: dict[nn.Module, list[str]] = {block: [names[p] for p in block.parameters()] for block in model.layers}
        units[model.embedding] = [name for name in names.values() if not name.startswith("blocks.")]
        self._buckets = []
        self._summed = dict[str, Tensor]()
        for module, members in units.items():
            if members:
                bucket = reducer.bucket(list(map(model.get_parameter, members)), device)
                self._buckets.append(bucket)
                self._summed |= zip(members, bucket.gradients)
                self.hooks.append(module.register_forward_pre_hook(partial(self._on_gathered, bucket, members)))

    def end_step(self) -> None:
        self._reducer.finish(self._buckets)
        for shard in self.shards:
            shard.gradient = self._summed[shard.name].to(shard.weight.device)

    def _on_gathered(self, bucket: Bucket, members: list[str], *_: object) -> None:
        """Hook the gathered parameters, once: FSDP keeps them, and only frees and refills their memory."""
        if self.model.get_parameter(members[0]) is not bucket.parameters[0]:
            bucket.parameters = list(map(self.model.get_parameter, members))
            self.hooks += self._reducer.watch(bucket)
