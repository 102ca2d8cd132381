"""Context parallelism, against the single process."""

from types import SimpleNamespace

import numpy as np
import pytest

from ostro import api
from ostro.api import InputError
from tests.automodel.recipes import model_of
from tests.combinations.features import EXPERTS, example, text_and_chat
from tests.parallel.test_model_parallel import (
    FAMILIES,
    SHAPE,
    assert_as_one_process,
    assert_lives_follow,
    first_steps,
    leaves,
    lives,
)
from tests.ranks import LaunchOptions, World, on_ranks, train_as_rank
from tests.support import RunFolder, bits
from tests.train.test_step import trainer_of
from validation.context import kept_for_backward

TWO = {"context": 2}
MIXTURE = FAMILIES["llama"] | EXPERTS | {"model.router_z_loss": 0.01, "model.balance_weight": 0.5}
MODELS = FAMILIES | {
    "one key head": {"model.preset": "gemma-3-1b", "model.kv_heads": 1, "model.head_size": 8, "model.window": 5},
    "mixture": MIXTURE,
}
LONG = {"data.seq_len": 640, "model.context": 640, "train.batch_size": 2, "train.micro_batch_size": 1}
RARER_MODELS = {
    "blocked": FAMILIES["gemma2"] | LONG | {"model.window": 200, "data.mask_documents": True},
    "olmo2": {"model.preset": "olmo-2-1b", "model.kv_heads": 4},
    "own attention": example("gated_attention", {"model.attention": "gated"}),
    "own block": example("auxiliary_loss", {"model.block": {"name": "quiet", "weight": 1}}),
    "own loss": example("label_smoothing", {"train.loss": "smoothed"}),
}
LAYOUTS = {
    "four": (4, {"context": 4, "shard": "optimizer", "reduce": "exact"}),
    "data": (4, TWO | {"shard": "full", "activation_checkpointing": "all"}),
    "hybrid": (4, TWO | {"shard": "full", "replicas": 2, "reduce": "native"}),
    "tensor": (4, TWO | {"tensor": 2, "shard": "none"}),
    "pipeline": (4, TWO | {"pipeline": 2, "shard": "full"}),
}


ALIASED = """
@extend.attention("aliased")
class Aliased(extend.Attention):
    def __init__(self, config):
        super().__init__(config)
        self.mixers = [self.attend]  # a second way to the module, which torch does not know of

    def forward(self, x, context):
        q, k, v = (project(x).unflatten(-1, (-1, self.head_size)) for project in (self.q, self.k, self.v))
        return self.out(self.mixers[0](q, k, v, context.mask).flatten(2))
"""


def test_a_step_is_the_single_processs(tiny, tmp_path, plugin):
    chat = FAMILIES["llama"] | text_and_chat(SimpleNamespace(folder=tmp_path, recipe=tiny))
    chat |= {"data.seq_len": 64, "model.context": 64}  # packed, with only some tokens as targets
    aliased = plugin(ALIASED) | {"model.attention": "aliased"}
    assert_as_one_process(tiny, tmp_path, MODELS | {"chat": chat, "aliased": aliased}, 2, TWO | {"shard": "full"})


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_composes(tiny, tmp_path, layout):
    assert_as_one_process(tiny, tmp_path, FAMILIES | {"mixture": MIXTURE}, *LAYOUTS[layout])


@pytest.mark.slow
def test_it_composes_with_divided_experts(tiny, tmp_path):
    assert_as_one_process(tiny, tmp_path, {"mixture": MIXTURE}, 4, TWO | {"expert": 2})


@pytest.mark.slow
def test_compiled_blocks_follow_the_single_process(tiny, tmp_path):
    assert_as_one_process(tiny, tmp_path, {"llama": FAMILIES["llama"] | {"runtime.compile": True}}, 2, TWO)


def two_steps_of(world, tiny, folder, models, layout):
    for name, settings in models.items():
        settings = SHAPE | settings | {"parallel": layout, "run_dir": str(folder / name), "train.steps": 2}
        train_as_rank(world, tiny, settings | {"eval.max_tokens": 1, "eval.sample_tokens": 0})


