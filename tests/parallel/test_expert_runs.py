"""Runs of mixtures, and of the newer dense families, on every layout."""

import json

import pytest
import torch

from ostro import api
from ostro.api import InputError
from tests.ranks import LaunchOptions, on_ranks, train_as_rank
from tests.support import LLAMA, RunFolder, bits

MIXTURE = LLAMA | {"model.experts": 8, "model.experts_per_token": 3, "model.expert_width": 12, "model.kv_heads": 2}
BUSY = {"train.steps": 4, "eval.every": 2, "probes.every": 3, "train.batch_ramp": [[4, 1]], "model.dropout": 0.1}
KINDS = {
    "loss": MIXTURE | BUSY | {"model.router_z_loss": 0.01, "model.dense_layers": 1, "model.shared_expert_width": 8},
    # So many experts for so few tokens that some get none.
    "bias": MIXTURE
    | BUSY
    | {"model.balance": "bias", "model.balance_rate": 0.01, "model.router": "sigmoid", "train.precision": "bf16"}
    | {"model.experts": 32, "model.experts_per_token": 1, "model.router_renormalise": False, "optim.name": "muon"},
}
RECOMPUTED = {"activation_checkpointing": "all"}
LAYOUTS = {
    2: [{"shard": "full"} | RECOMPUTED, {"expert": 2, "shard": "none"}],
    3: [{"shard": "optimizer"}],
    4: [
        {"expert": 4, "shard": "full"} | RECOMPUTED,
        {"expert": 2, "shard": "optimizer"},
        {"expert": 2, "shard": "none"},
    ],
}


def train_all(world, tiny, runs):
    for overrides, stop_at in runs:
        train_as_rank(world, tiny, overrides, LaunchOptions(stop_at=stop_at))


@pytest.fixture
def train_each(tiny, tmp_path):
    """Several layouts of one run, in one group of ranks."""

    def train(ranks, settings, layouts, stop_at=None, name=None):
        folders = [tmp_path / (name or f"{ranks}-{len(list(tmp_path.iterdir()))}-{n}") for n in range(len(layouts))]
        runs = [(settings | {"parallel": each, "run_dir": str(at)}, stop_at) for each, at in zip(layouts, folders)]
        on_ranks(ranks, train_all, tiny, runs)
        return list(map(RunFolder, folders))

    return train


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ranks", [2, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (3, 4))])
def test_any_ranks_sharding_and_expert_parallelism_give_one_run(train, train_each, kind, ranks):
    alone = train("alone", KINDS[kind] | {"probes.every": 0})
    assert len({line["fingerprint"] for line in alone.metrics}) == 4
    assert kind == "loss" or all(line["experts/0/dead"] for line in alone.metrics)
    for layout, run in zip(LAYOUTS[ranks], train_each(ranks, KINDS[kind], LAYOUTS[ranks]), strict=True):
        assert bits(run) == bits(alone), layout
        assert list(run.evals) == list(alone.evals), layout


@pytest.mark.parametrize("change", [{"model.balance": "none"}, {"model.router_z_loss": 0.1}], ids=str)
def test_each_routing_loss_reaches_the_weights(train, change):
    plain, changed = (bits(train(name, MIXTURE | each, stop_at=1))[0] for name, each in (("a", {}), ("b", change)))
    assert plain["loss"] == changed["loss"] and plain["grad_norm"] != changed["grad_norm"]


@pytest.mark.slow
def test_the_exact_sum_gives_one_run_under_expert_parallelism_and_hybrid_sharding(train, train_each):
    settings, exact = MIXTURE | {"train.steps": 2}, {"reduce": "exact"}
    (run,) = train_each(4, settings, [exact | {"expert": 2, "shard": "full", "replicas": 2}])
    assert bits(run) == bits(train("alone", settings | {"parallel": exact})) != bits(train("ordered", settings))


@pytest.mark.slow
def test_a_resume_may_change_the_expert_parallelism(train, train_each):
    settings = KINDS["bias"] | {"train.precision": "fp16"}
    train_each(4, settings, [{"expert": 4}], stop_at=1, name="moved")
    train_each(2, settings, [{"expert": 2, "shard": "full", "offload": True}], stop_at=3, name="moved")
    assert bits(train("moved", settings)) == bits(train("whole", settings))


@pytest.mark.slow
@pytest.mark.parametrize("divided", [{"pipeline": 2}, {"tensor": 2}], ids=str)
def test_expert_parallelism_changes_no_bit_of_a_divided_model(train, train_each, divided):
    settings = MIXTURE | {"model.balance": "bias", "model.shared_expert_width": 8, "model.init_std": 0.2}
    settings |= {"model.shared_expert_gate": True, "model.router_z_loss": 0.01, "train.steps": 3, "probes.every": 2}
    plain, spread = train_each(4, settings, [divided, divided | {"expert": 2, "shard": "full"} | RECOMPUTED])
    assert bits(spread) == bits(plain)
    assert_close(plain, train("alone", settings), "loss", "grad_norm", "router_z_loss", "experts/1/max_load")


