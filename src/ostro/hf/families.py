"""Hugging Face's model classes as configurations of the one transformer.

A family reads a config into an architecture, and writes one back. Whether it can express an architecture
is never stated twice: it can if reading what it wrote gives the same architecture.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ostro.config.architecture import Architecture, RopeScaling, derive_sizes
from ostro.errors import InputError
from ostro.hf.config import REQUIRED, Config

Values = dict[str, Any]

# Ostro's name for each of transformers' keys whose value carries over as it is.
_OURS = {
    **{key: key for key in ("vocab_size", "qkv_bias", "mlp_bias", "embedding_multiplier", "residual_multiplier")},
    **dict.fromkeys(("max_position_embeddings", "n_positions"), "context"),
    **dict.fromkeys(("num_hidden_layers", "n_layer"), "layers"),
    **dict.fromkeys(("hidden_size", "n_embd"), "width"),
    **dict.fromkeys(("num_attention_heads", "n_head"), "heads"),
    **dict.fromkeys(("intermediate_size", "n_inner"), "mlp_width"),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), "norm_eps"),
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "attention_bias": "qkv_bias",  # and `out_bias`
    "tie_word_embeddings": "tie_embeddings",
    "initializer_range": "init_std",
    "rope_theta": "rope_base",
    "sliding_window": "window",
    "use_parallel_residual": "parallel_residual",
    "scale_attn_by_inverse_layer_idx": "scale_by_inverse_layer",
    "query_pre_attn_scalar": "query_scalar",
    "attn_logit_softcapping": "attention_cap",
    "final_logit_softcapping": "logit_cap",
    "logits_scaling": "logit_divisor",
    "num_experts_per_tok": "experts_per_token",
    "norm_topk_prob": "router_renormalise",
}
_IF_NULL = {"n_inner": 0, "num_key_value_heads": 0, "head_dim": 0, "norm_topk_prob": False}
_PLAIN = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_PLAIN |= {name: name for name in ("gelu", "relu", "relu2")}
_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu", "linear": "liglu"}
_GATED |= {"gelu_pytorch_tanh": "geglu_tanh", "gelu_new": "geglu_tanh"}
_OLMO3_BASE = 5e5


class Rule(NamedTuple):
    """Reads and writes keys of a config that do not carry over as they are."""

    read: Callable[[Config], Values] = lambda _: {}
    write: Callable[[Architecture], Values] = lambda _: {}


@dataclass(frozen=True, eq=False)
class Family:
    model_type: str = ""  # none for what only serves as the base of others
    class_name: str = ""
    naming: str = ""  # of its modules: a key of `ostro.hf.tensors.NAMINGS`
    rules: tuple[Rule, ...] = ()  # each overrides the keys, and the rules before it
    keys: Values = field(default_factory=dict)  # those of `_OURS` that its class has, with their defaults

    def named(self, model_type: str, class_name: str, naming: str = "llama") -> "Family":
        return Family(model_type, class_name, naming, self.rules, self.keys)

    def extend(self, *rules: Rule, **keys: Any) -> "Family":
        """Return a family like this one, with more rules, and with more keys or other defaults."""
        return Family(rules=(*self.rules, *rules), keys=self.keys | keys)

    def read(self, values: Values, origin: str) -> Values:
        """Return an architecture's values, and refuse a config that has anything else."""
        defaults = {key: default for key, default in self.keys.items() if default is not REQUIRED}
        config = Config(defaults | values, origin)
        found: Values = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), False)
        for key, default in self.keys.items():
            value = config.take(key, default)
            found[_OURS[key]] = _IF_NULL.get(key) if value is None else value
        if "attention_bias" in self.keys:
            found["out_bias"] = found["qkv_bias"]
        for rule in self.rules:
            found |= rule.read(config)
        config.refuse_the_rest(self.model_type)
        return found

    def config_of(self, model: Architecture, ids: Values | None = None) -> Values:
        """Return a model's config.json, with the tokenizer's special `ids`.

        A model of transformers' own class keeps the padding id that it was trained with.
        """
        ids = ids or {}
        if isinstance(model.config, dict):
            own = {
                key: value for key, value in model.config.items() if not key.endswith(("_implementation", "_by_layer"))
            }
            own |= {"output_router_logits": False} if "output_router_logits" in own else {}  # which is for training
            return {"architectures": [self.class_name]} | own | {key: ids[key] for key in ids if key != "pad_token_id"}
        config: Values = {"architectures": [self.class_name], "model_type": self.model_type}
        config |= {key: getattr(model, _OURS[key]) for key in self.keys}
        for rule in self.rules:
            config |= rule.write(model)
        return config | ids


