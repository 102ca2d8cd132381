"""Hugging Face's model classes as configurations of the one transformer.

A family reads a config into an architecture, and writes one back. Whether it can express an architecture
is never stated twice: it can if reading what it wrote gives the same architecture.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ostro.config.architecture import Architecture, settle
from ostro.config.choices import name_of
from ostro.errors import InputError
from ostro.hf.config_keys import Config

Values = dict[str, Any]

_PLAIN = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_PLAIN |= {name: name for name in ("gelu", "relu", "relu2")}
_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu", "linear": "liglu"}
_GATED |= {"gelu_pytorch_tanh": "geglu_tanh", "gelu_new": "geglu_tanh"}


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


def _read_rotary(config: Config, context: int, fraction: float = 1.0, neox: bool = False) -> Values:
    """The keys that every family but GPT-2 shares."""
    return config.rope(fraction, neox) | {
        "positions": "rope",
        "vocab_size": config.take("vocab_size"),
        "context": config.take("max_position_embeddings", context),
        "layers": config.take("num_hidden_layers"),
        "width": config.take("hidden_size"),
        "heads": config.take("num_attention_heads"),
        "mlp_width": config.take("intermediate_size"),
    }


def _write_rotary(model: Architecture) -> Values:
    """In the spelling of transformers 4, which version 5 reads too."""
    scaling: Values | None = None
    if (ours := model.rope_scaling) is not None:
        scaling = {"rope_type": ours.kind, "factor": ours.factor}
        if ours.kind == "llama3":
            scaling |= {"low_freq_factor": ours.low_freq_factor, "high_freq_factor": ours.high_freq_factor}
            scaling["original_max_position_embeddings"] = ours.original_context
    return {
        "max_position_embeddings": model.context,
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "intermediate_size": model.mlp_width,
        "attention_dropout": model.dropout_of("attention"),
        "rope_theta": model.rope_base,
        "rope_scaling": scaling,
    }


def _read_neox(config: Config) -> Values:
    bias, hidden_dropout = config.take("attention_bias", True), config.take("hidden_dropout", 0.0)
    return (
        _read_rotary(config, 2048, fraction=0.25, neox=True)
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


def _read_llama_like(config: Config, context: int, kv_heads: int = 0, head_size: int = 0, bias: bool = False) -> Values:
    config.refuse_unless_whole_heads_rotate()
    return (
        _read_rotary(config, context)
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


def _read_gemma2(config: Config) -> Values:
    return _read_llama_like(config, 8192, 4, 256, config.take("attention_bias", False)) | {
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


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    read: Callable[[Config], Values]
    write: Callable[[Architecture], Values]
    naming: str = "llama"  # of its modules: a key of `ostro.hf.tensors.NAMINGS`

    def config_of(self, model: Architecture) -> Values:
        return {
            "architectures": [self.class_name],
            "model_type": self.model_type,
            "vocab_size": model.vocab_size,
            "tie_word_embeddings": model.tie_embeddings,
            "initializer_range": model.init_std,
        } | self.write(model)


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
    )
}


def read_config(values: Values, origin: str = "config.json") -> tuple[Family, Architecture]:
    config = Config(values, origin)
    family = config.choose("model_type", None, FAMILIES)
    read = family.read(config) | {"init_std": config.take("initializer_range", 0.02)}
    config.refuse_the_rest()
    try:
        return family, settle(read if read.get("window") else read | {"window_layers": "all"})
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def family_of(model: Architecture) -> Family:
    """The first class that computes exactly this architecture."""
    if parts := [f"model.{kind} is the plug-in {name_of(choice)}" for kind, choice in model.plugin_parts.items()]:
        raise InputError(
            f"No Hugging Face class computes this model: {' and '.join(parts)}. Use it through `ostro.api.load`."
        )
    misfits = {family: _misfits(family, model) for family in FAMILIES.values()}
    nearest = min(misfits, key=lambda family: len(misfits[family]))
    if misfits[nearest]:
        raise InputError(
            f"No Hugging Face class that Ostro knows can express this model. The nearest, {nearest.class_name}, "
            f"cannot have {', '.join(misfits[nearest])}."
        )
    return nearest


def _misfits(family: Family, model: Architecture) -> list[str]:
    """The settings that would be lost. Dropout is not among them: it ends with training."""

    def mathematics(each: Architecture) -> Values:
        values = {key: value for key, value in each.plain().items() if "dropout" not in key and "window" not in key}
        return values | {"window": [each.window_of(layer) for layer in range(each.layers)]}

    ours = mathematics(model)
    try:
        kept = mathematics(read_config(family.config_of(model))[1])
    except InputError:  # the class cannot even be built with these sizes
        kept = {}
    lost = [f"model.{key}={getattr(model, key)}" for key in ours if ours[key] != kept.get(key)]
    if model.width % model.heads and family.model_type in ("llama", "gemma2"):  # a rule of their config classes
        lost.append("a width that the heads do not divide")
    return lost
