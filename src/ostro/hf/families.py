"""Hugging Face's model classes as configurations of the one transformer.

A family reads a config into an architecture, and writes one back. Whether it can express an architecture
is never stated twice: it can if reading what it wrote gives the same architecture.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ostro.config.architecture import Architecture, RopeScaling, derive_sizes
from ostro.errors import InputError
from ostro.hf.config import Config

Values = dict[str, Any]

_PLAIN = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_PLAIN |= {name: name for name in ("gelu", "relu", "relu2")}
_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu", "linear": "liglu"}
_GATED |= {"gelu_pytorch_tanh": "geglu_tanh", "gelu_new": "geglu_tanh"}
_MULTIPLIERS = {f"{place}_multiplier": f"{place}_multiplier" for place in ("embedding", "residual", "attention")}
_MULTIPLIERS |= {"logit_divisor": "logits_scaling"}
_OLMO3_BASE = 5e5


def _activation_name(model: Architecture, names: dict[str, str]) -> str:
    return next((theirs for theirs, ours in names.items() if ours == model.activation), next(iter(names)))


def _dropouts(residual: float, attention: float, embedding: float) -> Values:
    others = {"attention_dropout": attention, "embedding_dropout": embedding}
    return {"dropout": residual} | {key: rate for key, rate in others.items() if rate != residual}


def _read_gpt2(config: Config) -> Values:
    config.take("reorder_and_upcast_attn", False)  # Ostro always computes scores in fp32
    return {
        "vocab_size": config.take("vocab_size", 50257),
        "context": config.take("n_positions", 1024),
        "layers": config.take("n_layer", 12),
        "width": config.take("n_embd", 768),
        "heads": config.take("n_head", 12),
        "mlp_width": config.take("n_inner", None) or 0,
        "activation": config.choose("activation_function", "gelu_new", _PLAIN),
        "norm_eps": config.take("layer_norm_epsilon", 1e-5),
        "query_scalar": 0 if config.take("scale_attn_weights", True) else 1,
        "scale_by_inverse_layer": config.take("scale_attn_by_inverse_layer_idx", False),
        "tie_embeddings": config.take("tie_word_embeddings", True),
    } | _dropouts(*(config.take(f"{place}_pdrop", 0.1) for place in ("resid", "attn", "embd")))


def _write_gpt2(model: Architecture) -> Values:
    return {
        "n_positions": model.context,
        "n_ctx": model.context,  # which llama.cpp's converter reads
        "n_layer": model.layers,
        "n_embd": model.width,
        "n_head": model.heads,
        "n_inner": model.mlp_width,
        "activation_function": _activation_name(model, _PLAIN),
        "layer_norm_epsilon": model.norm_eps,
        "scale_attn_weights": model.query_scalar != 1,
        "scale_attn_by_inverse_layer_idx": model.scale_by_inverse_layer,
        "reorder_and_upcast_attn": True,
        "resid_pdrop": model.dropout,
        "attn_pdrop": model.dropout_of("attention"),
        "embd_pdrop": model.dropout_of("embedding"),
    }


def _read_rotary(config: Config, context: int, rope: Values) -> Values:
    """Read the keys that every family but GPT-2 shares."""
    return rope | {
        "positions": "rope",
        "vocab_size": config.take("vocab_size"),
        "context": config.take("max_position_embeddings", context),
        "layers": config.take("num_hidden_layers"),
        "width": config.take("hidden_size"),
        "heads": config.take("num_attention_heads"),
        "mlp_width": config.take("intermediate_size"),
    }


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


def _write_rotary(model: Architecture) -> Values:
    """Write the keys of every family but GPT-2, in the spelling of transformers 4, which version 5 reads too."""
    return {
        "max_position_embeddings": model.context,
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "intermediate_size": model.mlp_width,
        "attention_dropout": model.dropout_of("attention"),
        "rope_theta": model.rope_base,
        "rope_scaling": _write_scaling(model.rope_scaling),
    }


def _read_neox(config: Config) -> Values:
    bias = config.take("attention_bias", True)
    hidden_dropout = config.take("hidden_dropout", 0.0)
    return (
        _read_rotary(config, 2048, config.rope(0.25, neox=True))
        | _dropouts(hidden_dropout, config.take("attention_dropout", 0.0), hidden_dropout)
        | {
            "activation": config.choose("hidden_act", "gelu", _PLAIN),
            "norm_eps": config.take("layer_norm_eps", 1e-5),
            "parallel_residual": config.take("use_parallel_residual", True),
            "qkv_bias": bias,
            "out_bias": bias,
            "tie_embeddings": config.take("tie_word_embeddings", False),
        }
    )


def _write_neox(model: Architecture) -> Values:
    return _write_rotary(model) | {
        "rotary_emb_base": model.rope_base,
        "rotary_pct": model.rope_fraction,
        "hidden_act": _activation_name(model, _PLAIN),
        "layer_norm_eps": model.norm_eps,
        "use_parallel_residual": model.parallel_residual,
        "attention_bias": model.qkv_bias,
        "hidden_dropout": model.dropout,
    }


def _read_llama_like(
    config: Config, context: int, kv_heads: int = 0, head_size: int = 0, bias: bool = False, rope: Values | None = None
) -> Values:
    return (
        _read_rotary(config, context, rope or config.rope_of_whole_heads())
        | _dropouts(0.0, config.take("attention_dropout", 0.0), 0.0)
        | {
            "kv_heads": config.take("num_key_value_heads", kv_heads) or 0,
            "head_size": config.take("head_dim", head_size) or 0,
            "activation": config.choose("hidden_act", "silu", _GATED),
            "norm": "rms",
            "norm_eps": config.take("rms_norm_eps", 1e-6),
            "qkv_bias": bias,
            "out_bias": bias,
            "mlp_bias": False,
            "tie_embeddings": config.take("tie_word_embeddings", False),
        }
    )


def _write_llama_like(model: Architecture) -> Values:
    return _write_rotary(model) | {
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "hidden_act": _activation_name(model, _GATED),
        "rms_norm_eps": model.norm_eps,
    }


def _read_llama(config: Config) -> Values:
    config.refuse_local_layers()
    values = _read_llama_like(config, 2048, bias=config.take("attention_bias", False))
    return values | {"mlp_bias": config.take("mlp_bias", False)}


def _write_llama(model: Architecture) -> Values:
    return _write_llama_like(model) | {"attention_bias": model.qkv_bias, "mlp_bias": model.mlp_bias}


def _read_mistral(config: Config) -> Values:
    return _read_llama_like(config, 131072, kv_heads=8) | {"window": config.take("sliding_window", 4096)}


def _write_mistral(model: Architecture) -> Values:
    return _write_llama_like(model) | {"sliding_window": model.window}


def _layer_types(model: Architecture) -> list[str]:
    return ["sliding_attention" if model.window_of(layer) else "full_attention" for layer in range(model.layers)]


def _read_qwen_window(config: Config) -> Values:
    first_local = config.take("max_window_layers", 28.0)  # a float, since it may be 0
    if not config.take("use_sliding_window", False):
        config.take("sliding_window", None)
        config.refuse_local_layers()
        return {}
    layers = range(int(config.take("num_hidden_layers")))
    local = config.local_layers([layer for layer in layers if layer >= (first_local or 0)])
    return {"window": config.take("sliding_window", 4096), "window_layers": local}


def _write_qwen2(model: Architecture) -> Values:
    windows = {"use_sliding_window": model.window is not None, "sliding_window": model.window}
    return _write_llama_like(model) | windows | {"layer_types": _layer_types(model)}


def _read_qwen2(config: Config) -> Values:
    return _read_llama_like(config, 32768, kv_heads=32) | _read_qwen_window(config) | {"qkv_bias": True}


def _read_qwen3(config: Config) -> Values:
    values = _read_llama_like(config, 32768, 32, 128, config.take("attention_bias", False))
    return values | _read_qwen_window(config) | {"qk_norm": True}


def _write_qwen3(model: Architecture) -> Values:
    return _write_qwen2(model) | {"attention_bias": model.qkv_bias}


def _read_gemma2(config: Config, rope: Values | None = None) -> Values:
    return _read_llama_like(config, 8192, 4, 256, config.take("attention_bias", False), rope) | {
        # Early Gemma configs say `hidden_act: gelu`, though the models were trained with the tanh form.
        "activation": config.choose("hidden_activation", "gelu_pytorch_tanh", _GATED),
        "norm": "rms_offset",
        "post_norms": True,
        "scale_embeddings": True,
        "tie_embeddings": config.take("tie_word_embeddings", True),
        "query_scalar": config.take("query_pre_attn_scalar", 256),
        "attention_cap": config.take("attn_logit_softcapping", 50.0),
        "logit_cap": config.take("final_logit_softcapping", 30.0),
        "window": config.take("sliding_window", 4096),
        "window_layers": config.local_layers("alternate"),
    }


def _write_gemma2(model: Architecture) -> Values:
    return _write_llama_like(model) | {
        "hidden_activation": _activation_name(model, _GATED),
        "attention_bias": model.qkv_bias,
        "query_pre_attn_scalar": model.query_scalar,
        "attn_logit_softcapping": model.attention_cap,
        "final_logit_softcapping": model.logit_cap,
        "sliding_window": model.window or model.context,
        "layer_types": _layer_types(model),
    }


def _write_rope_by_layer_type(model: Architecture) -> Values:
    full = {"rope_theta": model.rope_base} | (_write_scaling(model.rope_scaling) or {"rope_type": "default"})
    local = {"rope_theta": model.rope_local_base, "rope_type": "default"} if model.rope_local_base else dict(full)
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _read_gemma3(config: Config) -> Values:
    rope = config.rope_by_layer_type(config.take("rope_local_base_freq", 1e4))
    return _read_gemma2(config, rope) | {
        "qk_norm": True,
        "attention_cap": None,  # the class has the key, and ignores it
        "window_layers": config.local_layers({"all_but_every": config.take("sliding_window_pattern", 6)}),
    }


def _write_gemma3(model: Architecture) -> Values:
    local = {"rope_local_base_freq": model.rope_local_base or model.rope_base}
    return _write_gemma2(model) | _write_rope_by_layer_type(model) | local


def _read_olmo2(config: Config, rope: Values | None = None) -> Values:
    values = _read_llama_like(config, 2048, bias=config.take("attention_bias", False), rope=rope)
    return values | {"pre_norms": False, "post_norms": True, "qk_norm": "all_heads"}


def _write_with_bias(model: Architecture) -> Values:
    return _write_llama_like(model) | {"attention_bias": model.qkv_bias}


def _read_olmo3(config: Config) -> Values:
    if config.take("rope_theta") != _OLMO3_BASE and not config.take("rope_parameters", {}):
        raise config.refuse(
            "rope_theta",
            "transformers 4 gives it to the local layers, and 5 does not. State both kinds' in rope_parameters.",
        )
    return _read_olmo2(config, config.rope_by_layer_type(_OLMO3_BASE)) | {
        "window": config.take("sliding_window", 4096),
        "window_layers": config.local_layers({"all_but_every": 4}),
    }


def _write_olmo3(model: Architecture) -> Values:
    windows = {"sliding_window": model.window or model.context, "layer_types": _layer_types(model)}
    return _write_with_bias(model) | windows | _write_rope_by_layer_type(model)


def _read_smollm3(config: Config) -> Values:
    config.take("max_window_layers", None)  # which the released config has, and the class ignores
    values = _read_llama_like(config, 32768, 4, bias=config.take("attention_bias", False))
    layers = range(int(values["layers"]))
    interval = config.take("no_rope_layer_interval", 4) or 4
    # In spite of its name, the list has 1 where RoPE is used.
    rotates = config.whole_numbers("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    if len(rotates) < len(layers):
        raise config.refuse("no_rope_layers", "It needs an entry for each layer.")
    values |= {"mlp_bias": config.take("mlp_bias", False), "rope_layers": [layer for layer in layers if rotates[layer]]}
    window = config.take("sliding_window", None)
    if not (config.take("use_sliding_window", False) and window):
        config.refuse_local_layers()
        return values
    local = config.local_layers([layer for layer in layers if not rotates[layer]])
    return values | {"window": window, "window_layers": local}


def _write_smollm3(model: Architecture) -> Values:
    rotates = [1 if model.rope_of(layer) else 0 for layer in range(model.layers)]
    return _write_qwen3(model) | {"mlp_bias": model.mlp_bias, "no_rope_layers": rotates}


def _read_multipliers(config: Config) -> Values:
    return {ours: config.take(theirs, 1.0) for ours, theirs in _MULTIPLIERS.items()}


def _write_multipliers(model: Architecture) -> Values:
    values = {theirs: getattr(model, ours) for ours, theirs in _MULTIPLIERS.items()}
    return values | {"attention_multiplier": model.attention_scale}


def _read_granite(config: Config) -> Values:
    return _read_llama(config) | _read_multipliers(config)


def _write_granite(model: Architecture) -> Values:
    return _write_llama(model) | _write_multipliers(model)


def _read_experts(config: Config, experts: int, per_token: int) -> Values:
    """Read the numbers of experts in all and per token. transformers saves the first under either of two names."""
    config.take("router_aux_loss_coef", 0.0)  # its loss pools the layers, so the weight does not carry over
    stated = {config.take(key, 0.0) for key in ("num_experts", "num_local_experts")} - {0, None}
    if len(stated) > 1:
        raise config.refuse("num_experts", "num_local_experts differs from it. State one.")
    return {
        "experts": stated.pop() if stated else experts,
        "experts_per_token": config.take("num_experts_per_tok", per_token),
    }


def _write_experts(model: Architecture, count: str, width: str = "intermediate_size") -> Values:
    return {
        count: model.experts,
        width: model.expert_width or model.mlp_width,
        "num_experts_per_tok": model.experts_per_token,
    }


def _read_mixtral(config: Config) -> Values:
    return _read_mistral(config) | _read_experts(config, 8, 2)


def _write_mixtral(model: Architecture) -> Values:
    return _write_mistral(model) | _write_experts(model, "num_local_experts")


def _read_granite_moe(config: Config) -> Values:
    values = _read_llama_like(config, 2048, bias=config.take("attention_bias", False))
    return values | _read_multipliers(config) | _read_experts(config, 8, 2)


def _write_granite_moe(model: Architecture) -> Values:
    return _write_with_bias(model) | _write_multipliers(model) | _write_experts(model, "num_local_experts")


def _read_olmoe(config: Config) -> Values:
    values = _read_llama_like(config, 4096, bias=config.take("attention_bias", False)) | _read_experts(config, 64, 8)
    return values | {"qk_norm": "all_heads", "router_renormalise": bool(config.take("norm_topk_prob", False))}


def _write_olmoe(model: Architecture) -> Values:
    values = _write_with_bias(model) | _write_experts(model, "num_experts")
    return values | {"norm_topk_prob": model.router_renormalise}


def _read_qwen_experts(config: Config, experts: int, per_token: int, width: int) -> Values:
    step = config.take("decoder_sparse_step", 1) or 1
    dense = config.whole_numbers("mlp_only_layers")
    layers = range(int(config.take("num_hidden_layers")))
    return _read_experts(config, experts, per_token) | {
        "expert_width": config.take("moe_intermediate_size", width),
        "dense_layers": [layer for layer in layers if layer in dense or (layer + 1) % step] or 0,
        "router_renormalise": bool(config.take("norm_topk_prob", False)),
    }


def _write_qwen_experts(model: Architecture) -> Values:
    return _write_experts(model, "num_experts", "moe_intermediate_size") | {
        "mlp_only_layers": [layer for layer in range(model.layers) if layer not in model.expert_layers],
        "norm_topk_prob": model.router_renormalise,
    }


def _read_qwen_moe_window(config: Config) -> int | None:
    window = config.take("sliding_window", 4096.0)  # a float, since it may be 0
    return window if config.take("use_sliding_window", False) else None


def _read_qwen2_moe(config: Config) -> Values:
    values = _read_llama_like(config, 32768, 16) | _read_qwen_experts(config, 60, 4, 1408)
    below = min(config.take("max_window_layers", 28.0) or 0, values["layers"])
    if not (window := _read_qwen_moe_window(config)):
        config.refuse_local_layers()
    return values | {
        "qkv_bias": config.take("qkv_bias", True),
        "shared_expert_width": config.take("shared_expert_intermediate_size", 5632),
        "shared_expert_gate": True,
        "window": window,
        "window_layers": config.local_layers(list(range(0, int(below), 2))),
    }


def _write_qwen2_moe(model: Architecture) -> Values:
    shared = {"shared_expert_intermediate_size": model.shared_expert_width or model.mlp_width}
    return _write_qwen2(model) | _write_qwen_experts(model) | shared | {"qkv_bias": model.qkv_bias}


def _read_qwen3_moe(config: Config) -> Values:
    config.take("max_window_layers", None)  # the class ignores it: a window is every layer's
    values = _read_llama_like(config, 32768, 4, bias=config.take("attention_bias", False))
    return values | _read_qwen_experts(config, 128, 8, 768) | {"qk_norm": True, "window": _read_qwen_moe_window(config)}


def _write_qwen3_moe(model: Architecture) -> Values:
    windows = {"use_sliding_window": model.window is not None, "sliding_window": model.window}
    return _write_with_bias(model) | windows | _write_qwen_experts(model)


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    read: Callable[[Config], Values]
    write: Callable[[Architecture], Values]
    naming: str = "llama"  # of its modules: a key of `ostro.hf.tensors.NAMINGS`
    defaults: Values = field(default_factory=dict, compare=False)  # where its class differs from the one it builds on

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
        return {
            "architectures": [self.class_name],
            "model_type": self.model_type,
            "vocab_size": model.vocab_size,
            "tie_word_embeddings": model.tie_embeddings,
            "initializer_range": model.init_std,
            **self.write(model),
            **ids,
        }


_WIDE_EPS: Values = {"rms_norm_eps": 1e-5}
_GEMMA3: Values = {
    "rope_theta": 1e6,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
}
_OLMO3 = _WIDE_EPS | {"rope_theta": _OLMO3_BASE}
_SMOLLM3: Values = {"rope_theta": 2e6, "tie_word_embeddings": True}
_MIXTRAL = _WIDE_EPS | {"rope_theta": 1e6, "sliding_window": None}
FAMILIES = {
    family.model_type: family
    for family in (
        Family("gpt2", "GPT2LMHeadModel", _read_gpt2, _write_gpt2, "gpt2"),
        Family("gpt_neox", "GPTNeoXForCausalLM", _read_neox, _write_neox, "neox"),
        Family("llama", "LlamaForCausalLM", _read_llama, _write_llama),
        Family("mistral", "MistralForCausalLM", _read_mistral, _write_mistral),
        Family("qwen2", "Qwen2ForCausalLM", _read_qwen2, _write_qwen2),
        Family("qwen3", "Qwen3ForCausalLM", _read_qwen3, _write_qwen3),
        Family("gemma2", "Gemma2ForCausalLM", _read_gemma2, _write_gemma2, "gemma2"),
        Family("gemma3_text", "Gemma3ForCausalLM", _read_gemma3, _write_gemma3, "gemma2", _GEMMA3),
        Family("olmo2", "Olmo2ForCausalLM", _read_olmo2, _write_with_bias, "olmo2", _WIDE_EPS),
        Family("olmo3", "Olmo3ForCausalLM", _read_olmo3, _write_olmo3, "olmo2", _OLMO3),
        Family("smollm3", "SmolLM3ForCausalLM", _read_smollm3, _write_smollm3, defaults=_SMOLLM3),
        Family("granite", "GraniteForCausalLM", _read_granite, _write_granite),
        Family("mixtral", "MixtralForCausalLM", _read_mixtral, _write_mixtral, "mixtral", _MIXTRAL),
        Family("qwen2_moe", "Qwen2MoeForCausalLM", _read_qwen2_moe, _write_qwen2_moe, "qwen_moe"),
        Family("qwen3_moe", "Qwen3MoeForCausalLM", _read_qwen3_moe, _write_qwen3_moe, "qwen_moe"),
        Family("olmoe", "OlmoeForCausalLM", _read_olmoe, _write_olmoe, "qwen_moe", _WIDE_EPS),
        Family("granitemoe", "GraniteMoeForCausalLM", _read_granite_moe, _write_granite_moe, "granite_moe"),
    )
}


MODELLING_FILE = "modeling_ostro"
_CLASSES = {"AutoConfig": f"{MODELLING_FILE}.OstroConfig", "AutoModelForCausalLM": f"{MODELLING_FILE}.OstroForCausalLM"}
# A model with plug-in parts, whose export has its own modelling code.
OWN_CODE = Family(
    "ostro", "OstroForCausalLM", lambda _: {}, lambda model: {"auto_map": _CLASSES, "ostro": model.plain()}, ""
)


def read_config(values: Values, origin: str = "config.json") -> tuple[Family, Architecture]:
    family = Config(values, origin).choose("model_type", None, FAMILIES)
    config = Config(family.defaults | {key: value for key, value in values.items() if key != "model_type"}, origin)
    read = family.read(config) | {"init_std": config.take("initializer_range", 0.02)}
    config.refuse_the_rest(family.model_type)
    try:
        return family, derive_sizes(
            read if read.get("window") else read | {"window_layers": "all", "rope_local_base": None}
        )
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def family_of(model: Architecture) -> Family:
    """Return the first Hugging Face class that computes exactly this architecture, or raise."""
    if model.stock and isinstance(model.config, dict):
        return Family(model.config["model_type"], model.stock.class_name, lambda _: {}, lambda _: {}, naming="")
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
