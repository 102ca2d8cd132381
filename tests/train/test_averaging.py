"""The EMA and the mean of checkpoints, against NumPy on the weights of every step."""

import json
import logging

import numpy as np
import pytest
from safetensors.numpy import load_file

from ostro import api
from ostro.api import InputError, RunError
from tests.ranks import LaunchOptions, on_ranks, train_as_rank, train_on
from tests.support import LLAMA, RunFolder, bits, events, flip_a_byte, saved_steps
from tests.train.test_guard import UNSTABLE

DECAY = 0.7
AVERAGED = LLAMA | {"train.ema_decay": DECAY, "optim.lr": 0.02, "guard.skip_steps": [3], "eval.every": 3}
EVERY_STEP = {"checkpoint.every": 1, "checkpoint.keep": 100}


def flat(checkpoint, slot="weights"):
    shapes = checkpoint.manifest["shapes"]
    names = sorted(name for name in shapes if not name.endswith("router.bias"))
    return np.concatenate([checkpoint.source(slot)(name, range(shapes[name][0])).numpy().ravel() for name in names])


def average_of(run, steps, decay=DECAY):
    counts = [decay**age for age in reversed(range(len(steps)))]
    return np.average([flat(run.checkpoints.at(step)).astype(float) for step in steps], 0, counts)


def exported(model, folder, **options):
    api.export(model, folder, **{"verify": False} | options)
    tensors = load_file(folder / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def last_ema(run):
    return flat(run.checkpoints.all()[-1], "ema")


@pytest.fixture(scope="module")
def averaged(tiny, tmp_path_factory):
    return train_on(1, tiny, tmp_path_factory.mktemp("averaged") / "run", AVERAGED | EVERY_STEP)


def test_the_ema_is_the_weighted_mean_of_the_updates_and_leaves_training_alone(averaged, train):
    np.testing.assert_allclose(last_ema(averaged), average_of(averaged, [1, 2, 4, 5, 6]), atol=1e-6)
    for wrong in ([1, 2, 3, 4, 5, 6], [0, 1, 2, 4, 5, 6]):  # with the skipped step, and with the first weights
        assert not np.allclose(last_ema(averaged), average_of(averaged, wrong), atol=1e-4)
    assert bits(averaged) == bits(train("plain", AVERAGED | {"train.ema_decay": None}))


def test_the_ema_is_evaluated_as_its_export_is_and_the_card_has_its_own_figures(tiny, train, tmp_path):
    text = tiny["data"]["validation"]
    run = train("run", AVERAGED | {"eval.tasks": [{"task": "perplexity", "data": text}]})
    (result,) = api.export(run.path, tmp_path / "ema", ema=True)
    assert result.max_abs_diff < 1e-5 and "0.7" in result.averaged
    losses = {line["name"]: line["loss"] for line in run.evals if line["step"] == 6 and "loss" in line}
    outside = api.evaluate(tmp_path / "ema", "perplexity", text, nproc=1)["loss"]
    assert outside == pytest.approx(losses["perplexity:ema"], abs=1e-6)
    assert abs(outside - losses["perplexity"]) > 1e-2 and len(losses) == 4
    card = (tmp_path / "ema/README.md").read_text()
    assert "perplexity:ema loss" in card and "perplexity loss" not in card
    api.export(run.path, tmp_path / "last", verify=False)
    assert ":ema" not in (tmp_path / "last/README.md").read_text()


def resumed_under(world, tiny, folder, layouts, settings):
    for name, layout in layouts.items():
        train_as_rank(
            world, tiny, settings | {"parallel": layout, "run_dir": str(folder / name)}, LaunchOptions(stop_at=5)
        )


def test_the_ema_has_the_same_bits_on_other_ranks_and_across_resumes(averaged, tiny, train, tmp_path):
    layouts = {shard: {"shard": shard} for shard in ("none", "full")}
    for name in layouts:
        train(name, AVERAGED, stop_at=2)
    on_ranks(3, resumed_under, tiny, tmp_path, layouts, AVERAGED)
    for name in layouts:
        run = train(name, AVERAGED)
        assert np.array_equal(last_ema(run), last_ema(averaged))
        assert (bits(run), list(run.evals)) == (bits(averaged), list(averaged.evals))
    with pytest.raises(InputError, match=r"train\.ema_decay: 0\.7 -> 0\.9"):
        train("none", AVERAGED | {"train.ema_decay": 0.9})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"runtime.arithmetic": "portable", "model.kv_heads": 2},
        {"model.experts": 4, "model.balance": "bias", "train.precision": "bf16"},
    ],
    ids=["portable", "experts"],
)
def test_the_ema_of_a_divided_model(tiny, train, tmp_path, settings):
    settings = AVERAGED | settings
    layout = {"expert": 2, "shard": "full"} if "model.experts" in settings else {"tensor": 2, "pipeline": 2}
    on_ranks(4, resumed_under, tiny, tmp_path, {"divided": layout}, settings)
    divided, alone = RunFolder(tmp_path / "divided"), train("alone", settings, stop_at=5)
    assert np.array_equal(last_ema(divided), last_ema(alone)) and list(divided.evals) == list(alone.evals)
    assert bits(divided) == bits(train("plain", settings | {"train.ema_decay": None}, stop_at=5))


