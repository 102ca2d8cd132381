"""Runs tokens through their experts: one expert after another, or in grouped matmuls.

Either way a token's results are added in fp32, in the order of its experts, and never by atomic additions.
Shapes have N tokens of width D, E experts, and k for each token.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.ops.activations import FUNCTIONS
from ostro.ops.compiling import call_for_any_rows, compiled

MIN_PADDED = 16  # tokens


class Routes(NamedTuple):
    """The N x k pairs of a token and an expert, sorted by expert and then by token."""

    tokens: Tensor  # each pair's token [N k]
    places: Tensor  # where each token's pairs have gone [N, k]
    order: Tensor  # the inverse: where each pair has come from [N k]
    ends: Tensor  # where each expert's pairs end [E]


def routes_of(chosen: Tensor, experts: int) -> Routes:
    """Sort the (token, expert) pairs by expert. The index `experts` means another rank's; such pairs come last."""
    ranked, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(ranked, torch.arange(experts, device=chosen.device), right=True)
    return Routes(order // chosen.shape[1], order.argsort().view(chosen.shape), order, ends)


# (x [N, D], weights [N k, 1] in the routes' order, routes, any gate, up and down [E, outputs, inputs], activation)
Kernel = Callable[[Tensor, Tensor, Routes, Sequence[Tensor], str], Tensor]
Matmul = Callable[[Tensor, Tensor, Tensor], Tensor]  # (rows, matrices [E, outputs, inputs], where each's rows end)


def mix(
    kernel: Kernel, x: Tensor, weights: Tensor, chosen: Tensor, matrices: Sequence[Tensor], activation: str
) -> Tensor:
    """For each token of x [N, D], sum weight x down(act(gate x) * up x) over its chosen experts [N, k]."""
    routes = routes_of(chosen, len(matrices[0]))
    return (kernel if len(x) else loop)(x, sort_pairs(weights, routes), routes, matrices, activation)


def grouped(
    matmul: Matmul, fuses: bool, x: Tensor, weights: Tensor, routes: Routes, matrices: Sequence[Tensor], activation: str
) -> Tensor:
    """Run all experts in grouped matmuls, with no wait for a GPU. If it `fuses`, what lies between them is compiled.

    Rows past the last expert's are undefined in both directions, and are never read.
    """
    ends = routes.ends.int()
    weights = weights.where((torch.arange(len(weights), device=x.device) < ends[-1])[:, None], 0)
    rows = dispatch(x, routes, fuses)
    inputs: tuple[Any, ...] = activation, weights, *(matmul(rows, matrix, ends) for matrix in matrices[:-1])
    hidden = call_for_any_rows(_weighted, *inputs, widths_differ=True) if fuses else _weighted(*inputs)
    return combine(matmul(hidden, matrices[-1], ends), routes, fuses)


def _weighted(activation: str, weights: Tensor, *projections: Tensor) -> Tensor:
    return (_hidden(projections, activation) * weights).to(projections[0].dtype)


def _one_for_each(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    *parts, rest = rows.tensor_split(ends.tolist())
    products = [F.linear(part, matrix) for part, matrix in zip(parts, matrices)]
    return torch.cat([*products, rest.new_zeros(len(rest), matrices.shape[1])])


def _torch(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(rows, matrices.mT, offs=ends)


reference = partial(grouped, _one_for_each, False)
torch_grouped = partial(grouped, _torch, False)
torch_compiled = partial(grouped, _torch, True)


def loop(x: Tensor, weights: Tensor, routes: Routes, matrices: Sequence[Tensor], activation: str) -> Tensor:
    return _OneByOne.apply(x, weights, routes, activation, *matrices)


def any_shape(x: Tensor, weights: Tensor, routes: Routes, matrices: Sequence[Tensor], activation: str) -> Tensor:
    """Run the experts for evaluation and generation: in torch's grouped matmul if it fits, and else in a loop.

    That kernel wants bf16, in rows of a multiple of 16 bytes. Only on Hopper and Blackwell is it one kernel.
    """
    fits = x.is_cuda and x.dtype == torch.bfloat16 and x.shape[1] % 8 == matrices[0].shape[1] % 8 == 0
    kernel = torch_grouped if fits and torch.cuda.get_device_capability(x.device)[0] in (9, 10) else loop
    return kernel(x, weights, routes, matrices, activation)


def _hidden(projections: Sequence[Tensor], activation: str) -> Tensor:
    active = FUNCTIONS[activation](projections[0])
    return active * projections[1] if len(projections) > 1 else active


def _padded(counts: list[int], tokens: Tensor, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pad each expert's tokens and weights to one of a few lengths, by repeating the last with no weight.

    oneDNN builds a kernel for each new shape, which takes longer than a small expert's matmul.
    """
    lengths = [n + -n % max(MIN_PADDED, 2 ** (n.bit_length() - 4)) if n > MIN_PADDED else n for n in counts]
    starts, padded_starts = (np.cumsum([0, *each[:-1]]) for each in (counts, lengths))
    within = np.arange(sum(lengths)) - padded_starts.repeat(lengths)
    limits = np.repeat(counts, lengths)
    pairs = torch.from_numpy(starts.repeat(lengths) + np.minimum(within, limits - 1)).to(tokens.device)
    is_real = torch.from_numpy(within < limits).to(tokens.device)[:, None]
    return list(zip(tokens[pairs].split(lengths), weights[pairs].where(is_real, 0).split(lengths)))


class _OneByOne(torch.autograd.Function):
    """Runs one expert at a time. Its tokens stay in the cache between matmuls, and only their projections are kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routes: Routes, activation: str, *matrices: Tensor) -> Tensor:
        ctx.counts = [stop - start for start, stop in pairwise([0, *routes.ends.tolist()])]
        ctx.activation = activation
        ctx.inputs = len(matrices) - 1
        ctx.padded = _padded(ctx.counts, routes.tokens, weights)
        total = torch.zeros_like(x, dtype=torch.float32)
        kept = []
        for count, (tokens, shares), *inputs, down in zip(ctx.counts, ctx.padded, *(each.mT for each in matrices)):
            if count:
                rows = x.index_select(0, tokens)
                projections = [rows @ matrix for matrix in inputs]
                hidden = (_hidden(projections, activation) * shares).to(x.dtype)
                total.index_add_(0, tokens[:count], (hidden @ down)[:count].float())
                kept += projections
        ctx.save_for_backward(x, weights, *matrices, *kept)
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, *saved = ctx.saved_tensors
        matrices = saved[: ctx.inputs + 1]
        kept = iter(saved[ctx.inputs + 1 :])
        d_x = torch.zeros_like(x, dtype=torch.float32)
        d_weights = []
        d_matrices = [torch.empty_like(matrix) for matrix in matrices]
        experts = zip(ctx.counts, ctx.padded, zip(*matrices), zip(*d_matrices))
        for count, (tokens, shares), (*inputs, down), (*d_inputs, d_down) in experts:
            if not count:
                for d_matrix in (*d_inputs, d_down):
                    d_matrix.zero_()
                continue
            rows, d_outputs = x.index_select(0, tokens), outer[0].index_select(0, tokens)
            projections = [each.detach().requires_grad_() for each in islice(kept, ctx.inputs)]
            with torch.enable_grad():
                graph = _hidden(projections, ctx.activation)
            hidden = graph.detach()
            d_weighted = (d_outputs @ down).float()
            d_weights.append((d_weighted * hidden).sum(1, keepdim=True)[:count])
            d_projections = torch.autograd.grad(graph, projections, d_weighted.mul_(shares).to(x.dtype))
            torch.mm(d_outputs.T, (hidden * shares).to(x.dtype), out=d_down)
            for d_projection, d_matrix in zip(d_projections, d_inputs):
                torch.mm(d_projection.T, rows, out=d_matrix)
            d_rows = d_projections[0] @ inputs[0]
            if ctx.inputs > 1:
                d_rows += d_projections[1] @ inputs[1]
            d_x.index_add_(0, tokens[:count], d_rows[:count].float())
        d_weights.append(torch.zeros_like(weights[sum(ctx.counts) :]))  # of pairs whose experts are elsewhere
        return d_x.to(x.dtype), torch.cat(d_weights), None, None, *d_matrices


def sort_pairs(weights: Tensor, routes: Routes) -> Tensor:
    """Turn [N, k] into a column [N k, 1] in the order of the routes."""
    return dispatch(weights.reshape(-1, 1), routes._replace(tokens=routes.order, places=routes.places.view(-1, 1)))


def dispatch(x: Tensor, routes: Routes, fuses: bool = False) -> Tensor:
    """Return a row for each pair [N k, D]."""
    return _Dispatch.apply(x, routes, fuses)


def combine(rows: Tensor, routes: Routes, fuses: bool = False) -> Tensor:
    """Return the sum of each token's rows [N, D], without those of experts that are elsewhere."""
    return _Combine.apply(rows, routes, fuses)


def _sum_rows(rows: Tensor, places: Tensor, ends: Tensor) -> Tensor:
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for column in places.unbind(1):
        total += rows.index_select(0, column).where((column < ends[-1])[:, None], 0).float()
    return total.to(rows.dtype)


def _sum_by_token(rows: Tensor, routes: Routes, fuses: bool) -> Tensor:
    """Sum each token's rows in fp32. The bits are the same whether or not it is compiled."""
    sum_rows = compiled(_sum_rows) if fuses and routes.places.shape[1] > 1 else _sum_rows
    return sum_rows(rows.detach(), routes.places, routes.ends)


class _Dispatch(torch.autograd.Function):
    """Copies tokens to their experts' rows. This and `_Combine` are each other's derivative, and both only gather."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: Routes, fuses: bool) -> Tensor:
        ctx.way_back = routes, fuses
        return x.index_select(0, routes.tokens)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_by_token(outer[0], *ctx.way_back), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: Routes, fuses: bool) -> Tensor:
        ctx.tokens = routes.tokens
        return _sum_by_token(rows, routes, fuses)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return outer[0].index_select(0, ctx.tokens), None, None
