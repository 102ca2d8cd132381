"""`reduce: exact`: each micro-batch's gradient is rounded to one fixed grid, and the sum is one of integers.

Integers add in any order, so any rank may take any micro-batch, and the stock collectives may use any topology.
"""

import math
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.reducing import GRID_BITS, RANGE_BITS
from ostro.ops.gradient_sum import CPU_CHUNK, GradientSum, peaks_of
from ostro.parallel.all_to_all import AllToAll
from ostro.parallel.reducers import Bucket, Reducer
from ostro.runtime.world import World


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
    """A rank that holds whole parameters adds its own micro-batches. The ranks that share a copy exchange each
    micro-batch, in the precision that it was computed in. Copies are summed once a step."""

    def __init__(self, world: World, kernel: GradientSum) -> None:
        super().__init__(world, kernel)
        self._exchange = AllToAll()
        self._shard_group: dist.ProcessGroup | None = None
        self._copies, self._copy_group = world.size, world.group
        self._arriving: ExactBucket | None = None  # whose last micro-batches are under way
        self._summing: list[dist.Work] = []

    def divide(self, shards: dist.ProcessGroup, copies: dist.ProcessGroup | None) -> None:
        """For a sharded model, before any bucket is made."""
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
        """Converting a NaN is undefined, so such a gradient becomes NaN. One whose sum could wrap becomes infinite."""
        own = [bucket for bucket in buckets if isinstance(bucket, ExactBucket)]
        self._sum_what_has_arrived()
        self._exchange.drain()
        peaks = self.world.combine(torch.cat([bucket.peaks for bucket in own]).nan_to_num(math.inf, math.inf), "max")
        units = torch.full_like(peaks, 1 / self._steps_per_unit).where(peaks < self._limit, math.inf)
        units = units.where(peaks < math.inf, math.nan)
        for work in self._summing:
            work.wait()
        self._summing = []
        for bucket, its_units in zip(own, units.split([len(bucket.parameters) for bucket in own])):
            size = CPU_CHUNK if bucket.total.is_cpu else len(bucket.total)
            for finished, total in zip(bucket.finished.split(size), bucket.total.split(size)):
                finished.copy_(total.float())
            for gradient, unit in zip(bucket.gradients, its_units):
                gradient.mul_(unit)

    def reduce_scatter(self) -> None:
        return None

    def _send(self, bucket: ExactBucket, gradients: list[Tensor]) -> None:
        assert self._shard_group is not None
        shards = self._shard_group.size()
        outgoing = self._exchange.buffer(shards * len(bucket.total), bucket.total.device, gradients[0].dtype)
        parts = []
        for gradient, size in zip(gradients, bucket.sizes):
            lacking = shards * size - gradient.numel()
            parts.append((F.pad(gradient.flatten(), (0, lacking)) if lacking else gradient).reshape(shards, size))
        torch.cat(parts, 1, out=outgoing.view(shards, -1))
        self._exchange.send(outgoing, self._shard_group, partial(self._add, bucket.total))

    def _sum_what_has_arrived(self) -> None:
        """One bucket behind the pass, and so in the same order on every rank."""
        if self._arriving:
            self._exchange.drain()
            self._sum_copies(self._arriving)
            self._arriving = None

    def _sum_copies(self, bucket: ExactBucket) -> None:
        if self._copies > 1:
            self._summing.append(dist.all_reduce(bucket.total, group=self._copy_group, async_op=True))

    def _add(self, total: Tensor, terms: Tensor) -> None:
        self.kernel.add_on_grid(total, terms.view(-1, len(total)), self._steps_per_unit)
