"""Runs a step's micro-batches through the stages, on torch's 1F1B schedule."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ostro.ops.arithmetic import arithmetic
from ostro.parallel.layout import Forward
from ostro.parallel.stage import ModelStage
from ostro.parallel.tied_table import TiedTable


class _Stage(nn.Module):
    """Hides the model from the schedule, which would otherwise take over FSDP's sums."""

    forward: Callable[[Tensor], Tensor]


class Pipeline:
    def __init__(self, model: ModelStage, device: torch.device, micro_batch: tuple[int, int]) -> None:
        self.model = model
        self.device = device
        self.micro_batch = micro_batch
        self._stage = _Stage()
        self._schedules: dict[int, Schedule1F1B | ScheduleGPipe] = {}
        self._connect()
        self._tied = TiedTable(model, device) if model.config.tie_embeddings and arithmetic().is_portable else None

    def _connect(self) -> None:
        """NCCL connects a group, and each pair in it, at their first message, and blocks until all of them join.
        In the middle of a schedule, where ranks reach theirs in different orders, that could deadlock."""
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
        """A forward and a backward pass for each (micro-batch, whether it is real)."""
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
        """Shapes are stated, since inferring them runs a pass, and sends pickles."""
        if count not in self._schedules:
            mesh = self.model.mesh
            stages = self.model.mesh.pipeline.size()
            hidden = torch.empty(*self.micro_batch, self.model.config.width, device="meta", requires_grad=True)
            inputs = torch.empty(1, device="meta") if mesh.is_first else hidden
            outputs = torch.empty((), device="meta", requires_grad=True) if mesh.is_last else hidden
            group = mesh.pipeline.get_group()
            stage = PipelineStage(self._stage, mesh.stage, stages, self.device, (inputs,), (outputs,), group=group)
            kind = Schedule1F1B if count >= stages else ScheduleGPipe  # too few to fill the stages
            # Each has buffers. That for single passes stays, since probes come between the steps.
            self._schedules = {size: each for size, each in self._schedules.items() if 1 in (size, count)}
            self._schedules[count] = kind(stage, count, loss_fn=lambda total, _: total, scale_grads=False)
        return self._schedules[count]
