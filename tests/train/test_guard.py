import json
import math
import random
import shutil
from itertools import pairwise

import pytest
import torch

from ostro import api
from ostro.api import RunError
from ostro.config.recipe import GuardSection
from ostro.train.guard import Guard
from ostro.train.state import GuardState
from tests.ranks import on_ranks
from tests.support import bits, events, saved_steps
from tests.train.test_step import trainer_of

# The rate climbs until the run blows up; a rollback lowers it.
UNSTABLE = {
    "train.steps": 90,
    "optim": {"lr": 3.0, "warmup_steps": 90, "clip_norm": 0, "weight_decay": 0},
    "guard": {"anchor_every": 10, "history": 8, "lookback": 2, "patience": 3, "lr_factor": 0.002, "sigmas": 3},
    "checkpoint": {"every": 4, "keep": 1},
}


def judged(losses, norms=None):
    guard, state = Guard(GuardSection(), range(1, 1001), [1]), GuardState()
    pairs = zip(losses, norms or [1.0] * len(losses))
    return [(guard.judge(state, n, *pair), guard.has_diverged(state, n)) for n, pair in enumerate(pairs, 1)]


def test_noise_passes_and_spikes_do_not():
    draw = random.Random(0)
    losses, norms = [draw.gauss(3, 0.3) for _ in range(900)], [draw.lognormvariate(0, 0.4) for _ in range(900)]
    losses[500], norms[600], norms[700], losses[800] = 9, 500, math.inf, math.nan
    verdicts = judged(losses, norms)
    assert {step: reason for step, (reason, _) in enumerate(verdicts) if reason} == {
        500: "outlying loss",
        600: "outlying gradient norm",
        700: "non-finite gradient",
        800: "non-finite loss",
    }
    assert not any(diverged for _, diverged in verdicts)


def test_a_creeping_loss_is_a_divergence_and_a_new_level_of_the_norm_is_not():
    assert judged([3.0] * 100 + [3 + 0.01 * n for n in range(200)])[-1] == ("outlying loss", True)
    assert (
        judged([3.0] * 200, [1.0] * 100 + [50.0] * 100)[100:]
        == [("outlying gradient norm", False)] + [(None, False)] * 99
    )


def poisoned_step(world, run, where):
    trainer = trainer_of(run, world)
    before, block = trainer.fingerprint(), trainer.model.blocks[1]

    def poison(module, inputs, output):
        if where == "loss":
            return output * math.nan
        output.register_hook(lambda gradient: gradient * math.nan)
        return None

    if world.rank == 1:
        block.register_forward_hook(poison)
    record = trainer.step()
    return record.skipped, record.fingerprint == before, trainer.state.updates


@pytest.mark.parametrize(("where", "shard"), [("loss", "none"), ("gradient", "full")])
def test_a_nan_on_one_rank_is_skipped_by_all(train, where, shard):
    run = train(overrides={"parallel.shard": shard}, stop_at=0)
    assert on_ranks(2, poisoned_step, run, where) == [(f"non-finite {where}", True, 0)] * 2


@pytest.mark.parametrize(
    "settings",
    [{"train.steps": 2}, {"train.steps": 6}, {"train.steps": 300}, {"guard.enabled": False, "train.steps": 40}],
)
def test_an_absurd_rate_ends_with_a_diagnosis_and_finite_checkpoints(train, tmp_path, settings):
    with pytest.raises(RunError, match=r"diverged.*optim\.lr"):
        train(overrides={"optim.lr": 1e6, "checkpoint": {"every": 1, "keep": 1}} | settings)
    model = api.load(tmp_path / "run").model
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert '"failure"' in (tmp_path / "run/events.jsonl").read_text()


def test_listed_steps_advance_all_but_the_weights(train):
    run = train(overrides={"guard.skip_steps": [2, [4, 5]]})
    lines = list(run.metrics)
    assert [line["step"] for a, line in pairwise(lines) if a["fingerprint"] == line["fingerprint"]] == [2, 4, 5]
    assert [event["step"] for event in events(run, "skip")] == [2, 4, 5]
    assert lines[-1]["tokens"] == 6 * 160 and run.checkpoints.at(6).manifest["state"]["updates"] == 3


@pytest.fixture(scope="module")
def rescued(tiny, tmp_path_factory):
    from tests.ranks import train_on

    return train_on(1, tiny, tmp_path_factory.mktemp("rescued") / "run", UNSTABLE)


def test_a_rollback_rescues_a_run_and_is_on_record(train, rescued):
    ruined = train(overrides=UNSTABLE | {"guard": {"enabled": False}})
    assert next(iter(rescued.evals))["loss"] < 0.8 * next(iter(ruined.evals))["loss"]
    (event,) = events(rescued, "rollback")
    anchor, end = event["rollback"]["anchor"], event["step"]
    assert anchor % 10 == 0 and event["flops_lost"] == (end - anchor) * next(iter(rescued.metrics))["flops"]
    assert [(line["step"], line["attempt"]) for line in rescued.abandoned] == [
        (n, 0) for n in range(anchor + 1, end + 1)
    ]
    assert [(line["step"], line.get("attempt", 0)) for line in rescued.metrics] == [
        (n, n > anchor) for n in range(1, 91)
    ]


