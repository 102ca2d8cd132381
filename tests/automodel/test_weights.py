"""Fresh weights, those of a folder, and their counts."""

import json
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from ostro import api
from ostro.model.weights import read_like, state_of
from ostro.setup.models import open_model
from ostro.specs import open_config, spec_of
from ostro.torch_private import DispatchMode
from tests.ranks import train_on
from validation.plain_loop import load
from validation.small_models import small_config
from validation.survey import unlike_its_own_scheme


class Allocations(DispatchMode):
    """The most bytes that the results of operators have held at once."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.held[result.untyped_storage().data_ptr()] = result.untyped_storage()
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.held.values()))
        return result


def stock(kind, device="cpu", **changes):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**small_config(kind) | changes)
        return transformers.AutoModelForCausalLM.from_config(config)


def architecture(kind, **changes):
    return open_config(small_config(kind) | changes, "config.json", "transformers")[1]


def fresh(config, seed=0):
    source = spec_of(config).initial_weights(seed)
    return {name: read_like(source, name, like) for name, like in state_of(spec_of(config).skeleton()).items()}


def test_fresh_weights_follow_from_the_seed_and_the_name():
    deep, shallow = (architecture("phi3", num_hidden_layers=layers) for layers in (3, 2))
    weights, reseeded, name = fresh(deep), fresh(deep, seed=1), "blocks.1.mlp.down_proj.weight"
    torch.rand(3)
    assert all(torch.equal(each, weights[name]) for name, each in fresh(shallow).items())
    assert torch.equal(spec_of(deep).initial_weights(0)(name, range(5, 9)), weights[name][5:9])
    assert not torch.equal(weights[name], reseeded[name])
    assert not torch.equal(weights[name], weights[name.replace("1", "2")])


def test_fresh_weights_follow_the_scheme_of_the_class(run_of, tmp_path):
    api.export(run_of("qwen3_next").path, tmp_path, step=0, verify=False)
    model = load(tmp_path)
    assert unlike_its_own_scheme(model) is None
    model.lm_head.weight.data *= 2
    assert unlike_its_own_scheme(model) == "lm_head.weight"


def test_initialising_and_loading_hold_a_block_and_not_the_model(tmp_path):
    deep = {"num_hidden_layers": 12, "vocab_size": 32}
    with Allocations() as whole:
        model = stock("deepseek_v3", **deep)
    model.save_pretrained(tmp_path)
    published, size = open_model(tmp_path), 4 * model.num_parameters()
    state = state_of(spec_of(published.architecture).skeleton())
    for source in (spec_of(published.architecture).initial_weights(0), published.weights):
        with Allocations() as reading:
            for name, like in state.items():
                read_like(source, name, like)
        assert 0 < reading.peak < size / 4
    assert whole.peak >= size


def test_a_run_starts_at_the_weights_of_a_folder_and_writes_them_as_it_found_them(tiny, tmp_path):
    """The files hold each expert apart, and the model holds them fused."""
    stock("deepseek_v3").save_pretrained(tmp_path / "model", max_shard_size="100KB")
    recipe = tiny | {"model": {"from": str(tmp_path / "model"), "implementation": "transformers"}}
    run = train_on(1, recipe, tmp_path / "run", {"train.steps": 1})
    (exported,) = api.export(run.path, tmp_path / "again", step=0)
    theirs = {name: each for file in tmp_path.glob("model/*.safetensors") for name, each in load_file(file).items()}
    ours = load_file(tmp_path / "again/model.safetensors")
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert exported.architecture == "DeepseekV3ForCausalLM" and exported.max_abs_diff < 1e-5


@pytest.mark.parametrize(("start", "added"), [("model.from", 1), ("model.from", 21), ("fork.from", 21)])
def test_new_tokens_get_rows_within_the_vocabulary_or_beyond_it(tiny, run_of, tmp_path, start, added):
    parent, name = run_of("phi3"), "lm_head.weight"
    settings = {start: str(parent.path), "tokenizer.add_tokens": [f"<{n}>" for n in range(added)], "train.steps": 11}
    recipe = {key: tiny[key] for key in tiny if key not in ("model", "train")}
    first = 10 if start == "fork.from" else 0
    run = train_on(1, recipe, tmp_path / "run", settings, stop_at=first + 1)
    api.export(parent.path, tmp_path / "old", verify=False)
    api.export(run.path, tmp_path / "new", step=first, verify=False)
    old, new = (load(tmp_path / each).get_parameter(name) for each in ("old", "new"))
    assert len(new) == max(320, 301 + added) and torch.equal(new[:301], old[:301])
    assert torch.allclose(new[301 : 301 + added], old[:301].mean(0), atol=1e-7)
    assert train_on(1, recipe, tmp_path / "run", settings, stop_at=first + 2).last_step() == min(11, first + 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.norm.weight": None}, "has no tensor model.norm.weight"),
        ({"model.layers.1.mlp.experts.3.up_proj.weight": None}, "experts.gate_up_proj"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight is F32 \(3,\)"),
        ({"model.norm.weight": torch.ones(32, dtype=torch.int8)}, "is I8"),
        ({"model.extra.weight": torch.ones(3)}, "holds model.extra.weight, for which its config has no place"),
        (
            {"model.layers.1.mlp.experts.3.down_proj.weight": None}
            | {"model.layers.1.mlp.experts.9.down_proj.weight": torch.ones(32, 16)},
            "not number 3 of model.layers.1.mlp.experts.down_proj",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(run_of, tmp_path, change, words):
    api.export(run_of("deepseek_v3").path, tmp_path, verify=False)
    tensors = load_file(tmp_path / "model.safetensors") | change
    save_file({name: each for name, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(api.InputError, match=words):
        _ = open_model(tmp_path).weights


GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}


@pytest.mark.parametrize(
    ("values", "parameters", "active"),
    [({"model_type": "deepseek_v3"}, 671_026_404_352, 37.55e9), (GPT_OSS_20B, 20_914_757_184, 4.19e9)],
)
def test_plan_counts_a_large_model_with_nothing_allocated(tmp_path, values, parameters, active):
    (tmp_path / "config.json").write_text(json.dumps(values))
    with Allocations() as planning:
        plan = api.plan(tmp_path / "config.json")
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values))
    assert plan.parameters == reference.num_parameters() == parameters
    assert plan.active_parameters == pytest.approx(active, rel=2e-3)
    assert planning.peak < 2**16


@pytest.mark.parametrize("kind", ["mistral", "mixtral"])
def test_counts_are_those_of_ostros_own_model_of_the_family(kind):
    values = small_config(kind) | {"output_router_logits": False} if kind == "mixtral" else small_config(kind)
    models = [open_config(values, "config.json", each)[1].plain() for each in ("ostro", "transformers")]
    ours, theirs = (api.plan({"model": model, "data": {"seq_len": 32}}) for model in models)
    assert (ours.parameters, ours.active_parameters) == (theirs.parameters, theirs.active_parameters)
    assert theirs.flops_per_token == pytest.approx(ours.flops_per_token, rel=1e-3)


def test_flops_are_those_that_torch_counts_in_a_pass_of_layers_of_two_kinds():
    model = stock("lfm2").requires_grad_(False)
    model.set_attn_implementation("eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 32, dtype=torch.long), use_cache=False)
    masked = 2 * (32 * 31 // 2) * 4 * 32  # layers x pairs x FLOPs that eager attention spends above the diagonal
    plan = api.plan({"model": architecture("lfm2").plain(), "data": {"seq_len": 32}})
    assert plan.flops_per_token * 32 == pytest.approx(3 * (counter.get_total_flops() - masked), abs=16)
