import math
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from ostro import api
from ostro.parallel.layout import Shard
from ostro.parallel.norms import ParameterSums
from tests.ranks import World, on_ranks
from tests.support import LLAMA, RunFolder, bits, events
from tests.train.test_step import trainer_of

BUSY = {"model.dropout": 0.1, "train.steps": 4, "eval.every": 2, "probes.every": 3, "train.batch_ramp": [[4, 1]]}
MODELS = {"tied": {}, "untied": LLAMA | {"data.mask_documents": True}}
LAYOUTS = [(2, "none"), (3, "none"), (4, "optimizer"), (2, "optimizer"), (3, "full"), (2, "full")]


def evaluations(run):
    return list(run.evals)


@pytest.mark.parametrize(("model", "precision"), [("tied", "fp32"), ("untied", "bf16"), ("tied", "fp16")])
def test_any_ranks_sharding_and_recomputation_give_one_run(train, model, precision):
    settings = BUSY | MODELS[model] | {"train.precision": precision}
    alone = train("alone", settings | {"probes.every": 0})
    assert len({line["fingerprint"] for line in alone.metrics}) > 2
    for index, (ranks, shard) in enumerate(LAYOUTS[model == "tied" :: 2]):
        layout = {"parallel.shard": shard, "parallel.activation_checkpointing": ["none", "all", 1][index]}
        run = train(f"{shard}-{ranks}", settings | layout, ranks)
        assert bits(run) == bits(alone), layout
        assert evaluations(run) == evaluations(alone)
        assert events(run, "start")[0]["shard"] == shard


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_whole_grid_of_ranks_and_sharding(train, model, precision):
    settings = BUSY | MODELS[model] | {"train.precision": precision}
    alone = train("alone", settings)
    for ranks in (1, 2, 3, 4):
        for index, shard in enumerate(("none", "optimizer", "full")):
            layout = {
                "parallel.shard": shard,
                "parallel.activation_checkpointing": ["none", "all"][(ranks + index) % 2],
            }
            assert bits(train(f"{shard}-{ranks}", settings | layout, ranks)) == bits(alone)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_blocks_give_one_run(train, precision):
    settings = BUSY | {"train.precision": precision, "model.scale_by_inverse_layer": True}
    eager, settings = train("eager", settings), settings | {"runtime.compile": True}
    torch.compiler.reset()
    alone = train("alone", settings | {"probes.every": 0})
    assert bits(alone) != bits(eager)
    assert bits(train("none", settings | {"parallel.shard": "none"}, 2)) == bits(alone)
    recomputed = {"parallel.shard": "full", "parallel.activation_checkpointing": "all"}
    assert bits(train("full", settings | recomputed, 3)) == bits(alone)