def test_a_fork_goes_on_with_the_ema_or_begins_or_drops_it(averaged, train):
    def fork(name, parent, step, changes):
        return train(name, AVERAGED | EVERY_STEP | {"fork.from": str(parent.path), "fork.step": step} | changes)

    assert np.array_equal(last_ema(fork("same", averaged, 4, {})), last_ema(averaged))
    without = fork("without", averaged, 2, {"train.ema_decay": None})
    assert not any(each.has("ema") for each in without.checkpoints.all())
    again = fork("again", without, 4, {})
    np.testing.assert_allclose(last_ema(again), average_of(again, [5, 6]), atol=1e-6)


@pytest.mark.slow
def test_a_rollback_takes_the_abandoned_steps_out_of_the_ema(train):
    settings = UNSTABLE | {"train.ema_decay": 0.97, "checkpoint": {"every": 1, "keep": 100}}
    run = train("run", settings)
    assert events(run, "rollback")
    steps = [line["step"] for line in run.metrics if not line.get("skipped")]
    np.testing.assert_allclose(last_ema(run), average_of(run, steps, 0.97), atol=1e-5)


def test_a_resume_evaluates_the_ema_that_was_left_undone(averaged, train):
    run = train("run", AVERAGED, stop_at=3)
    lines = run.evals.path.read_text().splitlines(keepends=True)
    assert json.loads(lines[-1])["weights"] == "ema"
    run.evals.path.write_text("".join(lines[:-1]))
    assert list(train("run", AVERAGED).evals) == list(averaged.evals)


def test_the_ema_outlives_the_optimizers_state_is_audited_and_is_checked_before_an_export(train, tmp_path):
    policy = {"every": 1, "keep": 1, "permanent": 2, "permanent_weights_only": True}
    run = train("run", AVERAGED | {"checkpoint": policy})
    assert run.checkpoints.at(2).weights_only and api.audit(run.path, nproc=1).passed
    assert [each.step for each in api.export(run.path, tmp_path / "all", ema=True, all_checkpoints=True)] == [2, 4, 6]
    flip_a_byte(run.checkpoints.at(2).path / "ema-00000.safetensors")
    with pytest.raises(RunError, match="EMA of step 2 is damaged"):
        api.export(run.path, tmp_path / "out", ema=True, step=2)


def test_the_mean_is_that_of_the_exports_of_its_checkpoints(averaged, tmp_path):
    each = {step: exported(averaged.path, tmp_path / str(step), step=step).astype(float) for step in (2, 4, 5, 6)}
    mean = exported(averaged.path, tmp_path / "mean", average=3, verify=True)
    np.testing.assert_allclose(mean, (each[4] + each[5] + each[6]) / 3, rtol=1e-7)
    assert not np.allclose(mean, each[6], atol=1e-3)
    assert np.array_equal(exported(averaged.path, tmp_path / "one", average=1), each[6])
    earlier = exported(averaged.path, tmp_path / "earlier", average=2, step=4)
    np.testing.assert_allclose(earlier, (each[2] + each[4]) / 2, rtol=1e-7)  # step 3 was skipped
    card = (tmp_path / "mean/README.md").read_text()
    assert "the mean of steps 4, 5, 6" in card and "loss" not in card


@pytest.mark.slow
def test_averages_are_exported_from_a_mirror(train, tmp_path, cache):
    url = f"file://{tmp_path}/store"
    run = train("run", AVERAGED | {"checkpoint": {"every": 2, "mirror": url}})
    for options in ({"average": 3}, {"ema": True}):
        ours, theirs = (exported(model, tmp_path / "out", **options) for model in (run.path, url))
        assert np.array_equal(ours, theirs)


def test_an_average_that_cannot_be_had_is_refused(averaged, train, tmp_path, caplog):
    run, out = train("run", {"checkpoint": {"every": 1, "keep": 2, "permanent": 2}}), tmp_path / "out"
    fork = train("fork", {"fork.from": str(run.path), "fork.step": 5})
    assert saved_steps(run) == [0, 2, 4, 5, 6] and saved_steps(fork) == [5, 6]
    api.export(run.path, tmp_path / "published", average=4, verify=False)
    assert any(each.levelno == logging.WARNING and "unevenly" in each.message for each in caplog.records)
    for model, options, words in [
        (run.path, {"average": 5}, r"has 4 checkpoint\(s\) after its start"),
        (fork.path, {"average": 2}, r"has 1 checkpoint\(s\) after its start"),
        (run.path, {"average": 0}, "at least 1"),
        (run.path, {"ema": True}, "without train.ema_decay"),
        (averaged.path, {"ema": True, "step": 0}, "before its first update"),
        (averaged.path, {"ema": True, "average": 2}, "not both"),
        (averaged.path, {"all_checkpoints": True, "average": 2}, "not both"),
        (tmp_path / "published", {"average": 2}, "is not a run"),
        (tmp_path / "published", {"ema": True}, "is not a run"),
    ]:
        with pytest.raises(InputError, match=words):
            api.export(model, out, **options)
    flip_a_byte(run.checkpoints.at(5).path / "weights-00000.safetensors")
    with pytest.raises(RunError, match="Cannot average step 5"):
        api.export(run.path, out, average=2)
    assert not out.exists()