@pytest.mark.slow
def test_long_sequences_plug_ins_and_logged_values_follow_the_single_process(tiny, tmp_path):
    models = RARER_MODELS | {"mixture": MIXTURE, "biased": FAMILIES["llama"] | EXPERTS | {"model.balance": "bias"}}
    two_steps_of(World(), tiny, tmp_path / "alone", models, {})
    on_ranks(2, two_steps_of, tiny, tmp_path / "divided", models, TWO)
    for name in models:
        for ours, theirs in zip(*(bits(RunFolder(tmp_path / run / name)) for run in ("divided", "alone")), strict=True):
            for key, value in theirs.items():
                if isinstance(value, float) and key != "update_rms":  # a root, whose mean is over smaller parts
                    assert ours[key] == pytest.approx(value, rel=1e-5), (name, key)


def with_attention_within_stretches(world, *arguments):
    from ostro.parallel import layout

    layout._all_to_all = lambda outgoing, *_: outgoing.clone()
    return first_steps(world, *arguments)["llama"][1]


@pytest.mark.slow
def test_ranks_that_keep_their_tokens_to_themselves_are_told_apart(tiny, tmp_path):
    models = {"llama": FAMILIES["llama"]}
    expected = first_steps(World(), tiny, tmp_path / "alone", models, {})["llama"][1]
    record = on_ranks(2, with_attention_within_stretches, tiny, tmp_path / "divided", models, TWO)[0]
    assert record.grad_norm != pytest.approx(expected.grad_norm, rel=1e-3)


@pytest.mark.slow
def test_a_run_repeats_resumes_is_watched_and_trades_checkpoints(tiny, train, tmp_path):
    text = tiny["data"]["validation"]  # whose documents have odd lengths too
    settings = SHAPE | FAMILIES["gemma2"] | {"train.steps": 4, "eval.every": 2, "data.mask_documents": True}
    settings |= {"probes.every": 3, "probes.validation_every": 4, "eval.tasks": [{"task": "perplexity", "data": text}]}
    settings["probes.activations"] = {"blocks.*": ["moments", "units"], "**.attend": ["moments"]}
    alone = train("alone", settings)
    train("taken over", settings, stop_at=2)
    assert all(on_ranks(2, lives, tiny, tmp_path, settings | {"parallel": TWO}))
    whole = RunFolder(tmp_path / "whole")
    assert bits(RunFolder(tmp_path / "resumed")) == bits(whole) != bits(alone)
    assert_lives_follow(alone, whole, train("left", settings), RunFolder(tmp_path / "taken over"))
    for ours, theirs in zip(map(leaves, whole.probes), map(leaves, alone.probes), strict=True):
        assert ours.keys() == theirs.keys() and any(key[1].endswith("attend") for key in ours if key[1:])
        for key in (key for key in theirs if key[-1] in ("count", "norm", "dead")):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-6), key


def with_each_reducer(world, tiny, folder, settings, shard, stop_at):
    for reduce in ("ordered", "exact"):
        layout = TWO | {"shard": shard, "reduce": reduce}
        changes = {"parallel": layout, "run_dir": str(folder / reduce)}
        train_as_rank(world, tiny, settings | changes, LaunchOptions(stop_at=stop_at))


@pytest.mark.slow
def test_the_bits_are_the_same_on_any_number_of_ranks(tiny, tmp_path):
    settings = SHAPE | MIXTURE | {"model.dropout": 0.1, "train.ema_decay": 0.9, "guard.crosscheck_every": 2}
    on_ranks(2, with_each_reducer, tiny, tmp_path / "two", settings, "none", None)
    on_ranks(6, with_each_reducer, tiny, tmp_path / "more", settings, "full", 3)
    on_ranks(4, with_each_reducer, tiny, tmp_path / "more", settings, "optimizer", None)
    for reduce in ("ordered", "exact"):
        two, more = (RunFolder(tmp_path / name / reduce) for name in ("two", "more"))
        assert (bits(two), list(two.evals)) == (bits(more), list(more.evals))


def memory_of(world, tiny, settings):
    """Also the places that dropout has zeroed in the embedding's output."""
    train_as_rank(world, tiny, settings, LaunchOptions(stop_at=0))
    trainer, dropped = trainer_of(RunFolder(settings["run_dir"]), world), []
    trainer.model.embedding.register_forward_hook(lambda _, __, output: dropped.append((output[0] == 0).numpy()))
    return kept_for_backward(trainer), sum(shard.weight.nbytes for shard in trainer.layout.shards), dropped[0]