def test_a_run_goes_from_two_ranks_to_three_to_one(train):
    settings = {"model.dropout": 0.1, "train.precision": "fp16", "train.loss_scale_growth_steps": 3}
    train("moved", settings | {"parallel.shard": "full"}, ranks=2, stop_at=2)
    train("moved", settings | {"parallel.shard": "optimizer"}, ranks=3, stop_at=4)
    assert bits(train("moved", settings)) == bits(train("whole", settings))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"shard": "none", "reduce": "native"}),
        (2, {"shard": "optimizer", "reduce": "native"}),
        (3, {"shard": "full", "reduce": "native"}),
        (4, {"shard": "full", "replicas": 2, "reduce": "ordered"}),
        pytest.param(4, {"shard": "optimizer", "replicas": 2, "reduce": "ordered"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_native_sums_differ_by_rounding_and_repeat_on_their_own_layout(train, ranks, layout):
    ordered, native = train("ordered"), train("native", {"parallel": layout}, ranks)
    assert bits(native)[-1]["fingerprint"] != bits(ordered)[-1]["fingerprint"]
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in native.metrics] == pytest.approx(
            [line[key] for line in ordered.metrics], rel=1e-5
        )
    assert "parallel." in api.compare(ordered.path, native.path).likely_causes[0]
    if "replicas" in layout:
        train("again", {"parallel": layout}, ranks, stop_at=3)
        assert bits(train("again", {"parallel": layout}, ranks)) == bits(native)


@pytest.mark.parametrize("ranks", [1, 2])
def test_offload_works_under_mixed_precision(train, ranks):
    settings = {"train.precision": "bf16", "eval.every": 2}
    assert bits(train("offloaded", settings | {"parallel.offload": True}, ranks)) == bits(train("plain", settings))


def test_more_ranks_than_rows_or_micro_batches(train):
    settings = {"model.width": 2, "model.heads": 1, "train.batch_size": 2, "parallel.shard": "full"}
    crowded = train("crowded", settings, ranks=3)
    assert bits(crowded) == bits(train("alone", settings))
    assert "3 ranks but only 1 micro-batch" in next((crowded.path / "logs").iterdir()).read_text()


def state_bytes(world, run):
    trainer = trainer_of(run, world)
    tensors = [shard.weight for shard in trainer.layout.shards] + sum(trainer.optimizer.state.values(), [])  # noqa: RUF017
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def test_full_sharding_divides_weights_and_optimizer_state(train):
    run = train(overrides={"parallel.shard": "full", "model.vocab_size": 304}, stop_at=0)
    assert on_ranks(4, state_bytes, run) == [state_bytes(World(), run) // 4] * 4


def test_gemma_27b_is_sharded_on_the_meta_device_as_planned():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from ostro.config.architecture import derive_sizes
    from ostro.config.presets import PRESETS
    from ostro.config.recipe import ParallelSection
    from ostro.model.weights import skeleton
    from ostro.parallel.fsdp import shard_model
    from ostro.runtime.world import World

    model = skeleton(derive_sizes(PRESETS["gemma-2-27b"]), torch.bfloat16)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    try:
        shard_model(model, "cpu", World(size=64), ParallelSection(shard="full"))
    finally:
        dist.destroy_process_group()
    held = sum(parameter.to_local().nbytes for parameter in model.parameters())
    planned = api.plan("gemma-2-27b", nproc=64).memory_per_rank
    assert all(parameter.is_meta for parameter in model.parameters())
    assert (planned["weights"], planned["gradients"], planned["optimizer"]) == (held, held, 2 * held)


def sums_of(tensor, edges, order=None):
    spans = [range(start, stop) for start, stop in pairwise(edges)]
    parts = [tensor[span.start : span.stop] for span in spans]
    shards = [
        Shard("w", tuple(tensor.shape), span, parts[n], parts[n], span) for span, n in zip(spans, order or range(9))
    ]
    return ParameterSums(shards, World()).fingerprint()


def test_the_fingerprint_ignores_sharding_but_not_a_misplaced_shard_or_a_bit():
    tensor = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    whole = sums_of(tensor, [0, 12])
    assert sums_of(tensor, [0, 1, 8, 12]) == whole != sums_of(tensor, [0, 6, 12], order=[1, 0])
    tensor.view(torch.int32)[7, 3] ^= 1
    assert sums_of(tensor, [0, 12]) != whole


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30, math.nan])
def test_the_gradient_norm_is_accurate_at_any_scale(scale):
    gradient = torch.randn(700, 300, generator=torch.Generator().manual_seed(0)) ** 3 * scale
    shard = Shard("w", (700, 300), range(700), gradient, gradient, range(700))
    (norm,) = ParameterSums([shard], World()).gradient_norms().tolist()
    assert norm == (math.inf if math.isnan(scale) else pytest.approx(gradient.double().norm().item(), rel=1e-7, abs=0))


@pytest.mark.slow
def test_threads_are_chosen_without_regard_to_the_processes(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("ostro.runtime.machine.cores", lambda: 4)
    automatic = {"runtime.threads": "auto", "train.micro_batch_size": 5}
    one, two = (api.train(tiny, automatic | {"run_dir": str(tmp_path / str(n))}, nproc=n) for n in (1, 2))
    assert [events(RunFolder(run), "start")[0]["threads"] for run in (one, two)] == [2, 2]
    assert bits(RunFolder(one.run_dir)) == bits(RunFolder(two.run_dir))
    assert (one.sample, one.validation) == (two.sample, two.validation)


@pytest.mark.parametrize("stack", [1, 100, 2**18])
def test_sums_do_not_depend_on_how_rows_are_stacked(stack, monkeypatch):
    monkeypatch.setattr("ostro.ops.update.CPU_STACK", stack)
    generator, shapes = torch.Generator().manual_seed(0), [(40, 7), (9,), (3, 7), (5, 2), (11, 7), (300,)]
    tensors = [torch.randn(shape, generator=generator) * 10.0**index for index, shape in enumerate(shapes)]
    shards = [Shard(str(n), x.shape, range(len(x)), x, x, range(len(x))) for n, x in enumerate(tensors)]
    together, apart = ParameterSums(shards, World()), [ParameterSums([shard], World()) for shard in shards]
    assert together.gradient_norms().tolist() == [each.gradient_norms().item() for each in apart]
    assert together.gradient_norms().tolist() == pytest.approx([x.double().norm().item() for x in tensors], rel=1e-6)
    assert int(together.fingerprint(), 16) == sum(int(each.fingerprint(), 16) for each in apart) % 2**64


def test_ranks_that_each_hold_the_whole_model_share_its_saving(train):
    files = train(overrides={"parallel.shard": "none"}, ranks=3, stop_at=0).checkpoints.at(0).path.glob("weights-*")
    sizes = [path.stat().st_size for path in files]
    assert len(sizes) == 3 and max(sizes) < 1.2 * min(sizes)
