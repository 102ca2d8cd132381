"""Pipeline parallelism, and the layout that combines it with tensor and context parallelism."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ostro.model.parameters import ParameterSpec
from ostro.ops.arithmetic import arithmetic
from ostro.parallel.estimate import share
from ostro.parallel.layout import Forward, Layout, Passes, Shard
from ostro.parallel.stage import ModelStage
from ostro.parallel.tensor import gathered
from ostro.runtime.world import World

TABLE = "embedding.tokens"


class ModelParallel(Layout):
    """Tensor, pipeline and context parallelism: any data-parallel layout of each part, seen as one model."""

    def __init__(
        self,
        model: ModelStage,
        inner: Layout,
        world: World,
        specs: dict[str, ParameterSpec],
        micro_batch: tuple[int, int],
    ) -> None:
        super().__init__(model, world, inner.device)
        self.specs = specs
        self._split_outputs = model.split_outputs
        self.data_ranks = model.mesh.data_ranks
        self._inner = inner
        self._mesh = model.mesh
        self._tensor_rank = model.mesh.tensor.get_local_rank()
        self._ways = model.mesh.tensor.size()
        self._pipeline = Pipeline(model, self.device, micro_batch) if model.mesh.pipeline.size() > 1 else None
        self.hooks = inner.hooks
        self.kept_workspace = None if self._pipeline else inner.kept_workspace  # a stage has several passes under way
        held = {shard.name: shard for shard in inner.shards}
        nothing = inner.shards[0].weight.new_empty(0)
        absent = range(0), nothing, nothing, range(0)
        self.shards = [
            self._placed(held[name], spec) if name in held else Shard(name, spec.shape, *absent)
            for name, spec in specs.items()
        ]

    def _placed(self, shard: Shard, spec: ParameterSpec) -> Shard:
        """Turn a shard of this rank's slice into one of the undivided parameter."""
        shape = shard.shape = spec.shape
        dimension = spec.split_dimension if self._ways > 1 else None
        if dimension == 0:
            held = share(shape[0], self._ways, self._tensor_rank)
            shard.rows, shard.counted = (held[rows.start : rows.stop] for rows in (shard.rows, shard.counted))
        elif dimension == 1:
            shard.columns = share(shape[1], self._ways, self._tensor_rank)
        is_copy = (dimension is None and self._tensor_rank > 0) or (shard.name == TABLE and not self._mesh.is_first)
        if is_copy:
            shard.counted = shard.rows[:0]
        return shard

    def run(self, passes: Passes, micro_batches: int, forward: Forward, watched: bool, loss_scale: float) -> None:
        if self._pipeline is None:
            super().run(passes, micro_batches, forward, watched, loss_scale)
            return
        self.begin_step(micro_batches, loss_scale)
        for together in [[one] for one in passes] if watched else [passes]:
            self._pipeline.run(together, self.begin_backward, forward)
        self.end_step()

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        spans = self._inner.world.size // self.data_ranks.size  # of a sequence, each with a gradient of its own
        self._inner.begin_step(micro_batches * spans, loss_scale)

    def begin_backward(self) -> None:
        self._inner.begin_backward()

    def end_step(self) -> None:
        self._inner.end_step()
        for shard in self.shards:
            if shard.rows and self._ways > 1 and self.specs[shard.name].split == "shared":
                dist.all_reduce(shard.gradient, group=self._mesh.tensor.get_group())
            # A sum of two terms is the same at both ends, so the two tables never part.
            if shard.rows and self._pipeline and shard.name == TABLE and self.model.config.tie_embeddings:
                dist.all_reduce(shard.gradient, group=self._mesh.ends)

    def distribute(self) -> None:
        self._inner.distribute()

    def whole_rows(self, shard: Shard, tensor: Tensor) -> Tensor:
        tensor = shard.counted_part(tensor)
        if shard.columns is None or not tensor.numel():
            return tensor
        return self._on_one_rank(gathered(tensor.to(self.device), self._mesh.tensor, 1)).cpu()

    def whole_output(self, module: str, rows: Tensor) -> Tensor:
        split = module in self._split_outputs
        return self._on_one_rank(gathered(rows, self._mesh.tensor, 1) if split else rows)

    def _on_one_rank(self, rows: Tensor) -> Tensor:
        return rows[:0] if self._tensor_rank else rows


class _Stage(nn.Module):
    """Hides the model from the schedule, which would otherwise take over FSDP's sums."""

    forward: Callable[[Tensor], Tensor]


