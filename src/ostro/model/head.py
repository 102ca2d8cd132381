"""The head and its cross-entropy, in chunks of tokens, so that all the logits never exist at once.

The gradients are formed while a chunk's logits are at hand, and handed to autograd afterwards. Chunk sizes
depend on the vocabulary and the kind of device alone, because they decide the order of sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.config.data import IGNORED

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
CPU_TILE = 1024  # rows of the head in one product; such a tile of logits stays in the cache
PAD_TO = 128  # matrix products want aligned rows, on a CPU as on a GPU


class Workspace:
    """Large buffers, kept from one pass to the next.

    The gradients of the embedding and the head live here too, so whoever passes the same workspace
    twice must have taken the first pass's gradients away by then.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size, held = math.prod(shape), self._buffers.get((name, dtype))
        if held is None or held.numel() < size:
            held = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device=device)
        return held[:size].view(shape)


@dataclass(frozen=True)
class Objective:
    """scale x the sum over targets of (cross-entropy + z_loss x log-normaliser squared)."""

    scale: float
    z_loss: float = 0.0
    workspace: Workspace = field(default_factory=Workspace)


def logits(x: Tensor, weight: Tensor, precision: torch.dtype, cap: float | None) -> Tensor:
    values = F.linear(x.to(precision), weight.to(precision)).float()
    return values if cap is None else cap * torch.tanh(values / cap)


def loss(
    x: Tensor, weight: Tensor, targets: Tensor, precision: torch.dtype, cap: float | None, objective: Objective
) -> tuple[Tensor, Tensor]:
    chunks = _Chunks(weight.detach(), precision, cap, objective.workspace)
    total, each = _Loss.apply(x.flatten(0, 1), weight, targets.flatten(), chunks, objective)
    return total, each.view(targets.shape)


def score(
    x: Tensor, weight: Tensor, targets: Tensor, precision: torch.dtype, cap: float | None
) -> tuple[Tensor, Tensor]:
    """The head runs only where there is a target."""
    chunks, scored = _Chunks(weight, precision, cap, Workspace()), targets != IGNORED
    x, wanted = x[scored], targets[scored][:, None]
    losses, best = x.new_empty(len(x)), torch.empty_like(wanted)
    for rows in chunks.over(x):
        values = chunks.logits(x[rows].to(precision))
        best[rows] = values.argmax(1, keepdim=True)
        losses[rows] = -torch.log_softmax(values, 1, out=values).gather(1, wanted[rows])[:, 0]
    each = x.new_zeros(targets.shape).masked_scatter_(scored, losses)
    return each, torch.zeros_like(scored).masked_scatter_(scored, best == wanted)


