"""The head and its cross-entropy, in chunks of tokens, so that all the logits never exist at once.

The gradients are formed while a chunk's logits are at hand, and handed to autograd afterwards. Chunk sizes
depend on the vocabulary and the kind of device alone, because they decide the order of sums.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.config.data import IGNORED
from ostro.errors import InputError
from ostro.model.arithmetic import arithmetic
from ostro.model.auxiliary import Auxiliary, collecting

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**29}
CPU_TILE = 1024  # rows of the head in one matmul; such a tile of logits stays in the cache
PAD_TO = 128  # matmuls want aligned rows, on a CPU as on a GPU


class Workspace:
    """Large buffers, kept from one pass to the next.

    The gradients of the embedding and the head live here too, so whoever passes the same workspace
    twice must have taken the first pass's gradients away by then.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape)
        held = self._buffers.get((name, dtype))
        if held is None or held.numel() < size:
            held = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device=device)
        return held[:size].view(shape)


@dataclass(frozen=True)
class Objective:
    """scale x the sum over targets of (cross-entropy + z_loss x log-normaliser squared).

    A `function` from logits [tokens, V] and targets [tokens] to losses [tokens] takes the cross-entropy's place.
    """

    scale: float
    z_loss: float = 0.0
    workspace: Workspace = field(default_factory=Workspace)
    compiled: bool = False
    function: Callable[[Tensor, Tensor], Tensor] | None = None
    auxiliary: Auxiliary = field(default_factory=Auxiliary)


class VocabShard:
    """The part of the vocabulary whose rows are at hand. This one is all of it; a subclass has peers."""

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row, and whether it has one here. If not, the row is any that exists."""
        return ids.clamp(min=0), ids >= 0

    def largest(self, rows: int) -> int:
        """The most rows that any shard has, given this one's."""
        return rows

    def of_each(self, values: Tensor) -> Tensor:
        """Every shard's values, stacked in the vocabulary's order."""
        return values[None]

    def summed(self, values: Tensor) -> Tensor:
        return values


WHOLE = VocabShard()


class Head(Protocol):
    """An arithmetic's own `chunked_loss` and `chunked_score`."""

    def loss(
        self, x: Tensor, weight: Tensor, targets: Tensor, cap: float | None, objective: Objective, vocab: VocabShard
    ) -> tuple[Tensor, Tensor]: ...

    def score(
        self, x: Tensor, weight: Tensor, targets: Tensor, cap: float | None, vocab: VocabShard
    ) -> tuple[Tensor, Tensor]: ...

    def rounded(self, losses: Tensor) -> Tensor:
        """Losses that were found in another way, as it would give them."""


def head_logits(x: Tensor, weight: Tensor, precision: torch.dtype, cap: float | None) -> Tensor:
    return _capped(F.linear(x.to(precision), weight.to(precision)), cap)


def _capped(raw: Tensor, cap: float | None) -> Tensor:
    return raw.float() if cap is None else cap * torch.tanh(raw.float() / cap)


def chunked_loss(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    precision: torch.dtype,
    cap: float | None,
    objective: Objective,
    vocab: VocabShard = WHOLE,
) -> tuple[Tensor, Tensor]:
    head = arithmetic().head
    if head and not objective.function:
        return head.loss(x, weight, targets, cap, objective, vocab)
    chunks = _Chunks(weight.detach(), precision, cap, objective.workspace, vocab)
    total, each = _Loss.apply(x.flatten(0, 1), weight, targets.flatten(), chunks, objective)
    return total, (head.rounded(each) if head else each).view(targets.shape)


def chunked_score(
    x: Tensor, weight: Tensor, targets: Tensor, precision: torch.dtype, cap: float | None, vocab: VocabShard = WHOLE
) -> tuple[Tensor, Tensor]:
    """The head runs only where there is a target."""
    if head := arithmetic().head:
        return head.score(x, weight, targets, cap, vocab)
    chunks = _Chunks(weight, precision, cap, Workspace(), vocab)
    scored = targets != IGNORED
    x = x[scored]
    wanted, held = vocab.find(targets[scored][:, None])
    found = x.new_empty(len(x), 4)
    for rows in chunks.over(x):
        values = chunks.widened(chunks.raw_logits(x[rows].to(precision)))
        best = values.argmax(1, keepdim=True)
        peak, chosen = values.gather(1, best), values.gather(1, wanted[rows])
        normaliser = peak - torch.log_softmax(values, 1, out=values).gather(1, best)
        found[rows] = torch.cat([normaliser, chosen.where(held[rows], 0), peak, (best == wanted[rows]) & held[rows]], 1)
    normalisers, chosen, peaks, hits = vocab.of_each(found).unbind(2)
    each = x.new_zeros(targets.shape).masked_scatter_(scored, normalisers.logsumexp(0) - chosen.sum(0))
    return each, torch.zeros_like(scored).masked_scatter_(scored, hits.gather(0, peaks.argmax(0, True)).bool())


