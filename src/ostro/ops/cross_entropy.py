"""The head and its cross-entropy, in chunks of tokens, so that all the logits never exist at once.

The gradients are formed while a chunk's logits are at hand, and handed to autograd afterwards. Chunk sizes
depend on the vocabulary and the kind of device alone, because they decide the order of sums.
A back end is a `CrossEntropy`. Shapes have N tokens of width D, and a vocabulary of V.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.config.data import IGNORED
from ostro.ops.arithmetic import arithmetic
from ostro.ops.compiling import compiled
from ostro.ops.plan import CHUNK_LOGITS

CPU_TILE = 1024  # rows of the head in one matmul; such a tile of logits stays in the cache
PAD_TO = 128  # matmuls want aligned rows, on a CPU as on a GPU


class Workspace:
    """Large buffers, kept from one pass to the next.

    The gradients of the embedding and the head live here too, so whoever passes the same workspace
    twice must have taken the first pass's gradients away by then.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._parts: dict[int, Workspace] = {}

    def part(self, number: int) -> "Workspace":
        """Return the buffers for one of several uses in a pass. Those of the first are these."""
        return self._parts.setdefault(number, Workspace()) if number else self

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape)
        held = self._buffers.get((name, dtype))
        if held is None or held.numel() < size:
            held = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device=device)
        return held[:size].view(shape)

    def release(self) -> None:
        self._buffers.clear()
        self._parts.clear()


class VocabShard:
    """This rank's rows of the vocabulary: here all of them. Vocab parallelism has a subclass that divides them."""

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each id's row, and whether it is on this rank. If not, the row is any that exists."""
        return ids.clamp(min=0), ids >= 0

    def largest(self, rows: int) -> int:
        """Return the most rows that any shard has, given this one's."""
        return rows

    def all_gather(self, values: Tensor) -> Tensor:
        """All-gather over the vocab-parallel ranks, into [ranks, ...] in the vocabulary's order."""
        return values[None]

    def summed(self, values: Tensor) -> Tensor:
        return values


WHOLE = VocabShard()


@dataclass(frozen=True)
class Head:
    """How logits are formed, and the loss: scale x the sum over targets of (cross-entropy + z_loss x normaliser^2)."""

    precision: torch.dtype
    cap: float | None = None
    vocab: VocabShard = WHOLE
    scale: float = 1.0
    z_loss: float = 0.0
    workspace: Workspace = field(default_factory=Workspace)
    weights: Tensor | None = None  # of the tokens' terms [N, 1]

    def weighted(self, terms: Tensor, rows: slice = slice(None)) -> Tensor:
        return terms if self.weights is None else terms * self.weights[rows]


class Gradients(NamedTuple):
    normalisers: Tensor  # the logarithm of each token's sum of exponentials [N, 1]
    chosen: Tensor  # its target's logit [N, 1]
    d_x: Tensor
    d_weight: Tensor


def head_logits(x: Tensor, weight: Tensor, precision: torch.dtype, cap: float | None) -> Tensor:
    return capped_logits(F.linear(x.to(precision), weight.to(precision)), cap)


def capped_logits(raw: Tensor, cap: float | None) -> Tensor:
    return raw.float() if cap is None else cap * torch.tanh(raw.float() / cap)


