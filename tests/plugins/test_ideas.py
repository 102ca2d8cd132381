"""The examples that cross layers, or change the objective or the update, against models in plain PyTorch."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from ostro import api, extend
from ostro.evals.sampler import abilities_of
from tests.ranks import LaunchOptions, on_ranks, train_as_rank, train_on
from tests.support import RunFolder, bits, events

FOLDER = Path(__file__).parents[2] / "examples"
IDEAS = {
    "multi_token": {"train.objective": {"name": "multi_token", "ahead": 3}},
    "value_residual": {"model.attention": "value_residual"},
    "u_net": {"model.block": "u_net", "model.attention": "value_embeddings"},
    "hyper_connections": {"model.embedding": "copies", "model.block": "hyper", "model.head": "sum"},
    "cautious_decay": {"optim.name": "muon", "optim.update": "cautious", "optim.weight_decay": 0.5},
}
COMMON = {"train.steps": 4, "checkpoint.every": 2, "model.layers": 4, "model.context": 32, "optim.lr": 0.02}
PROMPTS = ["the cat", "my aunt paints two boats. a heron", "a"]


def settings_of(name):
    return COMMON | IDEAS[name] | {"plugins": [str(FOLDER / f"{name}.py")]}


def train_all(world, recipe, folder, label, changes):
    for name in IDEAS:
        train_as_rank(
            world, recipe, settings_of(name) | changes | {"run_dir": f"{folder}/{name}-{label}"}, LaunchOptions()
        )


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """Each on one rank, and a copy that has lost its last checkpoint and is resumed on three, sharded."""
    folder = tmp_path_factory.mktemp("ideas")
    for name in IDEAS:
        run = train_on(1, tiny, folder / name, settings_of(name))
        shutil.rmtree(RunFolder(shutil.copytree(run.path, folder / f"{name}-full")).checkpoints.at(4).path)
    on_ranks(3, train_all, tiny, folder, "full", {"parallel.shard": "full", "parallel.activation_checkpointing": "all"})
    return lambda name: RunFolder(folder / name)


@pytest.mark.parametrize("name", IDEAS)
def test_one_hash_on_one_and_three_ranks_and_across_a_resume(runs, name):
    assert bits(runs(f"{name}-full")) == bits(runs(name)) and list(runs(f"{name}-full").evals) == list(runs(name).evals)
    assert [(each["step"], each["processes"]) for each in events(runs(f"{name}-full"), "start")] == [(0, 1), (2, 3)]
    assert api.replay(runs(name).path, 4, nproc=1).reproduced


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"parallel.pipeline": 2}, {"runtime.compile": True, "parallel.shard": "full"}], ids=str
)
def test_the_bits_stay_in_a_pipeline_and_under_the_compiler(tiny, tmp_path, changes):
    common = {"model.tie_embeddings": False} | {key: changes[key] for key in changes.keys() & {"runtime.compile"}}
    on_ranks(1, train_all, tiny, tmp_path, "one", common)
    on_ranks(2, train_all, tiny, tmp_path, "two", common | changes)
    for name in IDEAS:
        one, two = (
            [line["fingerprint"] for line in RunFolder(tmp_path / f"{name}-{n}").metrics] for n in ("one", "two")
        )
        assert one == two, name


def plain_hidden(w, ids, idea):
    """A GPT-2 of 4 layers and 2 heads, written out, with an idea in it."""

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, (16,), w[f"{name}.weight"], w[f"{name}.bias"])

    def attention(at, x):
        q, k, v = (linear(f"{at}.attention.{part}", norm(f"{at}.attention_norm", x)) for part in "qkv")
        values.append(v)
        if idea == "value_residual" and len(values) > 1:
            v = (1 - w[f"{at}.attention.mix"]) * v + w[f"{at}.attention.mix"] * values[0]
        if idea == "u_net":
            v = v + w[f"{at}.attention.table.weight"][ids]
        heads = F.scaled_dot_product_attention(
            *(t.unflatten(2, (2, 8)).transpose(1, 2) for t in (q, k, v)), is_causal=True
        )
        return linear(f"{at}.attention.out", heads.transpose(1, 2).flatten(2))

    def mlp(at, x):
        return linear(f"{at}.mlp.down", F.gelu(linear(f"{at}.mlp.up", norm(f"{at}.mlp_norm", x)), approximate="tanh"))

    x, values, outputs = w["embedding.tokens"][ids] + w["embedding.positions"][: ids.shape[1]], [], []
    streams = torch.stack([x] * 4)
    for layer in range(4):
        at = f"blocks.{layer}"
        if idea == "u_net" and layer >= 2:
            x = x + w[f"{at}.gain"] * outputs[3 - layer]
        for n, branch in enumerate((attention, mlp)):
            if idea == "hyper_connections":
                output = branch(at, torch.einsum("s,sbtd->btd", w[f"{at}.read"][n], streams))
                streams = torch.einsum("rs,sbtd->rbtd", w[f"{at}.mix"][n], streams)
                streams = streams + torch.einsum("s,btd->sbtd", w[f"{at}.write"][n], output)
            else:
                x = x + branch(at, x)
        outputs.append(x)
    return norm("norm", streams.sum(0) if idea == "hyper_connections" else x)


def plain_gradients(run, step, idea):
    checkpoint, batches = run.checkpoints.at(step - 1), run.batches()
    shapes = checkpoint.manifest["shapes"]
    w = {name: checkpoint.source()(name, range(shape[0])).clone().requires_grad_() for name, shape in shapes.items()}
    batch = batches.read(batches.sequences(step))
    ids, targets = torch.tensor(batch.inputs), torch.tensor(batch.targets)
    hidden = plain_hidden(w, ids, idea)
    total = F.cross_entropy((hidden @ w["embedding.tokens"].T).mT, targets, reduction="sum")
    for shift in (1, 2) if idea == "multi_token" else ():
        ahead = F.linear(
            hidden[:, :-shift], *(w[f"objective.projections.{shift - 1}.{key}"] for key in ("weight", "bias"))
        )
        total = total + 0.3 * F.cross_entropy((ahead @ w["embedding.tokens"].T).mT, targets[:, shift:], reduction="sum")
    (total / (targets >= 0).sum()).backward()
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in w.items()}


class Watch(extend.Callback):
    def __init__(self, names):
        self.names = names

    def on_step(self, step):
        self.gradients, self.weights = (
            {name: get(name) for name in self.names} for get in (step.gradient, step.weight)
        )


def third_step(run, folder, changes=None):
    watch = Watch(list(run.checkpoints.at(2).manifest["shapes"]))
    fork = {"fork.from": str(run.path), "fork.step": 2, "run_dir": str(folder)} | (changes or {})
    api.train(run.path, fork, nproc=1, stop_at=3, callbacks=[watch])
    return watch


@pytest.mark.parametrize("name", [name for name in IDEAS if name != "cautious_decay"])
def test_the_gradients_are_those_of_plain_pytorch(runs, name, tmp_path):
    ours = third_step(runs(name), tmp_path / "fork").gradients
    torch.testing.assert_close(ours, plain_gradients(runs(name), 3, name), atol=2e-6, rtol=1e-4)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(ours, plain_gradients(runs(name), 3, "no idea"), atol=1e-3, rtol=1e-2)


def test_cautious_decay_is_muons_step_with_the_decay_masked(runs, tmp_path):
    run, name = runs("cautious_decay"), "blocks.1.mlp.up.weight"
    before, lr = run.checkpoints.at(2).source()(name, range(64)), run.metrics.at(3)["lr"]
    ours = third_step(run, tmp_path / "ours").weights
    undecayed = third_step(run, tmp_path / "bare", {"optim.update": None, "optim.weight_decay": 0}).weights[name]
    usual = third_step(run, tmp_path / "usual", {"optim.update": None}).weights
    shrinks = (before - undecayed) * before >= 0
    torch.testing.assert_close(ours[name], undecayed - lr * 0.5 * before * shrinks, atol=1e-7, rtol=1e-5)
    torch.testing.assert_close(ours["embedding.tokens"], usual["embedding.tokens"], atol=1e-7, rtol=1e-5)
    assert 0.2 < shrinks.float().mean() < 0.8 and not torch.allclose(ours[name], usual[name], atol=1e-5)


@pytest.mark.parametrize("name", IDEAS)
def test_it_samples_with_a_cache_evaluates_and_exports_a_model_that_generates(runs, name, tmp_path):
    model = api.load(runs(name).path)
    with torch.no_grad():
        assert abilities_of(model.model, model.device, 32) == (True, True)
    ours = [each.tokens for (each,) in api.sample(model, PROMPTS, samples=1, max_tokens=5, temperature=0)]
    assert api.evaluate(model, data=PROMPTS)["loss"] == pytest.approx(
        api.evaluate(runs(name).path, data=PROMPTS, nproc=1)["loss"]
    )
    (exported,) = api.export(runs(name).path, tmp_path / "export")
    assert exported.max_abs_diff < 1e-4 and (exported.architecture == "OstroForCausalLM") == (
        "model" in str(IDEAS[name])
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported.path, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported.path, trust_remote_code=True, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    for use_cache in (True, False):
        rows = theirs.generate(**given, max_new_tokens=5, use_cache=use_cache)[:, given.input_ids.shape[1] :].tolist()
        assert [row[: len(own)] for row, own in zip(rows, ours)] == ours
    assert theirs.generate(**given, max_new_tokens=3, num_beams=2).shape[0] == 3
    if exported.architecture == "OstroForCausalLM":
        for unsupported in ({"attention_mask": torch.tensor([[1, 0, 1]])}, {"position_ids": torch.tensor([[0, 1, 0]])}):
            with pytest.raises(ValueError, match="This model takes"):
                theirs(given.input_ids[1:2, :3], **unsupported)


def test_a_second_head_costs_its_flops(runs, tiny):
    plain, ahead = (api.plan(tiny, each).flops_per_token * 16 for each in (COMMON, settings_of("multi_token")))
    assert ahead - plain == pytest.approx(6 * (15 + 14) * 16 * (301 + 16), abs=16)
    assert runs("multi_token").metrics.at(1)["flops"] == pytest.approx(10 * ahead, abs=160)