def test_a_rank_keeps_about_half_as_the_plan_says_and_drops_other_units(tiny, tmp_path):
    settings = SHAPE | {"model.preset": "llama-2-7b", "model.kv_heads": 2, "model.vocab_size": 304}
    settings |= {"model.embedding_dropout": 0.5, "data.seq_len": 128, "model.context": 128}
    alone = settings | {"run_dir": str(tmp_path / "alone")}
    divided = settings | {"run_dir": str(tmp_path / "divided"), "parallel": TWO | {"shard": "full"}}
    whole, _, _ = memory_of(World(), tiny, alone)
    (kept, weights, dropped), (other_kept, _, other_dropped) = on_ranks(2, memory_of, tiny, divided)
    assert 0.5 <= kept / whole == other_kept / whole < 0.55
    assert dropped.any() and not np.array_equal(dropped, other_dropped)
    one, two = api.plan(tiny, alone), api.plan(tiny, divided)
    assert (two.ranks, two.context, two.flops, two.memory_per_rank["weights"]) == (2, 2, one.flops, weights)
    assert 0.5 <= two.memory_per_rank["activations"] / one.memory_per_rank["activations"] < 0.55


def test_the_plan_divides_a_sequence_that_fits_in_no_other_way():
    settings = {"data.seq_len": 2**20, "model.context": 2**20, "train.batch_size": 4, "train.micro_batch_size": 1}
    advice = api.plan("llama-1b", settings, nproc=8).recommended
    assert any(each.startswith("parallel.context=") for each in advice)
    plan = api.plan("llama-1b", settings | dict(each.split("=") for each in advice), nproc=8)
    assert plan.memory_per_rank["total"] < plan.gpu_memory


@pytest.mark.parametrize(
    ("settings", "nproc", "words"),
    [
        ({"parallel.context": 4}, None, r"does not divide model.heads \(2\)\. It may be 1, 2\."),
        ({"parallel.tensor": 2}, None, r"the heads of a tensor rank \(1\)"),
        ({"data.seq_len": 15}, None, r"does not divide data.seq_len \(15\)"),
        ({"model.context": 17}, None, r"does not divide model.context \(17\)"),
        ({"runtime.arithmetic": "portable"}, None, "parallel.context rounds"),
        ({}, 3, r"parallel.context \(2\) must divide the 3 process.* Use 2 or 4"),
    ],
)
def test_what_cannot_be_divided_is_refused(tiny, tmp_path, settings, nproc, words):
    with pytest.raises(InputError, match=words):
        api.train(tiny, {"parallel.context": 2, "run_dir": str(tmp_path / "run")} | settings, nproc=nproc)
    assert not RunFolder(tmp_path / "run").exists()


@pytest.mark.slow
def test_a_class_of_transformers_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match=r"parallel\.context cannot divide a model of transformers"):
        api.train(tiny | model_of("phi3"), {"parallel.context": 2, "run_dir": str(tmp_path / "run")})


ATTENTION = """
@extend.attention("own")
class Own(extend.Attention):
    def forward(self, x, context):
        q, k, v = (project(x).unflatten(-1, (-1, self.head_size)) for project in (self.q, self.k, self.v))
        mask, attend = context.mask, self.attend
        {}
        return self.out(attend(q, k, v, mask).flatten(2))
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("v = v + F.pad(v, (0, 0, 0, 0, 1, -1))", "its tokens meet"),
        ("q = q * torch.arange(x.shape[1], device=x.device)[:, None, None]", "find their places"),
        ("attend = lambda q, k, v, _: v.cumsum(1)", "its tokens meet"),
        ("mask = x.new_ones(1, 1, x.shape[1], x.shape[1]).tril().bool()", "a mask of its own"),
        ("q, k, v = (each.flatten(2)[:, :, None] for each in (q, k, v))", r"cannot share its 1 head\(s\)"),
        ("if self.training and torch.rand(()) < 1e-3: return x", "draws random numbers"),
        ("if self.training: extend.add_loss(x.mean(1).square().sum())", "no mean over the tokens"),
    ],
)
def test_a_plug_in_that_needs_the_whole_sequence_is_refused_also_in_a_resume(
    tiny, train, tmp_path, plugin, line, words
):
    settings = plugin(ATTENTION.format(line)) | {"model.attention": "own"}
    train("run", settings, stop_at=0)
    for name in ("new", "run"):
        with pytest.raises(InputError, match=f"parallel.context cannot divide a block with the attention own.*{words}"):
            api.train(tiny, settings | {"parallel.context": 2, "run_dir": str(tmp_path / name)})
