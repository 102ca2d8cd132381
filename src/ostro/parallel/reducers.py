"""Gradient reducers, which sum a step's gradients over its micro-batches and the ranks: native, ordered or exact."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ostro.config.recipe import ParallelSection
from ostro.ops.gradient_sum import CPU_CHUNK, GradientSum, peaks_of
from ostro.ops.plan import GRID_BITS, RANGE_BITS
from ostro.runtime.world import World, all_gather_flat

IN_FLIGHT_BYTES = 2**27  # small gradients travel during the next pass, so ranks need not keep in lockstep


class Bucket:
    """The summed gradients of some unsharded parameters, flat, in one equal slice for each rank."""

    def __init__(self, parameters: list[nn.Parameter], device: torch.device, ranks: int) -> None:
        self.parameters = parameters
        self.sizes = [parameter.numel() for parameter in parameters]
        self.total = torch.zeros(ranks, -(-sum(self.sizes) // ranks), device=device)
        self.gradients = self.views(self.total)

    def views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.view(-1)[: sum(self.sizes)].split(self.sizes)
        return [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters)]


class Reducer(ABC):
    """Sums a step's gradients.

    A layout has it `watch` each bucket, and calls `finish` after the last pass. Under FSDP only the exact reducer works
    so: the ordered one takes the place of FSDP's reduce-scatter, and the native one leaves the sum to it.
    """

    def __init__(self, world: World, kernel: GradientSum) -> None:
        self.world = world
        self.kernel = kernel
        self.exchange = AllToAll()
        self._left = 0
        self.is_first = True

    def bucket(self, parameters: list[nn.Parameter], device: torch.device) -> Bucket:
        return Bucket(parameters, device, self.world.size)

    def watch(self, bucket: Bucket) -> list[RemovableHandle]:
        """Hook a bucket's parameters, so that each gradient is taken as soon as a pass has formed it."""

        def take(index: int, _: Tensor) -> None:
            self.take(bucket, index)

        return [p.register_post_accumulate_grad_hook(partial(take, index)) for index, p in enumerate(bucket.parameters)]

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
        """The number of ranks with a real micro-batch in this pass. In a step's last, the others run a dummy."""
        return min(self._left, self.world.size)

    def _accumulate(self, total: Tensor, term: Tensor, is_first: bool) -> None:
        if is_first:
            total.copy_(term)
        else:
            self.kernel.add(total, term)

    @abstractmethod
    def take(self, bucket: Bucket, index: int) -> None:
        """Consume this pass's gradient of one of the bucket's parameters. It must be gone when the pass ends."""

    @abstractmethod
    def finish(self, buckets: list[Bucket]) -> None:
        """Leave the complete sum in every rank's buckets."""


def reducer_for(settings: ParallelSection, world: World, kernel: GradientSum) -> Reducer:
    """Choose the gradient reducer for `parallel.reduce`.

    `ordered` falls back to native on one rank, which adds in order by itself, and under hybrid sharding, where FSDP
    would follow the ordered exchange with a plain all-reduce.
    """
    if settings.reduce == "exact":
        return ExactReducer(world, kernel)
    ordered = settings.reduce != "native" and settings.replicas == 1 and world.size > 1
    return (OrderedReducer if ordered else NativeReducer)(world, kernel)


class NativeReducer(Reducer):
    """`reduce: native`: ranks sum their own micro-batches, and torch's collectives sum the ranks."""

    def take(self, bucket: Bucket, index: int) -> None:
        parameter = bucket.parameters[index]
        assert parameter.grad is not None
        self._accumulate(bucket.gradients[index], parameter.grad, self.is_first)
        parameter.grad = None

    def finish(self, buckets: list[Bucket]) -> None:
        if self.world.size > 1:
            _wait([dist.all_reduce(bucket.total, group=self.world.group, async_op=True) for bucket in buckets])


