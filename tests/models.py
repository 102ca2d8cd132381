"""Small models of every family, built by transformers, with weights large enough for details to matter."""

import copy
import json

import torch

from ostro.setup.models import open_model
from ostro.specs import spec_of

_ROTARY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GROUPED = _ROTARY | {"num_key_value_heads": 2}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 5e5}
_GPT2 = {
    "n_embd": 32,
    "n_layer": 3,
    "n_head": 4,
    "n_positions": 256,
    "resid_pdrop": 0,
    "attn_pdrop": 0,
    "embd_pdrop": 0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
_BY_LAYER = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 4}
_BY_LAYER |= {"pad_token_id": None}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.5,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3}


def ropes(full, local_base):
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": local_base}}


CONFIGS = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2-stable": ("gpt2", _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    "neox": ("gpt_neox", _ROTARY),
    "neox-serial": ("gpt_neox", _ROTARY | {"use_parallel_residual": False, "attention_bias": False}),
    "llama": ("llama", _GROUPED),
    "llama3": ("llama", _GROUPED | {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "liglu": ("llama", _GROUPED | {"hidden_act": "linear", "mlp_bias": True, "attention_bias": True}),
    "reglu": ("llama", _GROUPED | {"hidden_act": "relu", "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "geglu": ("llama", _GROUPED | {"hidden_act": "gelu", "head_dim": 12}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 5}),
    "qwen2": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    # The query scalar, the head size and width / heads all differ, and the scores reach the caps.
    "gemma2": (
        "gemma2",
        _GROUPED
        | {"head_dim": 16, "query_pre_attn_scalar": 6, "sliding_window": 4, "pad_token_id": None}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "yarn": ("llama", _GROUPED | {"head_dim": 16, "rope_parameters": YARN}),
    "yarn-tuned": (
        "qwen3",
        _GROUPED
        | {
            "head_dim": 16,
            "rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
        },
    ),
    "gemma3": (
        "gemma3_text",
        _GROUPED
        | _BY_LAYER
        | {"head_dim": 16, "query_pre_attn_scalar": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
        | {"rope_parameters": ropes({"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}, 100.0)},
    ),
    "olmo2": ("olmo2", _GROUPED | {"pad_token_id": None}),
    "olmo3": ("olmo3", _GROUPED | _BY_LAYER | {"rope_parameters": ropes(YARN, 1e4)}),
    "smollm3": (
        "smollm3",
        _GROUPED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "pad_token_id": None},
    ),
    "granite": ("granite", _GROUPED | _MULTIPLIERS),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen2-moe": (
        "qwen2_moe",
        _GROUPED
        | _EXPERTS
        | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, "mlp_only_layers": [0]}
        | {"use_sliding_window": True, "sliding_window": 5},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        _GROUPED
        | _EXPERTS
        | {"moe_intermediate_size": 24, "norm_topk_prob": True, "decoder_sparse_step": 2, "head_dim": 16},
    ),
    "olmoe": ("olmoe", _GROUPED | _EXPERTS | {"pad_token_id": None}),
    "granite-moe": ("granitemoe", _GROUPED | _MULTIPLIERS | {"num_local_experts": 6, "num_experts_per_tok": 3}),
}
MIXTURES = ["mixtral", "qwen2-moe", "qwen3-moe", "olmoe", "granite-moe"]


def save_reference(name, folder, std=0.2, **changes):
    """Returns transformers' model, with eager attention, having saved it in `folder`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    kind, settings = copy.deepcopy(CONFIGS[name])
    config = AutoConfig.for_model(
        kind, **{"vocab_size": 301, "bos_token_id": 0, "eos_token_id": 0} | settings | changes
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(std * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def load_ours(folder):
    source = open_model(folder)
    return spec_of(source.architecture).build(source.weights)


def load_theirs(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def random_ids(*shape, vocabulary=301, seed=0):
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(seed))


def their_gradients(reference, family, architecture):
    """transformers' gradients under Ostro's names."""
    from ostro.hf.tensors import NAMINGS, places
    from ostro.model.weights import parameter_shapes

    theirs = dict(reference.named_parameters())
    theirs.setdefault("embed_out.weight", theirs.get("lm_head.weight"))
    layout = places(NAMINGS[family.naming].in_memory, parameter_shapes(architecture), architecture.heads)
    return {ours: place.unpack(theirs[name].grad, ours) for name, place in layout.items() for ours in place.ours}


def edit_json(path, changes):
    """A value of `...` removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))
