"""Token and position embeddings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.model.parameters import declare
from ostro.ops.cross_entropy import Workspace


class Embedding(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.scale = config.embedding_scale
        self.tokens = nn.Parameter(torch.empty(config.vocab_size, config.width))
        declare(self, "tokens", std=config.init_std, role="table", split="outputs")
        learned = config.positions == "learned"
        self.positions = nn.Parameter(torch.empty(config.context, config.width)) if learned else None
        if learned:
            declare(self, "positions", std=config.init_std, role="table")
        self.dropout = nn.Dropout(config.dropout_of("embedding"))

    def forward(self, ids: Tensor, positions: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
        """The vectors [B, T, D], and the table for a tied head to use."""
        x, table = self.look_up(ids, workspace)
        if self.scale is not None:
            x = x * self.scale
        if self.positions is not None:
            x = x + F.embedding(positions, self.positions)
        return self.dropout(x), table

    def look_up(self, ids: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
        return look_up(self.tokens, ids, workspace)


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
        ctx.ids = ids
        ctx.shape = table.shape
        ctx.workspace = workspace
        return F.embedding(ids, table), table.view_as(table)

    @staticmethod
    def backward(ctx: Any, *outer: Any) -> tuple[Tensor | None, ...]:
        d_rows, d_table = outer
        if d_table is None:
            d_table = ctx.workspace.take("table gradient", ctx.shape, d_rows.dtype, d_rows.device).zero_()
        return d_table.index_add_(0, ctx.ids.flatten(), d_rows.flatten(0, -2)), None, None