class _Chunks:
    """The head's work for one chunk at a time.

    Rows of logits are padded, and so is a low-precision copy of the weight; the padding is masked. The
    parameter itself is never padded, so counts, checkpoints and exports know nothing of it.
    """

    def __init__(
        self, weight: Tensor, precision: torch.dtype, cap: float | None, workspace: Workspace, vocab: VocabShard
    ) -> None:
        self.vocabulary = len(weight)
        self.cap = cap
        self.workspace = workspace
        self.weight = weight
        self.vocab = vocab
        self.padded = -(-len(weight) // PAD_TO) * PAD_TO
        if precision != weight.dtype:
            self.weight = workspace.take("head", (self.padded, weight.shape[1]), precision, weight.device)
            self.weight[: len(weight)] = weight
            self.weight[len(weight) :].zero_()

    def over(self, x: Tensor) -> Iterator[slice]:
        logits = CHUNK_LOGITS[arithmetic().sizes_for(x.device.type)]
        size = 2 ** int(math.log2(max(1, logits // self.vocab.largest(self.vocabulary))))
        return (slice(start, start + size) for start in range(0, len(x), size))

    def buffer(self, name: str, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.workspace.take(name, (rows, self.padded), dtype, self.weight.device)

    def raw_logits(self, x: Tensor) -> Tensor:
        raw = self.buffer("logits", len(x), x.dtype)
        tile = CPU_TILE if x.is_cpu else len(self.weight)
        for rows, columns in zip(self.weight.split(tile), raw[:, : len(self.weight)].split(tile, 1)):
            torch.mm(x, rows.T, out=columns)
        return raw

    def widened(self, raw: Tensor) -> Tensor:
        """The logits: in fp32, capped, and with the padding masked."""
        values = raw if raw.dtype == torch.float32 else self.buffer("logits", len(raw)).copy_(raw)
        if self.cap is not None:
            values.div_(self.cap).tanh_().mul_(self.cap)
        values[:, self.vocabulary :].fill_(-math.inf)
        return values

    def differentiate(
        self, raw: Tensor, targets: Tensor, scale: Tensor, z_loss: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Overwrite `raw` with its gradient, by operations that allocate nothing of its size.

        Returns the log-normalisers, the targets' logits, and a factor that the gradient's rows still lack.
        """
        values = self.widened(raw)
        wanted, held = self.vocab.find(targets)
        chosen = values.gather(1, wanted).where(held, 0)
        peak = values.amax(1, True)
        slope = self._cap_slope(values)
        d_logits = torch.softmax(values, 1, out=values)
        own = peak - d_logits.amax(1, True).log()  # from the one probability that cannot underflow
        normaliser, chosen = _over_shards(self.vocab, own, chosen)
        if z_loss or self.vocab is not WHOLE:
            d_logits.mul_((own - normaliser).exp() * (1 + 2 * z_loss * normaliser))
        d_logits.scatter_(1, wanted, d_logits.gather(1, wanted) - held.float())
        if slope is not None:
            d_logits.mul_(slope)
        if raw.dtype == torch.float32:  # scaling the matmuls' small factors instead saves a pass
            return normaliser, chosen, scale
        raw.copy_(d_logits.mul_(scale))  # the fp16 loss scale is part of `scale`, and must come before the cast
        return normaliser, chosen, None

    def differentiate_compiled(
        self, raw: Tensor, targets: Tensor, scale: Tensor, z_loss: float
    ) -> tuple[Tensor, Tensor, None]:
        """The same in one kernel, which never writes the logits in fp32."""
        wanted, held = self.vocab.find(targets)
        chosen = _capped(raw.gather(1, wanted), self.cap).where(held, 0)
        settings = self.vocabulary, self.cap, z_loss, self.vocab
        normaliser, chosen = _compiled()(raw, wanted.where(held, -1), chosen, scale, *settings)
        return normaliser, chosen, None

    def differentiate_function(
        self, objective: Objective, raw: Tensor, targets: Tensor, scale: Tensor, z_loss: float
    ) -> tuple[Tensor, Tensor, None]:
        """The same for a plug-in's loss, by autograd. A row with no target is given 0, and does not count."""
        assert objective.function is not None
        wanted, scored = self.vocab.find(targets)
        with torch.enable_grad():
            leaf = raw[:, : self.vocabulary].detach().requires_grad_()
            logits = _capped(leaf, self.cap)
            normaliser = logits.logsumexp(1, keepdim=True)
            chosen = logits.detach().gather(1, wanted)
            losses, emitted = collecting(objective.function, logits, wanted[:, 0])
            is_sound = isinstance(losses, Tensor) and losses.shape == (len(raw),) and losses.requires_grad
            if any(each.is_loss for each in emitted):
                raise InputError("extend.add_loss is for modules. In train.loss, add the term to what it returns.")
            if not is_sound:
                raise InputError(
                    "train.loss should return its whole loss for each token, as a tensor [tokens] that depends on the "
                    "logits. With torch's own losses, pass reduction='none'."
                )
            losses = losses[:, None].where(scored, 0)
            (gradient,) = torch.autograd.grad(((losses + z_loss * normaliser.square()) * scale).sum(), leaf)
        objective.auxiliary.keep_total("objective", losses.sum())
        for name, value, _ in emitted:
            objective.auxiliary.keep(name, value, summed=False)
        raw[:, : self.vocabulary] = gradient.where(scored, 0)
        raw[:, self.vocabulary :] = 0
        return normaliser.detach(), chosen, None

    def _cap_slope(self, values: Tensor) -> Tensor | None:
        """The soft cap's derivative, 1 - tanh squared."""
        if self.cap is None:
            return None
        tanh = torch.div(values, self.cap, out=self.buffer("slope", len(values)))
        return tanh.square_().neg_().add_(1).clamp_(min=0)

    def backward(self, d_logits: Tensor, factor: Tensor | None, x: Tensor, d_weight: Tensor) -> Tensor:
        """Add the weight's gradient to `d_weight`, and return that of `x`."""
        d_logits = d_logits[:, : len(self.weight)]
        x = x if factor is None else x * factor
        if x.dtype == torch.float32:
            d_weight.addmm_(d_logits.T, x)
        elif x.is_cuda:
            torch.addmm(d_weight, d_logits.T, x, out_dtype=torch.float32, out=d_weight)
        else:
            part = self.workspace.take("head part", self.weight.shape, x.dtype, x.device)
            d_weight.add_(torch.mm(d_logits.T, x, out=part))
        return d_logits @ self.weight if factor is None else d_logits @ self.weight * factor


def _over_shards(vocab: VocabShard, normaliser: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    if vocab is WHOLE:
        return normaliser, chosen
    normalisers, chosen = vocab.of_each(torch.cat([normaliser, chosen], 1)).chunk(2, 2)
    return normalisers.logsumexp(0), chosen.sum(0)


def _differentiate(
    raw: Tensor,
    wanted: Tensor,
    chosen: Tensor,
    scale: Tensor,
    vocabulary: int,
    cap: float | None,
    z_loss: float,
    vocab: VocabShard,
) -> tuple[Tensor, Tensor]:
    columns = torch.arange(raw.shape[1], device=raw.device)
    capped = _capped(raw, cap)
    values = capped.masked_fill(columns >= vocabulary, -math.inf)
    peak = values.amax(1, keepdim=True)  # spelt out like this, the compiler finds the peak and the sum in one pass
    normaliser, chosen = _over_shards(vocab, peak + (values - peak).exp().sum(1, keepdim=True).log(), chosen)
    d_logits = (values - normaliser).exp() * (1 + 2 * z_loss * normaliser) - (columns == wanted).float()
    raw.copy_(d_logits * (scale if cap is None else scale * (1 - (capped / cap).square())))
    return normaliser, chosen


@cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_differentiate, dynamic=False, fullgraph=True)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, chunks: _Chunks, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        targets = targets[:, None]
        z_loss = objective.z_loss
        scored = targets != IGNORED
        normalisers, chosen = x.new_empty(2, len(x), 1)
        d_x = torch.empty_like(x)
        d_weight = objective.workspace.take("head gradient", chunks.weight.shape, weight.dtype, x.device).zero_()
        differentiate: Callable[..., tuple[Tensor, Tensor, Tensor | None]] = chunks.differentiate
        if objective.function:
            differentiate = partial(chunks.differentiate_function, objective)
        elif objective.compiled:
            differentiate = chunks.differentiate_compiled
        for rows in chunks.over(x):
            inputs = x[rows].to(chunks.weight.dtype)
            scale = scored[rows] * objective.scale
            raw = chunks.raw_logits(inputs)
            normalisers[rows], chosen[rows], factor = differentiate(raw, targets[rows], scale, z_loss)
            d_x[rows] = chunks.backward(raw, factor, inputs, d_weight)
        ctx.gradients = chunks.vocab.summed(d_x), d_weight[: len(weight)]
        each = (normalisers - chosen).where(scored, 0)
        total = (each + z_loss * normalisers.square()).where(scored, 0).sum() * objective.scale
        ctx.mark_non_differentiable(each)
        return total, each

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weight = ctx.gradients
        del ctx.gradients  # autograd copies a gradient that anyone else still holds
        return d_x.mul_(outer[0]), d_weight.mul_(outer[0]), None, None, None
