"""The shape and mathematics of a model, and what is measured of one before its first step."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, ValidationError

from ostro.config.fields import (
    Amount,
    BelowOne,
    Choice,
    Count,
    Natural,
    Positive,
    Section,
    Shorthand,
    Trait,
    UnusedKey,
    is_plugin,
    named,
    shorthand,
)
from ostro.errors import InputError

Activation = Literal["gelu", "gelu_tanh", "relu", "relu2", "liglu", "geglu", "geglu_tanh", "reglu", "swiglu"]
MODEL_KINDS = ("block", "attention", "mlp", "norm", "embedding", "head")  # of plug-in
# The keys that describe a mixture of experts: those that shape its weights, and those of its routing.
EXPERT_SHAPES = ("experts", "expert_width", "dense_layers", "shared_expert_width", "shared_expert_gate")
ROUTING = (
    "experts_per_token", "router", "router_renormalise", "router_z_loss", "balance", "balance_weight", "balance_rate",
)  # fmt: skip
# These mark a resolved recipe. It has them all, and one that is written by hand does not.
RESOLVED_KEYS = {
    "vocab_size", "context", "layers", "width", "heads", "kv_heads", "head_size", "mlp_width", "query_scalar",
    "rope_fraction", "parallel_residual", "scale_by_inverse_layer", "window_layers", "init_std",
}  # fmt: skip


def is_gated(activation: str) -> bool:
    return "glu" in activation


class RopeScaling(Section):
    kind: Literal["linear", "llama3", "yarn"]
    """`linear` slows every frequency; `llama3` and `yarn` slow only the low ones."""
    factor: Amount = 0.0
    """How much the frequencies are slowed. yarn, from other weights: 0 is `data.seq_len` / `original_context`."""
    low_freq_factor: Positive = 1.0
    """llama3: waves longer than original_context / this are slowed fully."""
    high_freq_factor: Positive = 4.0
    """llama3: waves shorter than original_context / this are left alone."""
    original_context: Count = 8192
    """llama3 and yarn: the context length before scaling. yarn, from other weights: by default theirs."""
    beta_fast: Positive = 32.0
    """yarn: waves that turn more often than this in the original context are left alone."""
    beta_slow: Positive = 1.0
    """yarn: waves that turn less often than this are slowed fully."""
    truncate: bool = True
    """yarn: round those two bounds outward to whole dimensions."""
    attention_factor: Positive | None = None
    """yarn: multiplies the cosines and sines. By default 1 + 0.1 x ln(factor)."""


ScalingOrKind = Annotated[RopeScaling, *shorthand("kind", str | RopeScaling)]


def yarn_gain(factor: float, slope: float = 1.0) -> float:
    return 1.0 if factor <= 1 else 0.1 * slope * math.log(factor) + 1.0


class Rope(NamedTuple):
    base: float
    scaling: RopeScaling | None


class MostLayers(Section):
    all_but_every: Count
    """With 4, all layers but 3, 7, 11 and so on."""


def _among(layer: int, layers: str | list[int] | MostLayers) -> bool:
    if isinstance(layers, MostLayers):
        return (layer + 1) % layers.all_but_every != 0
    if isinstance(layers, list):
        return layer in layers
    return layers == "all" or layer % 2 == 0


class Findings(Section):
    """The defaults are right for any model."""

    chunked_loss: bool = False
    """Ostro's chunked loss gives the model's own, so the logits never exist at once."""
    logit_scale: Positive = 1.0
    """What the model multiplies its head's output by."""
    logit_cap: Positive | None = None
    """The soft cap that it then applies."""
    auxiliary_loss: bool = False
    """Its loss has terms beside the cross-entropy."""
    masks_documents: bool = False
    """It keeps apart documents whose positions restart."""
    cache: str | None = None
    """The argument that takes its cache, if generation gives the same with one."""
    moves_bias: bool = False
    """Its routers' correction biases follow the load, as they do for fresh weights."""
    unused: list[str] = []
    """Parameters that its loss does not depend on. They do not decay."""


