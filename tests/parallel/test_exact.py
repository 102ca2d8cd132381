"""The integer sum: one hash on every layout, hybrid sharding included."""

import math
from unittest.mock import patch

import pytest
import torch

from ostro import api
from ostro.api import InputError, load_recipe
from ostro.model.transformer import MLP
from ostro.ops.plan import Hardware
from ostro.parallel.estimate import choose_layout
from ostro.seeds import derive_seed
from ostro.setup.resolving import resolve, resolve_model
from ostro.train.guard import BEYOND_THE_SUM
from tests.plugins.test_examples import FOLDER
from tests.ranks import Trainer, on_ranks, train_as_rank
from tests.support import LLAMA, RunFolder, bits, events
from tests.train.test_step import trainer_of

EXACT = {"parallel.reduce": "exact", "train.steps": 3, "eval.sample_tokens": 0, "probes.every": 2}
PLUGINS = {"plugins": [str(FOLDER / f"{name}.py") for name in ("sine_mlp", "auxiliary_loss")]}
RUNS = {
    "fp32": {"model.dropout": 0.1},
    "bf16": LLAMA | {"train.precision": "bf16", "optim.name": "muon"},
    "fp16": {"train.precision": "fp16", "train.loss_scale": 3000, "train.loss_scale_growth_steps": 2},
    "plugins": PLUGINS | {"model.mlp": "sine", "model.block": "quiet"},
    "experts": LLAMA | {"model.experts": 4, "model.experts_per_token": 2, "model.expert_width": 12},
}
HYBRID = [{"shard": "full", "replicas": 2}, {"shard": "optimizer", "replicas": 2, "offload": True}]
SHARDS = [{"shard": "none"}, {"shard": "optimizer"}, {"shard": "full", "activation_checkpointing": "all"}]


def settings_of(name, layout):
    return EXACT | RUNS[name] | {f"parallel.{key}": value for key, value in layout.items()}


def train_all(world, recipe, folder, cases):
    for number, (name, layout) in enumerate(cases):
        train_as_rank(world, recipe, settings_of(name, layout) | {"run_dir": f"{folder}/{world.size}-{number}"})
    return [bits(RunFolder(f"{folder}/{world.size}-{number}")) for number in range(len(cases) * world.is_main)]


def assert_one_hash(train, tiny, folder, grid):
    alone = {name: bits(train(name, settings_of(name, {}))) for name in RUNS}
    for ranks, cases in grid.items():
        for (name, layout), found in zip(cases, on_ranks(ranks, train_all, tiny, folder, cases)[0], strict=True):
            assert found == alone[name], (ranks, name, layout)
    return alone


def test_one_hash_on_any_layout(train, tiny, tmp_path):
    grid = {
        3: [("fp32", SHARDS[0]), ("plugins", SHARDS[2])],
        4: [("fp16", HYBRID[0]), ("bf16", HYBRID[1]), ("experts", HYBRID[0] | {"expert": 2})],
    }
    alone = assert_one_hash(train, tiny, tmp_path, grid)
    ordered = bits(train("ordered", settings_of("fp32", {"reduce": "ordered"})))
    assert ordered[-1]["fingerprint"] != alone["fp32"][-1]["fingerprint"]
    assert [line["grad_norm"] for line in ordered] == pytest.approx(
        [line["grad_norm"] for line in alone["fp32"]], rel=1e-5
    )


@pytest.mark.slow
def test_the_whole_grid(train, tiny, tmp_path):
    layouts = {1: [{"offload": True}], 2: [*SHARDS, *HYBRID], 3: SHARDS, 4: SHARDS + HYBRID}
    assert_one_hash(train, tiny, tmp_path, {n: [(name, each) for name in RUNS for each in layouts[n]] for n in layouts})


def test_a_run_moves_among_layouts(train, caplog):
    settings = settings_of("fp16", {}) | {"train.steps": 4}
    train("moved", settings, stop_at=1)
    train("moved", settings | {"parallel.shard": "full", "parallel.replicas": 2}, ranks=4, stop_at=3)
    moved, whole = train("moved", settings), train("whole", settings)
    assert bits(moved) == bits(whole) and "only to rounding" not in caplog.text and "differs" not in caplog.text
    assert [start["replicas"] for start in events(moved, "start")] == [1, 2, 1]
    assert api.replay(moved.path, 3, nproc=1).reproduced


def test_it_works_in_a_pipeline_of_sharded_stages(train):
    layout = {"pipeline": 2, "shard": "full"}
    alone, staged = train("alone", settings_of("fp32", {})), train("staged", settings_of("fp32", layout), ranks=4)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in staged.metrics] == pytest.approx([line[key] for line in alone.metrics], rel=1e-5)


