"""The transformer. Shapes are written with B rows, T tokens, D width, H heads and V vocabulary.

The residual stream is fp32. A block computes in the precision of its weights, which whoever trains the
model may lower; the embedding, the last norm and the head keep fp32 weights. Blocks with a plug-in's parts
keep fp32 weights too, and run under autocast, as plain PyTorch code expects.
"""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.model.activations import Activation
from ostro.model.attention import Attend, Context, KVCache, contexts, positions_of, rotate
from ostro.model.auxiliary import Auxiliary, collecting
from ostro.model.embedding import Embedding
from ostro.model.loss import Objective, Workspace, chunked_loss, chunked_score, head_logits
from ostro.model.parameters import declare, linear
from ostro.model.plugin_modules import at_layer, plugin_module
from ostro.seeds import derive_seed


class Norm(nn.Module):
    """LayerNorm or RMSNorm, computed in fp32."""

    def __init__(self, config: Architecture, size: int) -> None:
        super().__init__()
        self.kind, self.eps = config.norm, config.norm_eps
        self.weight = nn.Parameter(torch.empty(size))
        declare(self, "weight", value=0.0 if config.norm == "rms_offset" else 1.0)
        self.bias = nn.Parameter(torch.empty(size)) if config.norm == "layer" else None
        if self.bias is not None:
            declare(self, "bias", value=0.0)

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight.float() if self.kind == "rms_offset" else self.weight.float()
        if self.bias is None:
            y = F.rms_norm(x.float(), gain.shape, gain, self.eps)
        else:
            y = F.layer_norm(x.float(), gain.shape, gain, self.bias.float(), self.eps)
        return y.to(self.weight.dtype)


def make_norm(config: Architecture, size: int) -> nn.Module:
    """The recipe's norm, whether built in or a plug-in's."""
    return plugin_module("norm", config, size) if "norm" in config.plugin_parts else Norm(config, size)


def _optional_norm(wanted: bool, config: Architecture, size: int) -> nn.Module:
    return make_norm(config, size) if wanted else nn.Identity()


def _reading(config: Architecture, outputs: int, bias: bool) -> nn.Linear:
    """A projection out of the residual stream."""
    return linear(config.width, outputs, bias=bias, std=config.init_std, split="outputs")


def _writing(config: Architecture, inputs: int, bias: bool) -> nn.Linear:
    """A projection into the residual stream, which starts smaller the more of them there are."""
    return linear(inputs, config.width, bias=bias, std=config.init_std / math.sqrt(2 * config.layers), split="inputs")


class Attention(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.head_size = size = config.head_size
        self.q = _reading(config, config.heads * size, config.qkv_bias)
        self.k = _reading(config, config.kv_heads * size, config.qkv_bias)
        self.v = _reading(config, config.kv_heads * size, config.qkv_bias)
        self.q_norm = _optional_norm(config.qk_norm, config, size)
        self.k_norm = _optional_norm(config.qk_norm, config, size)
        self.attend = Attend(config)
        self.out = _writing(config, config.heads * size, config.out_bias)
        for norm in (self.q_norm, self.k_norm):
            for name, _ in norm.named_parameters():
                declare(norm, name, split="shared")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.out(self.heads(x, context).flatten(2))

    def heads(self, x: Tensor, context: Context) -> Tensor:
        """What each head has gathered [B, T, H, head]."""
        q, k, v = (project(x).unflatten(-1, (-1, self.head_size)) for project in (self.q, self.k, self.v))
        q, k = self.q_norm(q), self.k_norm(k)  # [B, T, H, head]
        if context.rotation is not None:
            q, k = rotate(q, *context.rotation), rotate(k, *context.rotation)
        if context.damping is not None:
            q = (q.float() * context.damping).to(q.dtype)
        if context.cache is not None:
            k, v = context.cache.extend(k, v)
        return self.attend(q, k, v, context.mask)


class MLP(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.gate = _reading(config, config.mlp_width, config.mlp_bias) if config.gated else None
        self.up = _reading(config, config.mlp_width, config.mlp_bias)
        self.activation = Activation(config.activation)
        self.down = _writing(config, config.mlp_width, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Blocks do not know their place in the stack, so that one compiled graph serves them all."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.parallel_residual = config.parallel_residual
        self.attention_norm = make_norm(config, config.width)
        self.attention = plugin_module("attention", config) if config.attention else Attention(config)
        self.attention_post_norm = _optional_norm(config.post_norms, config, config.width)
        self.mlp_norm = make_norm(config, config.width)
        self.mlp = plugin_module("mlp", config) if config.mlp else MLP(config)
        self.mlp_post_norm = _optional_norm(config.post_norms, config, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        mixed = x + self.dropout(self.attention_post_norm(self.attention(self.attention_norm(x), context)))
        source = x if self.parallel_residual else mixed
        return mixed + self.dropout(self.mlp_post_norm(self.mlp(self.mlp_norm(source))))


def make_block(config: Architecture, layer: int) -> nn.Module:
    with at_layer(layer):
        return plugin_module("block", config) if config.block else Block(config)


class Transformer(nn.Module):
    """Built on the meta device, and then given its weights: see `ostro.model.weights`.

    `starts` [B, T], where it is taken, marks the first token of each document; attention then stays
    within documents and positions restart with each.
    """

    def __init__(self, config: Architecture, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.precision = config, precision
        self.flex_attention = False  # in training, whose shapes are fixed; whoever compiles the model may turn it on
        self.embedding = Embedding(config)
        self.blocks = nn.ModuleList(make_block(config, layer) for layer in range(config.layers))
        with at_layer(config.layers):
            self.norm = make_norm(config, config.width)
        tied = config.tie_embeddings
        self.head = None if tied else nn.Parameter(torch.empty(config.vocab_size, config.width))
        if not tied:
            declare(self, "head", std=config.init_std, role="table", split="outputs")
        self.auxiliary, self.logs_values = Auxiliary(), bool(config.plugin_parts)
        self.block_precision = torch.float32 if config.plugin_parts else precision  # of their weights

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
        autocast = self.block_precision != self.precision
        with torch.autocast(ids.device.type, self.precision, cache_enabled=False) if autocast else nullcontext():
            for layer, context in enumerate(contexts(self.config, positions, starts, cache, flex_rows)):
                _seed_dropout(ids.device, seed, layer)
                x = self.blocks[layer](x, context)
        x = self.auxiliary.attach(*collecting(self.norm, x), self.norm if self.config.plugin_parts else None)
        return x, table if self.head is None else self.head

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
    def layers(self) -> list[nn.Module]:
        """The blocks that this rank has."""
        return list(self.blocks)


def working_modules(model: Transformer) -> dict[str, nn.Module]:
    """The modules that compute something, by name."""
    idle = (nn.Identity, nn.Dropout, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, Transformer)
    return {name: module for name, module in model.named_modules() if not isinstance(module, idle)}


def _seed_dropout(device: torch.device, seed: int | None, place: int | str) -> None:
    """Fused attention and compiled code draw from the device's global generator, so that is seeded."""
    if seed is not None:
        on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        generator.manual_seed(derive_seed(seed, place))