class TransformersCounts(Section):
    class_name: str
    """transformers' class."""
    table_parameters: Natural
    """Those of the embeddings and the head."""
    idle_parameters: Natural
    """Those of the experts that a token does not pass through."""
    outer_flops: Natural
    """The FLOPs outside the blocks on one sequence, forward and backward."""
    idle_keys: list[str] = []
    """Those of its config that have no effect."""
    findings: Findings | None = None
    """What a trial on the host has shown, once there has been one."""


class Counts(Section):
    layer_parameters: list[Natural]
    """Each block's parameters."""
    layer_flops: list[Natural]
    """Each block's FLOPs on one sequence, forward and backward."""
    norm_parameters: Natural
    """The parameters of the last norm, and of a plug-in's embedding and head."""
    streams: list[dict[str, list[Natural]]] | None = None
    """The shapes of the residual stream and the carry before each block and after the last, unless they are plain."""
    stock: TransformersCounts | None = None
    """What else is measured of a transformers model."""


class Architecture(Section):
    """Defaults are GPT-2 small's. A size of 0 is derived from the others by `settle`."""

    vocab_size: Natural = 0
    """Rows of the embedding. 0 follows the tokenizer."""
    context: Natural = 0
    """Context length: the longest sequence that the model takes. 0 follows `data.seq_len`."""
    layers: Annotated[Count, Trait.EVERYDAY] = 12
    """Depth: the number of transformer blocks."""
    width: Annotated[Count, Trait.EVERYDAY] = 768
    """Hidden size (d_model): the size of the residual stream."""
    heads: Annotated[Count, Trait.EVERYDAY] = 12
    """Attention heads, counted by their queries."""
    kv_heads: Natural = 0
    """Key and value heads. Fewer than `heads` is grouped-query attention (GQA), and 1 is MQA. 0 is `heads`."""
    head_size: Natural = 0
    """Head dimension. 0 is width / heads."""
    mlp_width: Natural = 0
    """Intermediate size of an MLP (FFN). 0 is 4 x width, or two thirds of that if gated, for equal parameters."""
    activation: Activation = "gelu_tanh"
    """The MLP's activation. Names with `glu` are gated, such as SwiGLU; `liglu` is also called bilinear."""
    experts: Annotated[Natural, Trait.EVERYDAY] = 0
    """Makes each MLP a mixture of experts (MoE) with this many, which have no biases. 0 is a dense model."""
    experts_per_token: Annotated[Count, Trait.NO_SHAPES] = 2
    """The k of top-k routing."""
    expert_width: Natural = 0
    """Hidden units of one expert. 0 is `mlp_width`."""
    dense_layers: Natural | list[Natural] = 0
    """Layers that keep a plain MLP: so many of the first, or a list."""
    shared_expert_width: Natural = 0
    """Hidden units of the shared experts together, which every token passes through."""
    shared_expert_gate: bool = False
    """Scale the shared experts' output by a learned sigmoid gate, as in Qwen2-MoE."""
    router: Annotated[Literal["softmax", "sigmoid"], Trait.NO_SHAPES] = "softmax"
    """What turns the router's logits into scores."""
    router_renormalise: Annotated[bool, Trait.NO_SHAPES] = True
    """Divide a token's k scores by their sum."""
    router_z_loss: Annotated[Amount, Trait.NO_SHAPES] = 0.0
    """Weight of the router z-loss, its squared log-normaliser, averaged over the layers."""
    balance: Annotated[Literal["loss", "bias", "none"], Trait.NO_SHAPES] = "loss"
    """Load balancing: by an auxiliary loss, by a bias on the choice (DeepSeek's loss-free way), or not at all."""
    balance_weight: Annotated[Positive, Trait.NO_SHAPES] = 0.01
    """Weight of the balancing loss, a mean over the layers that is 1 at an even load. A new mixture takes 0.1."""
    balance_rate: Annotated[Positive, Trait.NO_SHAPES] = 1e-3
    """How far each update moves the balancing bias."""
    positions: Literal["learned", "rope"] = "learned"
    """Position embeddings: a learned table, or rotary (RoPE)."""
    rope_base: Annotated[Positive, Trait.NO_SHAPES] = 10000.0
    """Base of the RoPE frequencies (theta)."""
    rope_fraction: Annotated[Positive, Field(le=1), Trait.NO_SHAPES] = 1.0
    """Share of each head that is rotated (partial rotary)."""
    rope_scaling: Annotated[ScalingOrKind | None, Trait.NO_SHAPES] = None
    """Context extension: YaRN, Llama 3's or linear position interpolation. In a fork, `yarn` alone will do."""
    rope_local_base: Annotated[Positive | None, Trait.NO_SHAPES] = None
    """Gives the local layers a base of their own, and leaves `rope_scaling` to the others."""
    rope_layers: Annotated[Literal["all"] | list[Natural] | MostLayers, Trait.NO_SHAPES] = "all"
    """The layers that rotate: all, a list, or `{all_but_every: N}`. The others have no positions (NoPE)."""
    norm: Annotated[Choice, *named("norm")] = "layer"
    """`layer` (LayerNorm), `rms` (RMSNorm), `rms_offset` (Gemma's, which multiplies by 1 + w), or a plug-in's."""
    norm_eps: Annotated[Positive, Trait.NO_SHAPES] = 1e-5
    """Added to the variance in every norm."""
    pre_norms: bool = True
    """Pre-norm: normalise the input of attention and of the MLP."""
    post_norms: bool = False
    """Normalise the output of attention and of the MLP. With `pre_norms` that is a sandwich norm."""
    qk_norm: bool | Literal["all_heads"] = False
    """QK-norm: normalise queries and keys, `true` for each head apart, or `all_heads` together, as in OLMo."""
    parallel_residual: Annotated[bool, Trait.NO_SHAPES] = False
    """Attention and MLP read the same input, as in GPT-NeoX."""
    qkv_bias: bool = True
    """Biases on the query, key and value projections."""
    out_bias: bool = True
    """A bias on attention's output projection."""
    mlp_bias: bool = True
    """Biases in the MLP."""
    tie_embeddings: bool = True
    """Weight tying: the LM head uses the embedding's weight."""
    scale_embeddings: Annotated[bool, Trait.NO_SHAPES] = False
    """Multiply embeddings by the square root of the width."""
    embedding_multiplier: Annotated[Positive, Trait.NO_SHAPES] = 1.0
    """Multiply embeddings by this."""
    residual_multiplier: Annotated[Positive, Trait.NO_SHAPES] = 1.0
    """Multiply the output of attention and of the MLP by this."""
    logit_divisor: Annotated[Positive, Trait.NO_SHAPES] = 1.0
    """Divide the logits by this."""
    attention_multiplier: Annotated[Positive | None, Trait.NO_SHAPES] = None
    """Scores are multiplied by this, in place of what `query_scalar` says."""
    query_scalar: Annotated[Natural, Trait.NO_SHAPES] = 0
    """Scores are divided by the square root of this. 0 is the head size."""
    scale_by_inverse_layer: Annotated[bool, Trait.NO_SHAPES] = False
    """Also divide scores by the layer's number, counted from 1."""
    attention_cap: Annotated[Positive | None, Trait.NO_SHAPES] = None
    """Soft-capping of attention scores: cap x tanh(score / cap)."""
    logit_cap: Annotated[Positive | None, Trait.NO_SHAPES] = None
    """Soft-capping of the final logits."""
    window: Annotated[Count | None, Trait.NO_SHAPES] = None
    """Sliding window attention: a local layer sees this many tokens, its own included."""
    window_layers: Annotated[Literal["all", "alternate"] | list[Natural] | MostLayers, Trait.NO_SHAPES] = "all"
    """The local layers: all, 0, 2, 4 and so on, a list, or `{all_but_every: N}`."""
    dropout: Annotated[BelowOne, Trait.NO_SHAPES, Trait.EVERYDAY] = 0.0
    """Dropout on the output of attention and of the MLP, and the default for the two below."""
    attention_dropout: Annotated[BelowOne | None, Trait.NO_SHAPES] = None
    """Dropout on attention weights."""
    embedding_dropout: Annotated[BelowOne | None, Trait.NO_SHAPES] = None
    """Dropout on embeddings."""
    init_std: Annotated[Positive, Trait.NO_SHAPES] = 0.02
    """Standard deviation of initial weights; over sqrt(2 x layers) into the stream. muP: 0.64 / sqrt(`base_width`)."""
    base_width: Count | None = None
    """Turns on muP: `optim.lr` and `init_std` are those of a model of this width, and carry over to `width`."""
    base_head_size: Count | None = None
    """muP: the head size at the base width, if heads grow with the width. Default: there are more heads instead."""
    mlp: Annotated[Choice, *named("mlp")] | None = None
    """A plug-in's MLP in place of the built-in one: its name, or `{name: ..., option: ...}`."""
    attention: Annotated[Choice, *named("attention")] | None = None
    """A plug-in's attention, likewise."""
    block: Annotated[Choice, *named("block")] | None = None
    """A plug-in's whole block, likewise."""
    embedding: Annotated[Choice, *named("embedding")] | None = None
    """A plug-in's module that makes the residual stream, of any shape, from the tokens' embeddings."""
    head: Annotated[Choice, *named("head")] | None = None
    """A plug-in's module that makes the last norm's input from the residual stream."""
    implementation: Literal["ostro", "transformers"] = "ostro"
    """`transformers` trains that library's own class, from `from` or `config`. The other keys then only describe it."""
    config: Annotated[str | dict[str, Any] | None, Trait.NO_SHAPES, Shorthand("path")] = None
    """For transformers: a config.json, its folder or a hub id; its keys; or `{path: FILE, KEY: VALUE}` for both."""
    counts: Annotated[Counts | None, Trait.NO_SHAPES, Trait.WRITTEN_BY_OSTRO] = None
    """Measured by Ostro on a model with plug-in parts, so that reports need not run their code."""

    @property
    def plugin_parts(self) -> dict[str, Choice]:
        parts = {kind: getattr(self, kind) for kind in MODEL_KINDS}
        return {kind: choice for kind, choice in parts.items() if is_plugin(kind, choice)}

    @property
    def is_built_in(self) -> bool:
        return self.implementation == "ostro"

    @property
    def stock(self) -> TransformersCounts | None:
        return self.counts.stock if self.counts else None

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rope_fraction)

    @property
    def embedding_scale(self) -> float | None:
        scale = self.embedding_multiplier * ((self.base_width or self.width) ** 0.5 if self.scale_embeddings else 1)
        return None if scale == 1 else scale

    @property
    def width_ratio(self) -> float:
        """muP's multiplier. It is 1 without muP."""
        return self.width / (self.base_width or self.width)

    @property
    def query_factor(self) -> float:
        """muP's factor on attention scores, which it divides by the head size and not by its root."""
        return math.sqrt(self.base_head_size / self.head_size) if self.base_head_size else 1.0

    @property
    def without_mup(self) -> "Architecture":
        return self.model_copy(update={"base_width": None, "base_head_size": None})

    @property
    def matrix_std(self) -> float:
        """The initial standard deviation of a block's matrices, whose inputs grow with the width."""
        return self.init_std / math.sqrt(self.width_ratio)

    @property
    def residual_std(self) -> float:
        """The initial standard deviation of projections into the residual stream, which falls with the depth."""
        return self.matrix_std / math.sqrt(2 * self.layers)

    @property
    def attention_scale(self) -> float:
        return (self.attention_multiplier or self.query_scalar**-0.5) * self.query_factor

    @property
    def expert_layers(self) -> list[int]:
        dense = self.dense_layers if isinstance(self.dense_layers, list) else range(self.dense_layers)
        return [layer for layer in range(self.layers) if self.experts and layer not in dense]

    def stream_at(self, layer: int) -> dict[str, list[int]]:
        """Return the shapes [B, T, ...] that enter a layer: the residual stream's under "", and the carry's."""
        streams = self.counts.streams if self.counts else None
        return streams[layer] if streams and 0 <= layer < len(streams) else {"": [self.width]}

    def dropout_of(self, place: Literal["attention", "embedding"]) -> float:
        rate = self.attention_dropout if place == "attention" else self.embedding_dropout
        return self.dropout if rate is None else rate

    def window_of(self, layer: int) -> int | None:
        return self.window if _among(layer, self.window_layers) else None

    def rope_of(self, layer: int) -> Rope | None:
        if self.positions != "rope" or not _among(layer, self.rope_layers):
            return None
        if self.rope_local_base and self.window_of(layer):
            return Rope(self.rope_local_base, None)
        return Rope(self.rope_base, self.rope_scaling)


