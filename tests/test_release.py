"""What users stored with the released code opens whole, and ends on the bits that the released code gives."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from ostro import api
from tests.ranks import train_on
from tests.release import begin_runs, make_fixture
from tests.support import RunFolder, events

RELEASE = "9badb62"
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder of runs that the released code has begun or finished, with the cache that it filled."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this clone's history has no commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    own = {"PYTHONPATH": f"{folder / 'src'}{os.pathsep}{ROOT}", "OSTRO_CACHE": str(folder / "cache")}
    command = [sys.executable, begin_runs.__file__, folder]
    done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert Path(json.loads(done.stdout)).is_relative_to(folder)
    return folder


@pytest.fixture
def beside(released, monkeypatch):
    monkeypatch.chdir(released)
    monkeypatch.setenv("OSTRO_CACHE", str(released / "cache"))
    return released


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def released_keys(ours, theirs):
    """Both lists of lines, with the keys that the released code wrote, but for its speed and sampled text."""
    assert len(ours) == len(theirs) > 0
    kept = [[key for key in line if key not in ("tokens_per_second", "text")] for line in theirs]
    return [[{key: line[key] for key in keys} for line, keys in zip(lines, kept)] for lines in (ours, theirs)]


def use_in_every_way(run, text, out):
    assert api.evaluate(run, "perplexity", text, limit=3, nproc=1)["loss"] > 0
    assert "Finished all" in Path(api.report(run, out=out / "report.html")).read_text()
    assert api.export(run, out / "export")[0].max_abs_diff < 1e-4


@pytest.mark.parametrize("name", begin_runs.SCENARIOS)
def test_a_released_run_ends_on_the_released_bits(beside, name, tmp_path, caplog):
    overrides, stopped = begin_runs.SCENARIOS[name]
    ranks = 2 if name in ("adamw", "muon") else 1
    run, whole = train_on(ranks, begin_runs.BASE, beside / "begun" / name, overrides), beside / "whole" / name
    assert run.recipe.runtime.kernels["attention"] == "sdpa" and run.metadata.format == 3
    # Evaluation takes a long window in blocks, which round otherwise.
    for journal in ["metrics.jsonl", "evals.jsonl"][: 1 if name == "long-window" else 2]:
        ours, theirs = released_keys(lines_of(run.path / journal), lines_of(whole / journal))
        assert ours == theirs
    assert "set-up differs" not in caplog.text
    assert bool(events(run, "rollback")) == name.endswith("rollback")
    assert api.compare(run.path, whole).identical
    assert not api.compare(run.path, beside / "whole" / ("adamw" if name == "muon" else "muon")).identical
    assert all(api.replay(run.path, step, nproc=1).reproduced for step in (stopped, stopped + 1))
    use_in_every_way(run.path, beside / "second.jsonl", tmp_path)


def test_a_released_run_that_had_finished_opens_with_an_empty_cache(released, cache, tmp_path):
    run = released / "whole" / "fork"
    assert api.train(run, nproc=1).fingerprint == lines_of(run / "metrics.jsonl")[-1]["fingerprint"]
    assert api.replay(run, 9, nproc=1).reproduced
    use_in_every_way(run, released / "second.jsonl", tmp_path)


def test_the_stored_run_of_format_1_resumes(tmp_path, cache):
    """It was made on one kind of CPU, so on any other its later steps agree only to rounding."""
    stored = ROOT / "tests" / "release" / "format-1"
    run = RunFolder(shutil.copytree(stored / "run", tmp_path / "run"))
    assert json.loads((run.path / "run.json").read_text())["format"] == 1
    begin_runs.write_texts(tmp_path)
    api.train(run.path, {"data.train.0.path": str(tmp_path / "first.jsonl")}, nproc=1)
    ours, theirs = released_keys(lines_of(run.path / "metrics.jsonl"), lines_of(stored / "finished.jsonl"))
    assert ours[:3] == theirs[:3]
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], abs=1e-5, rel=0)
    then, now = events(run, "start")
    if (then["hardware"], then["versions"]["torch"]) == (now["hardware"], now["versions"]["torch"]):
        assert ours == theirs
    assert api.replay(run.path, 5, nproc=1).reproduced
    use_in_every_way(run.path, tmp_path / "second.jsonl", tmp_path)


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """A copy of what `make_fixture.py` stored, with its texts and its cache."""
    folder = shutil.copytree(ROOT / "tests" / "release" / "format-2", tmp_path / "stored")
    begin_runs.write_texts(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("OSTRO_CACHE", str(folder / "cache"))
    return folder


@pytest.mark.parametrize("name", make_fixture.RUNS)
def test_the_stored_run_and_fork_of_format_2_resume_from_the_stored_cache(format_2, tmp_path, name):
    run = RunFolder(format_2 / name)
    assert json.loads((run.path / "run.json").read_text())["format"] == 2
    tokens = {path: path.stat().st_mtime_ns for path in (format_2 / "cache").rglob("*.train")}
    api.train(run.path, {"data.train.0.path": "first.jsonl"}, nproc=1)
    assert {path: path.stat().st_mtime_ns for path in (format_2 / "cache").rglob("*.train")} == tokens != {}
    ours, theirs = released_keys(lines_of(run.path / "metrics.jsonl"), lines_of(format_2 / f"finished-{name}.jsonl"))
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], abs=1e-3, rel=0)
    then, now = events(run, "start")
    if (then["hardware"], then["arithmetic"]) == (now["hardware"], now["arithmetic"]):
        assert ours == theirs
    assert api.replay(run.path, 5, nproc=1).reproduced
    use_in_every_way(run.path, format_2 / "second.jsonl", tmp_path)


def test_the_stored_sweep_of_format_2_is_read_and_grows(format_2):
    assert len(api.sweep("sweep").runs) == 2
    stored = (format_2 / "sweep" / "optim.lr=1e-2" / "metrics.jsonl").read_bytes()
    grid = ["optim.lr=1e-3,1e-2,3e-2", *make_fixture.GRID[1:], "run_dir=sweep"]
    assert [run.state for run in api.sweep(begin_runs.BASE, grid, nproc=1).runs] == ["finished"] * 3
    assert (format_2 / "sweep" / "optim.lr=1e-2" / "metrics.jsonl").read_bytes() == stored
