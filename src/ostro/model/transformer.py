"""The transformer. Shapes are written with B rows, T tokens, D width, H heads and V vocabulary.

The residual stream is fp32. A block computes in the precision of its weights, which whoever trains the
model may lower; the embedding, the last norm and the head keep fp32 weights.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.model.activations import Activation
from ostro.model.attention import Attend, Context, KVCache, contexts, positions_of, rotate
from ostro.model.embedding import Embedding
from ostro.model.loss import Objective, Workspace, chunked_loss, chunked_score, head_logits
from ostro.seeds import derive_seed


class Norm(nn.Module):
    """LayerNorm or RMSNorm, computed in fp32."""

    def __init__(self, config: Architecture, size: int) -> None:
        super().__init__()
        self.kind, self.eps = config.norm, config.norm_eps
        self.weight = nn.Parameter(torch.empty(size))
        self.bias = nn.Parameter(torch.empty(size)) if config.norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight.float() if self.kind == "rms_offset" else self.weight.float()
        if self.bias is None:
            y = F.rms_norm(x.float(), gain.shape, gain, self.eps)
        else:
            y = F.layer_norm(x.float(), gain.shape, gain, self.bias.float(), self.eps)
        return y.to(self.weight.dtype)


def _optional_norm(wanted: bool, config: Architecture, size: int) -> nn.Module:
    return Norm(config, size) if wanted else nn.Identity()


class Attention(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.head_size = size = config.head_size
        self.q = nn.Linear(config.width, config.heads * size, bias=config.qkv_bias)
        self.k = nn.Linear(config.width, config.kv_heads * size, bias=config.qkv_bias)
        self.v = nn.Linear(config.width, config.kv_heads * size, bias=config.qkv_bias)
        self.q_norm = _optional_norm(config.qk_norm, config, size)
        self.k_norm = _optional_norm(config.qk_norm, config, size)
        self.attend = Attend(config)
        self.out = nn.Linear(config.heads * size, config.width, bias=config.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_size)) for project in (self.q, self.k, self.v))
        q, k = self.q_norm(q), self.k_norm(k)  # [B, T, H, head]
        if context.rotation is not None:
            q, k = rotate(q, *context.rotation), rotate(k, *context.rotation)
        if context.damping is not None:
            q = (q.float() * context.damping).to(q.dtype)
        if context.cache is not None:
            k, v = context.cache.extend(k, v)
        return self.out(self.attend(q, k, v, context.mask).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.mlp_width, bias=config.mlp_bias) if config.gated else None
        self.up = nn.Linear(config.width, config.mlp_width, bias=config.mlp_bias)
        self.activation = Activation(config.activation)
        self.down = nn.Linear(config.mlp_width, config.width, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Blocks do not know their place in the stack, so that one compiled graph serves them all."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.parallel_residual = config.parallel_residual
        self.attention_norm = Norm(config, config.width)
        self.attention = Attention(config)
        self.attention_post_norm = _optional_norm(config.post_norms, config, config.width)
        self.mlp_norm = Norm(config, config.width)
        self.mlp = MLP(config)
        self.mlp_post_norm = _optional_norm(config.post_norms, config, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        mixed = x + self.dropout(self.attention_post_norm(self.attention(self.attention_norm(x), context)))
        source = x if self.parallel_residual else mixed
        return mixed + self.dropout(self.mlp_post_norm(self.mlp(self.mlp_norm(source))))


class Transformer(nn.Module):
    """Weights start uninitialised: see `ostro.model.weights`.

    `starts` [B, T], where it is taken, marks the first token of each document; attention then stays
    within documents and positions restart with each.
    """

    def __init__(self, config: Architecture, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.precision = config, precision
        self.flex_attention = False  # in training, whose shapes are fixed; whoever compiles the model may turn it on
        self.embedding = Embedding(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = Norm(config, config.width)
        tied = config.tie_embeddings
        self.head = None if tied else nn.Parameter(torch.empty(config.vocab_size, config.width))

    def _trunk(
        self,
        ids: Tensor,
        starts: Tensor | None,
        cache: list[KVCache] | None = None,
        seed: int | None = None,
        workspace: Workspace | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The last hidden states [B, T, D] and the head's weight [V, D]."""
        positions = positions_of(ids, starts, cache)
        _seed_dropout(ids.device, seed, "embedding")
        x, table = self.embedding(ids, positions, workspace or Workspace())
        flex_rows = len(ids) if self.flex_attention and self.training else 0
        for layer, context in enumerate(contexts(self.config, positions, starts, cache, flex_rows)):
            _seed_dropout(ids.device, seed, layer)
            x = self.blocks[layer](x, context)
        return self.norm(x), table if self.head is None else self.head

    def forward(
        self, ids: Tensor, starts: Tensor | None = None, cache: list[KVCache] | None = None, last_only: bool = False
    ) -> Tensor:
        """Logits [B, T, V], or [B, 1, V] for the last position only."""
        x, weight = self._trunk(ids, starts, cache)
        return head_logits(x[:, -1:] if last_only else x, weight, self.precision, self.config.logit_cap)

    def loss(
        self, ids: Tensor, targets: Tensor, starts: Tensor | None, objective: Objective, seed: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The scalar to call `backward` on, and each target's cross-entropy [B, T]."""
        x, weight = self._trunk(ids, starts, seed=seed, workspace=objective.workspace)
        return chunked_loss(x, weight, targets, self.precision, self.config.logit_cap, objective)

    def score(self, ids: Tensor, targets: Tensor, starts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each target's cross-entropy [B, T], and whether it was the likeliest token. Needs `no_grad`."""
        x, weight = self._trunk(ids, starts)
        return chunked_score(x, weight, targets, self.precision, self.config.logit_cap)

    @property
    def layers(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))


def _seed_dropout(device: torch.device, seed: int | None, place: int | str) -> None:
    """Fused attention and compiled code draw from the device's global generator, so that is seeded."""
    if seed is not None:
        on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        generator.manual_seed(derive_seed(seed, place))