def _always(**values: Any) -> Rule:
    """State what a class does whatever its config says."""
    return Rule(lambda _: values)


def _activation(key: str, default: str, names: dict[str, str]) -> Rule:
    def write(model: Architecture) -> Values:
        return {key: next((theirs for theirs, ours in names.items() if ours == model.activation), next(iter(names)))}

    return Rule(lambda config: {"activation": config.choose(key, default, names)}, write)


def _dropouts(residual: str | None, attention: str, embedding: str | None, default: float = 0.0) -> Rule:
    """Name the keys of the three dropout rates. A class with no key for one has no dropout there."""

    def read(config: Config) -> Values:
        main, *others = (config.take(key, default) if key else 0.0 for key in (residual, attention, embedding))
        rates = zip(("attention_dropout", "embedding_dropout"), others)
        return {"dropout": main} | {key: rate for key, rate in rates if rate != main}

    def write(model: Architecture) -> Values:
        rates = {embedding: model.dropout_of("embedding"), attention: model.dropout_of("attention")}
        return {key: rate for key, rate in (rates | {residual: model.dropout}).items() if key}

    return Rule(read, write)


def _read_gpt2(config: Config) -> Values:
    config.take("reorder_and_upcast_attn", False)  # Ostro always computes scores in fp32
    return {"query_scalar": 0 if config.take("scale_attn_weights", True) else 1}


def _write_gpt2(model: Architecture) -> Values:
    scores = {"scale_attn_weights": model.query_scalar != 1, "reorder_and_upcast_attn": True}
    return scores | {"n_ctx": model.context}  # which llama.cpp's converter reads


def _write_scaling(ours: RopeScaling | None) -> Values | None:
    if ours is None:
        return None
    scaling: Values = {"rope_type": ours.kind, "factor": ours.factor}
    if ours.kind == "llama3":
        scaling |= {"low_freq_factor": ours.low_freq_factor, "high_freq_factor": ours.high_freq_factor}
    if ours.kind == "yarn":
        keys = {"beta_fast", "beta_slow", "truncate", "attention_factor"}
        scaling |= ours.model_dump(include=keys, exclude_defaults=True)
    if ours.kind != "linear":
        scaling["original_max_position_embeddings"] = ours.original_context
    return scaling


def _write_rope(model: Architecture) -> Values:
    """Write RoPE's keys in the spelling of transformers 4, which version 5 reads too."""
    return {"rope_theta": model.rope_base, "rope_scaling": _write_scaling(model.rope_scaling)}


def _write_neox_rope(model: Architecture) -> Values:
    return _write_rope(model) | {"rotary_emb_base": model.rope_base, "rotary_pct": model.rope_fraction}


