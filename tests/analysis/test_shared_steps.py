"""A sweep trains common steps once, and each run still has the bits and the records that it would have alone."""

import random
import shutil
from itertools import combinations
from pathlib import Path

import pytest

from ostro import api
from ostro.runs import shared_steps
from ostro.runs.shared_steps import Course
from ostro.tools.report.run_page import write_report
from tests.report.test_report import data_of
from tests.support import RunFolder, bits, documents, events, write_jsonl

WSD = {"optim.schedule": "wsd", "eval.every": 4, "probes.every": 5, "checkpoint.every": 3, "train.batch_size": 2}
LENGTHS = "train.steps=10,20,30"
FEWEST = 30 + 4 + 2  # the longest, and the others' cool-downs


def swept(tiny, folder, *grid, **options):
    settings = [f"{key}={value}" for key, value in WSD.items() if not any(each.startswith(key) for each in grid)]
    return api.sweep(tiny, [*settings, *grid, f"run_dir={folder}"], **options or {"nproc": 1})


def records(run):
    return bits(run), list(run.evals), list(run.probes)


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    def train(steps):
        folder = tmp_path_factory.mktemp("alone") / "run"
        return records(
            RunFolder(api.train(tiny, WSD | {"train.steps": steps, "run_dir": str(folder)}, nproc=1).run_dir)
        )

    return {str(steps): train(steps) for steps in (10, 20, 30)}


def assert_as_alone(result, alone):
    assert [records(RunFolder(run.run_dir)) for run in result.runs] == [
        alone[run.settings["train.steps"]] for run in result.runs
    ]


@pytest.mark.parametrize("lengths", [LENGTHS, "train.steps=30,10,20"])
def test_three_lengths_take_the_fewest_steps(tiny, tmp_path, alone, lengths):
    result = swept(tiny, tmp_path, lengths)
    assert result.steps_trained == FEWEST and swept(tiny, tmp_path, lengths).steps_trained == 0
    assert_as_alone(result, alone)
    assert alone["10"][0] != alone["20"][0][:10]
    shutil.rmtree(result.runs[0].run_dir)  # which the others do without
    last = RunFolder(result.runs[-1].run_dir)
    assert all(api.replay(last.path, step, nproc=1).reproduced for step in (2, 12, 19))
    assert api.export(last.path, tmp_path / "export") and api.audit(last.path, nproc=1).passed
    write_report([last], tmp_path / "page.html")
    assert "were trained once" in data_of(tmp_path / "page.html")["runs"][0]["state"]["words"]


def test_a_sweep_that_is_extended_goes_on_from_its_longest_run(tiny, tmp_path, alone):
    assert swept(tiny, tmp_path, "train.steps=10,20").steps_trained == 20 + 2
    result = swept(tiny, tmp_path, LENGTHS)
    assert result.steps_trained == 30 - 16
    assert_as_alone(result, alone)


@pytest.mark.parametrize("copies", range(4))
def test_a_sweep_that_is_killed_while_it_takes_steps_over(tiny, tmp_path, alone, monkeypatch, copies):
    left, copy = iter(range(copies)), shared_steps._copy
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            shared_steps, "_copy", lambda *given: copy(*given) if next(left, None) is not None else interrupt()
        )
        swept(tiny, tmp_path, LENGTHS)
    assert_as_alone(swept(tiny, tmp_path, LENGTHS), alone)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_runs_side_by_side_wait_for_their_common_steps(tiny, tmp_path, alone):
    result = swept(tiny, tmp_path, LENGTHS, nproc=1, jobs=3)
    assert result.steps_trained == FEWEST
    assert_as_alone(result, alone)


def test_cool_downs_of_a_fork_share_their_plateau(tiny, train, tmp_path):
    parent = train("parent", WSD | {"optim.schedule": "constant", "train.steps": 4})
    grid = f"fork.from={parent.path}", "train.steps=14"
    result = swept(tiny, tmp_path / "sweep", *grid, "optim.decay_steps=2,4")
    assert result.steps_trained == 10 + 4
    settings = WSD | {"fork.from": str(parent.path), "train.steps": 14, "optim.decay_steps": 4}
    assert bits(RunFolder(result.runs[1].run_dir)) == bits(train("alone", settings))


