import errno
import os
import re
import resource
import signal
import threading
from pathlib import Path

import pytest

from ostro import api
from ostro.api import InputError, RunError
from ostro.runs import retention, saver
from ostro.runs.saver import Saver
from ostro.train.restoring import restore, save
from tests.ranks import _CONTEXT, World, on_ranks, train_as_rank
from tests.support import bits, events, flip_a_byte, saved_steps
from tests.train.test_step import trainer_of


@pytest.mark.parametrize("file", ["weights-00000.safetensors", "second_moment-00000.safetensors", "manifest.json"])
@pytest.mark.parametrize("harm", [lambda path: flip_a_byte(path, 60), Path.unlink])
def test_a_damaged_checkpoint_is_named_and_passed_over(train, caplog, file, harm):
    run = train(overrides={"checkpoint.every": 2}, stop_at=4)
    harm(run.checkpoints.at(4).path / file)
    train(overrides={"checkpoint.every": 2})
    assert f"step-00000004/{file}" in caplog.text and events(run, "start")[-1]["step"] == 2
    assert bits(run) == bits(train("whole"))
    assert (run.checkpoints.path / "damaged-1-step-00000004").exists() and run.checkpoints.at(4).damage() is None


def test_a_damaged_checkpoint_is_never_used_as_a_model(train):
    run = train()
    flip_a_byte(run.checkpoints.at(6).path / "weights-00000.safetensors")
    with pytest.raises(RunError, match=r"weights-00000\.safetensors does not match"):
        api.load(run.path, step=6)


def test_retention(train):
    policy = {"every": 1, "keep": 2, "permanent": [[2, 4], [5, 100]], "permanent_weights_only": True}
    run = train(overrides={"checkpoint": policy, "train.steps": 14}, stop_at=3)
    (run.checkpoints.at(3).path / "notes.txt").write_text("mine")
    train(overrides={"checkpoint": policy, "train.steps": 14})
    kinds = {each.step: each.weights_only for each in run.checkpoints.all()}
    assert kinds == {0: False, 2: True, 4: True, 5: True, 10: True, 13: False, 14: False}
    assert [path.name for path in run.checkpoints.at(3).path.iterdir()] == ["notes.txt"]
    assert {path.name for path in run.checkpoints.at(5).path.iterdir()} == {
        "manifest.json",
        "weights-00000.safetensors",
    }
    assert api.load(run.path, step=5).model.config.layers == 2
    with pytest.raises(InputError, match="weights only"):
        train("fork", {"fork": {"from": str(run.path), "step": 5}, "train.steps": 14})


@pytest.mark.parametrize(("owner", "function"), [(retention, "scratch_name"), (retention.shutil, "rmtree")])
def test_a_checkpoint_that_cannot_be_pruned_is_a_warning(train, monkeypatch, caplog, owner, function):
    real, policy = getattr(owner, function), {"checkpoint": {"every": 1, "keep": 1}}

    def busy(path, **options):
        if "step-00000002" in str(path) and not options:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return real(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, function, busy)
        run = train(overrides=policy, stop_at=4)
    assert re.search(r"Cannot \w+ .*step-00000002.*busy", caplog.text) and 3 not in saved_steps(run)
    train(overrides=policy)
    assert sorted(path.name for path in run.checkpoints.path.iterdir()) == ["step-00000000", "step-00000006"]


def test_checkpoints_by_the_clock_and_readable_by_others(train):
    umask = os.umask(0o022)
    try:
        run = train(overrides={"checkpoint": {"every_minutes": 1e-9, "keep": 9}})
    finally:
        os.umask(umask)
    assert saved_steps(run) == list(range(7))
    assert {path.stat().st_mode & 0o777 for path in run.checkpoints.at(6).path.iterdir()} == {0o644}


def test_a_save_that_is_held_up_holds_the_step_that_it_is_named_for(train, monkeypatch):
    run, release, write = train(stop_at=0), threading.Event(), saver._write_file
    monkeypatch.setattr(saver, "_write_file", lambda *arguments: release.wait() and write(*arguments))
    trainer, background = trainer_of(run), Saver(run, World(), lambda step: None)
    trainer.step()
    save(trainer, background)
    later = [trainer.step().fingerprint for _ in range(2)]
    assert saved_steps(run) == [0]
    release.set()
    background.wait()
    restore(trainer, run.checkpoints.at(1))
    assert [trainer.step().fingerprint for _ in range(2)] == later


def die_in_a_save(tiny, overrides, environment, module, function, survive):
    os.environ.update(environment)
    module = {"saver": saver, "retention": retention, "shutil": retention.shutil}[module]
    real, calls = getattr(module, function), []

    def fatal(*arguments, **options):
        calls.append(real(*arguments, **options) if len(calls) < survive else os.kill(os.getpid(), signal.SIGKILL))
        return calls[-1]

    setattr(module, function, fatal)
    api.train(tiny, overrides, nproc=1)


@pytest.mark.parametrize(
    "stage",
    [
        ("saver", "save_file", 0),
        ("saver", "save_file", 5),
        ("saver", "write_manifest", 2),
        ("saver", "sync", 11),
        ("retention", "delete", 0),
        ("shutil", "rmtree", 3),
    ],
    ids=str,
)
def test_a_kill_at_any_stage_of_a_save_loses_nothing(tiny, train, tmp_path, stage):
    policy = {"checkpoint": {"every": 2, "keep": 1}}
    overrides = policy | {"run_dir": str(tmp_path / "run")}
    process = _CONTEXT.Process(target=die_in_a_save, args=(tiny, overrides, dict(os.environ), *stage))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    run = train(overrides=policy)
    assert bits(run) == bits(train("whole"))
    assert not events(run, "damaged checkpoint") and not list(run.checkpoints.path.glob(".*"))


def train_with_no_room_on_rank_one(world, tiny, overrides):
    if world.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16384, 16384))
    train_as_rank(world, tiny, overrides)


def test_a_full_disk_on_one_rank_loses_nothing_older(tiny, train):
    settings = {"checkpoint": {"every": 2, "keep": 1}, "parallel.shard": "full"}
    run = train(overrides=settings, stop_at=2)
    with pytest.raises(RunError, match=r"Step 4 was not saved: cannot write .*weights-00001\.safetensors"):
        on_ranks(2, train_with_no_room_on_rank_one, tiny, settings | {"run_dir": str(run.path)})
    assert saved_steps(run) == [0, 2]
    assert bits(train(overrides=settings)) == bits(train("whole"))