class OrderedReducer(Reducer):
    """`reduce: ordered`: each rank adds its own slice of every micro-batch's gradient, in micro-batch order."""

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
        _wait([all_gather_flat(each.total.view(-1), each.total[rank], group, async_op=True) for each in buckets])

    def send(self, outgoing: Tensor, total: Tensor, group: dist.ProcessGroup | None) -> None:
        """Start adding this pass's gradients to `total`. `outgoing` is flat, with one slice for each rank."""
        real_ranks, is_first = self.real_ranks, self.is_first

        def add(incoming: Tensor) -> None:
            for rank, part in enumerate(incoming.view(-1, len(total))[:real_ranks]):
                self._accumulate(total, part, is_first and rank == 0)

        self.exchange.send(outgoing, group, add)


class OrderedReduceScatter:
    """The ordered sum as one FSDP unit's reduce-scatter, whose output is the step's sum so far.

    FSDP allocates the input, and then the output, whose views become the gradients. That is always the same buffer, so
    the sum costs no memory of its own.
    """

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


class ExactBucket(Bucket):
    """This rank's rows of some parameters, each padded to the same height on every rank, as FSDP has them.

    The finished gradients take the place of the integers, in the first half of their memory.
    """

    def __init__(self, parameters: list[nn.Parameter], device: torch.device, shards: int, shard: int) -> None:
        self.parameters = parameters
        heights = [-(-len(parameter) // shards) for parameter in parameters]
        self.sizes = [height * math.prod(parameter.shape[1:]) for height, parameter in zip(heights, parameters)]
        self.total = torch.zeros(sum(self.sizes), dtype=torch.int64, device=device)
        self.finished = self.total.view(torch.float32)[: len(self.total)]
        self.gradients = [
            part.view(height, *parameter.shape[1:])[: max(0, len(parameter) - shard * height)]
            for part, height, parameter in zip(self.finished.split(self.sizes), heights, parameters)
        ]
        self.peaks = torch.zeros(len(parameters), device=device)  # over this rank's micro-batches


class ExactReducer(Reducer):
    """`reduce: exact`: each micro-batch's gradient is rounded to one fixed grid, and the sum is one of integers.

    Integers add in any order, so any rank may take any micro-batch, and torch's collectives may use any topology. A
    rank that holds unsharded parameters adds its own micro-batches. The ranks that share a copy exchange each
    micro-batch, in the precision that it was computed in. Copies are summed once a step.
    """

    def __init__(self, world: World, kernel: GradientSum) -> None:
        super().__init__(world, kernel)
        self._shard_group: dist.ProcessGroup | None = None
        self._copies, self._copy_group = world.size, world.group
        self._arriving: ExactBucket | None = None  # whose last micro-batches are under way
        self._summing: list[dist.Work] = []

    def divide(self, shards: dist.ProcessGroup, copies: dist.ProcessGroup | None) -> None:
        """Set the process groups of a sharded model. Call it before any bucket is made."""
        self._shard_group = shards if shards.size() > 1 else None
        self._copies = copies.size() if copies else 1
        self._copy_group = copies

    def bucket(self, parameters: list[nn.Parameter], device: torch.device) -> Bucket:
        group = self._shard_group
        shards, shard = (group.size(), group.rank()) if group else (1, 0)
        return ExactBucket(parameters, device, shards, shard)

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        super().begin_step(micro_batches, loss_scale)
        scale = 2.0 ** math.floor(math.log2(loss_scale))  # a power of two comes out, and goes back in, without rounding
        self._steps_per_unit = 2.0**GRID_BITS / scale
        self._limit = 2.0**RANGE_BITS * scale / micro_batches

    def take(self, bucket: Bucket, index: int) -> None:
        assert isinstance(bucket, ExactBucket)
        gradients = [parameter.grad for parameter in bucket.parameters if parameter.grad is not None]
        if len(gradients) < len(bucket.parameters):
            return
        for parameter in bucket.parameters:
            parameter.grad = None
        if self.is_first:
            bucket.total.zero_()
            bucket.peaks.zero_()
        is_real = self.world.rank < self.real_ranks
        if self._shard_group:
            if is_real:
                torch.maximum(bucket.peaks, peaks_of(gradients).float(), out=bucket.peaks)
            self._sum_what_has_arrived()
            self._send(bucket, gradients if is_real else [torch.zeros_like(each) for each in gradients])
            self._arriving = bucket if self.is_last and self._copies > 1 else None
            return
        if is_real:
            peaks = self.kernel.add_and_find_peaks(bucket.total.split(bucket.sizes), gradients, self._steps_per_unit)
            torch.maximum(bucket.peaks, peaks, out=bucket.peaks)
        if self.is_last:
            self._sum_copies(bucket)  # while the pass goes on

    def finish(self, buckets: list[Bucket]) -> None:
        """Wait for the integer sums, and convert them to fp32 gradients.

        Converting a NaN is undefined, so such a gradient becomes NaN. One whose sum could wrap becomes infinite.
        """
        own = [bucket for bucket in buckets if isinstance(bucket, ExactBucket)]
        self._sum_what_has_arrived()
        self.exchange.drain()
        peaks = self.world.combine(torch.cat([bucket.peaks for bucket in own]).nan_to_num(math.inf, math.inf), "max")
        units = torch.full_like(peaks, 1 / self._steps_per_unit).where(peaks < self._limit, math.inf)
        units = units.where(peaks < math.inf, math.nan)
        _wait(self._summing)
        self._summing = []
        for bucket, its_units in zip(own, units.split([len(bucket.parameters) for bucket in own])):
            size = CPU_CHUNK if bucket.total.is_cpu else len(bucket.total)
            for finished, total in zip(bucket.finished.split(size), bucket.total.split(size)):
                finished.copy_(total.float())
            for gradient, unit in zip(bucket.gradients, its_units):
                gradient.mul_(unit)

    def _send(self, bucket: ExactBucket, gradients: list[Tensor]) -> None:
        assert self._shard_group is not None
        shards = self._shard_group.size()
        outgoing = self.exchange.buffer(shards * len(bucket.total), bucket.total.device, gradients[0].dtype)
        parts = []
        for gradient, size in zip(gradients, bucket.sizes):
            lacking = shards * size - gradient.numel()
            parts.append((F.pad(gradient.flatten(), (0, lacking)) if lacking else gradient).reshape(shards, size))
        torch.cat(parts, 1, out=outgoing.view(shards, -1))
        self.exchange.send(outgoing, self._shard_group, partial(self._add, bucket.total))

    def _sum_what_has_arrived(self) -> None:
        """All-reduce the previous bucket over the copies: one behind the pass, so in the same order on every rank."""
        if self._arriving:
            self.exchange.drain()
            self._sum_copies(self._arriving)
            self._arriving = None

    def _sum_copies(self, bucket: ExactBucket) -> None:
        if self._copies > 1:
            self._summing.append(dist.all_reduce(bucket.total, group=self._copy_group, async_op=True))

    def _add(self, total: Tensor, terms: Tensor) -> None:
        self.kernel.add_on_grid(total, terms.view(-1, len(total)), self._steps_per_unit)


class _Transfer(NamedTuple):
    work: dist.Work
    outgoing: Tensor
    incoming: Tensor
    on_arrival: Callable[[Tensor], None]


class AllToAll:
    """Asynchronous all-to-all exchanges, with a bound on the bytes in flight and buffers that are reused."""

    def __init__(self) -> None:
        self._in_flight: deque[_Transfer] = deque()
        self._spare: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def buffer(self, size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        spare = self._spare[size, dtype]
        return spare.pop() if spare else torch.empty(size, dtype=dtype, device=device)

    def send(self, outgoing: Tensor, group: dist.ProcessGroup | None, on_arrival: Callable[[Tensor], None]) -> None:
        """Start an exchange. `outgoing` is flat, with one slice for each rank, and so is what arrives."""
        while self._in_flight and (
            self._in_flight[0].work.is_completed()
            or outgoing.nbytes + sum(transfer.outgoing.nbytes for transfer in self._in_flight) > IN_FLIGHT_BYTES
        ):
            self._finish_oldest()
        incoming = self.buffer(len(outgoing), outgoing.device, outgoing.dtype)
        work = dist.all_to_all_single(incoming, outgoing, group=group, async_op=True)
        self._in_flight.append(_Transfer(work, outgoing, incoming, on_arrival))

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        work, outgoing, incoming, on_arrival = self._in_flight.popleft()
        work.wait()
        on_arrival(incoming)
        if incoming.is_cpu:  # a GPU's allocator keeps freed buffers by itself
            self._spare[len(outgoing), outgoing.dtype] += [outgoing, incoming]


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()
