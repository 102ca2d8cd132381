"""Gradient reducers: how a step's gradients are summed over its micro-batches and the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ostro.ops.gradient_sum import GradientSum
from ostro.parallel.all_to_all import AllToAll
from ostro.runtime.world import World


class Bucket:
    """The summed gradients of some whole parameters, flat, in one equal slice for each rank."""

    def __init__(self, parameters: list[nn.Parameter], device: torch.device, ranks: int) -> None:
        self.parameters = parameters
        self.sizes = [parameter.numel() for parameter in parameters]
        self.total = torch.zeros(ranks, -(-sum(self.sizes) // ranks), device=device)
        self.gradients = self.views(self.total)

    def views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.view(-1)[: sum(self.sizes)].split(self.sizes)
        return [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters)]


class ReduceScatter(Protocol):
    """FSDP's interface. It asks for the input, and then for the output, whose views become the gradients."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor: ...

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None: ...


class Reducer(ABC):
    """DDP hands it each gradient with `take`, and then calls `finish`. FSDP uses its `reduce_scatter`."""

    def __init__(self, world: World, kernel: GradientSum) -> None:
        self.world = world
        self.kernel = kernel
        self._left = 0
        self.is_first = True

    def bucket(self, parameters: list[nn.Parameter], device: torch.device) -> Bucket:
        return Bucket(parameters, device, self.world.size)

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        self._micro_batches = micro_batches
        self._passes = 0

    def begin_backward(self) -> None:
        self.is_first = self._passes == 0
        self._left = self._micro_batches - self._passes * self.world.size
        self._passes += 1

    @property
    def is_last(self) -> bool:
        return self._left <= self.world.size

    @property
    def real_ranks(self) -> int:
        """In a step's last pass, the ranks past the last micro-batch run a dummy."""
        return min(self._left, self.world.size)

    def _accumulate(self, total: Tensor, term: Tensor, is_first: bool) -> None:
        if is_first:
            total.copy_(term)
        else:
            self.kernel.add(total, term)

    @abstractmethod
    def take(self, bucket: Bucket, index: int) -> None:
        """A parameter of the bucket has this pass's gradient, which must be gone from it when the pass ends."""

    @abstractmethod
    def finish(self, buckets: list[Bucket]) -> None:
        """Leave the whole sum in every rank's buckets."""

    @abstractmethod
    def reduce_scatter(self) -> ReduceScatter | None:
        """For one FSDP unit. Its output is the step's sum so far. None leaves the sum to FSDP."""


class NativeReducer(Reducer):
    """Ranks sum their own micro-batches, and the stock collectives sum the ranks."""

    def take(self, bucket: Bucket, index: int) -> None:
        parameter = bucket.parameters[index]
        assert parameter.grad is not None
        self._accumulate(bucket.gradients[index], parameter.grad, self.is_first)
        parameter.grad = None

    def finish(self, buckets: list[Bucket]) -> None:
        if self.world.size > 1:
            _wait([dist.all_reduce(bucket.total, group=self.world.group, async_op=True) for bucket in buckets])

    def reduce_scatter(self) -> None:
        return None


class OrderedReducer(Reducer):
    """Each rank adds up its own slice of every micro-batch's gradient, in the order of the micro-batches."""

    def __init__(self, world: World, kernel: GradientSum) -> None:
        super().__init__(world, kernel)
        self.exchange = AllToAll()

    def take(self, bucket: Bucket, index: int) -> None:
        """Start a bucket's exchange once it is complete, so that it overlaps the rest of the pass."""
        if any(parameter.grad is None for parameter in bucket.parameters):
            return
        outgoing = self.exchange.buffer(bucket.total.numel(), bucket.total.device)
        for view, parameter in zip(bucket.views(outgoing), bucket.parameters):
            assert parameter.grad is not None
            view.copy_(parameter.grad)
            parameter.grad = None
        self.send(outgoing, bucket.total[self.world.rank], self.world.group)

    def finish(self, buckets: list[Bucket]) -> None:
        self.exchange.drain()
        rank, group = self.world.rank, self.world.group
        _wait([dist.all_gather(list(each.total), each.total[rank].clone(), group, async_op=True) for each in buckets])

    def reduce_scatter(self) -> ReduceScatter:
        return _OrderedReduceScatter(self)

    def send(self, outgoing: Tensor, total: Tensor, group: dist.ProcessGroup | None) -> None:
        """Start adding this pass's gradients to `total`. `outgoing` is flat, with one slice for each rank."""
        real_ranks, is_first = self.real_ranks, self.is_first

        def add(incoming: Tensor) -> None:
            for rank, part in enumerate(incoming.view(-1, len(total))[:real_ranks]):
                self._accumulate(total, part, is_first and rank == 0)

        self.exchange.send(outgoing, group, add)


class _OrderedReduceScatter:
    """Its output is always the same buffer, so the sum costs no memory of its own."""

    def __init__(self, reducer: OrderedReducer) -> None:
        self.reducer = reducer
        self._total: Tensor | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._total is not None and len(self._total) == size[0]:
            return self._total
        return self.reducer.exchange.buffer(size[0], device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        self._total = output_tensor
        self.reducer.send(input_tensor, output_tensor, group)
        # On a GPU this runs on a stream of FSDP's own, so draining does not hold the backward pass up.
        if self.reducer.is_last or not output_tensor.is_cpu:
            self.reducer.exchange.drain()


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()
