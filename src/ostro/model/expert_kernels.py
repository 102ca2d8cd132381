"""Runs tokens through their experts: one expert after another, or in grouped matmuls on a GPU.

Either way a token's results are added in fp32, in the order of its experts, and never by atomic additions.
Shapes have N tokens of width D, E experts, and k for each token.
"""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.model.activations import FUNCTIONS

MIN_PADDED = 16  # tokens


class Routes(NamedTuple):
    """The N x k pairs of a token and an expert, sorted by expert and then by token."""

    tokens: Tensor  # each pair's token [N k]
    places: Tensor  # where each token's pairs have gone [N, k]
    order: Tensor  # the inverse: where each pair has come from [N k]
    ends: Tensor  # where each expert's pairs end [E]


def routes_of(chosen: Tensor, experts: int) -> Routes:
    """A choice of `experts`, one past the last, is of none here. Such pairs come last."""
    ranked, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(ranked, torch.arange(experts, device=chosen.device), right=True)
    return Routes(order // chosen.shape[1], order.argsort().view(chosen.shape), order, ends)


def mix(x: Tensor, weights: Tensor, chosen: Tensor, matrices: Sequence[Tensor], activation: str) -> Tensor:
    """For each token of x [N, D], the sum over its chosen experts [N, k] of weight x down(act(gate x) * up x).

    `matrices` are any gate, up and down, each [E, outputs, inputs].
    """
    routes = routes_of(chosen, len(matrices[0]))
    weights = sort_pairs(weights, routes)
    if takes_grouped_matmuls(x, matrices[0].shape[1]):
        return grouped(x, weights, routes, matrices, activation)
    return _OneByOne.apply(x, weights, routes, activation, *matrices)


def takes_grouped_matmuls(x: Tensor, hidden: int) -> bool:
    """torch's kernel wants bf16, in rows of a multiple of 16 bytes."""
    fits = x.is_cuda and x.dtype == torch.bfloat16 and len(x) > 0 and x.shape[1] % 8 == hidden % 8 == 0
    return fits and torch.cuda.get_device_capability(x.device) >= (8, 0)


def grouped(x: Tensor, weights: Tensor, routes: Routes, matrices: Sequence[Tensor], activation: str) -> Tensor:
    # The kernel leaves the rows past the last expert's undefined, in both directions.
    is_here = (torch.arange(len(weights), device=x.device) < routes.ends[-1])[:, None]
    rows, ends = dispatch(x, routes).where(is_here, 0), routes.ends.int()
    hidden = _hidden([F.grouped_mm(rows, matrix.mT, offs=ends) for matrix in matrices[:-1]], activation)
    outputs = F.grouped_mm((hidden * weights.where(is_here, 0)).to(x.dtype), matrices[-1].mT, offs=ends)
    return combine(outputs.where(is_here, 0), routes)


def _hidden(projections: Sequence[Tensor], activation: str) -> Tensor:
    active = FUNCTIONS[activation](projections[0])
    return active * projections[1] if len(projections) > 1 else active


def _padded(span: slice, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """An expert's tokens and weights, made up to one of a few lengths by repeating the last with no weight.

    oneDNN builds a kernel for each new shape, which takes longer than a small expert's matmul.
    """
    count = span.stop - span.start
    lacking = -count % max(MIN_PADDED, 2 ** (count.bit_length() - 4))
    if count <= MIN_PADDED or not lacking:
        return tokens[span], weights[span]
    return torch.cat([tokens[span], tokens[span][-1:].expand(lacking)]), F.pad(weights[span], (0, 0, 0, lacking))


class _OneByOne(torch.autograd.Function):
    """An expert's tokens stay in the cache from one matmul to the next, and only their projections are kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routes: Routes, activation: str, *matrices: Tensor) -> Tensor:
        ctx.spans = [slice(*edges) for edges in pairwise([0, *routes.ends.tolist()])]
        ctx.activation, ctx.inputs = activation, len(matrices) - 1
        total, kept = torch.zeros_like(x, dtype=torch.float32), []
        for expert, span in enumerate(ctx.spans):
            if count := span.stop - span.start:
                tokens, shares = _padded(span, routes.tokens, weights)
                rows = x.index_select(0, tokens)
                projections = [rows @ matrix[expert].T for matrix in matrices[:-1]]
                hidden = (_hidden(projections, activation) * shares).to(x.dtype)
                total.index_add_(0, tokens[:count], (hidden @ matrices[-1][expert].T)[:count].float())
                kept += projections
        ctx.save_for_backward(x, weights, routes.tokens, *matrices, *kept)
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, all_tokens, *saved = ctx.saved_tensors
        matrices, kept = saved[: ctx.inputs + 1], iter(saved[ctx.inputs + 1 :])
        d_x, d_weights = torch.zeros_like(x, dtype=torch.float32), torch.zeros_like(weights)
        d_matrices = [torch.empty_like(matrix) for matrix in matrices]
        for expert, span in enumerate(ctx.spans):
            if span.start == span.stop:
                for d_matrix in d_matrices:
                    d_matrix[expert].zero_()
                continue
            count, (tokens, shares) = span.stop - span.start, _padded(span, all_tokens, weights)
            rows, d_outputs = x.index_select(0, tokens), outer[0].index_select(0, tokens)
            leaves = [each.detach().requires_grad_() for each in (shares, *islice(kept, ctx.inputs))]
            with torch.enable_grad():
                hidden = (_hidden(leaves[1:], ctx.activation) * leaves[0]).to(x.dtype)
            d_shares, *d_projections = torch.autograd.grad(hidden, leaves, d_outputs @ matrices[-1][expert])
            d_weights[span] = d_shares[:count]
            torch.mm(d_outputs.T, hidden.detach(), out=d_matrices[-1][expert])
            for d_projection, d_matrix in zip(d_projections, d_matrices):
                torch.mm(d_projection.T, rows, out=d_matrix[expert])
            d_rows = d_projections[0] @ matrices[0][expert]
            if ctx.inputs > 1:
                d_rows += d_projections[1] @ matrices[1][expert]
            d_x.index_add_(0, tokens[:count], d_rows[:count].float())
        return d_x.to(x.dtype), d_weights, None, None, *d_matrices


def sort_pairs(weights: Tensor, routes: Routes) -> Tensor:
    """[N, k] to a column [N k, 1] in the order of the routes."""
    return _Dispatch.apply(weights.reshape(-1, 1), routes.order, routes.places.view(-1, 1))


def dispatch(x: Tensor, routes: Routes) -> Tensor:
    """A row for each pair [N k, D]."""
    return _Dispatch.apply(x, routes.tokens, routes.places)


def combine(rows: Tensor, routes: Routes) -> Tensor:
    """The sum of each token's rows [N, D]."""
    return _Combine.apply(rows, routes.tokens, routes.places)


def _sum_by_token(rows: Tensor, places: Tensor) -> Tensor:
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for column in places.unbind(1):
        total += rows.index_select(0, column).float()
    return total.to(rows.dtype)


class _Dispatch(torch.autograd.Function):
    """This and `_Combine` are each other's derivative, and both only gather."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_by_token(outer[0], *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _sum_by_token(rows, places)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return outer[0].index_select(0, *ctx.saved_tensors), None, None
