"""Whole runs under the portable arithmetic: their pinned bits, on any set-up and layout, and what is refused."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ostro import api
from ostro.api import InputError, RunError
from ostro.model.weights import initial_weights
from ostro.ops.portable import functions
from ostro.runs.events import odd_ranks, setup_differences
from tests.ops.portable.pinned import MODELS, PINNED, STEPS, outcome, pinned_after, recipe_in
from tests.ranks import LaunchOptions, World, on_ranks, open_trainer, train_as_rank, train_on
from tests.support import RunFolder, bits, events

ROOT = Path(__file__).parents[3]
PORTABLE, NATIVE = {"runtime.arithmetic": "portable"}, {"runtime.arithmetic": "native"}
LAYOUTS = {
    "three ranks": (3, {"parallel.shard": "full", "parallel.activation_checkpointing": "all"}),
    "tensor": (2, {"parallel.tensor": 2}),
    "pipeline": (2, {"parallel.pipeline": 2}),
}
LEVELS = {
    "avx2": ({"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}, ["--onednn", "runtime.threads=2"]),
    "sse": ({"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2", "MKL_CBWR": "COMPATIBLE"}, []),
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return recipe_in(tmp_path_factory.mktemp("pinned"))


def train_each(world, recipe, folder, models, layout, steps=None):
    for name, model in models.items():
        train_as_rank(world, recipe, model | layout | {"run_dir": str(folder / name)}, LaunchOptions(stop_at=steps))


def outcomes(recipe, folder, ranks, layout, steps):
    on_ranks(ranks, train_each, recipe, folder, MODELS, layout, steps)
    return {name: outcome(RunFolder(folder / name)) for name in MODELS}


@pytest.mark.slow
def test_the_bits_are_those_pinned(recipe, tmp_path):
    assert outcomes(recipe, tmp_path, 1, {}, STEPS) == PINNED


@pytest.mark.parametrize("steps", [2, pytest.param(STEPS, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_the_pinned_bits(recipe, tmp_path, layout, steps):
    assert outcomes(recipe, tmp_path, *LAYOUTS[layout], steps) == pinned_after(steps)


def run_pinned(environment, *arguments):
    command = [sys.executable, "-m", "tests.ops.portable.pinned", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["runs"]


@pytest.mark.parametrize(
    ("level", "steps"), [("sse", 2), *(pytest.param(x, STEPS, marks=pytest.mark.slow) for x in LEVELS)]
)
def test_every_instruction_set_has_the_pinned_bits(level, steps):
    environment, arguments = LEVELS[level]
    assert run_pinned(environment, "--steps", steps, *arguments) == pinned_after(steps)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs vector kernels")
def test_native_arithmetic_differs_among_instruction_sets_and_layouts(recipe, tmp_path):
    alone = outcomes(recipe, tmp_path / "alone", 1, NATIVE, 2)
    others = [run_pinned(LEVELS["sse"][0], "--steps", 2, "runtime.arithmetic=native")]
    others.append(outcomes(recipe, tmp_path / "tensor", 2, NATIVE | {"parallel.tensor": 2}, 2))
    assert all(other[name] != alone[name] for other in others for name in MODELS)


@pytest.mark.slow
def test_all_kinds_of_parallelism_at_once_keep_the_bits_of_a_model_with_shared_norms(tiny, tmp_path):
    shape = PORTABLE | {"model.width": 32, "model.heads": 4, "model.layers": 3, "train.steps": 2, "probes.every": 2}
    shape |= {"train.batch_size": 6, "model.dropout": 0.1, "eval.max_tokens": 64, "parallel.reduce": "exact"}
    models = {
        "qwen3": shape | {"model.preset": "qwen3-0.6b", "model.kv_heads": 2, "model.head_size": 8},
    }
    layouts = {
        "both": (4, {"parallel.tensor": 2, "parallel.pipeline": 2}),
        "sharded stages": (4, {"parallel.pipeline": 2, "parallel.shard": "full"}),
        "hybrid": (4, {"parallel.replicas": 2, "parallel.shard": "optimizer"}),
        "three stages": (3, {"parallel.pipeline": 3, "parallel.activation_checkpointing": "all"}),
    }
    train_each(World(), tiny, tmp_path / "alone", models, {})
    for label, (ranks, layout) in layouts.items():
        on_ranks(ranks, train_each, tiny, tmp_path / label, models, layout)
        for name in models:
            runs = [RunFolder(tmp_path / each / name) for each in ("alone", label)]
            assert bits(runs[0]) == bits(runs[1]), (label, name)
            assert list(runs[0].evals) == list(runs[1].evals), (label, name)


@pytest.mark.slow
def test_a_mixture_of_experts_has_the_same_bits_on_any_threads_and_ranks(train):
    mixture = PORTABLE | {"model.experts": 4, "model.experts_per_token": 2, "train.steps": 2, "train.batch_size": 6}
    mixture["model.balance_weight"] = 0.01
    alone = bits(train("alone", mixture))
    assert bits(train("divided", mixture | {"parallel.expert": 2, "runtime.threads": 2}, ranks=2)) == alone
    assert alone[-1]["fingerprint"] == "27fc8f7ce717ef4e"
    assert bits(train("native", mixture | NATIVE))[0]["grad_norm"] == pytest.approx(alone[0]["grad_norm"], rel=1e-5)


def first_gradients(run):
    with open_trainer(run.recipe, run.batches(), World()) as trainer:
        trainer.begin(initial_weights(run.recipe.model.architecture, 0))
        loss = trainer.step().loss
        return loss, {shard.name: shard.gradient.clone() for shard in trainer.layout.shards}


@pytest.mark.parametrize("name", MODELS)
def test_the_gradients_are_native_fp32s(recipe, tmp_path, name):
    model = MODELS[name] | {"model.dropout": 0.0}
    (loss, ours), (native_loss, theirs) = (
        first_gradients(train_on(1, recipe, tmp_path / str(n), model | each, stop_at=0))
        for n, each in enumerate([PORTABLE, NATIVE])
    )
    assert loss == pytest.approx(native_loss, rel=1e-6)
    # A key's bias has no gradient but rounding errors.
    gaps = [(ours[key] - exact).norm() / exact.norm() for key, exact in theirs.items() if not key.endswith(".k.bias")]
    assert 0 < max(gaps) < 1e-4


def test_a_resume_may_change_threads_and_layout_and_replays_exactly(train, caplog):
    busy = PORTABLE | {"model.dropout": 0.1, "train.steps": 4, "train.batch_size": 4}
    whole = train("whole", busy | {"probes.every": 2})
    train("moved", busy | {"parallel.pipeline": 2}, ranks=2, stop_at=2)
    with caplog.at_level(logging.WARNING, "ostro"):
        moved = train("moved", busy | {"runtime.threads": 2})
    assert not [
        record for record in caplog.messages if "bits" in record.replace("bits_per_byte", "") or "rounding" in record
    ]
    assert [(start["threads"], start["portable"]) for start in events(moved, "start")] == [(1, 1), (2, 1)]
    assert bits(moved) == bits(whole)
    assert list(moved.evals) == list(whole.evals)
    assert api.replay(moved.path, 2, nproc=1).reproduced
    other = train("other", busy | {"runtime.threads": 2, "optim.lr": 0.01}, stop_at=1)
    assert api.compare(whole.path, other.path).likely_causes == ["recipe: optim.lr is 0.003 against 0.01"]
    with pytest.raises(InputError, match=r"runtime\.arithmetic: portable -> native"):
        train("other", busy | NATIVE | {"runtime.threads": 2, "optim.lr": 0.01})


def test_only_the_version_tells_portable_launches_apart():
    ranks = [{"hardware": each, "arithmetic": "same", "device": "cpu", "host": "a"} for each in ("x86", "x86", "ARM")]
    one = {"versions": {"torch": "2.11"}, "ranks": ranks, "portable": 1}
    other = {"versions": {"torch": "2.13"}, "ranks": ranks[2:], "portable": 1, "tensor": 2}
    assert not [*setup_differences(one, other), *odd_ranks(one)]
    assert list(setup_differences(one, other | {"portable": 2})) == [
        "arithmetic: version 1 of the portable arithmetic against 2"
    ]
    del one["portable"], other["portable"]
    assert len([*setup_differences(one, other), *odd_ranks(one)]) == 4


def test_a_run_of_another_version_is_not_resumed(train):
    run = train(overrides=PORTABLE, stop_at=1)
    run.events.append(events(run, "start")[0] | {"portable": 2})
    with pytest.raises(InputError, match="has version 2 of the portable arithmetic"):
        train(overrides=PORTABLE)


def test_a_machine_that_computes_otherwise_takes_no_step(train, tmp_path, monkeypatch):
    monkeypatch.setattr(functions, "EXPM1_32", [*functions.EXPM1_32[:-1], 1 / 720])
    with pytest.raises(RunError, match=r"must give \w+ everywhere"):
        train(overrides=PORTABLE)
    assert not list(RunFolder(tmp_path / "run").metrics)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ({"runtime.compile": True}, "runtime.compile=false"),
        ({"train.precision": "bf16"}, "train.precision=fp32"),
        ({"parallel.reduce": "native"}, "Leave that key out"),
        ({"parallel.tensor": 2, "model.experts": 4}, "cannot divide the experts exactly"),
    ],
)
def test_a_setting_that_depends_on_the_machine_is_refused(tiny, tmp_path, setting, advice):
    with pytest.raises(InputError, match=advice):
        api.train(tiny, PORTABLE | setting | {"run_dir": str(tmp_path / "run")})


IDEAS = """
@extend.mlp("mine")
class Mine(nn.Module):
    def __init__(self, config, odd: bool = False):
        super().__init__()
        self.odd, self.mix, self.up = odd, nn.Conv1d(16, 16, 3, padding=2, groups=4), nn.Linear(16, 16)
        self.gain = nn.Parameter(torch.randn(16))

    def forward(self, x):
        x = F.dropout(self.up(self.mix(x.mT)[..., :-2].mT).sin() * self.gain, 0.1, self.training)
        extend.add_loss(x.square().mean())
        return x.atan() if self.odd else x

