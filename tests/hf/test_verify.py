import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ostro import api
from ostro.api import InputError
from ostro.config.architecture import derive_sizes
from ostro.config.presets import PRESETS
from ostro.hf.families import family_of
from ostro.hf.tensors import file_tensors
from ostro.hf.writing import write_model
from ostro.model import attention, transformer
from ostro.model.weights import initial_weights
from tests.models import CONFIGS, YARN, load_theirs, ropes, save_reference

GLOBAL_FIRST = ["full_attention", "sliding_attention", "full_attention"]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_right_model_passes(tmp_path, name):
    save_reference(name, tmp_path)
    result = api.verify(tmp_path)
    assert (result.passed, result.first_divergence, result.positions) == (True, None, 256)
    assert result.max_kl < 1e-9 and len(result.sub_block_errors) == (21 if "gemma" in name else 15)


@pytest.mark.parametrize(
    ("name", "fault", "place"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 11000.0}}, "blocks.0.attention"),
        ("gemma2", {"attn_logit_softcapping": None}, "blocks.0.attention"),
        ("gemma2", {"final_logit_softcapping": None}, "head"),
        ("gemma2", {"layer_types": GLOBAL_FIRST}, "blocks.0.attention"),
        ("gemma2", {"sliding_window": 5}, "blocks.0.attention"),
        ("gemma2", {"query_pre_attn_scalar": 16}, "blocks.0.attention"),
        ("gemma2", {"hidden_activation": "gelu"}, "blocks.0.mlp"),
        ("gpt2", {"activation_function": "gelu"}, "blocks.0.mlp"),
        ("llama", {"rms_norm_eps": 1e-5}, "blocks.0.attention_norm"),
        ("gpt2-stable", {"scale_attn_by_inverse_layer_idx": False}, "blocks.1.attention"),
        ("olmoe", {"norm_topk_prob": True}, "blocks.0.mlp"),
        ("qwen3-moe", {"norm_topk_prob": False}, "blocks.1.mlp"),
        ("mixtral", {"num_experts_per_tok": 3}, "blocks.0.mlp"),
        ("qwen2-moe", {"num_experts_per_tok": 2}, "blocks.1.mlp"),
        ("yarn", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "blocks.0.attention"),
        ("yarn", {"rope_parameters": YARN | {"truncate": False}}, "blocks.0.attention"),
        ("olmo3", {"rope_parameters": ropes(YARN, 1.1e4)}, "blocks.0.attention"),
        ("olmo3", {"rope_parameters": {"full_attention": YARN, "sliding_attention": YARN}}, "blocks.0.attention"),
        ("olmo3", {"rope_parameters": ropes(YARN | {"beta_slow": 4.0}, 1e4)}, "blocks.1.attention"),
        ("gemma3", {"rope_parameters": ropes({"rope_theta": 1e6}, 100.0)}, "blocks.1.attention"),
        ("smollm3", {"no_rope_layers": [1, 0, 0]}, "blocks.2.attention"),
        ("granite", {"logits_scaling": 0.4}, "head"),
        ("granite", {"embedding_multiplier": 1.0}, "embedding"),
    ],
    ids=str,
)
def test_a_fault_planted_in_the_config_is_found_where_it_is(tmp_path, name, fault, place):
    save_reference(name, tmp_path / "right")
    config = shutil.copytree(tmp_path / "right", tmp_path / "wrong") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fault))
    result = api.verify(tmp_path / "wrong", against=tmp_path / "right")
    assert (result.passed, result.first_divergence) == (False, place)


def test_a_field_without_data_is_refused(trained):
    with pytest.raises(InputError, match="--field names a column of --data"):
        api.verify(trained.path, field="body")


def test_gate_and_up_swapped_in_one_layer(tmp_path):
    save_reference("llama", tmp_path / "right")
    weights = load_file(tmp_path / "right/model.safetensors")
    gate, up = (f"model.layers.2.mlp.{part}_proj.weight" for part in ("gate", "up"))
    shutil.copytree(tmp_path / "right", tmp_path / "wrong")
    save_file(weights | {gate: weights[up], up: weights[gate]}, tmp_path / "wrong/model.safetensors")
    assert api.verify(tmp_path / "wrong", against=tmp_path / "right").first_divergence == "blocks.2.mlp"


