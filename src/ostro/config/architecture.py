"""The shape and mathematics of a model. A family is a choice of these values."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from ostro.config.choices import AttentionChoice, BlockChoice, Choice, MLPChoice, NormChoice, is_plugin
from ostro.config.fields import BelowOne, Count, Natural, Positive, Section
from ostro.errors import InputError

Activation = Literal["gelu", "gelu_tanh", "relu", "relu2", "liglu", "geglu", "geglu_tanh", "reglu", "swiglu"]


def is_gated(activation: str) -> bool:
    return "glu" in activation


class RopeScaling(Section):
    kind: Literal["linear", "llama3"]
    """`linear` slows every frequency; `llama3` slows only the low ones."""
    factor: Positive
    """How much the frequencies are slowed."""
    low_freq_factor: Positive = 1.0
    """llama3: waves longer than original_context / this are slowed fully."""
    high_freq_factor: Positive = 4.0
    """llama3: waves shorter than original_context / this are left alone."""
    original_context: Count = 8192
    """llama3: the context length before scaling."""


class Counts(Section):
    layer_parameters: list[Natural]
    """Each block's parameters."""
    layer_flops: list[Natural]
    """Each block's FLOPs on one sequence, forward and backward."""
    norm_parameters: Natural
    """The last norm's parameters."""


class Architecture(Section):
    """Defaults are GPT-2 small's. A size of 0 is derived from the others by `settle`."""

    vocab_size: Natural = 0
    """Rows of the embedding. 0 follows the tokenizer."""
    context: Natural = 0
    """The longest sequence that the model takes. 0 follows `data.seq_len`."""
    layers: Count = 12
    """Number of blocks."""
    width: Count = 768
    """Size of the residual stream."""
    heads: Count = 12
    """Query heads."""
    kv_heads: Natural = 0
    """Key and value heads, shared by groups of query heads. 0 is one for each."""
    head_size: Natural = 0
    """Size of a head. 0 is width / heads."""
    mlp_width: Natural = 0
    """Hidden units of an MLP. 0 is 4 x width, or two thirds of that if gated, for equal parameters."""
    activation: Activation = "gelu_tanh"
    """The MLP's activation. Names with `glu` are gated; `liglu` is also called bilinear."""
    positions: Literal["learned", "rope"] = "learned"
    """A learned table of positions, or rotary embeddings."""
    rope_base: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """Share of each head that is rotated."""
    rope_scaling: RopeScaling | None = None
    """Stretches the rotary frequencies for a longer context."""
    norm: NormChoice = "layer"
    """`layer` (LayerNorm), `rms` (RMSNorm), `rms_offset` (Gemma's, which multiplies by 1 + w), or a plug-in's."""
    norm_eps: Positive = 1e-5
    """Added to the variance in every norm."""
    post_norms: bool = False
    """Also normalise the output of attention and of the MLP."""
    qk_norm: bool = False
    """Normalise each head's queries and keys."""
    parallel_residual: bool = False
    """Attention and MLP read the same input, as in GPT-NeoX."""
    qkv_bias: bool = True
    """Biases on the query, key and value projections."""
    out_bias: bool = True
    """A bias on attention's output projection."""
    mlp_bias: bool = True
    """Biases in the MLP."""
    tie_embeddings: bool = True
    """The head uses the embedding's weight."""
    scale_embeddings: bool = False
    """Multiply embeddings by the square root of the width."""
    query_scalar: Natural = 0
    """Scores are divided by the square root of this. 0 is the head size."""
    scale_by_inverse_layer: bool = False
    """Also divide scores by the layer's number, counted from 1."""
    attention_cap: Positive | None = None
    """Soft cap on attention scores: cap x tanh(score / cap)."""
    logit_cap: Positive | None = None
    """Soft cap on the final logits."""
    window: Count | None = None
    """A local layer sees this many tokens, its own included."""
    window_layers: Literal["all", "alternate"] | list[Natural] = "all"
    """The local layers: all, 0, 2, 4 and so on, or a list."""
    dropout: BelowOne = 0.0
    """Dropout on the output of attention and of the MLP, and the default for the two below."""
    attention_dropout: BelowOne | None = None
    """Dropout on attention weights."""
    embedding_dropout: BelowOne | None = None
    """Dropout on embeddings."""
    init_std: Positive = 0.02
    """Deviation of initial weights. Projections into the residual stream get it over sqrt(2 x layers)."""
    mlp: MLPChoice | None = None
    """A plug-in's MLP in place of the built-in one: its name, or `{name: ..., option: ...}`."""
    attention: AttentionChoice | None = None
    """A plug-in's attention, likewise."""
    block: BlockChoice | None = None
    """A plug-in's whole block, likewise."""
    counts: Counts | None = None
    """Measured by Ostro on a model with plug-in parts, so that reports need not run their code."""

    @property
    def plugin_parts(self) -> dict[str, Choice]:
        parts = {kind: getattr(self, kind) for kind in ("block", "attention", "mlp", "norm")}
        return {kind: choice for kind, choice in parts.items() if is_plugin(kind, choice)}

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rope_fraction)

    def takes_flex_attention(self, compiled: bool, device: str) -> bool:
        """Its kernel has a backward pass on a GPU only, no dropout, and no room for tiny heads."""
        return compiled and device == "cuda" and self.head_size >= 16 and not self.dropout_of("attention")

    def takes_blocked_attention(self, length: int, device: str) -> bool:
        """In place of a whole matrix of flags or scores, which up to this length is small. It has no dropout."""
        return device == "cpu" and length > 512 and not self.dropout_of("attention")

    def has_plain_attention(self, length: int, masks_documents: bool) -> bool:
        """Whether every layer is only causal, which the fused kernel does without a mask."""
        windowed = any((self.window_of(layer) or length) < length for layer in range(self.layers))
        return not (windowed or masks_documents or self.attention_cap)

    def dropout_of(self, place: Literal["attention", "embedding"]) -> float:
        rate = self.attention_dropout if place == "attention" else self.embedding_dropout
        return self.dropout if rate is None else rate

    def window_of(self, layer: int) -> int | None:
        if isinstance(self.window_layers, list):
            return self.window if layer in self.window_layers else None
        return self.window if self.window_layers == "all" or layer % 2 == 0 else None


