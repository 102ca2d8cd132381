from functools import partial

import pytest

from ostro import api
from ostro.api import InputError, RunError
from ostro.ops import activations
from ostro.train import restoring, sdc
from tests.faults import flipped_weight, launched, wrong_arithmetic
from tests.ranks import LaunchOptions, on_ranks, train_as_rank, train_on
from tests.support import RunFolder, bits, events, saved_steps

SETTINGS = {"train.steps": 12, "train.batch_size": 6, "checkpoint.every": 2, "checkpoint.keep": 9, "model.layers": 1}
SETTINGS |= {"guard.crosscheck_every": 4, "model.dropout": 0.1, "eval.sample_tokens": 0}
LAYOUTS = [
    {"parallel.shard": "optimizer", "train.precision": "bf16"},
    {"parallel.shard": "full", "parallel.activation_checkpointing": "all", "train.batch_size": 10},
    {"parallel.shard": "full", "parallel.replicas": 2},
    {"model.experts": 4, "model.experts_per_token": 2, "parallel.expert": 2, "train.batch_size": 10},
    {"parallel.reduce": "exact", "parallel.shard": "full", "parallel.replicas": 2, "train.batch_size": 10},
    {"parallel.tensor": 2},
    {"parallel.pipeline": 2, "model.layers": 2, "train.batch_size": 10},
    {"train.precision": "fp16", "train.loss_scale": 2**26, "train.batch_size": 4},  # which skips steps, and idles ranks
]


