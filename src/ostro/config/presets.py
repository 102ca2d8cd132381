"""Models by name: the architectures of released ones, and the recipe's `size`."""

import math
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ostro.config.fields import Count
from ostro.errors import InputError

Values = dict[str, Any]
_GPT2: Values = {"vocab_size": 50257, "context": 1024}
_PYTHIA: Values = {
    "vocab_size": 50304,
    "context": 2048,
    "activation": "gelu",
    "positions": "rope",
    "rope_fraction": 0.25,
    "parallel_residual": True,
    "tie_embeddings": False,
}
_LLAMA: Values = {
    "vocab_size": 32000,
    "context": 4096,
    "activation": "swiglu",
    "positions": "rope",
    "norm": "rms",
    "qkv_bias": False,
    "out_bias": False,
    "mlp_bias": False,
    "tie_embeddings": False,
}
_TIED: Values = {"tie_embeddings": True}
_LLAMA3 = _LLAMA | {"vocab_size": 128256, "context": 8192, "rope_base": 5e5}
_LLAMA31 = _LLAMA3 | {"context": 131072, "rope_scaling": {"kind": "llama3", "factor": 8}}
_LLAMA32 = _LLAMA31 | _TIED | {"rope_scaling": {"kind": "llama3", "factor": 32}}
_SMOLLM2 = _LLAMA | _TIED | {"vocab_size": 49152, "context": 8192, "rope_base": 1e5, "init_std": 1 / 24}
_MISTRAL = _LLAMA | {"context": 32768}
_QWEN = _LLAMA | {"vocab_size": 151936, "context": 32768, "rope_base": 1e6, "norm_eps": 1e-6}
_QWEN2 = _QWEN | {"qkv_bias": True}
_QWEN3 = _QWEN | {"context": 40960, "qk_norm": True, "head_size": 128}
_GEMMA2 = _LLAMA | {
    "vocab_size": 256000,
    "context": 8192,
    "activation": "geglu_tanh",
    "norm": "rms_offset",
    "norm_eps": 1e-6,
    "post_norms": True,
    "tie_embeddings": True,
    "scale_embeddings": True,
    "attention_cap": 50,
    "logit_cap": 30,
    "window": 4096,
    "window_layers": "alternate",
}
_GEMMA3 = _GEMMA2 | {
    "vocab_size": 262144,
    "context": 32768,
    "qk_norm": True,
    "attention_cap": None,
    "logit_cap": None,
    "rope_base": 1e6,
    "rope_local_base": 1e4,
    "window": 512,
    "window_layers": {"all_but_every": 6},
}
_OLMO2 = _LLAMA | {
    "vocab_size": 100352,
    "rope_base": 5e5,
    "norm_eps": 1e-6,
    "pre_norms": False,
    "post_norms": True,
    "qk_norm": "all_heads",
}
_OLMO3 = _OLMO2 | {
    "vocab_size": 100278,
    "context": 65536,
    "rope_scaling": {"kind": "yarn", "factor": 8, "original_context": 8192},
    "rope_local_base": 5e5,
    "window": 4096,
    "window_layers": {"all_but_every": 4},
}
_SMOLLM3 = _LLAMA | {
    "vocab_size": 128256,
    "context": 65536,
    "rope_base": 5e6,
    "rope_layers": {"all_but_every": 4},
    "norm_eps": 1e-6,
    "tie_embeddings": True,
}
_GRANITE = _LLAMA | {
    "vocab_size": 49155,
    "context": 131072,
    "tie_embeddings": True,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 1 / 64,
}
_GRANITE_MOE = _GRANITE | {"rope_base": 1.5e6, "norm_eps": 1e-6, "logit_divisor": 6}
_QWEN2_MOE = _QWEN2 | {
    "context": 8192,
    "router_renormalise": False,
    "shared_expert_width": 5632,
    "shared_expert_gate": True,
}
_OLMOE = _LLAMA | {"vocab_size": 50304, "qk_norm": "all_heads", "router_renormalise": False}


