"""`shard: optimizer` and `shard: full`, on FSDP2, with its reduce-scatter replaced by an ordered sum."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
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
from ostro.parallel.layout import Layout, Shard, add_in_order
from ostro.parallel.world import World


class _OrderedSum:
    """A reduce-scatter whose result is the running sum of every micro-batch so far, added in order.

    FSDP makes the parameters' gradients views of the result, so keeping it costs no memory.
    """

    def __init__(self) -> None:
        self.total: Tensor | None = None
        self.real = 0  # ranks whose micro-batch in this round is no filler

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        incoming = torch.empty_like(input_tensor)
        dist.all_to_all_single(incoming, input_tensor, group=group)
        parts = incoming.view(group.size(), -1)[: self.real]
        if self.total is None:
            add_in_order(output_tensor, parts, first=True)
        else:
            add_in_order(torch.add(self.total, parts[0], out=output_tensor), parts[1:], first=False)
        self.total = output_tensor


class Sharded(Layout):
    def __init__(
        self, model: Transformer, world: World, device: torch.device, settings: ParallelSection
    ) -> None:
        super().__init__(model, world, device)
        ranks = world.size // settings.replicas
        self._keeps_weights = settings.shard == "optimizer"
        self._units = cast(list[FSDPModule], [*model.blocks, model])
        self._wrap(settings, ranks)
        # One rank adds in order by itself, and FSDP follows a hybrid's exchange with a stock all-reduce.
        ordered = settings.reduce == "ordered" and settings.replicas == 1 and ranks > 1
        self._sums = [_OrderedSum() for _ in self._units] if ordered else []
        self._reduces_once = not ordered and self._keeps_weights and world.size > 1
        for unit, ordered_sum in zip(self._units, self._sums):
            unit.set_custom_reduce_scatter(cast(Any, ordered_sum))

        model.to_empty(device="cpu" if settings.offload else device)
        self._parameters = cast(list[DTensor], list(model.parameters()))
        self.shards = []
        for name, parameter in model.named_parameters():
            each, weight = -(-len(parameter) // ranks), cast(DTensor, parameter.detach()).to_local()
            rows = range(len(parameter))[world.rank % ranks * each :][:each]
            self.shards.append(
                Shard(name, tuple(parameter.shape), rows, weight, torch.empty(0), world.rank < ranks)
            )

    def _wrap(self, settings: ParallelSection, ranks: int) -> None:
        if settings.replicas > 1:
            mesh = init_device_mesh(
                self.device.type, (settings.replicas, ranks), mesh_dim_names=("copy", "shard")
            )
        else:
            mesh = init_device_mesh(self.device.type, (ranks,))
        offload = (
            CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if settings.offload else OffloadPolicy()
        )
        lowered = MixedPrecisionPolicy(self.model.precision, torch.float32, cast_forward_inputs=False)
        for block in self.model.blocks:
            fully_shard(
                block,
                mesh=mesh,
                reshard_after_forward=not self._keeps_weights,
                mp_policy=lowered,
                offload_policy=offload,
            )
        fully_shard(self.model, mesh=mesh, reshard_after_forward=False, offload_policy=offload)
        for method in ("loss", "score"):
            register_fsdp_forward_method(self.model, method)
        for unit in self._units:
            unit.set_gradient_divide_factor(1)
            unit.set_force_sum_reduction_for_comms(True)

    def rounds(self, micro_batches: int) -> Iterator[tuple[int, bool]]:
        root, turns = self._units[-1], self.world.turns(micro_batches)
        for shard in self.shards:
            shard.gradient = torch.empty(0)
        for ordered_sum in self._sums:
            ordered_sum.total = None
        for number, turn in enumerate(turns):
            last = number == len(turns) - 1
            if number == 0 or self._sums:  # an ordered sum's result replaces the gradient
                for parameter in self._parameters:
                    parameter.grad = None
            for ordered_sum in self._sums:
                ordered_sum.real = micro_batches - number * self.world.size
            root.set_reshard_after_backward(last or not self._keeps_weights)
            root.set_requires_gradient_sync(last or not self._reduces_once)
            root.set_requires_all_reduce(last)
            yield turn
        for shard, parameter in zip(self.shards, self._parameters):
            shard.gradient = cast(DTensor, parameter.grad).to_local()

    def publish(self) -> None:
        for unit in self._units:
            unit.reshard()  # drops gathered weights that a forward pass left behind
