"""Linear layers, norms and the cross-entropy, with the same bits on any hardware.

torch would decompose these layers in one way on a CPU, in another on a GPU, and in a third next year. So each is
replaced as a unit, above autograd. Under tensor parallelism they finish their sums across the ranks.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ostro.config.data import IGNORED
from ostro.ops.cross_entropy import CrossEntropy, Head, Loss
from ostro.ops.linear import joined
from ostro.ops.portable import functions
from ostro.ops.portable.functions import natively, refusal
from ostro.ops.portable.sums import (
    ALONE,
    Peers,
    exact_product,
    exponents,
    factor_bits,
    fixed_rounder,
    matmul,
    narrowed,
    on_grid,
    peak_exponents,
    product,
    rounder,
    snapped,
    total,
)

_ROW_PEERS = ContextVar("row_peers", default=ALONE)

# The cross-entropy's sizes and grids.
TOKENS = 1024  # in a chunk. It decides the order in which the weight's gradient is added.
TILE = {"cpu": 512, "cuda": 2**16}  # rows of the head, which does not decide the bits
# Exponentials of up to 1 are summed on the first grid. A token's gradients have a known sum, so however large the
# vocabulary is, their products with the weight need no more than the other two numbers of bits and one to spare.
TOTAL_BITS, GRADIENT_BITS, WEIGHT_BITS = 32, 29, 23
LOSS_BITS = 20  # below the point, as fp32 has for a loss of 8. On one grid, Python's floats add them exactly.


def require_fp32(what: str, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dtype != torch.float32:
            raise refusal(f"{what} in {tensor.dtype}")


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, input_peers: Peers = ALONE, output_peers: Peers = ALONE
) -> Tensor:
    """Apply a linear layer with exact sums. The peers hold the rest of the weight's inputs, or of its outputs."""
    require_fp32("linear", x, weight, bias)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _Linear.apply(rows, torch.atleast_2d(weight), bias, input_peers, output_peers)
    return y.view(*x.shape[:-1], *weight.shape[:-1])


def joined_linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    return linear(x, joined(weights), bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: Peers, outputs: Peers) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.outputs = outputs
        with natively():
            y = product(x, weight.T, inputs)
            return y if bias is None else y.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (d_y,) = outer
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        with natively():
            d_x = product(d_y, weight, ctx.outputs) if wanted[0] else None
            d_weight = matmul(d_y.T, x) if wanted[1] else None
            d_bias = narrowed(total(d_y, [0]))[0] if wanted[2] else None
        return d_x, d_weight, d_bias, None, None


@contextmanager
def rows_shared_with(peers: Peers) -> Iterator[None]:
    """Sum a norm's parameter gradients over all the peers' rows. The first peer gets the sum, and the rest zero."""
    token = _ROW_PEERS.set(peers)
    try:
        yield
    finally:
        _ROW_PEERS.reset(token)


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _norm(x, shape, weight, bias, eps, centred=True)


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return _norm(x, shape, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, centred=False)


def _norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> Tensor:
    require_fp32("A norm", x, weight, bias)
    if list(x.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"A norm over {list(shape)} was given a tensor of the shape {list(x.shape)}")
    weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
    return _Norm.apply(x.reshape(-1, math.prod(shape)), weight, bias, eps, centred).view(x.shape)


def _row_means(x: Tensor) -> Tensor:
    return narrowed(functions.divide(total(x, [1]), x.shape[1]))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        with natively():
            if centred:
                x = x - _row_means(x)
            factor = functions.rsqrt(_row_means(x * x).add_(eps))
            normal = x * factor
            y = normal.clone() if weight is None else normal * weight
            if bias is not None:
                y.add_(bias)
        ctx.save_for_backward(normal, factor, weight)
        ctx.centred = centred
        ctx.peers = _ROW_PEERS.get()
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (d_y,) = outer
        normal, factor, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad

        def over_rows(terms: Tensor) -> Tensor:
            sums = narrowed(total(terms, [0], ctx.peers))[0]
            return sums.zero_() if ctx.peers.index else sums

        with natively():
            d_normal = d_y if weight is None else d_y * weight
            d_x = d_normal - normal * _row_means(d_normal * normal)
            if ctx.centred:
                d_x.sub_(_row_means(d_normal))
            d_weight = over_rows(d_y * normal) if wanted[1] else None
            return d_x.mul_(factor), d_weight, over_rows(d_y) if wanted[2] else None, None, None