@pytest.mark.parametrize("std", [0.2, 0])
def test_the_wrong_rope_pairing_even_at_the_default_initialisation(tmp_path, monkeypatch, std):
    def neighbours_paired(x, cos, sin):
        return attention.rotate(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)

    save_reference("llama", tmp_path, std)
    monkeypatch.setattr(transformer, "rotate", neighbours_paired)
    result = api.verify(tmp_path)
    assert (result.passed, result.first_divergence) == (False, "blocks.0.attention")


def test_the_input_runs_past_a_long_window(tmp_path):
    for name, window in (("right", 700), ("wrong", 701)):
        save_reference("mistral", tmp_path / name, sliding_window=window, max_position_embeddings=4096)
    assert api.verify(tmp_path / "wrong", against=tmp_path / "right", tokens=700).passed
    assert api.verify(tmp_path / "wrong", against=tmp_path / "right").first_divergence == "blocks.0.attention"


def test_golden_files_are_written_and_read_with_padding(trained, tmp_path):
    golden = tmp_path / "golden.jsonl"
    assert api.verify(trained.path, write_golden=golden).passed
    records = [json.loads(line) for line in golden.read_text().splitlines()]
    assert records[0]["tokens"] == trained.tokenizer.encode(records[0]["prompt"])
    padded = [record | {"logits": [[*row, 9.0, 9.0] for row in record["logits"]]} for record in records]
    golden.write_text("\n".join(map(json.dumps, padded)))
    assert api.verify(trained.path, golden=golden).passed
    assert not api.verify(trained.path, golden=golden, step=2).passed


@pytest.mark.parametrize(("token", "logit"), [(1.5, 0), ("1", 0), (True, 0), (float("inf"), 0), (1, float("nan"))])
def test_a_golden_file_with_a_senseless_number_is_refused(trained, tmp_path, token, logit):
    record = {"tokens": [token], "logits": [[logit] * trained.recipe.model.vocab_size]}
    (tmp_path / "golden.jsonl").write_text(json.dumps(record))
    with pytest.raises(
        InputError, match="line 1: " + ("a logit is not finite" if logit else "the tokens must be whole")
    ):
        api.verify(trained.path, golden=tmp_path / "golden.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_released_weights(tmp_path, name):
    from transformers import AutoTokenizer

    from ostro.setup.models import open_model

    torch.set_num_threads(2)
    try:
        result = api.verify(name, data=shutil.__file__, tokens=512)
        assert result.passed and result.max_kl < 1e-7 and result.positions == 512
        api.export(name, tmp_path, verify=False)
        tokenizer, prompt = AutoTokenizer.from_pretrained(tmp_path), "The river that runs through the town"
        theirs = load_theirs(name).generate(
            **tokenizer(prompt, return_tensors="pt"), max_new_tokens=32, do_sample=False
        )
        assert prompt + api.generate(name, prompt, max_tokens=32, temperature=0) == tokenizer.decode(theirs[0])
    finally:
        torch.set_num_threads(1)
    original = load_file(open_model(name).folder / "model.safetensors")
    exported = {
        key.removeprefix("transformer."): value for key, value in load_file(tmp_path / "model.safetensors").items()
    }
    parameters = {key: value for key, value in original.items() if not key.endswith(".attn.bias")}
    torch.testing.assert_close(exported, parameters, atol=0, rtol=0)


@pytest.mark.slow
def test_a_pair_of_gemma_27b_blocks_at_their_real_width(tmp_path):
    model = derive_sizes(PRESETS["gemma-2-27b"] | {"layers": 2, "vocab_size": 512, "window": 64, "init_std": 0.04})
    write_model(
        tmp_path,
        family_of(model),
        model,
        file_tensors(family_of(model), model, initial_weights(model, 0)),
        None,
        {},
        torch.bfloat16,
    )
    result = api.verify(tmp_path, tokens=256)
    shutil.rmtree(tmp_path)
    assert result.passed and result.max_kl < 1e-7
