"""Tensor and pipeline parallelism, against the single process."""

import json
import math
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch

from ostro import api
from ostro.api import InputError, RunError
from ostro.config.architecture import derive_sizes, override
from ostro.config.presets import PRESETS
from ostro.model import cost
from ostro.parallel.estimate import stages_of
from ostro.plugins.loading import loaded
from ostro.tools.replay.replayer import replay_step
from tests.ranks import LaunchOptions, World, on_ranks, train_as_rank
from tests.support import RunFolder, bits, start_ostro
from tests.train.test_step import trainer_of

SHAPE = {"model.layers": 3, "model.width": 32, "model.heads": 4, "model.context": 16, "model.init_std": 0.1}
FAMILIES = {
    "gpt2": {"train.z_loss": 0.01},
    "llama": {"model.preset": "llama-2-7b", "model.kv_heads": 2, "data.mask_documents": True},
    "gemma2": {"model.preset": "gemma-2-2b", "model.window": 4, "model.attention_cap": 2, "model.logit_cap": 3},
}
OTHERS = {
    "neox": {"model.preset": "pythia-70m"},
    "qwen2": {"model.preset": "qwen2.5-7b", "model.kv_heads": 2},
    "qwen3": {"model.preset": "qwen3-0.6b", "optim.name": "muon"},
    "mistral": {"model.preset": "mistral-7b-v0.1", "model.kv_heads": 2, "model.window": 4},
} | {name: {"model.activation": name} for name in ("liglu", "reglu", "geglu")}
LAYOUTS = {
    "tensor": (2, {"tensor": 2}),
    "pipeline": (2, {"pipeline": 2}),
    "tensor-data": (4, {"tensor": 2, "shard": "full"}),
    "pipeline-data": (4, {"pipeline": 2, "shard": "full", "activation_checkpointing": "all"}),
    "tensor-pipeline": (4, {"tensor": 2, "pipeline": 2}),
}
RARER = {
    "three-stages": (3, {"pipeline": 3}),
    "tensor-replicated": (4, {"tensor": 2, "shard": "none", "activation_checkpointing": "all"}),
    "pipeline-replicated": (4, {"pipeline": 2, "shard": "none"}),
    "pipeline-native": (4, {"pipeline": 2, "shard": "optimizer", "reduce": "native"}),
    "pipeline-offload": (2, {"pipeline": 2, "offload": True}),
    "all-three": (8, {"tensor": 2, "pipeline": 2, "shard": "optimizer"}),
    "hybrid": (8, {"pipeline": 2, "replicas": 2, "shard": "full"}),
}


def every_layout(quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in LAYOUTS | RARER]


def first_steps(world, tiny, folder, models, layout):
    """For each model: its first step's record, this rank's gradients with their places, and its table afterwards."""
    found = {}
    for name, settings in models.items():
        overrides = SHAPE | settings | {"parallel": layout, "run_dir": str(folder / name)}
        train_as_rank(world, tiny, overrides, LaunchOptions(stop_at=0))
        run = RunFolder(folder / name)
        with loaded(run.plugins):
            trainer = trainer_of(run, world)
            start, record = trainer.fingerprint(), trainer.step()
        held = [shard for shard in trainer.layout.shards if shard.rows]
        parts = [(s.name, s.rows, s.columns, s.counted, s.gradient.numpy(), s.weight.numpy()) for s in held]
        found[name] = start, record, parts
    return found


def assert_as_one_process(tiny, tmp_path, models, ranks, layout):
    alone = first_steps(World(), tiny, tmp_path / "alone", models, {})
    everyone = on_ranks(ranks, first_steps, tiny, tmp_path / "divided", models, layout)
    for model, (start, expected, wholes) in alone.items():
        our_start, record, _ = everyone[0][model]
        assert (our_start, record.ledger) == (start, expected.ledger)
        assert (record.loss, record.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-5)
        parts, gradients = [part for rank in everyone for part in rank[model][2]], {w[0]: w[4] for w in wholes}
        counted = sum(gradient[: len(counts)].size for _, _, _, counts, gradient, _ in parts)
        assert counted == cost.parameters(RunFolder(tmp_path / "alone" / model).recipe.model)
        weights = {}
        for name, rows, columns, _, gradient, weight in parts:
            wanted = gradients[name][rows.start : rows.stop][..., columns or slice(None)]
            np.testing.assert_allclose(gradient, wanted, atol=1e-5 * max(np.abs(wanted).max(), 0.01), err_msg=name)
            assert np.array_equal(weights.setdefault((name, rows, columns), weight), weight), f"copies of {name} part"
            if name == "embedding.tokens":  # the control: a slice that is one row off is told apart
                misplaced = np.roll(gradients[name], 1, 0)[rows.start : rows.stop]
                assert not np.allclose(gradient, misplaced, atol=1e-5)


