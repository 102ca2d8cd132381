"""What is special to mixtures and to per-layer RoPE. `test_families` and `test_verify` cover every family alike."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ostro import api
from ostro.api import InputError
from ostro.config.architecture import derive_sizes
from ostro.config.presets import PRESETS
from ostro.hf import verification
from ostro.hf.families import family_of, read_config
from ostro.model.experts import MixtureOfExperts, TopK
from ostro.model.weights import parameter_shapes
from ostro.setup.models import open_model
from tests.hf.test_families import config_of
from tests.models import MIXTURES, load_ours, random_ids, save_reference


@pytest.mark.parametrize("name", MIXTURES)
def test_both_layouts_of_expert_tensors_give_the_same_rows_and_export_as_the_older(tmp_path, name):
    reference, ids = save_reference(name, tmp_path / "older"), random_ids(1, 40)
    reference.save_pretrained(tmp_path / "fused", save_original_format=False)
    older, fused = (load_file(tmp_path / each / "model.safetensors") for each in ("older", "fused"))
    assert any(key.endswith("gate_up_proj") for key in fused.keys() - older.keys())
    torch.testing.assert_close(load_ours(tmp_path / "fused")(ids), reference(ids).logits, atol=1e-4, rtol=0)
    sources = [open_model(tmp_path / each) for each in ("older", "fused")]
    for parameter, (rows, *_) in parameter_shapes(sources[0].architecture).items():
        whole = sources[0].weights(parameter, range(rows))
        for source in sources if ".experts." in parameter else ():
            for part in (range(0), range(5, 7), range(7, rows - 9), range(rows - 1, rows)):
                assert torch.equal(source.weights(parameter, part), whole[part.start : part.stop])
    api.export(tmp_path / "fused", tmp_path / "out", verify=False)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), older, atol=0, rtol=0)


def test_two_experts_swapped_in_one_layer_are_found(tmp_path):
    save_reference("mixtral", tmp_path / "right")
    weights = load_file(tmp_path / "right/model.safetensors")
    for matrix in ("w1", "w2", "w3"):
        one, other = (f"model.layers.1.block_sparse_moe.experts.{expert}.{matrix}.weight" for expert in (0, 3))
        weights[one], weights[other] = weights[other], weights[one]
    save_file(weights, shutil.copytree(tmp_path / "right", tmp_path / "wrong") / "model.safetensors")
    assert api.verify(tmp_path / "wrong", against=tmp_path / "right").first_divergence == "blocks.1.mlp"


def test_a_shared_expert_without_its_gate_is_found(tmp_path, monkeypatch):
    save_reference("qwen2-moe", tmp_path)
    monkeypatch.setattr(MixtureOfExperts, "forward", lambda self, x: self.experts(x, *self.router(x)) + self.shared(x))
    assert api.verify(tmp_path).first_divergence == "blocks.1.mlp"


def test_the_wrong_experts_are_found_though_ties_are_forgiven(tmp_path, monkeypatch):
    save_reference("olmoe", tmp_path)
    monkeypatch.setattr(TopK, "forward", lambda self, scores: scores.topk(self.k + 1).indices[..., 1:].sort(-1).values)
    assert api.verify(tmp_path).first_divergence == "blocks.0.mlp"


def test_a_tie_between_experts_is_no_fault(tmp_path, monkeypatch):
    reference = save_reference("olmoe", tmp_path)
    reference.model.layers[1].mlp.gate.weight.detach().zero_()
    reference.save_pretrained(tmp_path)
    assert api.verify(tmp_path).passed
    monkeypatch.setattr(verification, "NEAR_TIE", -1)
    assert api.verify(tmp_path).first_divergence == "blocks.1.mlp"


@pytest.mark.parametrize(
    ("preset", "change", "named"),
    [
        ("olmoe-1b-7b", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmoe-1b-7b", {"num_local_experts": 8}, "State one"),
        ("olmoe-1b-7b", {"num_experts_per_tok": 65}, "exceeds"),
        ("mixtral-8x7b", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("qwen3-30b-a3b", {"mlp_only_layers": ["first"]}, "mlp_only_layers"),
        ("smollm3-3b", {"no_rope_layers": [1, 0]}, "each layer"),
        ("gemma-3-1b", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("olmo-3-7b", {"rope_parameters": None, "rope_theta": 1e4}, "State both"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(preset, change, named):
    with pytest.raises(InputError, match=named):
        read_config(config_of(preset) | change)


@pytest.mark.parametrize("preset", ["smollm3-3b", "qwen3-30b-a3b"])
def test_a_released_configs_idle_window_key_is_passed_over(preset):
    assert read_config(config_of(preset) | {"max_window_layers": 28})[1] == read_config(config_of(preset))[1]


@pytest.mark.parametrize("change", [{"balance": "bias"}, {"router": "sigmoid"}], ids=str)
def test_routing_that_no_class_has_is_not_exported(change):
    with pytest.raises(InputError, match=f"OlmoeForCausalLM, cannot have model.{next(iter(change))}="):
        family_of(derive_sizes(PRESETS["olmoe-1b-7b"] | change))