def derive_sizes(values: dict[str, Any]) -> Architecture:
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
    if given.experts:
        derived["expert_width"] = given.expert_width or derived["mlp_width"]
    model = Architecture(**given.plain() | derived)
    _check(model)
    _check_experts(model)
    return model


def _check(model: Architecture) -> None:
    if model.is_built_in:
        _refuse_unused(model, ["config"], "without model.implementation=transformers")
    if model.heads % model.kv_heads:
        raise InputError(f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads}).")
    if model.positions == "rope" and (model.rotary_size % 2 or not model.rotary_size):
        raise InputError(
            f"Rotary embeddings turn pairs, but model.head_size x model.rope_fraction is "
            f"{model.rotary_size}. Make it even."
        )
    if model.positions != "rope":
        keys = ("rope_base", "rope_fraction", "rope_scaling", "rope_local_base", "rope_layers")
        _refuse_unused(model, keys, "with learned positions. Set model.positions=rope")
    if model.window is None:
        _refuse_unused(model, ["rope_local_base"], "without model.window. Set that, or rope_local_base=null")
    if model.base_width is None:
        _refuse_unused(model, ["base_head_size"], "without model.base_width. Set that")
    if (scaling := model.rope_scaling) and not scaling.factor:
        raise InputError("model.rope_scaling needs a `factor`. Only YaRN finds its own, in a fork or with model.from.")
    if scaling and scaling.kind != "yarn":
        for key in ("beta_fast", "beta_slow", "truncate", "attention_factor"):
            if getattr(scaling, key) != RopeScaling.model_fields[key].default:
                raise InputError(f"model.rope_scaling.{key} has no effect unless the kind is yarn.")
    if scaling and scaling.kind == "yarn" and (model.rope_base <= 1 or scaling.beta_fast < scaling.beta_slow):
        raise InputError("YaRN needs a model.rope_base above 1, and a beta_fast that is no less than beta_slow.")
    if model.window is None and model.window_layers not in ("all", []):
        _refuse_unused(model, ["window_layers"], "without model.window. Set that, or window_layers=all")
    for key in ("window_layers", "rope_layers", "dense_layers"):
        if isinstance(layers := getattr(model, key), list) and max(layers, default=0) >= model.layers:
            raise InputError(f"model.{key} names a layer beyond the last, which is {model.layers - 1}.")