@pytest.mark.parametrize("lose_the_anchor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rescued_run_keeps_its_bits_when_broken_around_the_rollback(train, rescued, lose_the_anchor):
    (event,) = events(rescued, "rollback")
    anchor, end = event["rollback"]["anchor"], event["step"]
    run = train(overrides=UNSTABLE, stop_at=end - 1)
    assert anchor > 0 and anchor in saved_steps(run)
    if lose_the_anchor:
        shutil.rmtree(run.checkpoints.at(anchor).path)
    train(overrides=UNSTABLE | {"parallel.shard": "full"}, ranks=2, stop_at=end)
    for step in saved_steps(run):  # as if killed just after the rollback, before anything more was saved
        if step > anchor:
            shutil.rmtree(run.checkpoints.at(step).path)
    train(overrides=UNSTABLE, ranks=3, stop_at=end + 1)
    train(overrides=UNSTABLE)
    assert bits(run) == bits(rescued)
    assert len(events(run, "rollback")) == 1 and len(list(run.abandoned)) == end - anchor


def test_any_attempt_can_be_replayed_and_the_run_is_untouched(rescued):
    before = {path: path.stat().st_mtime_ns for path in rescued.path.rglob("*")}
    end = events(rescued, "rollback")[0]["step"]
    first, second = (api.replay(rescued.path, end, attempt=attempt, nproc=1) for attempt in (0, None))
    assert (first.reproduced, first.skipped, first.loss) == (True, "outlying loss", rescued.abandoned.last()["loss"])
    assert (second.reproduced, second.attempt, second.skipped) == (True, 1, "passed over after a rollback")
    assert first.first_non_finite is None and first.unusual_layers and first.unusual_parameters
    assert not first.notes and "--attempt 0" in second.notes[0]
    seen = {(p.file, p.record, p.text) for each in api.batch(rescued.path, end).sequences for p in each.documents}
    assert {(each["file"], each["record"], each["text"]) for each in first.documents} <= seen
    assert first.documents[0]["loss"] >= first.loss
    assert before == {path: path.stat().st_mtime_ns for path in rescued.path.rglob("*")}


def test_bits_that_do_not_repeat_point_to_the_hardware(train):
    run = train()
    lines = list(run.metrics)
    lines[2]["fingerprint"] = "0" * 16
    run.metrics.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = api.replay(run.path, 5, nproc=1)
    assert (result.reproduced, result.first_mismatch) == (False, 3) and "faulty hardware" in result.notes[0]


def test_an_fp16_overflow_on_two_ranks_is_traced_to_its_layer_on_one(train, trained, tmp_path):
    from safetensors.torch import load_file, save_file

    api.export(trained.path, tmp_path / "loud", verify=False)
    weights = load_file(tmp_path / "loud/model.safetensors")
    for name in ("c_fc", "c_proj"):
        weights[f"transformer.h.1.mlp.{name}.weight"] *= 3000
    assert all(tensor.to(torch.float16).isfinite().all() for tensor in weights.values())
    save_file(weights, tmp_path / "loud/model.safetensors")
    with pytest.raises(RunError, match=r"ostro replay .* --step 1"):
        train(
            overrides={"model.from": str(tmp_path / "loud"), "train.precision": "fp16", "parallel.shard": "full"},
            ranks=2,
        )
    assert '"failure"' in (tmp_path / "run/events.jsonl").read_text()
    result = api.replay(tmp_path / "run", 1, nproc=1)
    assert (result.reproduced, result.first_non_finite, result.direction) == (True, "blocks.1.mlp.down", "forward")


def test_an_overflow_of_the_loss_scale_is_traced_backward(train):
    run = train(overrides={"train.precision": "fp16", "train.loss_scale": 2**40})
    result = api.replay(run.path, 2, nproc=1)
    assert (result.reproduced, result.first_non_finite, result.direction) == (True, "head", "backward")


def test_each_retry_reaches_further_back_until_the_guard_gives_up():
    guard, state = Guard(GuardSection(lr_factor=1.0), range(1, 10_001), [1]), GuardState(strikes=5)
    for end in (300, 305, 310):
        state.rollbacks.append(guard.plan_rollback(state, end, "outlying loss"))
    assert [each.passed_from for each in state.rollbacks] == [291, 271, 191]
    with pytest.raises(RunError, match=r"3 rollback\(s\) did not cure it"):
        guard.plan_rollback(state, 315, "outlying loss")
    assert guard.plan_rollback(state, 1200, "outlying loss").anchor == 1000


def test_a_new_mixture_starts_a_new_history_even_on_a_skipped_step(train, corpus):
    sources = [{"path": str(corpus), "weight": [[1, 4], [2, 6]]}]
    run = train(overrides={"data.train": sources, "guard.skip_steps": [5]})
    assert run.checkpoints.at(6).manifest["state"]["guard"]["losses"] == [bits(run)[-1]["loss"]]
