"""The promise, for transformers' classes."""

import pytest
import torch
from safetensors.torch import load_file

from ostro import api
from tests.automodel.recipes import FAMILIES, train_each
from tests.automodel.test_weights import stock
from tests.ranks import on_ranks, train_on
from tests.support import RunFolder, bits, events

SHARDS = ("none", "optimizer", "full")
RECOMPUTED = {"parallel.activation_checkpointing": "all"}
BUSY = {"train.steps": 3, "eval.every": 2, "probes.every": 2, "guard.crosscheck_every": 2}


def shards_of(run):
    return [event["shard"] for event in events(run, "start")]


def test_a_run_moves_from_two_ranks_to_one(recipe_of, run_of, tmp_path):
    launches = [
        (recipe_of(kind), {"run_dir": str(tmp_path / kind), "parallel.shard": shard} | RECOMPUTED, 2)
        for kind, shard in zip(FAMILIES[:3], reversed(SHARDS))
    ]
    on_ranks(2, train_each, launches)
    for kind in FAMILIES[:3]:
        moved = train_on(1, recipe_of(kind), tmp_path / kind, stop_at=3)
        assert [event["processes"] for event in events(moved, "start")] == [2, 1]
        assert bits(moved) == bits(run_of(kind))[:3]
    reseeded = train_on(1, recipe_of("gpt_oss"), tmp_path / "control", {"seed": 1}, stop_at=1)
    assert bits(reseeded)[0]["fingerprint"] != bits(run_of("gpt_oss"))[0]["fingerprint"]


@pytest.mark.slow
def test_one_hash_on_one_and_three_ranks_under_each_shard_and_across_a_resume(recipe_of, run_of, tmp_path):
    cases = [(kind, shard) for kind in FAMILIES for shard in SHARDS]
    launches = [
        (recipe_of(kind), {"run_dir": str(tmp_path / kind / shard), "parallel.shard": shard} | more, stop_at)
        for kind, shard in cases
        for more, stop_at in (({}, 5), (RECOMPUTED, None))
    ]
    on_ranks(3, train_each, launches)
    for kind, shard in cases:
        run = RunFolder(tmp_path / kind / shard)
        assert shards_of(run) == [shard] * 2
        assert bits(run) == bits(run_of(kind)) and list(run.evals) == list(run_of(kind).evals), (kind, shard)


@pytest.mark.slow
def test_other_settings_keep_the_bits_too(recipe_of, tmp_path):
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
    varying = {"rope_parameters": longrope, "original_max_position_embeddings": 12, "resid_pdrop": 0.1}
    cases = [
        (recipe_of("gpt_oss"), {"train.precision": "bf16", "parallel.reduce": "exact", "train.ema_decay": 0.9}),
        (recipe_of("qwen3_next"), {"train.precision": "bf16", "parallel.reduce": "ordered", "optim.name": "muon"}),
        (recipe_of("mixtral", router_jitter_noise=0.1), {"train.precision": "fp16", "train.z_loss": 1e-3}),
        (recipe_of("phi3", **varying), {"parallel.reduce": "exact"}),
        (recipe_of("phi3", resid_pdrop=0.1), {"data.mask_documents": True, "parallel.reduce": "exact"}),
        (recipe_of("phi3", tie_word_embeddings=True), {"parallel.reduce": "ordered", "runtime.threads": 2}),
        (recipe_of("dbrx"), {"parallel.reduce": "ordered"}),
    ]
    sharded = {"parallel.shard": "full"} | RECOMPUTED
    launches = [
        (recipe, BUSY | settings | sharded | {"run_dir": str(tmp_path / f"three-{index}")}, None)
        for index, (recipe, settings) in enumerate(cases)
    ]
    on_ranks(3, train_each, launches)
    for index, (recipe, settings) in enumerate(cases):
        alone = train_on(1, recipe, tmp_path / f"one-{index}", BUSY | settings | {"probes.every": 0})
        run = RunFolder(tmp_path / f"three-{index}")
        assert len({line["fingerprint"] for line in alone.metrics}) > 1
        assert bits(run) == bits(alone) and list(run.evals) == list(alone.evals), settings


@pytest.mark.slow
def test_compiled_layers_give_one_run(recipe_of, tmp_path):
    """With more layers than torch keeps variants of one function."""
    recipe, settings = recipe_of("phi3", num_hidden_layers=10), BUSY | {"runtime.compile": True}
    eager = train_on(1, recipe, tmp_path / "eager", BUSY)
    torch.compiler.reset()
    alone = train_on(1, recipe, tmp_path / "alone", settings)
    assert bits(alone) != bits(eager) and bits(alone)[-1]["loss"] == pytest.approx(bits(eager)[-1]["loss"], rel=1e-5)
    assert bits(train_on(2, recipe, tmp_path / "two", settings | {"parallel.shard": "full"} | RECOMPUTED)) == bits(
        alone
    )


def test_probes_leave_the_bits_and_a_step_replays(recipe_of, run_of, tmp_path):
    probes = {"probes.every": 1, "probes.activations": {"blocks.*.mlp.experts": ["moments"], "model.norm": ["range"]}}
    run = train_on(1, recipe_of("qwen3_next"), tmp_path / "run", probes, stop_at=2)
    assert bits(run) == bits(run_of("qwen3_next"))[:2]
    assert {"blocks.3.mlp.experts", "model.norm"} <= list(run.probes)[-1]["activation"].keys()
    assert api.replay(run.path, 2, nproc=1).reproduced


def test_a_probe_takes_both_parts_of_complex_numbers(recipe_of, tmp_path):
    """DeepSeek-V2's rotations lie on the unit circle."""
    probes = {"probes.every": 1, "probes.activations": {"model.rotary_emb": ["moments"]}}
    run = train_on(1, recipe_of("deepseek_v2"), tmp_path / "run", probes, stop_at=1)
    assert list(run.probes)[-1]["activation"]["model.rotary_emb"]["moments"]["rms"] == pytest.approx(0.5**0.5)


def test_the_moving_average_is_exported_as_the_stock_class(recipe_of, run_of, tmp_path):
    settings = {"train.ema_decay": 0.5, "checkpoint.every": 1, "checkpoint.keep": 3}
    run = train_on(1, recipe_of("deepseek_v3"), tmp_path / "run", settings, stop_at=2)
    assert bits(run) == bits(run_of("deepseek_v3"))[:2]
    options = {"first": {"step": 1}, "second": {"step": 2}, "ema": {"ema": True}}
    for name, option in options.items():
        api.export(run.path, tmp_path / name, verify=False, **option)
    first, second, ema = (load_file(tmp_path / name / "model.safetensors") for name in options)
    averaged = [name for name in ema if "correction_bias" not in name]  # which is a buffer
    assert all(torch.allclose(ema[name], (first[name] + 2 * second[name]) / 3, atol=1e-7) for name in averaged)
    assert not torch.allclose(ema["lm_head.weight"], second["lm_head.weight"], atol=1e-7)


def test_a_replay_names_the_module_that_is_not_finite(recipe_of, tmp_path):
    """Falcon changes its modules' outputs in place."""
    model = stock("falcon")
    model.transformer.h[2].mlp.dense_h_to_4h.weight.data.fill_(3e38)
    model.save_pretrained(tmp_path / "model")
    recipe = recipe_of("falcon") | {"model": {"implementation": "transformers", "from": str(tmp_path / "model")}}
    with pytest.raises(api.RunError):
        train_on(1, recipe, tmp_path / "run")
    assert api.replay(tmp_path / "run", 1, nproc=1).first_non_finite == "blocks.2.mlp.dense_h_to_4h"
