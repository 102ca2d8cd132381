"""One rank's part of a model: a stage's layers, and a tensor rank's slices of them.

What lies on other stages is replaced by modules that pass their input on, so the model's own code runs as it
is, and every name and dropout seed stays what it is in one process.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ostro.model.attention import Context, KVCache
from ostro.model.carry import packed, packed_width, unpacked
from ostro.model.loss import LossSettings
from ostro.model.transformer import Transformer
from ostro.ops.cross_entropy import WHOLE, Head, head_logits
from ostro.parallel.layout import Mesh
from ostro.parallel.splits import slice_parameters
from ostro.parallel.tensor import SplitEmbedding, SplitVocabulary, split_across_heads_and_experts, split_modules


class SkippedBlock(nn.Identity):
    """Stands in for a block on another pipeline stage."""

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        return x


class StageInput(nn.Identity):
    """Stands in for the embedding: gives what the stage before has sent, and on the last stage a tied table."""

    def __init__(self, tokens: nn.Parameter | None) -> None:
        super().__init__()
        self.tokens = tokens
        self.waiting = list[Tensor]()

    def forward(self, *_: object) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        return self.waiting.pop(), self.tokens


class ModelStage(Transformer):
    """One rank's pipeline stage and tensor slice of a model. Logits and scores come out in full on every rank."""

    def __init__(self, model: Transformer, mesh: Mesh, layers: range) -> None:
        """Take over the model's modules."""
        nn.Module.__init__(self)
        vars(self).update(vars(model))
        self.mesh = mesh
        self.vocab = WHOLE
        self.split_outputs: set[str] = set()
        if mesh.tensor.size() > 1:
            self.embedding = SplitEmbedding(self.config)
            self.vocab = self.embedding.vocab = SplitVocabulary(self.config.vocab_size, mesh.tensor)
            slice_parameters(self, mesh.tensor.size(), mesh.tensor.get_local_rank())
            self.split_outputs = split_modules(self, mesh.tensor)
            split_across_heads_and_experts(self, mesh.tensor)
        for layer in set(range(self.config.layers)) - set(layers):
            self.blocks[layer] = SkippedBlock()
        if not mesh.is_first:
            self.stem = None
            tied = mesh.is_last and self.config.tie_embeddings
            self.add_module("embedding", StageInput(self.embedding.tokens if tied else None))
        if not mesh.is_last:
            self.add_module("norm", nn.Identity())
            self.head = self.readout = self.objective = None
        self._arriving = self.config.stream_at(layers.start)
        self.widths = packed_width(self._arriving), packed_width(self.config.stream_at(layers.stop))  # in and out

    def _before_blocks(self, x: Tensor, context: Context) -> Tensor:
        if self.mesh.is_first:
            return super()._before_blocks(x, context)
        x, carry = unpacked(x, self._arriving)
        context.carry.update(carry)
        return x

    def _after_blocks(self, x: Tensor, context: Context) -> Tensor:
        return super()._after_blocks(x, context) if self.mesh.is_last else packed(x, context.carry)

    @property
    def head_settings(self) -> Head:
        return Head(self.precision, self.config.logit_cap, self.vocab)

    @property
    def layers(self) -> list[nn.Module]:
        return [block for block in self.blocks if not isinstance(block, SkippedBlock)]

    def receive(self, x: Tensor) -> None:
        """Give the next pass its input, unless this is the first stage."""
        if isinstance(self.embedding, StageInput):
            self.embedding.waiting.append(x)

    def loss(
        self,
        ids: Tensor,
        targets: Tensor,
        starts: Tensor | None,
        settings: LossSettings,
        seed: int | None = None,
        fields: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scalar to differentiate, or before the last stage the hidden states, and each token's loss.

        Only one rank's losses are not zero.
        """
        if not self.mesh.is_last:
            x = self.trunk(ids, starts, seed=seed, workspace=settings.workspace)[0]
            return x, x.new_zeros(targets.shape)
        total, each = super().loss(ids, targets, starts, settings, seed, fields)
        return total, torch.zeros_like(each) if self.mesh.tensor.get_local_rank() else each

    def score(self, ids: Tensor, targets: Tensor, starts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        def finish(x: Tensor, weight: Tensor) -> Tensor:
            return torch.stack(self.kernels.any_shape.cross_entropy.score(x, weight, targets, self.head_settings))

        losses, likeliest = self._relay(ids, starts, None, finish, (2, *targets.shape))
        return losses, likeliest.bool()

    def forward(
        self, ids: Tensor, starts: Tensor | None = None, cache: list[KVCache] | None = None, last_only: bool = False
    ) -> Tensor:
        length = 1 if last_only else ids.shape[1]

        def finish(x: Tensor, weight: Tensor) -> Tensor:
            logits = head_logits(x[:, -length:], weight, self.precision, self.config.logit_cap)
            return self.vocab.joined(logits) if isinstance(self.vocab, SplitVocabulary) else logits

        return self._relay(ids, starts, cache, finish, (len(ids), length, self.config.vocab_size))

    def _relay(
        self,
        ids: Tensor,
        starts: Tensor | None,
        cache: list[KVCache] | None,
        finish: Callable[[Tensor, Tensor], Tensor],
        shape: tuple[int, ...],
    ) -> Tensor:
        """Run a pass with no gradients, of any shape, through one stage after another."""
        mesh = self.mesh
        group = self.mesh.pipeline.get_group()
        if not mesh.is_first:
            arriving = torch.empty(*self.sequence.local_chunk(ids).shape, self.widths[0], device=ids.device)
            dist.recv(arriving, group=group, group_src=mesh.stage - 1)
            self.receive(arriving)
        x, weight = self.trunk(ids, starts, cache)
        if not mesh.is_last:
            dist.send(x, group=group, group_dst=mesh.stage + 1)
        result = finish(x, weight) if mesh.is_last else x.new_empty(shape)
        if group.size() > 1:
            dist.broadcast(result, group=group, group_src=group.size() - 1)
        return result
