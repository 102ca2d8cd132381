import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from ostro import api
from ostro.api import InputError
from ostro.config.architecture import derive_sizes
from ostro.config.presets import PRESETS
from ostro.hf import writing
from ostro.hf.families import family_of, read_config
from ostro.model import cost
from ostro.model.loss import LossSettings
from ostro.setup.models import open_model
from tests.models import CONFIGS, load_ours, load_theirs, random_ids, save_reference, their_gradients
from tests.support import LLAMA, bits, unseen_documents


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_gradients_match_transformers_and_an_export_gives_the_tensors_back(tmp_path, name):
    reference, ids = save_reference(name, tmp_path / "in"), random_ids(2, 257)
    ours, source = load_ours(tmp_path / "in"), open_model(tmp_path / "in")
    logits = reference(ids[:, :-1]).logits
    torch.testing.assert_close(ours(ids[:, :-1]), logits, atol=1e-4, rtol=0)
    F.cross_entropy(logits.mT, ids[:, 1:]).backward()
    ours.loss(ids[:, :-1], ids[:, 1:], None, LossSettings(1 / 512))[0].backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters()}
    torch.testing.assert_close(
        gradients, their_gradients(reference, source.family, source.architecture), atol=1e-6, rtol=1e-4
    )

    (exported,) = api.export(tmp_path / "in", tmp_path / "out")
    assert exported.max_abs_diff < 1e-4 and exported.architecture == type(reference).__name__
    torch.testing.assert_close(
        *(load_file(tmp_path / each / "model.safetensors") for each in ("in", "out")), atol=0, rtol=0
    )
    torch.testing.assert_close(load_theirs(tmp_path / "out")(ids[:, :-1]).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_has_transformers_parameter_count(preset):
    from transformers import AutoConfig, AutoModelForCausalLM

    architecture = derive_sizes(PRESETS[preset])
    config = family_of(architecture).config_of(architecture)
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    assert cost.parameters(architecture) == api.plan(preset).parameters == reference.num_parameters()


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("gpt2-small", 124_439_808),
        ("llama-2-7b", 6_738_415_616),
        ("gemma-2-2b", 2_614_341_888),
        ("gemma-2-27b", 27_227_128_320),
    ],
)
def test_presets_have_the_published_sizes(preset, published):
    assert cost.parameters(derive_sizes(PRESETS[preset])) == published


def config_of(preset):
    return family_of(derive_sizes(PRESETS[preset])).config_of(derive_sizes(PRESETS[preset]))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_scaling": {"type": "linear", "factor": 4, "mscale": 2}}, "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 32"),
        ({"rope_parameters": {"rope_theta": 500.0}, "rope_scaling": {"type": "linear", "factor": 2}}, "State it once"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"num_hidden_layers": "32"}, "num_hidden_layers"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(InputError, match=named):
        read_config(config_of("llama-2-7b") | change)


def test_a_key_that_the_class_never_reads_is_passed_over():
    idle = {"rope_interleaved": True, "rotary_emb_base": 500.0}
    assert read_config(config_of("llama-2-7b") | idle) == read_config(config_of("llama-2-7b"))


def test_gemmas_legacy_activation_is_ignored_and_even_layers_are_local():
    config = {
        key: value for key, value in config_of("gemma-2-27b").items() if key not in ("hidden_activation", "layer_types")
    }
    model = read_config(config | {"hidden_act": "gelu"})[1]
    assert (model.activation, model.query_scalar, model.head_size) == ("geglu_tanh", 144, 128)
    assert [model.window_of(layer) for layer in range(4)] == [4096, None, 4096, None]


def test_rope_scaling_is_written_as_both_major_versions_read_it():
    from transformers import AutoConfig

    config = config_of("llama-3.2-1b")
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"], config["rope_scaling"]["factor"]) == (
        5e5,
        "llama3",
        32,
    )
    read = AutoConfig.for_model(**config).rope_parameters
    assert (read["rope_theta"], read["rope_type"], read["factor"]) == (5e5, "llama3", 32)


