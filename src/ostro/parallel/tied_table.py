"""A tied table at the two ends of a pipeline, with the bits of one process.

One process adds the head's gradient to the embedding's in each micro-batch. So here the last stage sends each
micro-batch's to the first, and keeps a zero. That moves a whole table for each micro-batch, and not for each step.
"""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ostro.parallel.stage import ModelStage


class TiedTable:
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
        """From what this stage has of the head's gradient, what it is to have."""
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