def _check_experts(model: Architecture) -> None:
    if not model.experts:
        _refuse_unused(model, (*EXPERT_SHAPES, *ROUTING), "in a dense model. Set model.experts")
        return
    if model.experts_per_token > model.experts:
        raise InputError(
            f"model.experts_per_token ({model.experts_per_token}) exceeds model.experts ({model.experts}). Lower it."
        )
    if not model.expert_layers:
        raise InputError(f"model.dense_layers leaves none of the {model.layers} layers to model.experts. Lower it.")
    if model.mlp:
        raise InputError("model.mlp and model.experts would both replace the MLP. Leave one of them out.")
    if not model.shared_expert_width:
        _refuse_unused(model, ["shared_expert_gate"], "without model.shared_expert_width. Set that")
    for kind, key in (("loss", "balance_weight"), ("bias", "balance_rate")):
        if model.balance != kind:
            _refuse_unused(model, [key], f"unless model.balance is {kind}")


def _refuse_unused(model: Architecture, keys: Iterable[str], why: str) -> None:
    """Raise `UnusedKey` if any of these keys, which have no effect, differs from its default."""
    for key in keys:
        if getattr(model, key) != (default := Architecture.model_fields[key].default):
            raise UnusedKey(f"model.{key} has no effect {why}.", f"model.{key}", default)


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
    for key in ("expert_width", "shared_expert_width"):
        if old[key] and new["width"] != old["width"]:  # in proportion, since their number matters as much
            stale[key] = 8 * max(1, round(old[key] * new["width"] / old["width"] / 8))
    if old["experts"] and not new["experts"]:
        stale |= {key: Architecture.model_fields[key].default for key in (*EXPERT_SHAPES, *ROUTING)}
    return base | stale | changes
