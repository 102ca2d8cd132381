"""What cannot work is told before the first step."""

import json

import pytest

from ostro import api
from ostro.api import load_recipe
from ostro.setup.resolving import resolve_model
from tests.automodel.test_weights import stock
from tests.chats import TEMPLATE, TOKENS, conversations, write_chats
from tests.ranks import train_on
from tests.support import RunFolder
from validation.small_models import small_config
from validation.survey import mixes_documents


@pytest.fixture
def folder(run_of, tmp_path):
    """Makes a model's folder, with changes to its config.json."""

    def make(**changes):
        api.export(run_of("phi3").path, tmp_path / "model", verify=False)
        config = tmp_path / "model/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return str(tmp_path / "model")

    return make


def refused(recipe, tmp_path, overrides, words):
    with pytest.raises(api.InputError, match=words):
        api.train(recipe, overrides | {"run_dir": str(tmp_path / "run")})
    assert not RunFolder(tmp_path / "run").has_begun()


@pytest.mark.parametrize(
    ("kind", "overrides", "words"),
    [
        ("phi3", {"parallel.tensor": 2}, "parallel.tensor cannot divide a model of transformers"),
        ("phi3", {"parallel.pipeline": 2}, "parallel.pipeline cannot divide"),
        ("gpt_oss", {"parallel.expert": 2}, "parallel.expert"),
        ("qwen3_next", {"data.mask_documents": True}, "Qwen3NextForCausalLM would ignore data.mask_documents"),
        ("lfm2", {"data.pack": "documents"}, "the masks between packed documents.*data.pack=stream"),
        ("phi3", {"parallel.context": 2}, "parallel.context cannot divide"),
        ("bert", {"model.config.is_decoder": False}, "BertLMHeadModel: it is not causal.*is_decoder=true"),
        ("opt", {"model.config.layerdrop": 0.1}, "ranks would skip different layers"),
        ("gpt_oss", {"runtime.compile": True}, "cannot be compiled as whole graphs"),
        ("phi3", {"runtime.arithmetic": "portable"}, "portable does not cover"),
        ("phi3", {"model.layers": 3}, "model.layers has no effect"),
        ("phi3", {"model.config.resid_pdrop": 0.1, "model.dropout": 0}, "model.dropout has no effect"),
        ("phi3", {"model.qk_norm": False}, "model.qk_norm has no effect"),
        ("phi3", {"model.config.layers": 3}, "layers is no key of Phi3Config"),
        ("llama", {"model.config.sliding_window": 8}, "sliding_window is no key of LlamaConfig"),
        ("llama", {"model.config.num_heads": 2}, "num_heads is no key of LlamaConfig"),
        ("phi3", {"model.base_width": 16}, "model.base_width has no effect"),
        ("phi3", {"model.rope_scaling": {"kind": "yarn", "factor": 2}}, "model.rope_scaling has no effect"),
        ("phi3", {"model.config.rope_parameters.rope_thta": 5}, "rope_parameters.rope_thta is no key"),
        ("phi3", {"model.preset": "gpt2-small"}, "model.preset names one of Ostro's own"),
        ("phi3", {"model.config.hiden_size": 64}, "hiden_size is no key of Phi3Config.*hidden_size"),
        ("phi3", {"model.config.attn_implementation": "someone/kernel"}, "is sdpa or eager"),
        ("phi3", {"model.config.model_type": "phi33"}, "no causal language model of the model_type 'phi33'"),
        ("phi3", {"model.config.vocab_size": 100}, "the tokenizer has 301 tokens"),
        ("phi3", {"data.seq_len": 128}, "exceeds the model's context"),
        ("phi3", {"model.implementation": "ostro"}, "model.config"),
    ],
)
def test_a_recipe_is_refused_by_name(recipe_of, tmp_path, kind, overrides, words):
    refused(recipe_of(kind), tmp_path, overrides, words)


@pytest.mark.parametrize("key", ["data.train", "data.validation"])
def test_conversations_are_not_packed_for_a_model_that_would_mix_them(recipe_of, tmp_path, key):
    chats = write_chats(tmp_path / "chats.jsonl", [each for each in conversations(40) if len(each) == 2])
    settings = {
        key: str(chats),
        "tokenizer.add_tokens": TOKENS,
        "tokenizer.chat_template": TEMPLATE,
        "data.seq_len": 64,
    }
    refused(recipe_of("lfm2"), tmp_path, settings, "Set data.pack=stream")
    assert train_on(1, recipe_of("lfm2"), tmp_path / "run", settings | {"data.pack": "stream"}, 1).last_step() == 1


def test_the_survey_would_see_documents_that_are_mixed():
    assert mixes_documents(stock("lfm2")) and not mixes_documents(stock("phi3"))


def test_a_family_that_ostro_lacks_is_offered_transformers(tiny, tmp_path, folder):
    refused(tiny | {"model": {"from": folder()}}, tmp_path, {}, "set model.implementation=transformers")


def test_quantised_weights_are_refused_but_their_config_serves(tiny, tmp_path, folder):
    model = folder(quantization_config={"quant_method": "mxfp4"})
    recipe = tiny | {"model": {"implementation": "transformers"}}
    refused(recipe, tmp_path, {"model.from": model}, r"quantised weights \(quantization_config, mxfp4\)")
    fresh = resolve_model(load_recipe(recipe, {"model.config": model}), 301)
    assert "quantization_config" not in fresh.model.config