def summed_and_true(run):
    """A step's gradient, and the fp64 sum of its micro-batches' gradients."""
    trainer, true = trainer_of(run), {}
    for name, parameter in trainer.model.named_parameters():
        parameter.register_hook(lambda term, name=name: true.update({name: true.get(name, 0) + term.double()}))
    trainer.forward_backward(trainer.batch(1))
    return [(shard.gradient.double(), true[shard.name]) for shard in trainer.layout.shards]


def test_its_error_is_no_greater_than_the_ordered_sums(train):
    settings, errors = {"train.batch_size": 64, "train.micro_batch_size": 1}, {}
    for reduce in ("exact", "ordered"):
        pairs = summed_and_true(train(reduce, settings | {"parallel.reduce": reduce}, stop_at=0))
        errors[reduce] = math.hypot(*((ours - true).norm() for ours, true in pairs))
        within = [(ours - true).abs() <= 2**-24 * true.abs() + 64 * 2**-49 for ours, true in pairs]
        assert all(each.all() for each in within) == (reduce == "exact")
    assert 0 < errors["exact"] < errors["ordered"]


def train_with_a_fault(world, recipe, folder, layouts):
    """In step 2, one micro-batch's gradient is spoilt in one place, on whichever rank has it."""
    forward, step, found, now = MLP.forward, Trainer.next_batch, [], {}

    def spoiling(self, x):
        y = forward(self, x)
        if now.get("step") == 2 and y.requires_grad and now["seed"] == torch.initial_seed():
            y = y + _Spoil.apply(self.down.bias, now["fault"])
        return y

    def counted(trainer):
        now["step"] = trainer.state.step + 1
        return step(trainer)

    now["seed"] = derive_seed(derive_seed(0, "dropout", 2, 1), 0)
    with patch.object(MLP, "forward", spoiling), patch.object(Trainer, "next_batch", counted):
        for number, (now["fault"], layout) in enumerate(layouts):
            run_dir = f"{folder}/{world.size}-{number}"
            train_as_rank(world, recipe, settings_of("fp32", layout) | {"run_dir": run_dir, "probes.every": 0})
            found.append(bits(RunFolder(run_dir)) if world.is_main else None)
    return found


class _Spoil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bias, fault):
        ctx.fault = fault
        return torch.zeros_like(bias)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.index_fill(0, torch.tensor([3]), ctx.fault), None


def test_a_nan_or_an_overflow_in_one_micro_batch_skips_the_step_on_every_layout(tiny, tmp_path):
    faults = [math.nan, -math.inf, 2.0**14, 1.0]
    (alone,) = on_ranks(1, train_with_a_fault, tiny, tmp_path, [(fault, {}) for fault in faults])
    layouts = list(zip(faults, [SHARDS[0], SHARDS[1], HYBRID[0], HYBRID[0]]))
    assert on_ranks(4, train_with_a_fault, tiny, tmp_path, layouts)[0] == alone
    reasons = ["non-finite gradient", "non-finite gradient", BEYOND_THE_SUM, None]
    assert [[line.get("skipped") for line in run] for run in alone] == [[None, reason, None] for reason in reasons]


def resolved(overrides, device="cuda"):
    recipe = resolve_model(load_recipe({"model": {"preset": "llama-3.1-8b"}}, overrides), None)
    hardware = Hardware(device, 80 * 2**30)
    return resolve(recipe, hardware)


@pytest.mark.parametrize(
    ("overrides", "device", "expected"),
    [
        ({"train.batch_size": 64}, "cuda", "exact"),
        ({"train.batch_size": 64, "runtime.compile": False}, "cuda", "ordered"),
        ({"train.batch_size": 64, "optim.eps": 1e-15}, "cuda", "ordered"),
        ({"train.batch_size": 2}, "cuda", "ordered"),
        ({"train.batch_size": 2, "parallel.replicas": 2}, "cpu", "exact"),
        ({"train.batch_size": 16, "train.micro_batch_size": 2}, "cpu", "exact"),
        ({"train.batch_size": 16, "train.micro_batch_size": 1}, "cpu", "ordered"),
    ],
)
def test_the_default_follows_the_recipe_and_the_device(overrides, device, expected):
    assert resolved(overrides, device).parallel.reduce == expected


def test_an_eps_below_the_grid_is_refused():
    with pytest.raises(InputError, match="would magnify"):
        resolved({"optim.eps": 1e-15, "parallel.reduce": "exact"})


def test_auto_shards_within_as_few_nodes_as_will_do():
    def chosen(reduce, gigabytes):
        layout = choose_layout(resolved({"parallel.reduce": reduce}), 64, 8, gigabytes * 2**30)
        return layout.shard, layout.replicas

    assert [chosen("exact", size) for size in (900, 200, 100, 42)] == [
        ("none", 1),
        ("optimizer", 8),
        ("full", 8),
        ("full", 4),
    ]
    assert chosen("ordered", 100) == ("optimizer", 1)