CHOICES = {
    "train.steps": ["5", "8"],
    "optim.schedule": ["wsd", "constant", "linear"],
    "optim.warmup_steps": ["1", "2"],
    "optim.weight_decay": ["0", "0.1"],
    "data.train.other.weight": ["1", "[[1,3],[9,99]]", "[[1,5],[1,99]]"],
    "guard.skip_steps": ["[]", "[4]"],
    "train.batch_ramp": ["[[2,3],[4,4]]", "[[2,5]]"],
    "seed": ["0", "1"],
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))])
def test_no_pair_of_a_random_grid_shares_a_step_that_it_should_not(tiny, tmp_path, seed):
    draw = random.Random(seed)
    other = write_jsonl(tmp_path / "other.jsonl", documents(40, seed=5))
    sources = [{"path": path, "weight": 1} for path in (tiny["data"]["train"], str(other))]
    recipe = tiny | {"data": tiny["data"] | {"train": sources}}
    grid = [f"{key}={','.join(draw.sample(CHOICES[key], 2))}" for key in draw.sample(sorted(CHOICES), 2)]
    runs = [(RunFolder(each.run_dir), each.settings) for each in swept(recipe, tmp_path / "sweep", *grid).runs]
    truth = {}
    for run, settings in runs:
        overrides = [f"{key}={value}" for key, value in (WSD | settings).items()]
        own = RunFolder(api.train(recipe, [*overrides, f"run_dir={tmp_path / run.path.name}"], nproc=1).run_dir)
        truth[run] = bits(own)
        assert records(run) == records(own)
        assert all(each["step"] < run.recipe.train.steps for each in events(run, "shared"))
    for one, two in combinations(truth, 2):
        if shared_steps.family_of(one.recipe) == shared_steps.family_of(two.recipe):
            common = Course(one.recipe, 0).common(Course(two.recipe, 0))
            assert truth[one][:common] == truth[two][:common]


def test_steps_that_their_trainer_has_recomputed_fail_the_runs_that_took_them(tiny, tmp_path):
    first, second = (RunFolder(run.run_dir) for run in swept(tiny, tmp_path, "train.steps=10,20").runs)
    lines = list(first.metrics)
    first.metrics.cut_after(0)
    first.metrics.append(*(line | {"fingerprint": "0" * 16} for line in lines))
    assert "has since computed otherwise" in api.sweep(tmp_path).runs[1].error
    assert Path(second.path, "checkpoints").is_dir()


def test_a_run_does_not_inherit_its_peers_rollback(tiny, train, tmp_path):
    settings = {
        "train.steps": 60,
        "guard.anchor_every": 2,
        "guard.lookback": 8,
        "optim.warmup_steps": 0,
        "train.batch_size": 2,
    }
    wild, calm = "[[1,1],[30,1],[31,100000]]", [[1, 1], [30, 1], [60, 1]]
    grid = [
        *map("{0[0]}={0[1]}".format, settings.items()),
        f"optim.schedule={wild},{calm}",
        f"run_dir={tmp_path / 'grid'}",
    ]
    first, second = (RunFolder(run.run_dir) for run in api.sweep(tiny, grid, nproc=1).runs)
    assert events(first, "rollback") and bits(second) == bits(train("alone", settings | {"optim.schedule": calm}))


def test_steps_of_another_version_of_torch_are_not_taken(tiny, tmp_path):
    for run in (RunFolder(each.run_dir) for each in swept(tiny, tmp_path, "train.steps=10,20").runs):
        lines = [each | {"versions": {"torch": "1.0"}} if "versions" in each else each for each in run.events]
        run.events.path.unlink()
        run.events.append(*lines)
    assert swept(tiny, tmp_path, LENGTHS).steps_trained == 30