def test_a_change_to_a_config_takes_effect_or_is_refused(tiny, tmp_path, folder):
    model = folder(rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    recipe = tiny | {"model": {"implementation": "transformers", "config": model}}
    overrides = ["model.config.num_hidden_layers=3", "model.config.rope_parameters.rope_theta=5e5"]
    changed = resolve_model(load_recipe(recipe, overrides), 301).model
    assert changed.layers == 3 and changed.config["rope_parameters"] == {"rope_type": "default", "rope_theta": 5e5}
    refused(recipe, tmp_path, {"model.config.rope_theta": 5e5}, "Set model.config.rope_parameters.rope_theta")
    starting = tiny | {"model": {"implementation": "transformers", "from": model}}
    refused(starting, tmp_path, {"model.config.intermediate_size": 8}, "gate_up_proj.weight the shape")


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("kind", "in_file", "change", "words"),
    [
        ("deepseek_v3", {"rope_scaling": YARN}, {"rope_parameters": {"rope_theta": 5e5}}, "config's own rope_scaling"),
        ("deepseek_v3", {"rope_parameters": {"rope_theta": 5e5}}, {"rope_scaling": YARN}, "would replace"),
        ("qwen3_moe", {"num_local_experts": 8}, {"num_experts": 4}, "takes num_local_experts=8"),
        ("qwen2", {"use_sliding_window": False}, {"sliding_window": 8}, "Qwen2Config takes sliding_window=None"),
    ],
)
def test_a_change_that_other_keys_of_the_file_would_undo_is_refused(tiny, tmp_path, kind, in_file, change, words):
    (tmp_path / "config.json").write_text(json.dumps(small_config(kind) | in_file))
    model = {"implementation": "transformers", "config": {"path": str(tmp_path / "config.json")} | change}
    refused(tiny | {"model": model}, tmp_path, {}, words)


def test_a_fork_may_change_the_rope_base_of_a_config_in_the_older_spelling(recipe_of):
    parent = resolve_model(load_recipe(recipe_of("phi3", rope_theta=1e4)), 301)
    fork = parent.with_values({"model.config.rope_parameters": {"rope_theta": 5e5}})
    assert resolve_model(fork, 301, parent).model.config["rope_parameters"] == {"rope_theta": 5e5}


def test_a_fork_turns_dropout_off_by_the_configs_own_key(recipe_of):
    parent = resolve_model(load_recipe(recipe_of("phi3", resid_pdrop=0.1)), 301)
    assert parent.model.dropout == 0.1
    with pytest.raises(api.InputError, match=r"model\.dropout has no effect"):
        resolve_model(parent.with_values({"model.dropout": 0}), 301, parent)
    assert resolve_model(parent.with_values({"model.config.resid_pdrop": 0.0}), 301, parent).model.dropout == 0


def test_code_in_a_folder_is_never_run(tiny, tmp_path, folder):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = folder(auto_map=classes)
    (tmp_path / "model/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    recipe = tiny | {"model": {"implementation": "transformers", "from": model}}
    run = train_on(1, recipe, tmp_path / "trained", {"train.steps": 1})
    assert api.verify(model).passed and "auto_map" not in run.recipe.model.config
    folder(auto_map=classes, model_type="own")
    refused(recipe, tmp_path, {}, "never runs code from a model's folder")
    assert (tmp_path / "model/own.py").exists() and not (tmp_path / "ran").exists()


def test_a_model_that_is_not_causal_is_not_scored(tokenizer, corpus, tmp_path):
    stock("bert", is_decoder=False).save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    with pytest.raises(api.InputError, match="it is not causal"):
        api.evaluate(tmp_path, data=corpus, nproc=1)


def test_a_resume_with_another_config_is_refused(recipe_of, run_of):
    overrides = {"run_dir": str(run_of("phi3").path)}
    with pytest.raises(api.InputError, match=r"model\.config\.rms_norm_eps"):
        api.train(recipe_of("phi3", rms_norm_eps=0.1), overrides)


def test_transformers_takes_the_place_of_a_shipped_recipes_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(small_config("phi3") | {"max_position_embeddings": 1024}))
    overrides = {"model.config": str(tmp_path / "config.json"), "model.implementation": "transformers"}
    assert resolve_model(load_recipe("quickstart", overrides), 301).model.stock.class_name == "Phi3ForCausalLM"


def test_a_fork_may_lengthen_the_context_and_keeps_its_shapes(run_of, tmp_path):
    fork = {"fork": {"from": str(run_of("phi3").path)}, "train": {"steps": 11}}
    refused(fork, tmp_path, {"model.config.num_hidden_layers": 3}, "blocks.3.* the shape None")
    refused(fork, tmp_path, {"model.config.rms_norm_epsilon": 0.1}, "Did you mean rms_norm_eps")
    run = train_on(1, fork, tmp_path / "longer", {"data.seq_len": 80, "model.config.max_position_embeddings": 80})
    assert run.last_step() == 11 and run.recipe.model.context == 80
