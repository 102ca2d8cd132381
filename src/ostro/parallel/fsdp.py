"""`shard: optimizer` and `shard: full`, on FSDP2, with its reduce-scatter replaced by an ordered sum."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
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
from ostro.model.transformer import Transformer
from ostro.parallel.layout import Layout, Shard
from ostro.parallel.reducers import OrderedExchange
from ostro.runtime.world import World


class _OrderedSum:
    """One unit's reduce-scatter. Its output is always the same buffer: the running sum of the step.

    FSDP makes the parameters' gradients views of that output, so the sum costs no memory of its own.
    """

    def __init__(self, exchange: OrderedExchange) -> None:
        self.exchange, self.last_round = exchange, True
        self._total: Tensor | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP asks for the input, and then for the output, which is smaller."""
        if self._total is not None and len(self._total) == size[0]:
            return self._total
        return self.exchange.buffer(size[0], device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        self._total = output_tensor
        self.exchange.send(input_tensor, output_tensor, group)
        # On a GPU this runs on a stream of FSDP's own, so finishing does not hold the backward pass up.
        if self.last_round or not output_tensor.is_cpu:
            self.exchange.finish()


def shard_model(
    model: Transformer, device: str, ranks: int, settings: ParallelSection, mesh: DeviceMesh | None = None
) -> None:
    """Each block is one unit and the rest another, divided by rows over `ranks`. Nothing is allocated."""
    if mesh is None and settings.replicas > 1:
        mesh = init_device_mesh(device, (settings.replicas, ranks), mesh_dim_names=("copy", "shard"))
    elif mesh is None:
        mesh = init_device_mesh(device, (ranks,))
    offload = CPUOffloadPolicy(pin_memory=device == "cuda") if settings.offload else OffloadPolicy()
    lowered = MixedPrecisionPolicy(model.precision, torch.float32, cast_forward_inputs=False)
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
        self,
        model: Transformer,
        world: World,
        device: torch.device,
        settings: ParallelSection,
        mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__(model, world, device)
        ranks = world.size // settings.replicas
        self._keeps_weights = settings.shard == "optimizer"
        self._units = cast(list[FSDPModule], [*model.layers, model])
        shard_model(model, device.type, ranks, settings, mesh)
        # One rank adds in order by itself, and FSDP follows a hybrid's exchange with a stock all-reduce.
        ordered = settings.reduce == "ordered" and settings.replicas == 1 and ranks > 1
        self._exchange = OrderedExchange()
        self._sums = [_OrderedSum(self._exchange) for _ in self._units] if ordered else []
        self._reduces_once = not ordered and self._keeps_weights and world.size > 1
        for unit, ordered_sum in zip(self._units, self._sums):
            unit.set_custom_reduce_scatter(cast(Any, ordered_sum))

        model.to_empty(device="cpu" if settings.offload else device)
        self._parameters = cast(list[DTensor], list(model.parameters()))
        self.shards = []
        for name, parameter in model.named_parameters():
            each, weight = -(-len(parameter) // ranks), cast(DTensor, parameter.detach()).to_local()
            rows = range(len(parameter))[world.rank % ranks * each :][:each]
            counted = rows if world.rank < ranks else rows[:0]
            self.shards.append(Shard(name, tuple(parameter.shape), rows, weight, torch.empty(0), counted))

    def rounds(self, micro_batches: int) -> Iterator[tuple[int, bool]]:
        root, turns = self._units[-1], self.world.turns(micro_batches)
        for shard in self.shards:
            shard.gradient = torch.empty(0)
        for number, turn in enumerate(turns):
            last = number == len(turns) - 1
            if number == 0 or self._sums:  # an ordered sum's result replaces the gradient
                for parameter in self._parameters:
                    parameter.grad = None
            self._exchange.begin_round(number, micro_batches, self.world.size)
            for ordered_sum in self._sums:
                ordered_sum.last_round = last
            root.set_reshard_after_backward(last or not self._keeps_weights)
            # The next pass begins with the root and the first block, while the root's exchange is under way.
            for unit in (root, self._units[0]):
                unit.set_reshard_after_backward(last, recurse=False)
            root.set_is_last_backward(last)
            root.set_requires_gradient_sync(last or not self._reduces_once)
            root.set_requires_all_reduce(last)
            yield turn
        for shard, parameter in zip(self.shards, self._parameters):
            shard.gradient = cast(DTensor, parameter.grad).to_local()

    def publish(self) -> None:
        for unit in self._units:
            unit.reshard()  # drops gathered weights that a forward pass left behind