def _size(layers: int, width: int, heads: int, kv_heads: int = 0, mlp_width: int = 0, **more: Any) -> Values:
    return {"layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads, "mlp_width": mlp_width} | more


def _experts(experts: int, per_token: int, width: int) -> Values:
    return {"experts": experts, "experts_per_token": per_token, "expert_width": width}


PRESETS: dict[str, Values] = {
    "gpt2-small": _GPT2 | _size(12, 768, 12),
    "gpt2-medium": _GPT2 | _size(24, 1024, 16),
    "gpt2-large": _GPT2 | _size(36, 1280, 20),
    "gpt2-xl": _GPT2 | _size(48, 1600, 25),
    "pythia-70m": _PYTHIA | _size(6, 512, 8),
    "pythia-160m": _PYTHIA | _size(12, 768, 12),
    "pythia-410m": _PYTHIA | _size(24, 1024, 16),
    "pythia-1b": _PYTHIA | _size(16, 2048, 8),
    "llama-2-7b": _LLAMA | _size(32, 4096, 32, 32, 11008),
    "llama-3-8b": _LLAMA3 | _size(32, 4096, 32, 8, 14336),
    "llama-3.1-8b": _LLAMA31 | _size(32, 4096, 32, 8, 14336),
    "llama-3.1-70b": _LLAMA31 | _size(80, 8192, 64, 8, 28672),
    "llama-3.2-1b": _LLAMA32 | _size(16, 2048, 32, 8, 8192),
    "smollm2-135m": _SMOLLM2 | _size(30, 576, 9, 3, 1536),
    "mistral-7b-v0.1": _MISTRAL | _size(32, 4096, 32, 8, 14336, window=4096),
    "mistral-7b-v0.3": _MISTRAL | _size(32, 4096, 32, 8, 14336, vocab_size=32768, rope_base=1e6),
    "qwen2.5-7b": _QWEN2 | _size(28, 3584, 28, 4, 18944, vocab_size=152064),
    "qwen3-0.6b": _QWEN3 | _TIED | _size(28, 1024, 16, 8, 3072),
    "gemma-2-2b": _GEMMA2 | _size(26, 2304, 8, 4, 9216, head_size=256, query_scalar=256),
    "gemma-2-9b": _GEMMA2 | _size(42, 3584, 16, 8, 14336, head_size=256, query_scalar=256),
    "gemma-2-27b": _GEMMA2 | _size(46, 4608, 32, 16, 36864, head_size=128, query_scalar=144),
    "gemma-3-1b": _GEMMA3 | _size(26, 1152, 4, 1, 6912, head_size=256, query_scalar=256),
    "olmo-2-1b": _OLMO2 | _size(16, 2048, 16, 16, 8192),
    "olmo-3-7b": _OLMO3 | _size(32, 4096, 32, 32, 11008),
    "smollm3-3b": _SMOLLM3 | _size(36, 2048, 16, 4, 11008),
    "granite-3.1-2b": _GRANITE | _size(40, 2048, 32, 8, 8192, rope_base=5e6, logit_divisor=8),
    "mixtral-8x7b": _MISTRAL | _size(32, 4096, 32, 8, 14336, rope_base=1e6) | _experts(8, 2, 14336),
    "qwen1.5-moe-a2.7b": _QWEN2_MOE | _size(24, 2048, 16, 16, 5632) | _experts(60, 4, 1408),
    "qwen3-30b-a3b": _QWEN3 | _size(48, 2048, 32, 4, 6144) | _experts(128, 8, 768),
    "olmoe-1b-7b": _OLMOE | _size(16, 2048, 16, 16, 1024) | _experts(64, 8, 1024),
    "granite-3.1-1b-a400m": _GRANITE_MOE | _size(24, 1024, 16, 8, 512) | _experts(32, 8, 512),
}


# What `size` assumes.
WIDTH_PER_LAYER = 64
HEAD_SIZE = 64
TOKENS_PER_PARAMETER = 20
TUNED_WIDTH, TUNED_LR = 128, 0.01


def settings_for(size: Any) -> dict[str, Any]:
    """Return the settings that a recipe's `size` stands for: a model's shape, and how to train it."""
    try:
        layers = TypeAdapter(Count).validate_python(size)
    except ValidationError:
        raise InputError(f"size is a number of layers, such as 12, not {size!r}.") from None
    width = WIDTH_PER_LAYER * layers
    seq_len = min(2048, _power_of_two(128 * layers))
    return {
        "model": {"layers": layers, "width": width, "heads": width // HEAD_SIZE},
        "data": {"seq_len": seq_len},
        "train": {
            "batch_size": _power_of_two(512 * layers**2) // seq_len,
            "tokens": TOKENS_PER_PARAMETER * 12 * layers * width**2,  # the blocks' parameters
        },
        "optim": {
            "name": "muon",
            "lr": _lr_at(width),
            "muon_momentum": min(0.95, round(1 - 0.6 / layers, 2)),  # a short run wants a short memory
        },
    }


def under_mup(settings: dict[str, Any], base_width: Any) -> dict[str, Any]:
    """Give a size's settings the learning rate of the base width, from which muP carries it to the model's."""
    try:
        return settings | {"optim": settings["optim"] | {"lr": _lr_at(TypeAdapter(Count).validate_python(base_width))}}
    except ValidationError:  # which the recipe's own validation tells
        return settings


def _lr_at(width: int) -> float:
    """Scale the tuned learning rate to a width, so that Muon's updates keep their singular values."""
    return float(f"{TUNED_LR * math.sqrt(TUNED_WIDTH / width):.2g}")


def _power_of_two(near: int) -> int:
    return 2 ** round(math.log2(near))