@pytest.mark.parametrize("layout", every_layout(quick=["tensor", "pipeline"]))
def test_a_step_is_the_single_processs(tiny, tmp_path, layout):
    assert_as_one_process(tiny, tmp_path, FAMILIES, *(LAYOUTS | RARER)[layout])


@pytest.mark.slow
def test_every_other_family_and_gate_divides(tiny, tmp_path):
    assert_as_one_process(tiny, tmp_path, OTHERS, *LAYOUTS["tensor-pipeline"])


def leaves(tree, path=()):
    if isinstance(tree, dict):
        return {key: leaf for name, branch in tree.items() for key, leaf in leaves(branch, (*path, name)).items()}
    return {path: tree}


def lives(world, tiny, folder, settings):
    """A whole run, one that stops and resumes, one left half way, and one that a single process began."""
    for name, stop_at in (("whole", None), ("resumed", 2), ("resumed", None), ("left", 2), ("taken over", None)):
        quiet = {"probes.every": 0, "eval.every": 0} if name != "whole" else {}
        train_as_rank(world, tiny, settings | quiet | {"run_dir": str(folder / name)}, LaunchOptions(stop_at=stop_at))
    return replay_step(world, str(folder / "whole"), 3, None, RunFolder(folder / "whole").recipe.plain())["reproduced"]


def assert_lives_follow(alone, whole, *others):
    """To rounding. Of the runs that `lives` makes, only the whole one is evaluated as the single process's is."""
    for run in (whole, *others):
        for key in ("loss", "grad_norm"):
            assert [m[key] for m in run.metrics] == pytest.approx([m[key] for m in alone.metrics], rel=1e-5)
    for ours, theirs in zip(whole.evals, alone.evals, strict=True):
        assert (ours.get("text"), ours.get("targets")) == (theirs.get("text"), theirs.get("targets"))
        assert ours.get("loss", 0) == pytest.approx(theirs.get("loss", 0), rel=1e-5)


@pytest.mark.parametrize("layout", every_layout(quick=["pipeline"]))
def test_a_layout_repeats_resumes_is_watched_and_trades_checkpoints(tiny, train, tmp_path, layout):
    ranks, parallel = (LAYOUTS | RARER)[layout]
    family = list(FAMILIES.values())[[*LAYOUTS, *RARER].index(layout) % 3]
    settings = SHAPE | family | {"train.steps": 4, "train.batch_ramp": [[2, 1]], "eval.every": 2, "optim.name": "muon"}
    settings |= {"probes.every": 3, "probes.micro_batches": 2, "model.dropout": 0.1, "model.attention_dropout": 0}
    settings["probes.parameters"] = {"**.weight": ["moments", "units"], "embedding.tokens": ["moments"]}
    alone = train("alone", settings)
    train("taken over", settings, stop_at=2)
    assert all(on_ranks(ranks, lives, tiny, tmp_path, settings | {"parallel": parallel}))
    whole = RunFolder(tmp_path / "whole")
    assert bits(RunFolder(tmp_path / "resumed")) == bits(whole)
    if "tensor" in parallel:  # a pipeline alone can have the single process's very bits
        assert bits(whole) != bits(alone)

    assert_lives_follow(alone, whole, train("left", settings), RunFolder(tmp_path / "taken over"))
    ours, theirs = (leaves(run.probes.last()) for run in (whole, alone))
    assert ours.keys() == theirs.keys()
    for key in (key for key in theirs if key[-1] in ("count", "norm", "dead")):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-6), key


@pytest.mark.slow
def test_the_command_speaks_once_and_its_run_exports(recipe_file, tmp_path):
    layout = "parallel.tensor=2", "parallel.pipeline=2", "train.precision=bf16", "eval.every=3"
    process = start_ostro("train", recipe_file, *layout, "--json")
    output, errors = process.communicate()
    lines = errors.splitlines()
    assert json.loads(output)["finished"] and "4 process(es)" in errors, errors
    assert len(lines) == len(set(lines)) and "arning" not in errors, errors
    api.export(tmp_path / "run", tmp_path / "export")
    assert api.verify(tmp_path / "run", against=tmp_path / "export").passed