def test_sharded_files_are_written_and_read(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 50_000)
    reference, ids = save_reference("neox", tmp_path / "in"), random_ids(1, 9)
    api.export(tmp_path / "in", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    torch.testing.assert_close(load_ours(tmp_path / "out")(ids), reference(ids).logits, atol=1e-4, rtol=0)


def test_tensors_that_do_not_fit_the_config_and_pickles_are_refused(tmp_path):
    save_reference("llama", tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(weights | {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}, tmp_path / "other")
    (tmp_path / "other").replace(path)
    with pytest.raises(InputError, match=r"q_proj\.bias"):
        load_ours(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="never unpickles"):
        load_ours(tmp_path)


def test_each_exported_step_gives_the_validation_loss_logged_at_it(trained, tmp_path):
    from transformers import AutoTokenizer

    exports = api.export(trained.path, tmp_path, all_checkpoints=True)
    tokenizer, losses = AutoTokenizer.from_pretrained(exports[0].path), {}
    stream = [
        token for text in unseen_documents(13, seed=1) for token in [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    ]
    inputs, targets = torch.tensor([stream[-1], *stream[:-1]]).split(16), torch.tensor(stream).split(16)
    for export in exports:
        model = load_theirs(export.path)
        total = sum(F.cross_entropy(model(x[None]).logits[0], y, reduction="sum") for x, y in zip(inputs, targets))
        losses[export.step] = total.item() / len(stream)
    logged = {line["step"]: line["loss"] for line in trained.evals if line["task"] == "validation"}
    assert {step: losses[step] for step in (2, 4)} == pytest.approx(logged, abs=1e-5)
    assert losses[0] > losses[2] + 0.01 > losses[4] + 0.02
    assert trained.metrics.last()["fingerprint"] in (tmp_path / "step-00000004/README.md").read_text()


@pytest.mark.parametrize(
    "family", [{}, LLAMA, LLAMA | {"model.preset": "qwen2.5-7b"}, LLAMA | {"model.preset": "gemma-2-2b"}]
)
def test_an_export_tokenizes_and_generates_as_we_do_and_never_a_spare_row(train, tmp_path, family):
    from transformers import AutoTokenizer

    settings = {
        "tokenizer": {"train": {"vocab_size": 300}, "bos": True},
        "model.vocab_size": 3000,
        "model.init_std": 0.3,
    }
    run = train(overrides=family | settings | {"train.steps": 1})
    api.export(run.path, tmp_path / "out")
    tokenizer, prompt = AutoTokenizer.from_pretrained(tmp_path / "out"), "the café  sees 2024 boats"
    inputs = tokenizer(prompt, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == run.tokenizer.prefix + run.tokenizer.encode(prompt)
    inputs = tokenizer("the cat", return_tensors="pt")
    theirs = load_theirs(tmp_path / "out").generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    assert theirs.max() < 300
    assert tokenizer.decode(theirs[1:]) == "the cat" + api.generate(run.path, "the cat", max_tokens=8, temperature=0)


def test_a_mix_that_no_class_expresses_is_noted_and_then_refused(train, tmp_path, caplog):
    run = train(overrides={"model.activation": "swiglu"})
    assert "can be trained but not exported" in caplog.text
    with pytest.raises(InputError, match=r"GPT2LMHeadModel, cannot have model\.activation=swiglu"):
        api.export(run.path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_overwrites_only_an_earlier_export(trained, tmp_path):
    for step in (0, 2):
        api.export(trained.path, tmp_path / "out", step=step, dtype="bf16")
    assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "bfloat16"
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(InputError, match="not an earlier export"):
        api.export(trained.path, tmp_path)


def test_checkpoints_are_pushed_as_revisions(trained, tmp_path, monkeypatch):
    """The hub is never written to in a test, so the calls are only checked against the client's signatures."""
    from unittest.mock import create_autospec

    import huggingface_hub

    monkeypatch.setattr(huggingface_hub, "HfApi", hub := create_autospec(huggingface_hub.HfApi))
    api.export(trained.path, tmp_path, all_checkpoints=True, push="me/model", verify=False)
    uploads = [
        (c.kwargs["folder_path"].name[-1], c.kwargs["revision"]) for c in hub.return_value.upload_folder.mock_calls
    ]
    assert uploads == [("0", "step0"), ("2", "step2"), ("4", "step4"), ("4", None)]


@pytest.mark.parametrize("name", ["gpt2", "neox", "gemma2"])
def test_training_goes_on_from_imported_weights_on_any_layout(train, tmp_path, name):
    reference = save_reference(name, tmp_path / "in")
    settings = {
        "model.from": str(tmp_path / "in"),
        "model.layers": 3,
        "model.width": 32,
        "model.heads": 4,
        "train.steps": 2,
    }
    run = train(overrides=settings)
    batch = run.batches().read(run.batches().sequences(1))
    expected = F.cross_entropy(reference(torch.from_numpy(batch.inputs)).logits.mT, torch.from_numpy(batch.targets))
    assert bits(run)[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert bits(train("sharded", settings | {"parallel.shard": "full"}, ranks=3)) == bits(run)
    with pytest.raises(InputError, match=r"model\.layers is 2"):
        train("shallow", settings | {"model.layers": 2})


def test_imported_weights_are_not_trained_under_another_tokenizer(train, trained, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    api.export(trained.path, folder := tmp_path / "checkpoints/mine", verify=False)
    with pytest.raises(InputError, match="tokenizer=null"):
        train(overrides={"model.from": str(folder), "tokenizer": {"train": {"vocab_size": 280}}})
    assert train(overrides={"model.from": str(folder), "tokenizer": None}).tokenizer.digest == trained.tokenizer.digest


def test_a_published_models_own_files_are_carried_over(trained, tmp_path):
    api.export(trained.path, tmp_path / "in", verify=False)
    (tmp_path / "in/chat_template.jinja").write_text("{{ messages }}")
    api.export(tmp_path / "in", tmp_path / "out", verify=False)
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages }}"