class _Chunks:
    """The head's products for one chunk at a time.

    Rows of logits are padded, and so is a low-precision copy of the weight; the padding is masked. The
    parameter itself is never padded, so counts, checkpoints and exports know nothing of it.
    """

    def __init__(self, weight: Tensor, precision: torch.dtype, cap: float | None, workspace: Workspace) -> None:
        self.vocabulary, self.cap, self.workspace, self.weight = len(weight), cap, workspace, weight
        self.padded = -(-len(weight) // PAD_TO) * PAD_TO
        if precision != weight.dtype:
            self.weight = workspace.take("head", (self.padded, weight.shape[1]), precision, weight.device)
            self.weight[: len(weight)] = weight
            self.weight[len(weight) :] = 0

    def over(self, x: Tensor) -> Iterator[slice]:
        size = 2 ** int(math.log2(max(1, CHUNK_LOGITS[x.device.type] // self.vocabulary)))
        return (slice(start, start + size) for start in range(0, len(x), size))

    def buffer(self, name: str, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.workspace.take(name, (rows, self.padded), dtype, self.weight.device)

    def logits(self, x: Tensor) -> Tensor:
        raw = self.buffer("logits", len(x), x.dtype)
        tile = CPU_TILE if x.is_cpu else len(self.weight)
        for rows, columns in zip(self.weight.split(tile), raw[:, : len(self.weight)].split(tile, 1)):
            torch.mm(x, rows.T, out=columns)
        values = raw if raw.dtype == torch.float32 else self.buffer("logits", len(x)).copy_(raw)
        if self.cap is not None:
            values.div_(self.cap).tanh_().mul_(self.cap)
        values[:, self.vocabulary :] = -math.inf
        return values

    def cap_slope(self, values: Tensor) -> Tensor | None:
        """The soft cap's derivative, 1 - tanh squared."""
        if self.cap is None:
            return None
        tanh = torch.div(values, self.cap, out=self.buffer("slope", len(values)))
        return tanh.square_().neg_().add_(1).clamp_(min=0)

    def backward(self, d_logits: Tensor, scale: Tensor, x: Tensor, d_weight: Tensor) -> Tensor:
        """Add the gradient of scale x logits to `d_weight`, and return that of `x`."""
        if x.dtype == torch.float32:  # scaling the small factors saves a pass over the logits
            d_logits = d_logits[:, : self.vocabulary]
            d_weight.addmm_(d_logits.T, x * scale)
            return d_logits @ self.weight * scale
        # The fp16 loss scale is part of `scale`, and must come before the cast.
        low = self.buffer("logits", len(x), x.dtype).copy_(d_logits.mul_(scale))
        part = self.workspace.take("head part", self.weight.shape, x.dtype, x.device)
        d_weight.add_(torch.mm(low.T, x, out=part)[: self.vocabulary])
        return low @ self.weight


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, chunks: _Chunks, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        scored, wanted = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
        d_x, losses, normalisers = torch.empty_like(x), x.new_empty(len(x), 1), x.new_empty(len(x), 1)
        d_weight = objective.workspace.take("head gradient", weight.shape, weight.dtype, x.device).zero_()
        for rows in chunks.over(x):
            inputs = x[rows].to(chunks.weight.dtype)
            values = chunks.logits(inputs)
            chosen, peak, slope = (values.gather(1, wanted[rows]), values.amax(1, True), chunks.cap_slope(values))
            d_logits = torch.softmax(values, 1, out=values)
            log_peak = d_logits.amax(1, True).log()  # the one probability that cannot underflow
            losses[rows], normalisers[rows] = peak - chosen - log_peak, peak - log_peak
            if objective.z_loss:
                d_logits.mul_(1 + 2 * objective.z_loss * normalisers[rows])
            d_logits.scatter_(1, wanted[rows], d_logits.gather(1, wanted[rows]) - 1)
            if slope is not None:
                d_logits.mul_(slope)
            d_x[rows] = chunks.backward(d_logits, scored[rows] * objective.scale, inputs, d_weight)
        ctx.gradients = d_x, d_weight
        total = (losses + objective.z_loss * normalisers.square()).where(scored, 0).sum() * objective.scale
        each = losses.where(scored, 0)
        ctx.mark_non_differentiable(each)
        return total, each

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weight = ctx.gradients
        del ctx.gradients  # autograd copies a gradient that anyone else still holds
        return d_x.mul_(outer[0]), d_weight.mul_(outer[0]), None, None, None


def look_up(table: Tensor, ids: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
    """The rows for `ids`, and the table again.

    A tied head that uses the returned table sends its gradient back through here, where the
    embedding's few rows are added in place. That spares a second gradient the size of the table.
    """
    return _LookUp.apply(table, ids, workspace)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.ids, ctx.shape, ctx.workspace = ids, table.shape, workspace
        return F.embedding(ids, table), table.view_as(table)

    @staticmethod
    def backward(ctx: Any, *outer: Any) -> tuple[Tensor | None, ...]:
        d_rows, d_table = outer
        if d_table is None:
            d_table = ctx.workspace.take("table gradient", ctx.shape, d_rows.dtype, d_rows.device).zero_()
        return d_table.index_add_(0, ctx.ids.flatten(), d_rows.flatten(0, -2)), None, None