def overflow_found(world, tiny, settings):
    with pytest.raises(RunError, match="finite") as stopped:
        train_as_rank(world, tiny, settings)
    recipe = RunFolder(settings["run_dir"]).recipe.plain()
    return str(stopped.value), replay_step(world, settings["run_dir"], 1, None, recipe)["first_non_finite"]


def test_a_fault_on_one_stage_stops_all_and_is_named(tiny, train, tmp_path):
    from safetensors.torch import load_file, save_file

    api.export(train("plain", stop_at=0).path, tmp_path / "loud", verify=False)
    tensors = load_file(tmp_path / "loud/model.safetensors")
    next(tensor for name, tensor in tensors.items() if name.endswith("h.0.mlp.c_fc.weight"))[:, -1] = (
        torch.arange(16) * 4e3
    )
    save_file(tensors, tmp_path / "loud/model.safetensors", {"format": "pt"})
    settings = {"model.from": str(tmp_path / "loud"), "train.precision": "fp16", "guard.enabled": False}
    settings |= {"parallel": {"tensor": 2, "pipeline": 2}, "run_dir": str(tmp_path / "run")}
    (outcome,) = set(on_ranks(4, overflow_found, tiny, settings))
    assert outcome[1] == "blocks.0.mlp.up"


@pytest.mark.slow
def test_compiled_parts_follow_the_single_process(tiny, tmp_path):
    compiled = {"gemma2": FAMILIES["gemma2"] | {"runtime.compile": True}}
    assert_as_one_process(tiny, tmp_path, compiled, *LAYOUTS["tensor-pipeline"])


@pytest.mark.parametrize(
    ("layout", "nproc", "words"),
    [
        ({"tensor": 4}, None, r"does not divide model.heads \(2\)(.|\n)*parallel.tensor=2 parallel.pipeline=2"),
        ({"pipeline": 3}, None, r"more stages than model.layers \(2\).* up to 2(.|\n)*parallel.pipeline=1"),
        ({"tensor": 2, "pipeline": 2}, 6, "must divide the 6 process.* Use 4 or 8"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_ones_that_would(tiny, tmp_path, layout, nproc, words):
    with pytest.raises(InputError, match=words):
        api.train(tiny, {"parallel": layout, "run_dir": str(tmp_path / "run")}, nproc=nproc)
    assert not RunFolder(tmp_path / "run").exists()


@pytest.mark.parametrize("preset", ["gpt2-small", "gemma-2-2b"])
def test_no_other_stages_are_better_balanced(preset):
    model = derive_sizes(override(PRESETS[preset], {"layers": 14}))

    def busiest(edges):
        loads = [sum(cost.block_flops(model, layer, 8192) for layer in range(*pair)) for pair in pairwise(edges)]
        return max(*loads, loads[-1] + cost.head_flops(model, 8192))

    stages = stages_of(model, 8192, 3)
    best = min(busiest([0, *cuts, 14]) for cuts in combinations(range(1, 14), 2))
    assert busiest([0, *(stage.stop for stage in stages)]) == best < busiest([0, 5, 10, 14])


def held_bytes(world, tiny, settings):
    train_as_rank(world, tiny, settings, LaunchOptions(stop_at=0))
    trainer = trainer_of(RunFolder(settings["run_dir"]), world)
    slots = [tensor for slot in trainer.optimizer.state.values() for tensor in slot]
    return sum(shard.weight.nbytes for shard in trainer.layout.shards), sum(tensor.nbytes for tensor in slots)


def test_the_plan_has_the_whole_models_counts_and_a_ranks_memory(tiny, tmp_path):
    settings = SHAPE | {"model.vocab_size": 304, "optim.name": "muon", "run_dir": str(tmp_path / "run")}
    whole, settings = api.plan(tiny, settings), settings | {"parallel": {"tensor": 2, "pipeline": 2}}
    plan = api.plan(tiny, settings)
    assert (plan.parameters, plan.flops, plan.ranks, plan.stages) == (whole.parameters, whole.flops, 4, [2, 1])
    memory = plan.memory_per_rank
    assert (memory["weights"], memory["optimizer"]) in on_ranks(4, held_bytes, tiny, settings)
    assert math.isclose(memory["weights"], whole.memory_per_rank["weights"] / 3, rel_tol=0.25)
