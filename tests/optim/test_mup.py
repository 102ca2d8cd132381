"""muP: its rules, what they do to the activations, and its export."""

from contextlib import nullcontext

import pytest
import torch

from ostro import api
from ostro.api import InputError, load_recipe
from tests.models import edit_json, load_theirs, random_ids
from tests.support import LLAMA, bits
from tests.train.test_step import trainer_of

WIDE = {"model.width": 48, "model.base_width": 16, "model.init_std": 0.3, "train.steps": 2, "optim.lr": 0.05}
CLASSES = {
    "GPT2LMHeadModel": {},
    "LlamaForCausalLM": LLAMA,
    "Qwen3ForCausalLM": {"model.preset": "qwen3-0.6b", "optim.name": "muon"},
    "Gemma3ForCausalLM": {"model.preset": "gemma-3-1b"},
    "MixtralForCausalLM": LLAMA | {"model.experts": 4},
}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_at_the_base_width_only_the_default_init_std_changes(train, optimizer):
    settings = {"optim.name": optimizer, "train.steps": 2}
    plain = train("plain", settings | {"model.init_std": 0.64 / 16**0.5})
    assert bits(train("mup", settings | {"model.base_width": 16})) == bits(plain) != bits(train("usual", settings))


@pytest.mark.parametrize(("optimizer", "factor"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_rates_decays_and_first_weights_follow_the_width(train, optimizer, factor):
    settings = LLAMA | {"model.width": 64, "model.base_width": 16, "model.experts": 4, "optim.name": optimizer}
    settings["optim.groups"] = [{"match": "blocks.1", "lr_factor": 3}]
    parameters = trainer_of(train("run", settings, stop_at=0)).optimizer.parameters
    found = {shard.name: (each.lr_factor, each.lr_factor * each.weight_decay) for shard, each in parameters}
    assert found["blocks.0.attention.q.weight"] == found["blocks.0.mlp.experts.down"] == pytest.approx((factor, 0.1))
    assert found["blocks.1.attention.q.weight"] == pytest.approx((3 * factor, 0.3))
    assert found["blocks.0.mlp.router.weight"] == pytest.approx((1 / 4, 0.1))
    assert (found["embedding.tokens"], found["head"], found["norm.weight"]) == ((1, 0.1), (1, 0.1), (1, 0))
    sizes = {shard.name: float(shard.weight.std()) for shard, _ in parameters}
    assert (sizes["head"], sizes["blocks.0.mlp.experts.up"]) == pytest.approx((0.16, 0.08), rel=0.05)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_activations_keep_their_size_where_the_controls_grow(train, optimizer):
    def sizes(width, base):
        settings = LLAMA | {"model.width": width, "model.heads": width // 16, "model.base_width": base}
        settings |= {"optim": {"name": optimizer, "lr": 0.01, "warmup_steps": 0, "schedule": "constant"}}
        settings |= {"train.steps": 4, "probes.every": 4, "eval.max_tokens": 16, "eval.sample_tokens": 0}
        probes = train(f"{width}-{base}", settings).probes.last()["activation"]
        return torch.tensor([probes[f"blocks.{layer}"]["moments"]["rms"] for layer in (0, 1)])

    assert (sizes(256, 32) / sizes(32, 32)).log2().abs().max() < 1
    assert (sizes(256, None) / sizes(32, None)).log2().min() > 1


@pytest.mark.parametrize("name", CLASSES)
def test_the_export_is_the_stock_class_with_the_same_logits(train, tmp_path, name):
    run = train("run", CLASSES[name] | WIDE | {"model.base_head_size": 8})
    (result,) = api.export(run.path, tmp_path / "export")
    assert result.architecture == name and result.max_abs_diff < 1e-4
    ids, theirs = random_ids(2, 16), load_theirs(tmp_path / "export")
    torch.testing.assert_close(api.load(run.path).model(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="only fp32") if run.recipe.model.norm == "rms_offset" else nullcontext():
        assert api.export(run.path, tmp_path / "low", dtype="bf16")[0].max_abs_diff < 1e-4
    if name == "LlamaForCausalLM":
        assert api.verify(run.path).passed
        edit_json(tmp_path / "export/config.json", {"rope_theta": 3.0})
        assert not api.verify(run.path, against=tmp_path / "export").passed


def test_size_gives_the_rate_of_the_base_width_only_under_mup():
    released = {2: 0.01, 12: 0.0041, 32: 0.0025}
    assert {size: load_recipe("modern", [f"size={size}"]).optim.lr for size in released} == released
    assert load_recipe("modern").model.base_width is None
    assert {load_recipe("modern-mup", [f"size={size}"]).optim.lr for size in released} == {0.01}
    assert load_recipe("modern", ["size=32", "model.base_width=768"]).optim.lr == released[12]
    assert load_recipe("modern-mup", ["size=12", "model.base_width=null"]).optim.lr == released[12]
    assert load_recipe("modern-mup", ["size=4", "optim.lr=0.5"]).optim.lr == 0.5


def test_what_mup_cannot_do_is_refused(train, trained, plugin):
    sgd = plugin('extend.optimizer("sgd")(torch.optim.SGD)') | {"optim.name": "sgd"}
    for settings, words in [
        (sgd | {"model.base_width": 8}, "knows none for sgd"),
        ({"model.base_head_size": 4}, "without model.base_width"),
        ({"model.base_width": 8, "fork.from": str(trained.path)}, "model.base_width is 8, but the weights"),
        ({"model.base_width": 8, "model.from": str(trained.path)}, "model.base_width is 8, but the weights"),
    ]:
        with pytest.raises(InputError, match=words):
            train("run", settings)
