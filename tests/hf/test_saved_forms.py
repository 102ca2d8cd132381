"""Configs and weights, as old and new versions of transformers save them, give transformers' logits."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ostro.api import InputError
from tests.models import edit_json, load_ours, load_theirs, random_ids, save_reference

OLD_ROPE = {"rope_parameters": ..., "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
IDLE = {
    "max_sequence_length": 7,
    "auto_map": {"AutoModelForCausalLM": "own.Model"},
    "no_repeat_ngram_size": 3,
    "suppress_tokens": [5],
    "early_stopping": True,
    "max_new_tokens": 9,
    "is_causal": True,
}
# Each form's model, its changes to config.json, and whether they change the logits.
FORMS = {
    "idle": ("llama", IDLE, False),
    "all-layers-full": ("llama", {"layer_types": ["full_attention"] * 3}, False),
    "defaults-left-out": (
        "llama",
        dict.fromkeys(("head_dim", "hidden_act", "mlp_bias", "rope_parameters"), ...),
        False,
    ),
    "old-theta": ("llama", OLD_ROPE | {"rope_scaling": None}, True),
    "old-linear": ("llama", OLD_ROPE | {"rope_scaling": {"type": "linear", "factor": 2.0}}, True),
    "llama3-without-a-length": ("llama", OLD_ROPE | {"rope_scaling": LLAMA3}, True),
    "theta-beside-parameters": ("llama", {"rope_theta": 500.0}, False),
    "old-neox": ("neox", {"rope_parameters": ..., "rotary_pct": 0.5, "rotary_emb_base": 500, "rope_theta": 500}, True),
    "mistral-without-a-window": ("mistral", {"sliding_window": None}, True),
    "old-qwen": ("qwen2", {"layer_types": ..., "max_window_layers": 0}, True),
    "qwen-window-off": ("qwen2", {"layer_types": ..., "use_sliding_window": False}, True),
    "old-gemma": ("gemma2", {"layer_types": ..., "hidden_act": "gelu", "sliding_window_size": 4}, False),
    "gemma-without-caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}, True),
    "old-gpt2": ("gpt2", {"n_ctx": 9, "n_inner": ..., "tie_word_embeddings": ..., "scale_attn_weights": False}, True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_config_gives_transformers_logits(tmp_path, form):
    name, changes, matters = FORMS[form]
    ids = random_ids(1, 24)
    before = save_reference(name, tmp_path)(ids).logits
    edit_json(tmp_path / "config.json", changes)
    logits = load_ours(tmp_path)(ids)
    torch.testing.assert_close(logits, load_theirs(tmp_path)(ids).logits, atol=1e-4, rtol=0)
    assert bool((logits - before).abs().max() > 1e-3) == matters


def test_a_theta_that_gpt_neox_would_ignore_is_refused(tmp_path):
    save_reference("neox", tmp_path)
    edit_json(tmp_path / "config.json", {"rope_parameters": ..., "rope_theta": 500})
    with pytest.raises(InputError, match="transformers takes 10000"):
        load_ours(tmp_path)


def without_prefix(tensors):
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks


def head_only(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}


def both_of_a_tied_pair(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def mixed_dtypes(tensors):
    return {name: tensor.bfloat16() if tensor.dim() == 2 else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("name", "resave"),
    [("gpt2", without_prefix), ("llama3", head_only), ("llama3", both_of_a_tied_pair), ("llama", mixed_dtypes)],
)
def test_weights_give_transformers_logits(tmp_path, name, resave):
    save_reference(name, tmp_path)
    save_file(resave(load_file(tmp_path / "model.safetensors")), tmp_path / "resaved", {"format": "pt"})
    (tmp_path / "resaved").replace(tmp_path / "model.safetensors")
    ids = random_ids(1, 24)
    torch.testing.assert_close(load_ours(tmp_path)(ids), load_theirs(tmp_path)(ids).logits, atol=1e-4, rtol=0)


def test_an_adapter_a_broken_index_and_a_tensor_in_two_shards_are_refused(tmp_path):
    save_reference("llama", tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="applies no adapter"):
        load_ours(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    save_file({"model.norm.weight": torch.zeros(32)}, tmp_path / "b.safetensors")
    for shards, message in (([], "no weight_map"), ({"x": "a.safetensors", "y": "b.safetensors"}, "is in both")):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        with pytest.raises(InputError, match=message):
            load_ours(tmp_path)
