"""Context parallelism, as in DeepSpeed-Ulysses (Jacobs et al. 2023): each of C ranks has a span of every sequence.

Only attention looks across tokens. For it the ranks trade their T / C tokens of all heads for all tokens of H / C
heads, so every kernel and mask serves as it is, and the ranks have equal work. To the reducers each span is a
micro-batch of its own, so the weights are sharded over these ranks too.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.data import IGNORED
from ostro.model.attention import Attend, CachedMask, KVCache, SequenceShard
from ostro.model.auxiliary import Auxiliary, Emitted
from ostro.model.experts import Router
from ostro.model.loss import LossSettings
from ostro.model.transformer import Transformer
from ostro.ops.attention import AttentionMask
from ostro.parallel.layout import Exchange, Mesh
from ostro.parallel.stage import ModelStage
from ostro.seeds import derive_seed


class SplitSequence(SequenceShard):
    """This rank's span of the sequence, and the collectives that trade it with the other context ranks."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.ways = group.size()
        self.rank = group.rank()
        self.is_split = True

    def local_chunk(self, values: Tensor) -> Tensor:
        return values.chunk(self.ways, 1)[self.rank].contiguous() if self.is_split else values

    def averaged(self, counts: Tensor) -> Tensor:
        total = counts.clone()
        dist.all_reduce(total, group=self.group)  # of integers, which add in any order
        return total / self.ways

    def joined(self, values: Tensor) -> Tensor:
        """All-gather the sequence dimension, from [..., T / C] to [..., T]."""
        spans = [torch.empty_like(values) for _ in range(self.ways)]
        dist.all_gather(spans, values, self.group)
        return torch.cat(spans, -1)

    def by_head(self, x: Tensor) -> Tensor:
        """All-to-all from [B, T / C, H, head] to [B, T, H / C, head].

        KV heads are repeated until the ranks can share them.
        """
        copies = self.ways // math.gcd(self.ways, x.shape[2])
        x = x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3)
        outgoing = x.unflatten(2, (self.ways, -1)).movedim(2, 0)
        return Exchange.apply(outgoing, self.group, None, None).movedim(0, 1).flatten(1, 2)

    def by_token(self, x: Tensor) -> Tensor:
        """All-to-all back, from [B, T, H / C, head] to [B, T / C, H, head]."""
        outgoing = x.unflatten(1, (self.ways, -1)).movedim(1, 0)
        return Exchange.apply(outgoing, self.group, None, None).movedim(0, 2).flatten(2, 3)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Turn the split off within the block, so that every rank computes the full sequence."""
        self.is_split = False
        try:
            yield
        finally:
            self.is_split = True


class _SplitAttend(Attend):
    """Attention between two all-to-alls.

    It takes and gives this rank's tokens of all heads, so that hooks see what they do on every other module.
    """

    sequence: SplitSequence

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask | CachedMask) -> Tensor:
        if not self.sequence.is_split:
            return super().forward(q, k, v, mask)
        by_head = self.sequence.by_head
        return self.sequence.by_token(super().forward(by_head(q), by_head(k), by_head(v), mask))

    def largest_scores(self, q: Tensor, k: Tensor, mask: AttentionMask) -> Tensor:
        by_head = self.sequence.by_head
        return self.sequence.by_token(super().largest_scores(by_head(q), by_head(k), mask))


class _SplitAuxiliary(Auxiliary):
    """A micro-batch's auxiliary loss is the mean of its spans'."""

    def __init__(self, ways: int) -> None:
        super().__init__()
        self._ways = ways

    def attach(
        self, x: Tensor, emitted: list[Emitted], plugin: nn.Module | None, layer: int = 0, others: Sequence[Tensor] = ()
    ) -> Tensor:
        shares = [each._replace(value=each.value / self._ways) if each.is_loss else each for each in emitted]
        return super().attach(x, shares, plugin, layer, others)


class ContextStage(ModelStage):
    """A context-parallel model stage. It takes full sequences and gives full results, as any other model does."""

    sequence: SplitSequence

    def __init__(self, model: Transformer, mesh: Mesh, layers: range) -> None:
        super().__init__(model, mesh, layers)
        self.sequence = SplitSequence(mesh.context)
        self.auxiliary = _SplitAuxiliary(self.sequence.ways)
        for module in self.modules():
            if type(module) is Attend:
                module.__class__ = _SplitAttend  # in place, since a plug-in may also hold it in a list or a closure
            if isinstance(module, _SplitAttend | Router):
                module.sequence = self.sequence

    def loss(
        self,
        ids: Tensor,
        targets: Tensor,
        starts: Tensor | None,
        settings: LossSettings,
        seed: int | None = None,
        fields: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return this span's scalar to differentiate, and the full sequences' token losses on the first context rank.

        One rank reports them all, so that they are added in one order on any number of ranks.
        """
        if seed is not None:  # or every span would have the same dropout masks
            seed = derive_seed(seed, "stretch", self.sequence.rank)
        total, each = super().loss(ids, self.sequence.local_chunk(targets), starts, settings, seed)
        each = self.sequence.joined(each)
        return total, each if self.sequence.rank == 0 else torch.zeros_like(each)

    def score(self, ids: Tensor, targets: Tensor, starts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Score sequences of any length, by padding them on the right, where causal attention never looks."""
        length = ids.shape[1]
        padding = (0, -ids.shape[1] % self.sequence.ways)
        targets = self.sequence.local_chunk(F.pad(targets, padding, value=IGNORED))
        own = super().score(F.pad(ids, padding), targets, None if starts is None else F.pad(starts, padding))
        losses, likeliest = self.sequence.joined(torch.stack(own))[..., :length]
        return losses, likeliest.bool()

    def forward(
        self, ids: Tensor, starts: Tensor | None = None, cache: list[KVCache] | None = None, last_only: bool = False
    ) -> Tensor:
        """Compute logits with the sequence unsplit on every rank, since generation adds a token at a time."""
        with self.sequence.whole():
            return super().forward(ids, starts, cache, last_only)
