import json
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from ostro import api
from ostro.api import InputError
from ostro.config.architecture import derive_sizes, override
from ostro.config.fields import is_due
from ostro.config.loader import SHIPPED, load_recipe
from ostro.config.presets import PRESETS
from ostro.config.recipe import ResolvedOptim, TrainSection
from ostro.config.schema import GENERATED, json_schema, schema_keys
from ostro.config.timeline import Timeline, Totals
from ostro.hf.families import family_of
from ostro.optim.schedules import learning_rate
from ostro.setup.resolving import resolve_model


@pytest.fixture
def load(tmp_path):
    def from_text(text, *overrides):
        (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "r.yaml", overrides)

    return from_text


def test_scientific_notation_gives_numbers(load):
    recipe = load("optim: {lr: 1e-4}\ntrain: {tokens: 2e9}", "seed=1e3")
    assert (recipe.optim.lr, recipe.train.tokens, recipe.seed) == (1e-4, 2_000_000_000, 1000)
    assert load("train: {flops: 1e23}").train.flops == 10**23


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train: {steps: 1.5}", ["train.steps", "whole number"]),
        ("train: {steps: true}", ["train.steps"]),
        ("optim: {lr: .nan}", ["optim.lr", "finite"]),
        ("seed: 1\noptim:\n  warmup_step: 3", ["line 3", "optim.warmup_step", "optim.warmup_steps?"]),
        ("train: {lr: 0.1}", ["train.lr", "optim.lr?"]),
        ("optim: {learning_rate: 0.1}", ["optim.lr?"]),
        ("train: {gradient_accumulation_steps: 4}", ["train.micro_batch_size?"]),
        ("train: {gradient_checkpointing: true}", ["parallel.activation_checkpointing?"]),
        ("seq_len: 8", ["data.seq_len?"]),
        ("seed: 1\nseed: 2", ["line 2", "seed", "duplicate"]),
        ("data: {train: [a.txt, {path: b.txt, wieght: 2}]}", ["data.train.1.wieght", "data.train.weight?"]),
        ("model: {preset: gpt2-smal}", ["gpt2-small?"]),
        ("model: {activation: swish}", ["model.activation", "swiglu"]),
        ("train: {batch_size: 8, micro_batch_size: 3}", ["does not divide"]),
        ("train: {steps: 8, tokens: 3}", ["only one"]),
        ("checkpoint: {every: [[10, 100], [5, 50]]}", ["checkpoint.every", "rising"]),
        ("optim: {decay_steps: 5}", ["wsd"]),
        ("train: {precision: fp32, loss_scale: 8}", ["loss_scale", "no effect"]),
        ("data: {validation: a.txt, validation_fraction: 0.5}", ["validation_fraction", "no effect"]),
        ("guard: {skip_steps: [[4, 2]]}", ["guard.skip_steps", "ends before"]),
        ("optim: 3", ["optim should hold keys"]),
        ("seed: !!python/object/apply:os.getpid []", ["tags"]),
        ("extends: r.yaml", ["circle"]),
        ("a: " + "[" * 5000, ["deeper"]),
        ("#" * 300_000, ["KiB"]),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), ["expands"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_with_its_file(load, text, words):
    with pytest.raises(InputError) as caught:
        load(text)
    assert all(word in str(caught.value) for word in [*words, "r.yaml"]), caught.value


def test_a_mistake_is_traced_to_the_base_or_the_override_that_made_it(load, tmp_path):
    (tmp_path / "base.yaml").write_text("optim: {lrr: 1}")
    with pytest.raises(InputError, match=r"base\.yaml, line 1: unknown key optim\.lrr"):
        load("extends: base.yaml")
    with pytest.raises(InputError, match=r"overrides: unknown key trian\. Did you mean train\?"):
        load("seed: 1", "trian.steps=3")


def test_later_layers_win_and_withdraw_their_alternatives(load, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.yaml").write_text("extends: llama-tiny\nseed: 1\noptim: {eps: 1e-6}")
    (tmp_path / "sub/b.yaml").write_text("extends: a.yaml\nseed: 2")
    (tmp_path / "c.yaml").write_text("train: {tokens: 99}\ntokenizer: some/name")
    recipe = load("extends: [sub/b.yaml, c.yaml]", "data.train=*.jsonl", "data.train.field=007", "tokenizer.bos=true")
    assert (recipe.seed, recipe.optim.eps, recipe.optim.schedule) == (2, 1e-6, "wsd")
    assert (recipe.train.steps, recipe.train.tokens) == (None, 99)
    assert (recipe.tokenizer.path, recipe.tokenizer.train, recipe.tokenizer.bos) == ("some/name", None, True)
    assert (recipe.data.train[0].path, recipe.data.train[0].field) == ("*.jsonl", "007")


def test_an_override_reaches_one_item_of_a_list(load):
    recipe = load("data: {train: [{path: a, weight: 1}, {path: b, weight: 1}]}", "data.train.1.weight=[[2,5],[3,9]]")
    assert [source.weight for source in recipe.data.train] == [1, [(2, 5), (3, 9)]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_loads(load, encoding):
    assert load("seed: 4\r\nrun_dir: café\r\n".encode(encoding)).run_dir == "café"


def test_every_key_is_described():
    assert [key for key, field in schema_keys() if not field.description] == []


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("gradient accumulation", "train.micro_batch_size"),
        ("mixed precision", "train.precision"),
        ("gradient clipping", "optim.clip_norm"),
        ("gqa", "model.kv_heads"),
        ("fsdp", "parallel.shard"),
        ("loss spike", "guard.enabled"),
    ],
)
def test_a_key_is_found_by_the_usual_word_for_it(words, key):
    assert words in dict(schema_keys())[key].description.lower()


def test_a_mistake_is_told_without_importing_torch():
    program = "import sys\nfrom ostro.cli.main import main\ntry: main(['train', 'quickstart', 'optim.lrr=1'])\n"
    program += "except SystemExit as e: print(e.code, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "2 False\n"
    assert "optim.lr?" in done.stderr
    assert "Traceback" not in done.stderr


def test_resizing_a_preset_derives_what_belonged_to_the_old_size():
    small = derive_sizes(override(PRESETS["gemma-2-27b"], {"width": 96, "heads": 4}))
    assert (small.head_size, small.query_scalar, small.kv_heads, small.mlp_width) == (24, 24, 2, 256)
    assert derive_sizes(override(PRESETS["gemma-2-27b"], {"layers": 2})).query_scalar == 144


def test_a_staged_cadence():
    assert [step for step in range(1, 41) if is_due([(2, 6), (10, 30)], step)] == [2, 4, 6, 10, 20, 30, 40]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant", "final_lr_fraction": 0.1}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear"}, [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ({"schedule": "cosine"}, [0.5, 1, 0.882843, 0.6, 0.317157, 0.2]),
        ({"schedule": "wsd", "decay_steps": 2}, [0.5, 1, 1, 1, 0.6, 0.2]),
    ],
)
def test_schedules(settings, expected):
    optim = ResolvedOptim(lr=1, warmup_steps=2, **{"final_lr_fraction": 0.2} | settings)
    assert [learning_rate(optim, 6, step) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


def test_a_ramp_and_a_budget():
    train = TrainSection(batch_size=8, batch_ramp=[(2, 2), (4, 3)], tokens=161)
    timeline = Timeline(train, Totals(sequences=1, tokens=10), Totals())
    assert [timeline.sequences(step) for step in range(1, 5)] == [range(2), range(2, 4), range(4, 8), range(8, 16)]
    assert timeline.length() == 5


@pytest.mark.parametrize("name", GENERATED)
def test_the_generated_docs_are_current(name):
    assert (Path(__file__).parents[2] / "docs" / name).read_text() == GENERATED[name](), "run `make docs`"


def test_the_reference_has_the_everyday_keys_first_and_ostros_own_last():
    _, *parts = GENERATED["recipe-reference.md"]().split("\n## ")
    for key, place in (("optim.lr", 0), ("plugins", 0), ("guard.sigmas", 1), ("plugins.sha256", 2), ("pins.data", 2)):
        assert [number for number, part in enumerate(parts) if f"| `{key}` |" in part] == [place]


def test_the_json_schema_takes_the_shipped_recipes_and_finds_mistakes():
    validator = Draft202012Validator(json.loads(json_schema()))
    validator.check_schema(validator.schema)
    for path in SHIPPED.iterdir():
        validator.validate(json.loads(json.dumps(YAML(typ="safe").load(path))))
    for mistake in ({"optim": {"lrr": 1}}, {"train": {"steps": 0}}, {"data": {"train": [{"pth": "a"}]}}, {"size": "x"}):
        assert not validator.is_valid(mistake)


def test_a_section_with_every_key_commented_out_changes_nothing(load):
    assert load("extends: llama-tiny\noptim:\n  # lr: 1\n").optim.lr == 3e-3


@pytest.mark.parametrize("size", [1, 2, 12, 33])
def test_one_size_makes_a_modern_recipe_that_is_a_qwen3(size):
    recipe = load_recipe("modern", ["optim.lr=0.5", f"size={size}"])
    plan, model = api.plan(recipe), resolve_model(recipe, 4096).model.architecture
    assert (model.layers, model.width, recipe.optim.lr, recipe.optim.name) == (size, 64 * size, 0.5, "muon")
    assert plan.tokens / plan.non_embedding_parameters == pytest.approx(20, rel=0.05)
    assert family_of(model).class_name == "Qwen3ForCausalLM"


def test_a_later_choice_withdraws_the_keys_that_it_leaves_idle():
    assert load_recipe("quickstart", ["optim.name=adamw", "optim.schedule=constant"]).optim.lr == 0.01
    with pytest.raises(InputError, match="no effect"):
        load_recipe("quickstart", ["optim.name=adamw", "optim.muon_rms=0.1"])


def test_imported_weights_withdraw_the_model_that_was_to_be_trained():
    recipe = load_recipe({"extends": "quickstart", "model": {"dropout": 0.1}}, ["model.window=8", "model.from=a/b"])
    assert recipe.model.changes() == {"dropout": 0.1, "window": 8} and recipe.tokenizer.train is None
    assert load_recipe(recipe, ["model.from=c/d"]).model.window == 8


def test_a_mixture_that_imported_weights_withdraw_is_told(caplog):
    load_recipe("quickstart", ["model.from=a/b"])
    assert not caplog.text
    load_recipe(
        {"extends": "quickstart", "model": {"experts": 4, "router_z_loss": 0.1}}, ["model.from=a/b", "model.experts=4"]
    )
    assert "have no effect: model.router_z_loss. To keep one" in caplog.text


def test_paths_may_be_path_objects(tmp_path):
    recipe = load_recipe({"run_dir": tmp_path}, {"data.train": [tmp_path / "a.txt"]})
    assert (recipe.run_dir, recipe.data.train[0].path) == (str(tmp_path), str(tmp_path / "a.txt"))


def test_a_preset_among_the_overrides_does_not_silently_replace_the_weights_that_they_name():
    with pytest.raises(InputError, match=r"model\.from and model\.preset"):
        load_recipe("quickstart", ["model.from=runs/a", "model.preset=pythia-70m"])
    assert load_recipe("quickstart", ["model.from=runs/a", "model.preset=null"]).model.start_from


def test_a_preset_replaces_the_resolved_model_of_an_earlier_release():
    (path,) = (Path(__file__).parents[1] / "release/format-1").rglob("recipe.yaml")
    assert load_recipe(path, ["model.preset=pythia-70m"]).model.changes() == {}
