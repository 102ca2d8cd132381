"""Whole runs on the kernels that `auto` gives a large step on this CPU. Each compiles, which takes a while."""

import os

import pytest
import torch

from ostro import api
from ostro.ops.plan import cxx_compiler
from ostro.setup import tuning
from tests.automodel.recipes import model_of
from tests.ranks import train_on
from tests.support import LLAMA, bits, start_ostro

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not cxx_compiler(), reason="needs a C++ compiler")]

TUNED = {"runtime.compile": True, "train.precision": "bf16", "model.width": 64, "model.init_std": 0.1}
TUNED |= {"model.context": 128, "data.seq_len": 128, "train.steps": 4, "train.batch_size": 6}
MIXTURE = LLAMA | {"model.experts": 4, "model.expert_width": 32, "model.shared_expert_width": 16}
# The run's settings, and the layout of two ranks that it begins on.
RUNS = {
    "gpt2": ({"parallel.reduce": "exact", "train.ema_decay": 0.9}, {"parallel.shard": "full"}),
    "muon": (LLAMA | {"optim.name": "muon", "data.mask_documents": True}, {"parallel.shard": "optimizer"}),
    "mixture": (MIXTURE | {"optim.name": "muon", "parallel.reduce": "exact"}, {"parallel.expert": 2}),
    "fp8": (LLAMA | {"train.precision": "fp8"}, {"parallel.shard": "full"}),
}


def first_steps(run, key):
    return [line[key] for line in run.metrics][:2]


@pytest.mark.parametrize("name", RUNS)
def test_one_hash_on_1_2_and_3_ranks_and_the_references_losses(train, name):
    settings, layout = RUNS[name]
    settings = settings | TUNED | {key: value for key, value in settings.items() if key == "train.precision"}
    alone = train("alone", settings)
    assert alone.recipe.runtime.kernels["update"] == "compiled"
    train("moved", settings | layout | {"probes.every": 1, "eval.every": 1}, ranks=2, stop_at=2)
    moved = train("moved", settings | {"parallel.activation_checkpointing": "all", "parallel.shard": "none"}, ranks=3)
    plain = train("plain", settings | {"runtime.kernels": "reference", "runtime.compile": False})
    assert bits(moved) == bits(alone) != bits(plain)
    assert first_steps(alone, "loss") == pytest.approx(first_steps(plain, "loss"), rel=2e-3)
    assert first_steps(alone, "grad_norm") == pytest.approx(first_steps(plain, "grad_norm"), rel=3e-2)
    assert api.replay(moved.path, 3, nproc=1).reproduced


@pytest.mark.parametrize("key", ["parallel.tensor", "parallel.pipeline", "parallel.context"])
def test_a_divided_model_follows_one_process(train, key):
    settings = LLAMA | TUNED | {"model.kv_heads": 2, "optim.name": "muon", "train.steps": 2}
    alone, divided = train("alone", settings), train("divided", settings | {key: 2}, ranks=2)
    assert first_steps(divided, "loss") == pytest.approx(first_steps(alone, "loss"), rel=2e-3)
    assert first_steps(divided, "grad_norm") == pytest.approx(first_steps(alone, "grad_norm"), rel=3e-2)


@pytest.fixture
def every_step_is_large(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_TUNED_FLOPS", 0)
    monkeypatch.setattr(tuning, "precision", lambda *_: "bf16")


MLP = """
@extend.mlp("own")
class Own(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(config.width))

    def forward(self, x):
        y = x @ self.weight
        return {}
"""


@pytest.mark.parametrize(
    ("result", "precision", "compiled", "said"),
    [
        ("y.sin()", "bf16", True, ""),
        ("y if y.sum() > 0 else y + 0", "bf16", False, "do not compile as whole graphs"),
        ("torch.lerp(x.float(), y, 0.5)", "fp32", True, "fails in bf16"),
    ],
)
def test_a_plug_in_is_tuned_as_far_as_it_can_be(
    every_step_is_large, train, plugin, caplog, result, precision, compiled, said
):
    recipe = train(overrides=plugin(MLP.format(result)) | {"model.mlp": "own", "train.steps": 2}).recipe
    assert (recipe.train.precision, recipe.runtime.compile) == (precision, compiled) and said in caplog.text


@pytest.mark.parametrize(("kind", "compiled"), [("phi3", True), ("qwen3_next", False)])
def test_a_class_of_transformers_is_compiled_if_it_can_be(every_step_is_large, tiny, tmp_path, kind, compiled):
    recipe, settings = tiny | model_of(kind), {"train.steps": 3, "data.mask_documents": kind == "phi3"}
    alone = train_on(1, recipe, tmp_path / "alone", settings)
    assert alone.recipe.runtime.compile is compiled
    train_on(1, recipe, tmp_path / "moved", settings, stop_at=1)
    assert bits(train_on(2, recipe, tmp_path / "moved", settings | {"parallel.shard": "full"})) == bits(alone)


def test_a_compiler_that_does_not_work_is_done_without(recipe_file, tmp_path):
    large = "model.width=512", "data.seq_len=512", "train.steps=1", "eval.max_tokens=1"
    broken = os.environ | {"CXX": "false", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    process = start_ostro("train", recipe_file, *large, "--nproc", 1, env=broken)
    log = process.communicate()[1]
    assert process.returncode == 0 and "torch.compile does not work here" in log, log


def test_a_compiled_run_in_fp16_that_overflows_is_replayed_in_fp32(train):
    settings = {"train.precision": "fp16", "train.loss_scale": 2**40, "runtime.compile": True}
    with torch.compiler.set_stance("force_eager"):
        run = train(overrides=settings | {"train.steps": 2})
        assert "overflows fp16" in api.replay(run.path, 2, nproc=1).verdict.summary
