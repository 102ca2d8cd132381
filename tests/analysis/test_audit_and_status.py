import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

from ostro import api, extend
from ostro.api import InputError
from ostro.files import file_digest
from ostro.runs.checkpoint import write_manifest
from ostro.runs.journal import Journal
from ostro.runtime.watchdog import read_beats
from ostro.tools import status
from tests.faults import call_forked
from tests.ranks import train_on
from tests.support import RunFolder, events, flip_a_byte

SETTINGS = {"checkpoint.every": 2, "checkpoint.keep": 9, "model.layers": 1, "model.dropout": 0.1}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    return [train_on(1, tiny, folder / f"seed-{seed}", SETTINGS | {"seed": seed}) for seed in (0, 1)]


@pytest.fixture
def copy(runs, tmp_path):
    return RunFolder(shutil.copytree(runs[0].path, tmp_path / "copy"))


def contents(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_an_honest_run_passes_side_by_side_and_is_not_changed(runs):
    before = contents(runs[0])
    result = call_forked(api.audit, runs[0].path, nproc=2)
    assert (result.passed, result.steps_checked, result.first_differing_step) == (True, 6, None)
    assert result.stretches == [(1, 2), (3, 4), (5, 6)] and contents(runs[0]) == before
    assert api.audit(runs[0].path, sample=2, nproc=1).steps_checked == 4


@pytest.mark.parametrize("step", [0, 4, 6])
def test_another_runs_checkpoint_is_found(runs, copy, step):
    shutil.rmtree(copy.checkpoints.at(step).path)
    shutil.copytree(runs[1].checkpoints.at(step).path, copy.checkpoints.at(step).path)
    assert copy.checkpoints.at(step).damage() is None
    result = api.audit(copy.path, nproc=1)
    assert (result.passed, result.first_differing_step) == (False, step) and f"step-{step:08}" in result.problem


@pytest.mark.parametrize("slot", ["weights", "second_moment"])
def test_a_forgery_that_keeps_the_fingerprint_is_found(copy, slot):
    """Two elements of a row change places, which its sum does not see."""
    checkpoint, name = copy.checkpoints.at(6), f"{slot}-00000.safetensors"
    tensors, manifest = load_file(checkpoint.path / name), checkpoint.manifest
    tensors["embedding.tokens"][0, :2] = tensors["embedding.tokens"][0, 1::-1].copy()
    save_file(tensors, checkpoint.path / name)
    manifest["files"][name]["sha256"] = file_digest(checkpoint.path / name)
    write_manifest(checkpoint.path, manifest)
    result = api.audit(copy.path, nproc=1)
    assert result.first_differing_step == 6 and f"{slot.replace('_', ' ')} of embedding.tokens" in result.problem


def rewrite(journal, records):
    journal.path.unlink()
    journal.append(*records)


def test_a_false_line_a_missing_line_and_damage_are_named(copy):
    lines = list(copy.metrics)
    rewrite(copy.metrics, [line | {"loss": 1.0} if line["step"] == 5 else line for line in lines])
    assert api.audit(copy.path, nproc=1).problem == "its loss is not the one in metrics.jsonl"
    rewrite(copy.metrics, [line for line in lines if line["step"] != 3])
    assert api.audit(copy.path, nproc=1).first_differing_step == 3
    flip_a_byte(copy.checkpoints.at(2).path / "weights-00000.safetensors")
    assert api.audit(copy.path, nproc=1).first_differing_step == 2


def test_a_fork_with_a_rollback_and_weights_only_checkpoints_passes(runs, train):
    overrides = SETTINGS | {"fork.from": str(runs[0].path), "fork.step": 2, "train.steps": 40, "checkpoint.keep": 1}
    overrides |= {"checkpoint.permanent": 4, "checkpoint.permanent_weights_only": True, "guard.anchor_every": 10}
    overrides |= {"optim.schedule": [[0, 1], [20, 1], [21, 1e5], [22, 1]], "optim.warmup_steps": 0}
    run = train("fork", overrides | {"guard.patience": 2, "guard.lookback": 2, "optim.clip_norm": 0})
    result = api.audit(run.path, nproc=1)
    assert events(run, "rollback") and (result.passed, result.steps_checked) == (True, 38)


def test_an_audit_runs_only_code_that_is_trusted(train, plugin, monkeypatch, tmp_path):
    code = "extend.optimizer('sgd')(torch.optim.RMSprop)"
    run = train("run", SETTINGS | plugin(code) | {"optim.name": "sgd"})
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    with pytest.raises(InputError, match="--trust-code"):
        api.audit(run.path, nproc=1)
    assert api.audit(run.path, nproc=1, trust_code=True).passed


def test_status_tells_the_runs_of_nested_folders_apart_without_torch(runs, train, tmp_path):
    train("all/stopped", SETTINGS, stop_at=3)
    killed = RunFolder(shutil.copytree(tmp_path / "all/stopped", tmp_path / "all/sweep/killed"))
    rewrite(killed.events, events(killed, "start"))
    broken = shutil.copytree(killed.path, tmp_path / "all/broken")
    for name in ("run.json", "run.backup.json"):
        (broken / name).write_text("{")
    program = (
        "import sys; from ostro.cli.main import app; app(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", program, "status", tmp_path / "all", runs[0].path, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["runs"]
    assert [run["state"] for run in found] == ["failed", "stopped", "failed", "finished"]
    assert [(run["step"], run["steps"], run["checkpoint"]) for run in found[1:]] == [(3, 6, 3), (3, 6, 3), (6, 6, 6)]
    assert found[3]["loss"] == runs[0].metrics.last()["loss"] and found[1]["seconds_left"] > found[3]["seconds_left"]
    with pytest.raises(InputError, match="neither a run folder"):
        api.status(tmp_path / "nothing")


def test_a_live_run_is_running_until_it_has_been_quiet_for_long(recipe_file, monkeypatch):
    folder, seen = recipe_file.with_name("run"), []

    class Looks(extend.Callback):
        def on_step(self, step):
            seen.append(api.status(folder).runs[0].state)
            old = [replace(beat, progressed=time.time() - 100, waiting_for=None) for beat in read_beats(folder)]
            monkeypatch.setattr(status, "read_beats", lambda _: old)
            seen.append(api.status(folder).runs[0].state)
            step.stop()

    api.train(recipe_file, nproc=1, callbacks=[Looks()])
    assert [*seen, api.status(folder).runs[0].state] == ["running", "stalled", "stopped"]


def test_the_end_of_a_journal_is_read_past_long_damaged_and_unfinished_lines(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.append(*({"step": step, "text": "x" * 3000} for step in range(100)))
    flip_a_byte(journal.path, -100)
    journal.path.write_bytes(journal.path.read_bytes() + b'{"step": 100')
    assert [line["step"] for line in journal.tail(3)] == [96, 97, 98] and len(journal.tail(500)) == 99


def test_another_reducer_after_a_resume_is_not_taken_for_a_fault(train):
    train(overrides={"parallel.reduce": "ordered"}, stop_at=2)
    run = train(overrides={"parallel.reduce": "exact"}, stop_at=3)
    replay = api.replay(run.path, 2, nproc=1)
    assert not replay.reproduced and "the order of sums depends on it" in " ".join(replay.notes)