class Pipeline:
    """Runs a step's micro-batches through the stages, on torch's 1F1B schedule."""

    def __init__(self, model: ModelStage, device: torch.device, micro_batch: tuple[int, int]) -> None:
        self.model = model
        self.device = device
        self.micro_batch = micro_batch
        self._stage = _Stage()
        self._schedules: dict[int, Schedule1F1B | ScheduleGPipe] = {}
        self._connect()
        self._tied = TiedTable(model, device) if model.config.tie_embeddings and arithmetic().is_portable else None

    def _connect(self) -> None:
        """Open every NCCL connection between the stages before the first schedule runs.

        NCCL connects a group, and each pair in it, at their first message, and blocks until all of them join. In the
        middle of a schedule, where ranks reach theirs in different orders, that could deadlock.
        """
        mesh = self.model.mesh
        token = torch.zeros(1, device=self.device)
        group = mesh.pipeline.get_group()
        dist.all_reduce(token, group=group)
        for direction in (1, -1):
            if 0 <= mesh.stage - direction < group.size():
                dist.recv(token, group=group, group_src=mesh.stage - direction)
            if 0 <= mesh.stage + direction < group.size():
                dist.send(token, group=group, group_dst=mesh.stage + direction)

    def run(self, assigned: list[tuple[int, bool]], begin_backward: Callable[[], None], forward: Forward) -> None:
        """Run a forward and a backward pass for each (micro-batch, whether it is real)."""
        waiting = iter(assigned)

        def stage_forward(x: Tensor) -> Tensor:
            self.model.receive(x)
            output = forward(*next(waiting))
            output.register_hook(lambda _: begin_backward())
            return output

        self._stage.forward = stage_forward
        # Each stage reads its own tokens, so the schedule hands out only placeholders.
        placeholders = torch.zeros(len(assigned), device=self.device)
        inputs = [placeholders] if self.model.mesh.is_first else []
        try:
            self._schedule(len(assigned)).step(*inputs, target=placeholders, return_outputs=False)
        except RuntimeError as error:
            raise error.__cause__ or error from None  # the schedule wraps what a stage raises
        if self._tied:
            self._tied.finish()

    def _schedule(self, count: int) -> Schedule1F1B | ScheduleGPipe:
        """Return the schedule for `count` micro-batches.

        Shapes are stated, since inferring them runs a pass, and sends pickles.
        """
        if count not in self._schedules:
            mesh = self.model.mesh
            stages = self.model.mesh.pipeline.size()
            arriving, leaving = (
                torch.empty(*self.micro_batch, width, device="meta", requires_grad=True) for width in self.model.widths
            )
            inputs = torch.empty(1, device="meta") if mesh.is_first else arriving
            outputs = torch.empty((), device="meta", requires_grad=True) if mesh.is_last else leaving
            group = mesh.pipeline.get_group()
            stage = PipelineStage(self._stage, mesh.stage, stages, self.device, (inputs,), (outputs,), group=group)
            kind = Schedule1F1B if count >= stages else ScheduleGPipe  # too few to fill the stages
            # Each has buffers. That for single passes stays, since probes come between the steps.
            self._schedules = {size: each for size, each in self._schedules.items() if 1 in (size, count)}
            self._schedules[count] = kind(stage, count, loss_fn=lambda total, _: total, scale_grads=False)
        return self._schedules[count]


class TiedTable:
    """A tied embedding at the two ends of a pipeline, with the bits of one process.

    One process adds the head's gradient to the embedding's in each micro-batch. So here the last stage sends each
    micro-batch's to the first, and keeps a zero. That moves the full table for each micro-batch, and not for each step.
    """

    def __init__(self, model: ModelStage, device: torch.device) -> None:
        self.mesh = model.mesh
        self._sending = deque[tuple[Any, Tensor]]()
        if self.mesh.is_first or self.mesh.is_last:
            model.embedding.register_forward_hook(self._watch)
            self.exchange(torch.zeros(1, device=device))  # NCCL's first message between two ranks blocks
            self.finish()

    def _watch(self, _: nn.Module, __: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return _Exchange.apply(*output, self) if torch.is_grad_enabled() else output

    def exchange(self, gradient: Tensor) -> Tensor:
        """Move the head's gradient from the last stage to the first, and return what this stage is to keep."""
        if self.mesh.is_first:
            dist.recv(gradient, group=self.mesh.ends, group_src=1)
            return gradient
        # The schedule has no more passes under way than stages, so the first stage has taken the older ones.
        self.finish(keep=self.mesh.pipeline.size())
        self._sending.append((dist.isend(gradient, group=self.mesh.ends, group_dst=0), gradient))
        return torch.zeros_like(gradient)

    def finish(self, keep: int = 0) -> None:
        while len(self._sending) > keep:
            self._sending.popleft()[0].wait()


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, tied: TiedTable) -> tuple[Tensor, Tensor]:
        ctx.tied = tied
        return x.clone(), table.view_as(table)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_table = outer  # on the first stage the table was not used, and autograd gives zeros
        return d_x, ctx.tied.exchange(d_table.contiguous()), None