def padded_size(vocabulary: int) -> int:
    return -(-vocabulary // PAD_TO) * PAD_TO


def token_chunks(tokens: int, most: int) -> Iterator[slice]:
    size = 2 ** int(math.log2(max(1, most)))
    return (slice(start, start + size) for start in range(0, tokens, size))


class Chunks:
    """The head's matmuls and logit buffers, for one chunk of tokens at a time.

    Rows of logits are padded, and so is a low-precision copy of the weight; the padding is masked. The
    parameter itself is never padded, so counts, checkpoints and exports know nothing of it.
    """

    def __init__(self, weight: Tensor, head: Head) -> None:
        self.vocabulary = len(weight)
        self.cap = head.cap
        self.workspace = head.workspace
        self.weight = weight
        self.vocab = head.vocab
        self.padded = padded_size(len(weight))
        if head.precision != weight.dtype:
            self.weight = head.workspace.take("head", (self.padded, weight.shape[1]), head.precision, weight.device)
            self.weight[: len(weight)] = weight
            self.weight[len(weight) :].zero_()

    def over(self, x: Tensor) -> Iterator[slice]:
        logits = CHUNK_LOGITS[arithmetic().sizes_for(x.device.type)]
        return token_chunks(len(x), logits // self.vocab.largest(self.vocabulary))

    def buffer(self, name: str, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.workspace.take(name, (rows, self.padded), dtype, self.weight.device)

    def raw_logits(self, x: Tensor) -> Tensor:
        raw = self.buffer("logits", len(x), x.dtype)
        tile = CPU_TILE if x.is_cpu else len(self.weight)
        for rows, columns in zip(self.weight.split(tile), raw[:, : len(self.weight)].split(tile, 1)):
            torch.mm(x, rows.T, out=columns)
        return raw

    def widened(self, raw: Tensor) -> Tensor:
        """Return the logits in fp32, soft-capped, and with the padding masked."""
        values = raw if raw.dtype == torch.float32 else self.buffer("logits", len(raw)).copy_(raw)
        if self.cap is not None:
            values.div_(self.cap).tanh_().mul_(self.cap)
        values[:, self.vocabulary :].fill_(-math.inf)
        return values

    def cap_slope(self, values: Tensor) -> Tensor | None:
        """Return the soft cap's derivative, 1 - tanh squared."""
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


class CrossEntropy:
    """Chunked cross-entropy in plain operators that allocate nothing of the logits' size.

    Other back ends replace a part of it.
    """

    def loss(self, x: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        """Return the scalar to differentiate, and each target's cross-entropy [N]."""
        total, each = Loss.apply(x, weight, targets[:, None], head, self)
        return total, each[:, 0]

    def score(self, x: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        """Return each target's cross-entropy, and whether it was the likeliest token. Other positions cost nothing."""
        chunks = Chunks(weight, head)
        scored = targets != IGNORED
        x = x[scored]
        wanted, held = head.vocab.find(targets[scored][:, None])
        found = x.new_empty(len(x), 4)
        for rows in chunks.over(x):
            values = chunks.widened(chunks.raw_logits(x[rows].to(head.precision)))
            best = values.argmax(1, keepdim=True)
            peak, chosen = values.gather(1, best), values.gather(1, wanted[rows])
            normaliser = peak - torch.log_softmax(values, 1, out=values).gather(1, best)
            found[rows] = torch.cat(
                [normaliser, chosen.where(held[rows], 0), peak, (best == wanted[rows]) & held[rows]], 1
            )
        normalisers, chosen, peaks, hits = head.vocab.all_gather(found).unbind(2)
        each = x.new_zeros(targets.shape).masked_scatter_(scored, normalisers.logsumexp(0) - chosen.sum(0))
        return each, torch.zeros_like(scored).masked_scatter_(scored, hits.gather(0, peaks.argmax(0, True)).bool())

    def rounded(self, losses: Tensor) -> Tensor:
        """Return losses that were found in another way, as this back end would give them."""
        return losses

    def gradients(self, x: Tensor, weight: Tensor, targets: Tensor, head: Head) -> Gradients:
        chunks = Chunks(weight, head)
        normalisers, chosen = x.new_empty(2, len(x), 1)
        d_x = torch.empty_like(x)
        d_weight = head.workspace.take("head gradient", chunks.weight.shape, weight.dtype, x.device).zero_()
        for rows in chunks.over(x):
            inputs = x[rows].to(chunks.weight.dtype)
            scale = head.weighted((targets[rows] != IGNORED) * head.scale, rows)
            raw = chunks.raw_logits(inputs)
            normalisers[rows], chosen[rows], factor = self.differentiate(chunks, raw, targets[rows], scale, head.z_loss)
            d_x[rows] = chunks.backward(raw, factor, inputs, d_weight)
        return Gradients(normalisers, chosen, head.vocab.summed(d_x), d_weight[: len(weight)])

    def differentiate(
        self, chunks: Chunks, raw: Tensor, targets: Tensor, scale: Tensor, z_loss: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Overwrite a chunk's logits `raw` with their gradient.

        Returns the log-normalisers, the targets' logits, and a factor that the gradient's rows still lack.
        """
        values = chunks.widened(raw)
        wanted, held = chunks.vocab.find(targets)
        chosen = values.gather(1, wanted).where(held, 0)
        peak = values.amax(1, True)
        slope = chunks.cap_slope(values)
        d_logits = torch.softmax(values, 1, out=values)
        own = peak - d_logits.amax(1, True).log()  # from the one probability that cannot underflow
        normaliser, chosen = _over_shards(chunks.vocab, own, chosen)
        if z_loss or chunks.vocab is not WHOLE:
            d_logits.mul_((own - normaliser).exp() * (1 + 2 * z_loss * normaliser))
        d_logits.scatter_(1, wanted, d_logits.gather(1, wanted) - held.float())
        if slope is not None:
            d_logits.mul_(slope)
        if raw.dtype == torch.float32:  # scaling the matmuls' small factors instead saves a pass
            return normaliser, chosen, scale
        raw.copy_(d_logits.mul_(scale))  # the fp16 loss scale is part of `scale`, and must come before the cast
        return normaliser, chosen, None


class Compiled(CrossEntropy):
    """Chunked cross-entropy in one compiled kernel for each chunk, which never writes the logits in fp32."""

    def differentiate(
        self, chunks: Chunks, raw: Tensor, targets: Tensor, scale: Tensor, z_loss: float
    ) -> tuple[Tensor, Tensor, None]:
        wanted, held = chunks.vocab.find(targets)
        chosen = capped_logits(raw.gather(1, wanted), chunks.cap).where(held, 0)
        settings = chunks.vocabulary, chunks.cap, z_loss, chunks.vocab
        normaliser, chosen = compiled(_differentiate)(raw, wanted.where(held, -1), chosen, scale, *settings)
        return normaliser, chosen, None


class Reference(CrossEntropy):
    """Cross-entropy by autograd, through all the logits at once. A divided vocabulary goes in chunks."""

    def loss(self, x: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        if head.vocab is not WHOLE:
            return super().loss(x, weight, targets, head)
        logits = head_logits(x, weight, head.precision, head.cap)
        each = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none")
        z_terms = head.z_loss * logits.logsumexp(1).square().where(targets != IGNORED, 0)
        return head.weighted((each + z_terms)[:, None]).sum() * head.scale, each.detach()


def _over_shards(vocab: VocabShard, normaliser: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    if vocab is WHOLE:
        return normaliser, chosen
    normalisers, chosen = vocab.all_gather(torch.cat([normaliser, chosen], 1)).chunk(2, 2)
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
    capped = capped_logits(raw, cap)
    values = capped.masked_fill(columns >= vocabulary, -math.inf)
    peak = values.amax(1, keepdim=True)  # spelt out like this, the compiler finds the peak and the sum in one pass
    normaliser, chosen = _over_shards(vocab, peak + (values - peak).exp().sum(1, keepdim=True).log(), chosen)
    d_logits = (values - normaliser).exp() * (1 + 2 * z_loss * normaliser) - (columns == wanted).float()
    raw.copy_(d_logits * (scale if cap is None else scale * (1 - (capped / cap).square())))
    return normaliser, chosen


class Loss(torch.autograd.Function):
    """The loss as an autograd function. Its forward pass forms the gradients, and its backward pass hands them over."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, head: Head, kernel: CrossEntropy
    ) -> tuple[Tensor, Tensor]:
        normalisers, chosen, *ctx.gradients = kernel.gradients(x, weight.detach(), targets, head)
        scored = targets != IGNORED
        each = (normalisers - chosen).where(scored, 0)
        total = head.weighted(each + head.z_loss * normalisers.square()).where(scored, 0).sum() * head.scale
        ctx.mark_non_differentiable(each)
        return total, each

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weight = ctx.gradients
        del ctx.gradients  # autograd copies a gradient that anyone else still holds
        return d_x.mul_(outer[0]), d_weight.mul_(outer[0]), None, None, None


REFERENCE, CHUNKED, COMPILED = Reference(), CrossEntropy(), Compiled()