def _write_rope_by_layer_type(model: Architecture) -> Values:
    full = {"rope_theta": model.rope_base} | (_write_scaling(model.rope_scaling) or {"rope_type": "default"})
    local = {"rope_theta": model.rope_local_base, "rope_type": "default"} if model.rope_local_base else dict(full)
    return _write_rope(model) | {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _read_olmo3_rope(config: Config) -> Values:
    if config.take("rope_theta") != _OLMO3_BASE and not config.take("rope_parameters", {}):
        advice = "transformers 4 gives it to the local layers, and 5 does not. State both kinds' in rope_parameters."
        raise config.refuse("rope_theta", advice)
    return config.rope_by_layer_type(_OLMO3_BASE)


def _write_gemma3_rope(model: Architecture) -> Values:
    return _write_rope_by_layer_type(model) | {"rope_local_base_freq": model.rope_local_base or model.rope_base}


def _layers(config: Config) -> range:
    return range(int(config.take("num_hidden_layers")))


def _write_layer_types(model: Architecture) -> Values:
    kinds = ["sliding_attention" if model.window_of(layer) else "full_attention" for layer in range(model.layers)]
    return {"layer_types": kinds}


def _local_layers(default: Callable[[Config], Any]) -> Rule:
    """Describe a class that always has a window, for its `layer_types` or else for its `default` layers."""
    return Rule(
        lambda config: {"window_layers": config.local_layers(default(config))},
        lambda model: {"sliding_window": model.window or model.context} | _write_layer_types(model),
    )


def _read_optional_window(config: Config) -> Values:
    config.take("max_window_layers", None)  # which released configs have even if their class ignores it
    window = config.take("sliding_window", 4096.0)  # a float, since it may be 0
    return {"window": window if config.take("use_sliding_window", False) else None}


def _write_optional_window(model: Architecture) -> Values:
    return {"use_sliding_window": model.window is not None, "sliding_window": model.window}


def _qwen_window(is_local: Callable[[int, float], bool]) -> Rule:
    """Describe an optional window, for the `layer_types` or else wherever `is_local(layer, max_window_layers)`."""

    def read(config: Config) -> Values:
        bound = config.take("max_window_layers", 28.0) or 0  # a float, since it may be 0
        if not (window := _read_optional_window(config))["window"]:
            return window | config.without_local_layers()
        return window | {"window_layers": config.local_layers([n for n in _layers(config) if is_local(n, bound)])}

    return Rule(read, lambda model: _write_optional_window(model) | _write_layer_types(model))


def _read_smollm3(config: Config) -> Values:
    layers = _layers(config)
    interval = config.take("no_rope_layer_interval", 4) or 4
    # In spite of its name, the list has 1 where RoPE is used.
    rotates = config.whole_numbers("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    if len(rotates) < len(layers):
        raise config.refuse("no_rope_layers", "It needs an entry for each layer.")
    values = {"rope_layers": [layer for layer in layers if rotates[layer]]}
    if not (window := _read_optional_window(config)["window"]):
        return values | {"window": None} | config.without_local_layers()
    local = config.local_layers([layer for layer in layers if not rotates[layer]])
    return values | {"window": window, "window_layers": local}


def _write_smollm3(model: Architecture) -> Values:
    rotates = [1 if model.rope_of(layer) else 0 for layer in range(model.layers)]
    return _write_optional_window(model) | _write_layer_types(model) | {"no_rope_layers": rotates}


def _experts(count_key: str, default: int, width_key: str = "intermediate_size") -> Rule:
    """Describe a mixture. transformers saves the number of its experts under either of two names."""

    def read(config: Config) -> Values:
        config.take("router_aux_loss_coef", 0.0)  # its loss pools the layers, so the weight does not carry over
        stated = {config.take(key, 0.0) for key in ("num_experts", "num_local_experts")} - {0, None}
        if len(stated) > 1:
            raise config.refuse("num_experts", "num_local_experts differs from it. State one.")
        return {"experts": stated.pop() if stated else default}

    return Rule(read, lambda model: {count_key: model.experts, width_key: model.expert_width or model.mlp_width})


def _qwen_experts(experts: int, width: int) -> tuple[Rule, Rule]:
    def read(config: Config) -> Values:
        step = config.take("decoder_sparse_step", 1) or 1
        dense = config.whole_numbers("mlp_only_layers")
        return {
            "expert_width": config.take("moe_intermediate_size", width),
            "dense_layers": [layer for layer in _layers(config) if layer in dense or (layer + 1) % step] or 0,
        }

    def write(model: Architecture) -> Values:
        return {"mlp_only_layers": [layer for layer in range(model.layers) if layer not in model.expert_layers]}

    return _experts("num_experts", experts, "moe_intermediate_size"), Rule(read, write)


_ROPE = Rule(Config.rope_of_whole_heads, _write_rope)
_GRANITE_SCORES = Rule(
    lambda config: {"attention_multiplier": config.take("attention_multiplier", 1.0)},
    lambda model: {"attention_multiplier": model.attention_scale},
)
_SHARED_EXPERT = Rule(
    lambda config: {"shared_expert_width": config.take("shared_expert_intermediate_size", 5632)},
    lambda model: {"shared_expert_intermediate_size": model.shared_expert_width or model.mlp_width},
)
_MULTIPLIERS = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
_SIZES = ("vocab_size", "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")

_ANY = Family(keys={"tie_word_embeddings": False, "initializer_range": 0.02})
_GPT2 = _ANY.extend(
    _always(qkv_bias=True, out_bias=True, mlp_bias=True),
    _activation("activation_function", "gelu_new", _PLAIN),
    _dropouts("resid_pdrop", "attn_pdrop", "embd_pdrop", 0.1),
    Rule(_read_gpt2, _write_gpt2),
    layer_norm_epsilon=1e-5,
    scale_attn_by_inverse_layer_idx=False,
    tie_word_embeddings=True,
    vocab_size=50257,
    n_positions=1024,
    n_layer=12,
    n_embd=768,
    n_head=12,
    n_inner=None,
)
_ROTARY = _ANY.extend(_always(positions="rope"), max_position_embeddings=2048, **dict.fromkeys(_SIZES, REQUIRED))
_NEOX = _ROTARY.extend(
    _always(mlp_bias=True),
    _activation("hidden_act", "gelu", _PLAIN),
    _dropouts("hidden_dropout", "attention_dropout", "hidden_dropout"),
    Rule(lambda config: config.rope(0.25, neox=True), _write_neox_rope),
    layer_norm_eps=1e-5,
    use_parallel_residual=True,
    attention_bias=True,
)

_LLAMA_LIKE = _ROTARY.extend(
    _always(norm="rms"),
    _activation("hidden_act", "silu", _GATED),
    _dropouts(None, "attention_dropout", None),
    num_key_value_heads=0,
    head_dim=0,
    rms_norm_eps=1e-6,
)
_LLAMA = _LLAMA_LIKE.extend(_ROPE, Rule(Config.without_local_layers), attention_bias=False, mlp_bias=False)
_MISTRAL = _LLAMA_LIKE.extend(_ROPE, max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
_MIXTRAL = _MISTRAL.extend(
    _experts("num_local_experts", 8), num_experts_per_tok=2, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None
)
_GRANITE = _LLAMA.extend(_GRANITE_SCORES, **_MULTIPLIERS)
_GRANITE_MOE = _LLAMA_LIKE.extend(
    _ROPE,
    _GRANITE_SCORES,
    _experts("num_local_experts", 8),
    num_experts_per_tok=2,
    attention_bias=False,
    **_MULTIPLIERS,
)

_QWEN = _LLAMA_LIKE.extend(_ROPE, max_position_embeddings=32768)
_DENSE_QWEN = _QWEN.extend(_qwen_window(lambda layer, first: layer >= first), num_key_value_heads=32)
_QWEN2 = _DENSE_QWEN.extend(_always(qkv_bias=True))
_QWEN3 = _DENSE_QWEN.extend(_always(qk_norm=True), head_dim=128, attention_bias=False)
_QWEN2_MOE = _QWEN.extend(
    *_qwen_experts(60, 1408),
    _SHARED_EXPERT,
    _always(shared_expert_gate=True),
    _qwen_window(lambda layer, below: layer % 2 == 0 and layer < below),
    num_key_value_heads=16,
    qkv_bias=True,
    num_experts_per_tok=4,
    norm_topk_prob=False,
)
_QWEN3_MOE = _QWEN.extend(
    *_qwen_experts(128, 768),
    _always(qk_norm=True),
    Rule(_read_optional_window, _write_optional_window),
    num_key_value_heads=4,
    attention_bias=False,
    num_experts_per_tok=8,
    norm_topk_prob=False,
)
_SMOLLM3 = _QWEN.extend(
    Rule(_read_smollm3, _write_smollm3),
    rope_theta=2e6,
    sliding_window=None,
    num_key_value_heads=4,
    attention_bias=False,
    mlp_bias=False,
    tie_word_embeddings=True,
)

_GEMMA = _LLAMA_LIKE.extend(
    # Early Gemma configs say `hidden_act: gelu`, though the models were trained with the tanh form.
    _activation("hidden_activation", "gelu_pytorch_tanh", _GATED),
    _always(norm="rms_offset", post_norms=True, scale_embeddings=True),
    attention_bias=False,
    attn_logit_softcapping=50.0,
    tie_word_embeddings=True,
    num_key_value_heads=4,
    head_dim=256,
    query_pre_attn_scalar=256,
    sliding_window=4096,
)
_GEMMA2 = _GEMMA.extend(
    _ROPE, _local_layers(lambda _: "alternate"), max_position_embeddings=8192, final_logit_softcapping=30.0
)
_GEMMA3 = _GEMMA.extend(
    _always(qk_norm=True, attention_cap=None),  # the class has the cap's key, and ignores it
    Rule(lambda config: config.rope_by_layer_type(config.take("rope_local_base_freq", 1e4)), _write_gemma3_rope),
    _local_layers(lambda config: {"all_but_every": config.take("sliding_window_pattern", 6)}),
    max_position_embeddings=131072,
    rope_theta=1e6,
    final_logit_softcapping=None,
)

_OLMO = _LLAMA_LIKE.extend(_always(qk_norm="all_heads"), attention_bias=False, rms_norm_eps=1e-5)
_POST_NORMS = _always(pre_norms=False, post_norms=True)
_OLMO2 = _OLMO.extend(_POST_NORMS, _ROPE)
_OLMO3 = _OLMO.extend(
    _POST_NORMS,
    Rule(_read_olmo3_rope, _write_rope_by_layer_type),
    _local_layers(lambda _: {"all_but_every": 4}),
    rope_theta=_OLMO3_BASE,
    sliding_window=4096,
)
_OLMOE = _OLMO.extend(
    _ROPE, _experts("num_experts", 64), num_experts_per_tok=8, norm_topk_prob=False, max_position_embeddings=4096
)

FAMILIES = {
    family.model_type: family
    for family in (
        _GPT2.named("gpt2", "GPT2LMHeadModel", "gpt2"),
        _NEOX.named("gpt_neox", "GPTNeoXForCausalLM", "neox"),
        _LLAMA.named("llama", "LlamaForCausalLM"),
        _MISTRAL.named("mistral", "MistralForCausalLM"),
        _QWEN2.named("qwen2", "Qwen2ForCausalLM"),
        _QWEN3.named("qwen3", "Qwen3ForCausalLM"),
        _GEMMA2.named("gemma2", "Gemma2ForCausalLM", "gemma2"),
        _GEMMA3.named("gemma3_text", "Gemma3ForCausalLM", "gemma2"),
        _OLMO2.named("olmo2", "Olmo2ForCausalLM", "olmo2"),
        _OLMO3.named("olmo3", "Olmo3ForCausalLM", "olmo2"),
        _SMOLLM3.named("smollm3", "SmolLM3ForCausalLM"),
        _GRANITE.named("granite", "GraniteForCausalLM"),
        _MIXTRAL.named("mixtral", "MixtralForCausalLM", "mixtral"),
        _QWEN2_MOE.named("qwen2_moe", "Qwen2MoeForCausalLM", "qwen_moe"),
        _QWEN3_MOE.named("qwen3_moe", "Qwen3MoeForCausalLM", "qwen_moe"),
        _OLMOE.named("olmoe", "OlmoeForCausalLM", "qwen_moe"),
        _GRANITE_MOE.named("granitemoe", "GraniteMoeForCausalLM", "granite_moe"),
    )
}

MODELLING_FILE = "modeling_ostro"
_CLASSES = {"AutoConfig": f"{MODELLING_FILE}.OstroConfig", "AutoModelForCausalLM": f"{MODELLING_FILE}.OstroForCausalLM"}
# A model with plug-in parts, whose export has its own modelling code.
OWN_CODE = _ANY.extend(
    Rule(write=lambda model: {"auto_map": _CLASSES, "ostro": model.plain()}), vocab_size=REQUIRED
).named("ostro", "OstroForCausalLM", naming="")


def read_config(values: Values, origin: str = "config.json") -> tuple[Family, Architecture]:
    family = Config(values, origin).choose("model_type", None, FAMILIES)
    read = family.read({key: value for key, value in values.items() if key != "model_type"}, origin)
    if not read.get("window"):
        read |= {"window_layers": "all", "rope_local_base": None}
    try:
        return family, derive_sizes(read)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def family_of(model: Architecture) -> Family:
    """Return the first Hugging Face class that computes exactly this architecture, or raise."""
    if model.stock and isinstance(model.config, dict):
        return Family(model.config["model_type"], model.stock.class_name)
    if model.plugin_parts:
        return OWN_CODE
    misfits = {family: _misfits(family, model.without_mup) for family in FAMILIES.values()}
    nearest = min(misfits, key=lambda family: len(misfits[family]))
    if misfits[nearest]:
        raise InputError(
            f"No Hugging Face class that Ostro knows can express this model. The nearest, {nearest.class_name}, "
            f"cannot have {', '.join(misfits[nearest])}."
        )
    return nearest


def _misfits(family: Family, model: Architecture) -> list[str]:
    """List the settings that an export as this family would lose."""
    ours = _mathematics(model)
    try:
        kept = _mathematics(read_config(family.config_of(model))[1])
    except InputError:  # the class cannot even be built with these sizes
        kept = {}
    keys = [key for key in ours if ours[key] != kept.get(key)]
    if model.attention_multiplier:
        keys = [key.replace("query_scalar", "attention_multiplier") for key in keys]
    lost = [f"model.{key}={getattr(model, key)}" for key in keys]
    if model.width % model.heads and family.model_type in ("llama", "gemma2", "gemma3_text"):  # their configs' rule
        lost.append("a width that the heads do not divide")
    if model.heads * model.head_size != model.width and family.model_type == "olmoe":  # the size of its query norm
        lost.append(f"model.head_size={model.head_size}")
    return lost


def _mathematics(model: Architecture) -> Values:
    """Return the settings that decide the logits, in one spelling. Dropout and auxiliary losses end with training."""
    left_out = {"dropout", "attention_dropout", "embedding_dropout", "balance_weight", "balance_rate", "router_z_loss"}
    left_out |= {"counts", "window_layers", "attention_multiplier"}  # the last two are spelt otherwise below
    values = {key: value for key, value in model.plain().items() if key not in left_out}
    layers = range(model.layers)
    ropes = [model.rope_of(layer) for layer in layers]
    return values | {
        "window": [model.window_of(layer) for layer in layers],
        "rope_layers": [rope is not None for rope in ropes],
        "rope_local_base": [rope for rope in ropes if rope not in (None, (model.rope_base, model.rope_scaling))],
        "query_scalar": model.attention_scale,
        "dense_layers": model.expert_layers,
        "mlp_width": model.mlp_width if len(model.expert_layers) < model.layers else None,
        "mlp_bias": model.mlp_bias and (len(model.expert_layers) < model.layers or bool(model.shared_expert_width)),
        "balance": model.balance == "bias",
    }
