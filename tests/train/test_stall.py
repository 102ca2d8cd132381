"""The guard under `lr_factor: auto`: a stalled loss, and the search for a lower rate."""

import math
import random
import shutil

import pytest

from ostro import api
from ostro.config.recipe import GuardSection, OptimSection
from ostro.optim.schedules import learning_rate
from ostro.train.guard import Guard
from ostro.train.rerun import RateTrial, best_trial, share_reached
from ostro.train.state import GuardState
from tests.ranks import train_on
from tests.support import bits, events, saved_steps

TOO_FAST = {
    "train": {"steps": 60, "batch_size": 4},
    "optim": {"lr": 3.0, "warmup_steps": 45, "clip_norm": 0, "weight_decay": 0},
    "guard": {"history": 8, "lookback": 2, "patience": 3},
    "probes.every": 0,
}


def first_divergence(losses, fresh_starts=(1,), **settings):
    """The rollback that a guard plans for these losses, if any."""
    guard, state = Guard(GuardSection(**settings), range(1, 10_001), list(fresh_starts)), GuardState()
    for step, loss in enumerate(losses, 1):
        guard.begin_step(state, step)
        reason = guard.judge(state, step, loss, 1.0)
        if guard.has_diverged(state, step):
            return reason, guard.plan_rollback(state, step, reason)
    return None


def noisy(levels, deviation=0.1, seed=0):
    draw = random.Random(seed)
    return [draw.gauss(level, deviation) for level in levels]


STALL = noisy([3.0] * 700 + [3.7] * 300, 0.05)


def test_a_loss_that_stays_above_its_best_is_a_divergence():
    reason, plan = first_divergence(STALL)
    assert reason == "stalled loss" and 764 < plan.diverged_at < 790
    assert (plan.anchor, plan.lr_factor) == (500, 0.5) and plan.passed_from > plan.diverged_at


@pytest.mark.parametrize("settings", [{"lr_factor": 1.0}, {"lr_factor": 0.5}, {"stall_margin": 0}, {"enabled": False}])
def test_it_is_none_under_the_released_rules(settings):
    assert first_divergence(STALL, **settings) is None


def test_noise_a_recovery_and_other_data_are_no_stall():
    for seed, deviation in enumerate((0.02, 0.1, 0.3, 0.6)):
        assert first_divergence(noisy([3.0] * 3000, deviation, seed)) is None
    assert first_divergence(noisy([3.0] * 700 + [3.9 - 0.004 * n for n in range(200)], 0.01)) is None
    assert first_divergence(STALL, fresh_starts=(1, 701)) is None


@pytest.mark.parametrize(("loss_on_the_retry", "expected"), [(9.0, (1, 671)), (math.nan, (1, 671)), (3.0, (0.5, 701))])
def test_a_divergence_that_recurs_lowers_the_rate_unless_the_batch_was_bad(loss_on_the_retry, expected):
    guard = Guard(GuardSection(), range(1, 10_001), [1])
    state = GuardState(losses=[3.0] * 64, strikes=5)
    state.rollbacks.append(guard.plan_rollback(state, 700, "outlying loss"))
    guard.check_bad_batch(state, 700, loss_on_the_retry, 1.0)
    plans = [*state.rollbacks, guard.plan_rollback(state, 705, None)]
    assert [(each.lr_factor, each.passed_from) for each in plans] == [(1, 691), expected]


def test_the_highest_of_the_rates_that_are_about_as_good_is_taken():
    losses = [math.inf, 5.5, 4.08, 4.0, 4.3]
    assert best_trial([RateTrial(4.0**-n, 9, loss) for n, loss in enumerate(losses)]).loss == 4.08
    assert best_trial([RateTrial(0.5, 9, math.inf)]) is None


@pytest.mark.parametrize("settings", [{"warmup_steps": 40}, {"schedule": [[1, 0.1], [20, 0.5], [30, 0.2], [50, 1]]}])
def test_the_share_reached_is_that_of_the_highest_rate_so_far(settings):
    optim = OptimSection(**{"lr": 1, "warmup_steps": 0, "warmup_from": 0} | settings)
    rates = [learning_rate(optim, 100, step) for step in range(1, 101)]
    assert [share_reached(optim, step) for step in range(1, 101)] == pytest.approx(
        [max(rates[:step]) for step in range(1, 101)]
    )


@pytest.fixture(scope="module")
def rescued(tiny, tmp_path_factory):
    return train_on(1, tiny, tmp_path_factory.mktemp("searched") / "run", TOO_FAST)


def test_the_guard_finds_a_rate_by_itself(train, rescued):
    ruined = train(overrides=TOO_FAST | {"guard": {"enabled": False}})
    assert next(iter(rescued.evals))["loss"] < 0.7 * next(iter(ruined.evals))["loss"]
    event = events(rescued, "rollback")[-1]
    trials, plan = (
        [RateTrial(**each | {"loss": each["loss"] or math.inf}) for each in event["trials"]],
        event["rollback"],
    )
    chosen = best_trial(trials)
    assert trials[0] != chosen != trials[-1]
    peak_in_the_trial = chosen.lr_factor * learning_rate(rescued.recipe.optim, 60, min(45, chosen.last_step))
    assert max(line["lr"] for line in rescued.metrics) == pytest.approx(peak_in_the_trial)
    steps_lost = sum(end - plan["anchor"] for end in (event["step"], *(each.last_step for each in trials)))
    assert event["flops_lost"] == steps_lost * next(iter(rescued.metrics))["flops"]
    assert [line["step"] for line in rescued.metrics] == list(range(1, 61))


def test_a_searched_run_passes_an_audit_and_a_fork_is_told_of_the_factor(train, rescued, caplog):
    assert api.audit(rescued.path, nproc=1).passed
    train(overrides=TOO_FAST | {"fork.from": str(rescued.path), "train.steps": 61}, stop_at=60)
    assert "and the fork inherits that" in caplog.text


def test_the_search_has_the_same_bits_on_other_ranks_and_when_it_is_repeated(train, rescued):
    end = events(rescued, "rollback")[-1]["step"]
    run = train(overrides=TOO_FAST | {"parallel.shard": "full"}, ranks=2, stop_at=end + 1)
    for step in saved_steps(run)[1:]:  # as if killed just after the rollback
        shutil.rmtree(run.checkpoints.at(step).path)
    train(overrides=TOO_FAST)
    assert bits(run) == bits(rescued)
    assert [each["trials"] for each in events(run, "rollback")] == [
        each["trials"] for each in events(rescued, "rollback")
    ]


def test_a_run_keeps_the_rules_that_it_began_with(train):
    run = train(overrides={"guard.lr_factor": 1.0}, stop_at=2)  # the released default, as recipe.yaml holds it
    assert train().recipe.guard.lr_factor == 1.0 and run.metrics.last()["step"] == 6
    assert train("new", stop_at=0).recipe.guard.lr_factor == "auto"