def settle(values: dict[str, Any]) -> Architecture:
    """Build an architecture, derive the sizes left at 0, and check that the parts fit."""
    try:
        given = Architecture(**values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"model.{first['loc'][0]} is {first['input']!r}: {first['msg']}.") from None
    if not given.head_size and given.width % given.heads:
        raise InputError(
            f"model.heads ({given.heads}) does not divide model.width ({given.width}). "
            "Change one of them, or set model.head_size."
        )
    head_size = given.head_size or given.width // given.heads
    multiple = 64 if given.width >= 1024 else 8
    gated_width = multiple * max(1, round(8 * given.width / 3 / multiple))
    derived = {
        "head_size": head_size,
        "kv_heads": given.kv_heads or given.heads,
        "query_scalar": given.query_scalar or head_size,
        "mlp_width": given.mlp_width or (gated_width if given.gated else 4 * given.width),
    }
    model = Architecture(**given.plain() | derived)
    _check(model)
    return model


def _check(model: Architecture) -> None:
    if model.heads % model.kv_heads:
        raise InputError(f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads}).")
    if model.positions == "rope" and (model.rotary_size % 2 or not model.rotary_size):
        raise InputError(
            f"Rotary embeddings turn pairs, but model.head_size x model.rope_fraction is "
            f"{model.rotary_size}. Make it even."
        )
    for key in ("rope_base", "rope_fraction", "rope_scaling"):
        if model.positions != "rope" and getattr(model, key) != Architecture.model_fields[key].default:
            raise InputError(f"model.{key} has no effect with learned positions. Set model.positions=rope.")
    if model.window is None and model.window_layers not in ("all", []):
        raise InputError("model.window_layers has no effect without model.window. Set that, or window_layers=all.")
    if isinstance(model.window_layers, list) and max(model.window_layers, default=0) >= model.layers:
        raise InputError(f"model.window_layers names a layer beyond the last, which is {model.layers - 1}.")


def override(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply changes to a preset. Sizes that belonged to the old width or head count are derived anew."""
    old, new = Architecture().plain() | base, Architecture().plain() | base | changes
    stale: dict[str, Any] = {}
    if new["width"] != old["width"] or is_gated(new["activation"]) != is_gated(old["activation"]):
        stale["mlp_width"] = 0
    if (new["width"], new["heads"]) != (old["width"], old["heads"]):
        stale["head_size"] = 0
    if "head_size" in stale or new["head_size"] != old["head_size"]:
        stale["query_scalar"] = 0
    if new["heads"] != old["heads"] and old["kv_heads"]:
        stale["kv_heads"] = new["heads"] // math.gcd(new["heads"], old["heads"] // old["kv_heads"])
    return base | stale | changes