@extend.loss("mine")
def smoothed(logits, targets, odd: bool = False):
    return F.cross_entropy(logits.asinh() if odd else logits, targets, reduction="none", label_smoothing=0.1)

extend.optimizer("adafactor")(torch.optim.Adafactor)

@extend.optimizer("odd")
class Odd(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= weight.grad.sinh()
"""
MINE = PORTABLE | {"model.mlp": "mine", "train.loss": "mine", "optim.name": "adafactor", "train.steps": 3}


def test_plug_ins_get_the_arithmetic_too(train, plugin):
    run = train(overrides=MINE | plugin(IDEAS))
    assert bits(run)[-1]["fingerprint"] == "09ba60f1cf8fe6bc"
    assert bits(train("native", MINE | NATIVE | plugin(IDEAS))) != bits(run)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"model.mlp": {"name": "mine", "odd": True}}, "operator atan has no portable form"),
        ({"train.loss": {"name": "mine", "odd": True}}, "operator asinh has no portable form"),
        ({"optim.name": "odd"}, "operator sinh has no portable form"),
        ({"train.loss": None, "parallel.tensor": 2}, "cannot divide the mlp mine exactly"),
    ],
)
def test_a_plug_in_that_cannot_be_portable_is_refused_before_the_launch(tiny, plugin, tmp_path, odd, message):
    with pytest.raises(InputError, match=message):
        api.train(tiny, MINE | plugin(IDEAS) | odd | {"run_dir": str(tmp_path / "run")})
    assert not RunFolder(tmp_path / "run").has_begun()
