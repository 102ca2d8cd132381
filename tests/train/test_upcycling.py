"""Mixtures through `model.from`, Muon and `plan`."""

import pytest
import torch

from ostro import api
from ostro.api import InputError
from tests.plugins.test_examples import FOLDER
from tests.support import LLAMA, RunFolder, bits

DENSE = LLAMA | {"model.init_std": 0.2, "train.steps": 2}


@pytest.mark.parametrize("more", [{}, {"shared_expert_width": 8, "dense_layers": 1, "balance": "bias"}], ids=str)
def test_an_upcycled_model_begins_as_the_dense_one(train, more):
    start = {"from": str(train("dense", DENSE).path)}
    dense = bits(train("on", {"model": start, "train.steps": 2}))
    settings = {"model": start | more | {"experts": 4}, "train.steps": 2}
    mixture = bits(train("mixture", settings))
    assert mixture[0]["loss"] == pytest.approx(dense[0]["loss"], abs=1e-5)
    assert mixture[0]["grad_norm"] != pytest.approx(dense[0]["grad_norm"], rel=1e-3)
    if more:
        assert bits(train("spread", settings | {"parallel.expert": 2, "parallel.shard": "full"}, ranks=2)) == mixture


def test_a_model_with_a_plugins_attention_is_upcycled(train):
    gated = {"plugins": [str(FOLDER / "gated_attention.py")], "model.attention": "gated"}
    start = {"model.from": str(train("dense", DENSE | gated).path), "train.steps": 1}
    dense = bits(train("on", start))
    assert bits(train("mixture", start | {"model.experts": 4}))[0]["loss"] == pytest.approx(dense[0]["loss"], abs=1e-5)


def test_what_cannot_be_upcycled_is_refused(train, trained):
    with pytest.raises(InputError, match="have biases"):
        train("biases", {"model": {"from": str(trained.path), "experts": 4}})
    dense = train("dense", DENSE)
    with pytest.raises(InputError, match="copies of the MLPs"):
        train("narrow", {"model": {"from": str(dense.path), "experts": 4, "expert_width": 8}})
    with pytest.raises(InputError, match=r"Upcycle it with model\.from"):
        train("fork", DENSE | {"fork.from": str(dense.path), "model.experts": 4, "train.steps": 3})


def test_muon_takes_each_expert_apart(train):
    settings = {"model.experts": 4, "model.experts_per_token": 4, "model.expert_width": 8, "train.steps": 1}
    optim = {"name": "muon", "weight_decay": 0, "warmup_steps": 0, "schedule": "constant"}
    run: RunFolder = train(overrides=LLAMA | settings | {"optim": optim})
    before, after = (run.checkpoints.exactly(step).source()("blocks.0.mlp.experts.up", range(32)) for step in (0, 1))
    size = bits(run)[0]["lr"] * run.recipe.optim.muon_rms * 16**0.5
    singular = torch.linalg.svdvals(((after - before) / size).view(4, 8, 16))
    assert singular.min() > 0.6 and singular.max() < 1.3


def test_plan_tells_active_parameters_and_what_expert_parallelism_saves():
    whole, spread = (
        api.plan("olmoe-1b-7b", {"parallel.shard": "none", "parallel.expert": ways}, nproc=8) for ways in (1, 8)
    )
    experts = 16 * 64 * 3 * 2048 * 1024
    assert whole.parameters - whole.active_parameters == experts * 56 // 64
    assert whole.memory_per_rank["weights"] - spread.memory_per_rank["weights"] == 4 * experts * 7 // 8
    with pytest.raises(InputError, match=r"parallel\.expert \(8\) must divide"):
        api.plan("olmoe-1b-7b", {"parallel.expert": 8}, nproc=4)