def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train or not p:
        return x
    with natively():
        kept = functions.below(functions.integers(functions.next_key(x.device), x.shape, x.device), 1 - p)
        factors = kept.to(x.dtype).mul_(survivor_factor(p))
    return x * factors


def dropout_(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(dropout(x, p, train)) if train and p else x


def survivor_factor(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Convolve by a matmul with the shifted inputs."""
    if x.dim() == 2:
        return conv1d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    x = F.pad(x, (padding[0], padding[0]))
    taps = weight.shape[2]
    span = x.shape[2] - dilation[0] * (taps - 1)
    shifted = torch.stack([x[..., tap * dilation[0] :][..., : span : stride[0]] for tap in range(taps)], 2)
    columns = shifted.unflatten(1, (groups, -1)).permute(1, 2, 3, 0, 4)  # [groups, channels, taps, B, T]
    y = torch.bmm(weight.reshape(groups, len(weight) // groups, -1), columns.flatten(1, 2).flatten(2))
    y = y.view(len(weight), len(x), -1).transpose(0, 1).contiguous()
    return y if bias is None else y + bias[:, None]


class PortableHead(CrossEntropy):
    """The head and its cross-entropy, with every sum over the vocabulary exact, so that ranks may divide it."""

    def loss(self, x: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        return _Loss.apply(x, weight, targets, head, self)

    def score(self, x: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        vocab = head.vocab
        with natively():
            scored = targets != IGNORED
            chunks = _Chunks(weight, head)
            x, wanted = x[scored], targets[scored]
            losses = x.new_empty(len(x))
            hits = scored.new_empty(len(x))
            for rows in _spans(len(x), TOKENS):
                logits, peak = chunks.logits(x[rows])
                chosen = chunks.chosen(logits, wanted[rows])
                place, held = vocab.find(wanted[rows])
                peaks = vocab.all_gather(peak)
                own_hits = vocab.all_gather(((logits.argmax(0) == place) & held).float())
                hits[rows] = own_hits.gather(0, peaks.argmax(0, keepdim=True))[0] > 0
                losses[rows] = self.rounded(chunks.exponentiate(logits, peak)[1] - chosen)
            each = x.new_zeros(targets.shape).masked_scatter_(scored, losses)
            return each, torch.zeros_like(scored).masked_scatter_(scored, hits)

    def rounded(self, losses: Tensor) -> Tensor:
        return snapped(losses, fixed_rounder(LOSS_BITS)).float()


def _spans(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


class _Chunks:
    """The head's work for a chunk of tokens. Logits are [vocabulary, tokens], and go by tiles of the vocabulary."""

    def __init__(self, weight: Tensor, head: Head) -> None:
        self.weight = weight
        self.cap = head.cap
        self.workspace = head.workspace
        self.vocab = head.vocab
        self.tiles = list(_spans(len(weight), TILE[weight.device.type]))
        self.bits = factor_bits(weight.shape[1])
        self.by_row = rounder(peak_exponents(weight, 1), self.bits[1])

    def buffer(self, name: str, tokens: int) -> Tensor:
        return self.workspace.take(name, (len(self.weight), tokens), torch.float32, self.weight.device)

    def logits(self, x: Tensor, slopes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return this shard's logits, and each token's largest. Fill `slopes` with the soft cap's derivative."""
        inputs = on_grid(x, 1, self.bits[0]).T
        logits = self.buffer("logits", len(x))
        peaks = []
        for tile in self.tiles:
            values = logits[tile].copy_(exact_product(snapped(self.weight[tile], self.by_row[tile]), inputs))
            if self.cap is not None:
                tanh = functions.tanh(functions.divide(values, self.cap))
                torch.mul(tanh, self.cap, out=values)
                if slopes is not None:
                    slopes[tile] = 1 - tanh.mul_(tanh)
            peaks.append(values.amax(0))
        return logits, torch.stack(peaks).amax(0)

    def chosen(self, logits: Tensor, targets: Tensor) -> Tensor:
        place, held = self.vocab.find(targets)
        return self.vocab.summed(logits.gather(0, place[None])[0].where(held, 0)).double()

    def exponentiate(self, logits: Tensor, own_peak: Tensor) -> tuple[Tensor, Tensor]:
        """Overwrite the logits with exp(logit - peak). Return their sums and the log-normalisers, in fp64."""
        peak = self.vocab.all_gather(own_peak).amax(0)
        sums = torch.zeros_like(peak, dtype=torch.float64)
        shift = 2.0**TOTAL_BITS
        for tile in _spans(len(logits), max(1, functions.CPU_TILE // len(peak))) if peak.is_cpu else self.tiles:
            values = functions.exp_(logits[tile].sub_(peak))
            sums += (values * shift).round_().sum(0, dtype=torch.float64)
        sums = self.vocab.summed(sums / shift)
        return sums, functions.log(sums) + peak

    def differentiate(
        self, x: Tensor, targets: Tensor, head: Head, by_column: Tensor, d_weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Add to `d_weight`, and return the log-normalisers, the targets' logits and the gradient of `x`."""
        slopes = None if self.cap is None else self.buffer("slope", len(x))
        values, peak = self.logits(x, slopes)
        chosen = self.chosen(values, targets)
        sums, normalisers = self.exponentiate(values, peak)
        mass = normalisers * (2 * head.z_loss) + 1  # of the probabilities, in the gradient
        place, held = self.vocab.find(targets[None])
        values.scatter_(0, place, (values.gather(0, place) - (sums / mass).where(held, 0)).float())

        factor = (mass / sums).float()
        scale = ((targets != IGNORED) * head.scale)[:, None]
        by_token = rounder(exponents(mass.abs() + 1), GRADIENT_BITS)
        bits = factor_bits(len(x))
        inputs = on_grid(x * scale, 0, bits[1])
        d_x = x.new_zeros(x.T.shape, dtype=torch.float64)
        for tile in self.tiles:
            d_logits = values[tile].mul_(factor)
            if slopes is not None:
                d_logits.mul_(slopes[tile])
            wide = d_logits.double()
            by_row = rounder(exponents(d_logits.abs_().amax(1, keepdim=True)), bits[0])
            d_weight[tile] += exact_product((wide + by_row).sub_(by_row), inputs).float()
            d_x.addmm_(snapped(self.weight[tile], by_column).T, wide.add_(by_token).sub_(by_token))
        return normalisers, chosen, narrowed(self.vocab.summed(d_x)).T.mul_(scale).contiguous()


class _Loss(Loss):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, head: Head, kernel: CrossEntropy
    ) -> tuple[Tensor, Tensor]:
        with natively():
            chunks = _Chunks(weight, head)
            scored = targets != IGNORED
            by_column = rounder(head.vocab.all_gather(peak_exponents(weight, 0)).amax(0), WEIGHT_BITS)
            d_weight = head.workspace.take("head gradient", weight.shape, weight.dtype, x.device).zero_()
            found = [
                chunks.differentiate(x[rows], targets[rows], head, by_column, d_weight)
                for rows in _spans(len(x), TOKENS)
            ]
            normalisers, chosen, d_x = map(torch.cat, zip(*found))
            each = kernel.rounded(normalisers - chosen).where(scored, 0)
            terms = (each + normalisers * normalisers * head.z_loss).where(scored, 0)
            whole = narrowed(total(terms, [0])[0] * head.scale)
        ctx.gradients = d_x, d_weight
        ctx.mark_non_differentiable(each)
        return whole, each


CROSS_ENTROPY = PortableHead()
