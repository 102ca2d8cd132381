"""A small config for any causal language model of transformers."""

from typing import Any

import transformers

Values = dict[str, Any]
VOCABULARY, CONTEXT = 320, 64
SIZES = {
    32: """hidden_size d_model n_embd emb_dim embedding_size embedding_dim input_embedding_size output_embedding_size
        word_embed_proj_dim lru_width mamba_d_ssm""",
    48: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim n_inner dff d_ff d_inner dim_ff
        intermediate_size_mlp""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank index_head_dim dense_intermediate_size
        shared_experts_intermediate_size""",
    8: """head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim kv_channels linear_key_head_dim linear_value_head_dim
        state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size sliding_window window_size
        attention_window_size attention_chunk_size hidden_size_per_layer_input mamba_head_dim n_routed_experts
        num_experts num_local_experts moe_num_experts global_head_dim swa_head_dim linear_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads rotary_dim
        linear_num_value_heads linear_num_heads index_n_heads laurel_rank
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks""",
    2: """num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk n_group num_expert_group
        num_experts_per_token""",
    1: "topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    CONTEXT: "max_position_embeddings n_positions max_seq_len max_target_positions index_topk",
}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 16, "compress_ratio": 4}
HYBRID = {"mamba_n_heads": 8, "mamba_d_head": "auto"}
BLT_PART = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
BLT_BYTES = BLT_PART | {"vocab_size": VOCABULARY, "hidden_size_global": 32}
OWN: dict[str, Values] = {
    "bamba": HYBRID | {"attn_layer_indices": [1], "z_loss_coefficient": 1e-3},
    "blt": {
        "encoder_hash_byte_group_vocab": 8,
        **dict.fromkeys(("patcher_config", "encoder_config", "decoder_config"), BLT_BYTES),
        "global_config": BLT_PART,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "cohere": {"logit_scale": 3.0},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": HYBRID,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"logits_scaling": 6.0},
    "granitemoehybrid": HYBRID | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in INDEXER.items()},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8, "shape_embed_dim": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(kind: str) -> Values:
    """Without dropout or jitter, so that another loop can repeat its steps, and with any auxiliary loss turned on."""
    default = transformers.CONFIG_MAPPING[kind]().to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split()}
    values: Values = {key: sizes[key] for key in default if key in sizes}
    if "sliding_window" in values and default["sliding_window"] is None:
        del values["sliding_window"]
    if "kv_lora_rank" in values:  # latent attention has a key for each query
        values["num_key_value_heads"] = 4
    for key, value in default.items():
        if ("drop" in key or "jitter" in key) and isinstance(value, float):
            values[key] = 0.0
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id") and value not in (None, 0, 1, 2):
            values[key] = 1
        elif key == "output_router_logits" or (key == "is_decoder" and value is False):
            values[key] = True
        elif key.endswith(("layer_types", "layers_block_type")) and isinstance(value, list) and value:
            kinds = list(dict.fromkeys(value))  # each kind of layer is there
            values[key] = [
                kinds[min(layer, len(kinds) - 1) if "mlp" in key else layer % len(kinds)] for layer in range(4)
            ]
    return {"model_type": kind} | values | OWN.get(kind, {})
