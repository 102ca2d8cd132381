"""The decoder-only transformer: embedding, blocks and head.

Shapes are written with B rows, T tokens, D width, H heads and V vocabulary.

The residual stream is fp32. A block computes in the precision of its weights, which whoever trains the model may lower;
the embedding, the last norm and the head keep fp32 weights. Blocks with a plug-in's parts keep fp32 weights too, and
run under autocast, as plain PyTorch code expects.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.model.attention import (
    WHOLE_SEQUENCE,
    Attend,
    Context,
    KVCache,
    SequenceShard,
    contexts,
    positions_of,
    rotate,
)
from ostro.model.auxiliary import Auxiliary, collecting, set_current_step
from ostro.model.experts import MixtureOfExperts
from ostro.model.loss import LossSettings
from ostro.model.objective import Batch, ModelView, Objective
from ostro.model.parameters import declare, linear
from ostro.model.plugin_modules import LAYER, at_layer, plugin_module
from ostro.ops.activations import Activation
from ostro.ops.cross_entropy import Head, Workspace, head_logits
from ostro.ops.kernels import Computing, project_all
from ostro.seeds import derive_seed


class Transformer(Computing):
    """The language model. It is built on the meta device, and then given its weights: see `ostro.model.weights`.

    `starts` [B, T], where it is taken, marks the first token of each document; attention then stays
    within documents and positions restart with each.
    """

    sequence: SequenceShard = WHOLE_SEQUENCE
    objective: Objective | None  # in training, unless it is the next token's

    def __init__(self, config: Architecture, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        self.precision = precision
        self.embedding = Embedding(config)
        self.stem = plugin_module("embedding", config) if config.embedding else None
        self.blocks = nn.ModuleList(make_block(config, layer) for layer in range(config.layers))
        with at_layer(config.layers):
            self.readout = plugin_module("head", config) if config.head else None
            self.norm = make_norm(config, config.width)
        tied = config.tie_embeddings
        self.head = None if tied else nn.Parameter(torch.empty(config.vocab_size, config.width))
        if not tied:
            declare(self, "head", std=config.init_std, role="table", split="outputs")
        self.logit_divisor = config.logit_divisor * config.width_ratio
        self.objective = None
        self.auxiliary = Auxiliary()
        self.logs_values = bool(config.plugin_parts or config.experts)
        self.step: int | None = None  # for a plug-in's code to read
        self.block_precision = torch.float32 if config.plugin_parts else precision  # of their weights

    def trunk(
        self,
        ids: Tensor,
        starts: Tensor | None,
        cache: list[KVCache] | None = None,
        seed: int | None = None,
        workspace: Workspace | None = None,
        carried: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the last hidden states [B, T, D] of this rank's tokens, and the head's weight [V, D].

        `carried` is given the last layer's carry.
        """
        if self.step is not None:
            set_current_step(self.step)
        positions = positions_of(ids, starts, cache)
        _seed_dropout(ids.device, seed, "embedding")
        x, table = self.embedding(
            self.sequence.local_chunk(ids), self.sequence.local_chunk(positions), workspace or Workspace()
        )
        autocast = self.block_precision != self.precision
        with torch.autocast(ids.device.type, self.precision, cache_enabled=False) if autocast else nullcontext():
            places = contexts(self.config, positions, starts, cache, self.kernels, ids, self.sequence)
            x, carry = self._before_blocks(x, places[0]), places[0].carry
            for layer, context in enumerate(places):
                _seed_dropout(ids.device, seed, layer)
                output = self.blocks[layer](x, context._replace(carry=carry))
                x, carry = (
                    output if isinstance(output, tuple) else (output, carry)
                )  # a layout's block returns its carry
        if self.readout:
            _seed_dropout(ids.device, seed, "head")
        x = self._after_blocks(x, places[-1]._replace(carry=carry))
        if carried is not None:
            carried |= carry
        for each in cache or ():
            each.advance(ids.shape[1])
        return x, table if self.head is None else self.head

    def _before_blocks(self, x: Tensor, context: Context) -> Tensor:
        return self._through(self.stem, x, context)

    def _after_blocks(self, x: Tensor, context: Context) -> Tensor:
        x = self._through(self.readout, x, context)
        x = self.auxiliary.attach(*collecting(self.norm, x), self.norm if self.config.plugin_parts else None)
        return (
            x if self.logit_divisor == 1 else x / self.logit_divisor
        )  # before the head, where there are fewer numbers

    def _through(self, plugin: nn.Module | None, x: Tensor, context: Context) -> Tensor:
        return x if plugin is None else self.auxiliary.attach(*collecting(plugin, x, context), plugin).float()

    def forward(
        self, ids: Tensor, starts: Tensor | None = None, cache: list[KVCache] | None = None, last_only: bool = False
    ) -> Tensor:
        """Return the logits [B, T, V], or [B, 1, V] for the last position only."""
        x, weight = self.trunk(ids, starts, cache)
        if cache:
            weight = cache[0].head = weight.to(self.precision) if cache[0].head is None else cache[0].head
        return head_logits(x[:, -1:] if last_only else x, weight, self.precision, self.config.logit_cap)

    def loss(
        self,
        ids: Tensor,
        targets: Tensor,
        starts: Tensor | None,
        settings: LossSettings,
        seed: int | None = None,
        fields: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run the objective. Return the scalar to call `backward` on, and each target's cross-entropy [B, T]."""

        def trunk(batch: Batch, carry: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            return self.trunk(batch.inputs, batch.starts, None, seed, settings.workspace, carry)

        if self.objective:
            _seed_dropout(ids.device, seed, "objective")
        view = ModelView(self.config, trunk, self.kernels, self.head_settings, settings)
        return view.run(self.objective, Batch(ids, targets, starts, fields or {}))

    def select_rows(self, cache: list[KVCache], rows: Tensor) -> None:
        for each in cache:
            each.select(rows)

    def score(self, ids: Tensor, targets: Tensor, starts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each target's cross-entropy [B, T], and whether it was the likeliest token. Needs `no_grad`."""
        x, weight = self.trunk(ids, starts)
        return self.kernels.any_shape.cross_entropy.score(x, weight, targets, self.head_settings)

    @property
    def head_settings(self) -> Head:
        return Head(self.precision, self.config.logit_cap)

    @property
    def balancing_biases(self) -> dict[int, str]:
        """The buffers that steer each layer's choice of experts, if they follow the load."""
        layers = self.config.expert_layers if self.config.balance == "bias" else ()
        return {layer: f"blocks.{layer}.mlp.router.bias" for layer in layers}

    @property
    def layers(self) -> list[nn.Module]:
        """The blocks that this rank has."""
        return list(self.blocks)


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
        """Return the embeddings [B, T, D], and the table for a tied head to use."""
        x, table = self.look_up(ids, workspace)
        if self.scale is not None:
            x = x * self.scale
        if self.positions is not None:
            x = x + F.embedding(positions, self.positions)
        return self.dropout(x), table

    def look_up(self, ids: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
        return look_up(self.tokens, ids, workspace)


def look_up(table: Tensor, ids: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
    """Return the table's rows for `ids`, and the table again.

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
    """Build the recipe's norm, whether built in or a plug-in's."""
    return plugin_module("norm", config, size) if "norm" in config.plugin_parts else Norm(config, size)


def _optional_norm(wanted: bool, config: Architecture, size: int) -> nn.Module:
    return make_norm(config, size) if wanted else nn.Identity()


def _input_projection(config: Architecture, outputs: int, bias: bool) -> nn.Linear:
    """Build a projection that reads the residual stream. Tensor parallelism divides it by its outputs."""
    return linear(config.width, outputs, bias=bias, std=config.matrix_std, split="outputs")


def _output_projection(config: Architecture, inputs: int, bias: bool) -> nn.Linear:
    """Build a projection that writes to the residual stream. Tensor parallelism divides it by its inputs."""
    return linear(inputs, config.width, bias=bias, std=config.residual_std, split="inputs")


class Attention(nn.Module):
    """Multi-head attention, or with fewer `kv_heads` grouped-query attention (GQA)."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.head_size = size = config.head_size
        self.q = _input_projection(config, config.heads * size, config.qkv_bias)
        self.k = _input_projection(config, config.kv_heads * size, config.qkv_bias)
        self.v = _input_projection(config, config.kv_heads * size, config.qkv_bias)
        self.norms_span_heads = config.qk_norm == "all_heads"
        q_size, k_size = (heads * size if self.norms_span_heads else size for heads in (config.heads, config.kv_heads))
        self.q_norm = _optional_norm(bool(config.qk_norm), config, q_size)
        self.k_norm = _optional_norm(bool(config.qk_norm), config, k_size)
        self.attend = Attend(config)
        self.out = _output_projection(config, config.heads * size, config.out_bias)
        for norm in (self.q_norm, self.k_norm):
            for name, _ in norm.named_parameters():
                declare(norm, name, split="shared")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.out(self.heads(x, context).flatten(2))

    def qkv(self, x: Tensor, context: Context) -> Sequence[Tensor]:
        """Project to queries, keys and values [B, T, heads, head]. The QK-norm, RoPE and the cache come after this."""
        return [each.unflatten(-1, (-1, self.head_size)) for each in project_all(x, (self.q, self.k, self.v))]

    def heads(self, x: Tensor, context: Context) -> Tensor:
        """Return each head's output [B, T, H, head], before the output projection."""
        q, k, v = self.qkv(x, context)
        if self.norms_span_heads:
            q, k = self.q_norm(q.flatten(2)).view_as(q), self.k_norm(k.flatten(2)).view_as(k)
        else:
            q, k = self.q_norm(q), self.k_norm(k)  # [B, T, H, head]
        if context.rotation is not None:
            q, k = rotate(q, *context.rotation), rotate(k, *context.rotation)
        if context.query_scale is not None:
            q = (q.float() * context.query_scale).to(q.dtype)
        return self.attend(q, k, v, context.mask)


class MLP(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.gate = _input_projection(config, config.mlp_width, config.mlp_bias) if config.gated else None
        self.up = _input_projection(config, config.mlp_width, config.mlp_bias)
        self.activation = Activation(config.activation)
        self.down = _output_projection(config, config.mlp_width, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        gate, up = project_all(x, (self.gate, self.up))
        return self.down(self.activation(gate) * up)


def make_attention(config: Architecture) -> nn.Module:
    """Build the recipe's attention, whether built in or a plug-in's."""
    return plugin_module("attention", config) if config.attention else Attention(config)


def make_mlp(config: Architecture) -> nn.Module:
    if LAYER.get() in config.expert_layers:
        width = config.shared_expert_width
        return MixtureOfExperts(config, MLP(config.model_copy(update={"mlp_width": width})) if width else None)
    return plugin_module("mlp", config) if config.mlp else MLP(config)


class Block(nn.Module):
    """One transformer layer. It does not know its place in the stack, so that one compiled graph serves all blocks."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.parallel_residual = config.parallel_residual
        self.pre_norms = config.pre_norms
        self.multiplier = config.residual_multiplier
        self.attention_norm = _optional_norm(config.pre_norms, config, config.width)
        self.attention = make_attention(config)
        self.attention_post_norm = _optional_norm(config.post_norms, config, config.width)
        self.mlp_norm = _optional_norm(config.pre_norms, config, config.width)
        self.mlp = make_mlp(config)
        self.mlp_post_norm = _optional_norm(config.post_norms, config, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        attended = self.attention(self._read(self.attention_norm, x), context)
        mixed = self._add(x, self.attention_post_norm(attended))
        source = x if self.parallel_residual else mixed
        return self._add(mixed, self.mlp_post_norm(self.mlp(self._read(self.mlp_norm, source))))

    def _read(self, norm: nn.Module, x: Tensor) -> Tensor:
        """Read the fp32 residual stream in the block's precision, by the pre-norm or else by a cast."""
        return norm(x) if self.pre_norms else x.to(next(self.parameters()).dtype)

    def _add(self, x: Tensor, branch: Tensor) -> Tensor:
        branch = self.dropout(branch)
        return x + branch if self.multiplier == 1 else x + branch.float() * self.multiplier


def make_block(config: Architecture, layer: int) -> nn.Module:
    with at_layer(layer):
        return plugin_module("block", config) if config.block else Block(config)


def working_modules(model: Transformer) -> dict[str, nn.Module]:
    """Return the modules that compute something, by name."""
    passive = (nn.Identity, nn.Dropout, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, Transformer)
    return {
        name: module
        for name, module in model.named_modules()
        if not isinstance(module, passive) and name.split(".")[0] != "objective"
    }


def without_dropout(model: nn.Module) -> None:
    """Turn off the dropout of Ostro's, torch's and transformers' modules."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = name.endswith("dropout") or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(value, float):
                vars(module)[name] = 0.0


def _seed_dropout(device: torch.device, seed: int | None, place: int | str) -> None:
    """Seed the device's global generator, from which fused attention and compiled code draw their dropout."""
    if seed is not None:
        generator_of(device).manual_seed(derive_seed(seed, place))


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