@pytest.fixture(scope="module")
def clean(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean") / "run"
    return bits(train_on(1, tiny, folder, SETTINGS | {"guard.crosscheck_every": 0}))


def processes(run):
    return [event["processes"] for event in events(run, "start")]


def test_unchecked_a_faulty_rank_changes_the_bits(tiny, tmp_path, clean):
    overrides = SETTINGS | {"guard.crosscheck_every": 0}
    run, error = launched(tiny, tmp_path / "run", overrides, wrong_arithmetic(1, "backward"), nproc=2, stop_at=2)
    assert error is None and bits(run)[0]["loss"] == clean[0]["loss"] and bits(run)[1] != clean[1]


@pytest.mark.parametrize(
    ("victim", "where", "every", "shard"), [(0, "forward", 1, "none"), (2, "backward", 10, "full")]
)
def test_a_faulty_rank_is_named_and_the_run_ends_on_the_clean_bits(tiny, tmp_path, clean, victim, where, every, shard):
    fault = wrong_arithmetic(victim, where, every)
    run, error = launched(tiny, tmp_path / "run", SETTINGS | {"parallel.shard": shard}, fault, nproc=3, restarts=1)
    (found,) = events(run, "corruption")
    assert error is None and bits(run) == clean and processes(run) == [3, 2]
    assert (found["rank"], found["device"], found["host"]) == (victim, "cpu", events(run, "start")[0]["host"])


def test_without_restarts_it_stops_and_the_next_launch_recomputes(tiny, tmp_path, clean, caplog):
    run, error = launched(tiny, tmp_path / "run", SETTINGS, wrong_arithmetic(1, steps=range(5, 99)), nproc=3)
    assert "Silent corruption at step 8" in str(error) and "The fault is with rank 1 (cpu on" in str(error)
    assert bits(run)[:4] == clean[:4] and bits(run)[4] != clean[4]
    api.load(run.path)
    assert "its weights after step 0 may be wrong" in caplog.text
    for start in ({"fork.from": str(run.path), "train.steps": 20}, {"model.from": str(run.path)}):
        with pytest.raises(InputError, match="may be wrong"):
            train_on(1, tiny, tmp_path / "heir", SETTINGS | start)
    with pytest.raises(InputError, match="may be wrong"):
        api.export(run.path, tmp_path / "export", verify=False)
    suspect = bits(run)
    api.train(run.path, nproc=2)
    assert bits(run) == clean and events(run, "recompute")[0]["step"] == 0 and processes(run) == [3, 1]
    aside = RunFolder(run.path / "set-aside-1")
    assert bits(aside) == suspect and saved_steps(aside) == [2, 4, 6]


def test_on_another_set_up_it_asks_which_checkpoint_to_trust(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sdc, "CLEAN_STEPS", 2)
    settings = SETTINGS | {"model.activation": "relu2", "checkpoint.mirror": str(tmp_path / "store")}
    run = train("run", settings, stop_at=8)
    run.record_event("corruption", 8, decided=False, suspects=[])
    monkeypatch.setitem(activations.FUNCTIONS, "relu2", lambda x: x.relu().square() * 1.001)
    monkeypatch.setattr(restoring, "arithmetic_fingerprint", lambda *_: "other")
    with pytest.raises(InputError, match="--recompute-from"):
        train("run", settings)
    assert saved_steps(run) == [0, 2, 4, 6, 8] and run.last_step() == 8
    api.train(run.path, nproc=1, recompute_from=4, stop_at=5)
    assert saved_steps(run) == saved_steps(RunFolder(tmp_path / "store")) == [0, 2, 4, 5]
    assert saved_steps(RunFolder(run.path / "set-aside-1")) == [6, 8]
    assert sorted(path.name[-1] for path in tmp_path.glob("store/set-aside/*/checkpoints/*")) == ["6", "8"]


def with_a_short_proof(fault, local_rank):
    sdc.CLEAN_STEPS = 2
    fault(local_rank)


@pytest.mark.slow
def test_two_ranks_that_disagree_get_a_third_and_go_back_no_further_than_they_must(tiny, tmp_path, clean):
    fault = partial(with_a_short_proof, wrong_arithmetic(1, steps=range(5, 99)))
    run, error = launched(tiny, tmp_path / "run", SETTINGS, fault, nproc=2, restarts=2)
    assert error is None and bits(run) == clean and processes(run) == [2, 3, 2]
    assert [event["rank"] for event in events(run, "corruption")] == [None, 1]
    assert events(run, "recompute")[-1]["step"] == 2  # after it, steps 3 and 4 repeat


@pytest.mark.parametrize(("where", "nproc"), [pytest.param("forward", 2, marks=pytest.mark.slow), ("backward", 1)])
def test_a_fault_is_not_taken_for_bad_data(tiny, tmp_path, clean, where, nproc):
    """The guard would skip step 6, which no scheduled check covers."""
    every = 6 if nproc == 1 else 1
    steps = range(5, 8) if nproc == 1 else [6]
    fault = wrong_arithmetic(0, where, every, steps, factor=float("nan"))
    overrides = SETTINGS | {"guard.crosscheck_every": 100}
    run, error = launched(tiny, tmp_path / "run", overrides, fault, nproc=nproc, restarts=2)
    assert error is None and bits(run) == clean and not events(run, "skip")
    assert (events(run, "corruption")[-1]["step"], events(run, "corruption")[-1]["rank"]) == (6, 0)


@pytest.mark.slow
def test_a_replica_whose_weights_have_changed_is_named(tiny, tmp_path, clean):
    fault = flipped_weight(2, at=3, value=0.5, once=tmp_path / "struck")
    run, error = launched(tiny, tmp_path / "run", SETTINGS, fault, nproc=3, restarts=1)
    (found,) = events(run, "corruption")
    assert error is None and bits(run) == clean and (found["rank"], found["what"]) == (2, "the weights' update")


def test_a_divergence_that_does_not_repeat_is_no_reason_to_roll_back(tiny, tmp_path, clean):
    fault = flipped_weight(0, at=5, value=1e30, once=tmp_path / "struck")
    run, error = launched(tiny, tmp_path / "run", SETTINGS | {"checkpoint.every": 100}, fault, nproc=1, restarts=1)
    assert error is None and bits(run) == clean and not events(run, "rollback")
    assert [event["step"] for event in events(run, "corruption")] == [5]


def train_under_each_layout(world, tiny, folder):
    for index, layout in enumerate(LAYOUTS):
        for every in (0, 1):
            settings = (
                SETTINGS | layout | {"guard.crosscheck_every": every, "run_dir": str(folder / f"{index}-{every}")}
            )
            train_as_rank(world, tiny, settings, LaunchOptions(stop_at=3))


@pytest.mark.slow
def test_under_every_layout_checks_raise_no_alarm_and_change_no_bit(tiny, tmp_path):
    on_ranks(4, train_under_each_layout, tiny, tmp_path)
    for index in range(len(LAYOUTS)):
        assert bits(RunFolder(tmp_path / f"{index}-0")) == bits(RunFolder(tmp_path / f"{index}-1"))
    assert bits(RunFolder(tmp_path / f"{len(LAYOUTS) - 1}-1"))[0]["skipped"] == "loss scale overflow"


def train_with_a_faulty_rank(world, tiny, overrides):
    wrong_arithmetic(5)(world.rank)
    with pytest.raises(RunError, match="one or more of"):
        train_as_rank(world, tiny, overrides)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "team"), [({"parallel.tensor": 2}, [4, 5]), ({"parallel.pipeline": 2}, [2, 5])])
def test_in_a_divided_model_the_ranks_of_one_copy_are_named(tiny, tmp_path, layout, team):
    on_ranks(6, train_with_a_faulty_rank, tiny, layout | {"run_dir": str(tmp_path / "run")})
    (found,) = events(RunFolder(tmp_path / "run"), "corruption")
    assert found["decided"] and [each["rank"] for each in found["suspects"]] == team