def assert_close(run, other, *keys):
    for key in keys:
        assert [line[key] for line in run.metrics] == pytest.approx([line[key] for line in other.metrics], rel=2e-5), (
            key
        )


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["gemma-3-1b", "olmo-3-7b", "smollm3-3b", "granite-3.1-1b-a400m", "olmoe-1b-7b"])
def test_newer_families_train_under_every_layout(train, train_each, preset):
    settings = {"model.preset": preset, "model.layers": 6, "model.kv_heads": 2, "model.context": 32}
    settings |= {"model.init_std": 0.2, "train.steps": 2, "probes.every": 2, "optim.lr": 1e-4}
    alone = train("alone", settings)
    sharded, *divided = train_each(2, settings, [{"shard": "full"}, {"tensor": 2}, {"pipeline": 2}])
    assert bits(sharded) == bits(alone)
    for run in divided:
        assert_close(run, alone, "loss", "grad_norm")
    assert_lower_precision_follows(train("low", settings | {"train.precision": "bf16"}), alone)


def assert_lower_precision_follows(low, run):
    assert bits(low)[0]["loss"] == pytest.approx(bits(run)[0]["loss"], rel=0.02)


@pytest.mark.slow
def test_compiled_mixtures_give_one_run(train, train_each):
    settings = MIXTURE | {"train.steps": 3, "model.dense_layers": 1, "model.layers": 3}
    alone = train("alone", settings | {"runtime.compile": True})
    assert_close(alone, train("eager", settings), "loss", "grad_norm", "balance_loss", "experts/2/entropy")
    (spread,) = train_each(2, settings | {"runtime.compile": True}, [{"expert": 2, "shard": "full"} | RECOMPUTED])
    assert bits(spread) == bits(alone)


def test_the_bias_follows_the_steps_load_and_a_skipped_step_leaves_it(train):
    settings = {"model.balance": "bias", "probes.every": 1, "probes.micro_batches": 5, "checkpoint.every": 1}
    run = train(overrides=MIXTURE | settings | {"train.steps": 3, "guard.skip_steps": [2]})
    expected = torch.zeros(8)
    for line, probes in zip(run.metrics, run.probes, strict=True):
        load = torch.tensor(probes["activation"]["blocks.1.mlp.router"]["expert_load"]["tokens"])
        entropy = probes["activation"]["blocks.1.mlp.router.scores"]["router_entropy"]["mean"]
        assert load.sum() == 3 * 160
        assert (line["experts/1/max_load"], line["experts/1/entropy"]) == pytest.approx((int(load.max()) / 60, entropy))
        if line["step"] != 2:
            expected += 1e-3 * (60 - load).sign()
        assert torch.equal(
            run.checkpoints.exactly(line["step"]).source()("blocks.1.mlp.router.bias", range(8)), expected
        )
    assert expected.any()


@pytest.mark.slow
def test_replay_names_a_collapsed_router_and_the_report_shows_the_loads(train):
    # So large a bias sends every token of the second step to the experts that the first spared.
    settings = MIXTURE | {"model.balance": "bias", "model.balance_rate": 10, "train.steps": 2, "probes.every": 1}
    run = train(overrides=settings | {"model.experts": 4, "model.experts_per_token": 2, "model.layers": 3})
    assert api.replay(run.path, 1).collapsed_routers == []
    result = api.replay(run.path, 2)
    assert result.reproduced
    expected = [f"blocks.{n}.mlp.router" for n in range(3) if run.metrics.last()[f"experts/{n}/dead"] == 2]
    assert [each["name"] for each in result.collapsed_routers] == expected != []
    assert f"The router {expected[0]} has collapsed: 100%" in result.notes[0]
    api.report(run.path)
    page = (run.path / "report.html").read_text()
    assert all(json.dumps(title)[1:-1] in page for title in ("Experts with no token", "load over the mean, at step 2"))


@pytest.mark.slow
def test_a_mixture_with_a_plug_ins_norm_keeps_its_bits(train, train_each, plugin):
    code = """
        @extend.norm("plain")
        class Plain(nn.RMSNorm):
            def __init__(self, config, size):
                super().__init__(size)
    """
    settings = KINDS["bias"] | plugin(code) | {"model.norm": "plain", "train.steps": 2}
    assert bits(train_each(2, settings, [{"expert": 2}])[0]) == bits(train("alone", settings))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"parallel.expert": 2}, "no effect on a dense model"),
        (MIXTURE | {"parallel.expert": 3}, "It may be 1, 2, 4, 8"),
        (MIXTURE | {"parallel.tensor": 2, "model.experts": 3}, r"does not divide model\.experts"),
    ],
    ids=["dense", "uneven", "tensor"],
)
def test_divisions_that_do_not_fit_are_refused(tiny, settings, named):
    with pytest.raises(InputError, match=named):
        api.plan(tiny, settings, nproc=6)
