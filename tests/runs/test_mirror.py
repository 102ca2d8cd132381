import shutil
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, nullcontext

import fsspec
import psutil
import pytest

from ostro import api, extend
from ostro.api import InputError, RunError
from ostro.runs import mirror, remote
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.store import Store
from tests.ranks import train_on
from tests.runs import mirror_histories
from tests.support import RunFolder, bits, events, flip_a_byte, free_port, saved_steps, start_ostro, wait_until

SETTINGS = {"train.steps": 12, "checkpoint.every": 2, "checkpoint.keep": 2, "checkpoint.permanent": 3}
SETTINGS |= {"checkpoint.permanent_weights_only": True, "model.layers": 1, "eval.sample_tokens": 0}


@pytest.fixture(autouse=True)
def _no_long_waits(monkeypatch):
    monkeypatch.setattr(mirror, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(mirror, "RETRY_WAITS", (0.01,))


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return train_on(1, tiny, tmp_path_factory.mktemp("unbroken") / "run", SETTINGS)


@contextmanager
def moto_server(port):
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: any(each.status == "LISTEN" for each in psutil.Process(server.pid).net_connections()))
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def s3():
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    port = free_port()
    settings = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "dummy", "secret": "dummy"}
    with moto_server(port), pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", settings)
        fsspec.filesystem("s3").mkdir("bucket")
        yield "s3://bucket"


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param == "file":
        return f"file://{tmp_path}/store/run"
    return f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}/run"


def checkpoint_files(run):
    return sorted(path.relative_to(run.path).as_posix() for path in run.checkpoints.path.glob("*/*"))


def test_a_lost_folder_resumes_from_its_mirror_which_obeys_retention(train, url, unbroken, monkeypatch):
    uploads, upload = [], Store.upload
    monkeypatch.setattr(Store, "upload", lambda store, path, name: (upload(store, path, name), uploads.append(name)))
    overrides = SETTINGS | {"checkpoint.mirror": url}
    stopped = train("run", overrides, stop_at=7)
    assert Store(url).files("checkpoints") == checkpoint_files(stopped) and saved_steps(stopped) == [0, 3, 6, 7]
    assert [name for name in uploads if "step-00000007" in name][-1].endswith("manifest.json")
    shutil.rmtree(stopped.path)
    resumed = train("run", overrides)
    assert bits(resumed) == bits(unbroken) and [event["step"] for event in events(resumed, "start")] == [0, 7]
    assert Store(url).files("checkpoints") == checkpoint_files(unbroken)  # with step 3, which was not brought back
    assert not events(resumed, "mirror failure")


def test_a_model_a_fork_and_an_export_may_be_urls(train, url, unbroken, corpus, tmp_path):
    train("run", SETTINGS | {"checkpoint.mirror": url})
    shutil.rmtree(tmp_path / "run")
    text = api.generate(unbroken.path, "the")
    assert api.generate(url, "the") == text != api.generate(f"{url}/checkpoints/step-00000000", "the")

    fork = {"fork.from": url, "fork.step": 10, "train.steps": 14, "model.layers": 1}
    assert train("fork", fork, stop_at=11).recipe.checkpoint.mirror is None  # or it would be its parent's
    assert bits(train("fork", fork)) == bits(train("local fork", fork | {"fork.from": str(unbroken.path)}))

    (exported,) = api.export(url, f"{url}-model", verify=False)
    assert exported.path == f"{url}-model" and api.generate(exported.path, "the") == text
    files = Store(exported.path).files()
    Store(exported.path).upload(corpus, "vocab.json")
    api.export(url, exported.path, step=3, verify=False)
    assert Store(exported.path).files() == files and api.generate(exported.path, "the") != text
    starts = [{"model.from": each, "train.steps": 2} for each in (url, str(unbroken.path))]
    assert bits(train("from-url", starts[0])) == bits(train("from-folder", starts[1]))
    with pytest.raises(InputError, match="no export of Ostro's"):
        api.export(unbroken.path, url, verify=False)
    with pytest.raises(InputError, match="neither a run nor"):
        api.load(f"{url}-nothing")


def test_an_upload_that_was_cut_short_and_a_damaged_one_are_passed_over(train, unbroken, tmp_path):
    overrides = SETTINGS | {"checkpoint.mirror": f"file://{tmp_path}/store", "checkpoint.keep": 3}
    shutil.rmtree(train("run", overrides, stop_at=9).path)
    copy = RunFolder(tmp_path / "store")
    (copy.checkpoints.at(9).path / "manifest.json").unlink()
    flip_a_byte(copy.checkpoints.at(8).path / "weights-00000.safetensors")
    resumed = train("run", overrides)
    assert bits(resumed) == bits(unbroken) and events(resumed, "start")[-1]["step"] == 6
    assert saved_steps(copy)[-1] == 12 and not any(each.damage() for each in copy.checkpoints.all())


def test_a_damaged_checkpoint_is_fetched_from_the_mirror(train, unbroken, tmp_path):
    overrides = SETTINGS | {"checkpoint.mirror": f"file://{tmp_path}/store"}
    run = train("run", overrides, stop_at=7)
    for checkpoint in run.checkpoints.all()[1:]:
        flip_a_byte(checkpoint.path / "weights-00000.safetensors")
    train("run", overrides, ranks=2, stop_at=8)
    assert events(run, "start")[-1]["step"] == 7 and 3 in saved_steps(RunFolder(tmp_path / "store"))
    assert bits(run) == bits(unbroken)[:8] and not any(each.damage() for each in run.checkpoints.all())


class Outage(extend.Callback):
    """The store is out of reach from step 2, and if it comes back, that is at step 8."""

    def __init__(self, run, block, unblock):
        self.run, self.block, self.unblock = run, block, unblock

    def on_step(self, step):
        if step.step == 2:
            self.block()
        if step.step == 8:
            wait_until(lambda: events(self.run, "mirror failure"))
            self.unblock()


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_failing_store_is_reported_and_retried_and_training_goes_on(recipe_file, unbroken, comes_back):
    run, disk = RunFolder(recipe_file.with_name("run")), recipe_file.with_name("disk")
    disk.with_name("real").mkdir()
    disk.symlink_to("real")

    def point_to(target):
        disk.with_name("new").symlink_to(target)
        disk.with_name("new").replace(disk)

    outage = Outage(run, lambda: point_to(recipe_file), lambda: comes_back and point_to("real"))
    overrides = SETTINGS | {"checkpoint.mirror": f"file://{disk}/run"}
    with nullcontext() if comes_back else pytest.raises(RunError, match="mirror is not up to date"):
        api.train(recipe_file, overrides, nproc=1, callbacks=[outage])
    assert bits(run) == bits(unbroken) and len(events(run, "mirror failure")) == 1
    if not comes_back:
        point_to("real")
        api.train(recipe_file, overrides, nproc=1)
    assert checkpoint_files(RunFolder(disk / "run")) == checkpoint_files(run)


def test_no_run_writes_over_anothers_mirror(train, tmp_path, monkeypatch):
    overrides = SETTINGS | {"checkpoint.mirror": f"file://{tmp_path}/store"}
    train("first", overrides, stop_at=4)
    before = {path: path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()}
    train("second", SETTINGS, stop_at=1)
    with pytest.raises(InputError, match="holds another run"):
        train("second", overrides)
    with pytest.raises(InputError, match=r"is the mirror of .*first"):
        train("repeat", overrides)
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(InputError, match="would change its bits"):
        train("third", overrides | {"seed": 1})

    monkeypatch.setattr(mirror, "_look", lambda *_: None)  # the store is out of reach at the launch, and only then
    with pytest.raises(InputError, match="holds another run"):
        train("second", overrides)
    assert {path: path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()} == before


def test_a_fork_or_a_repeat_of_a_mirrored_run_is_not_restored_from_its_mirror(train, tmp_path):
    overrides = SETTINGS | {"checkpoint.mirror": f"file://{tmp_path}/store"}
    parent = train("parent", overrides, stop_at=1)
    for name, fork in (("fork", {"fork.from": parent.path}), ("repeat", {})):
        run = train_on(1, parent.path, tmp_path / name, fork, stop_at=1)
        assert run.recipe.checkpoint.mirror is None and not events(run, "restored from mirror")
    with pytest.raises(InputError, match="holds another run"):
        train("written", overrides | {"fork.from": str(parent.path)})
    assert not (tmp_path / "written").exists()


def test_a_mirror_in_a_folder_does_not_move_with_the_current_one(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train("run", {"checkpoint.mirror": "store"}, stop_at=0).recipe.checkpoint.mirror == str(tmp_path / "store")


def test_steps_that_a_rollback_gave_up_leave_the_mirror(recipe_file, tmp_path):
    copy = RunFolder(tmp_path / "store")

    class Waits(extend.Callback):
        def on_step(self, step):
            if step.step == 22 and not step.record.attempt:
                wait_until(lambda: saved_steps(copy)[-1:] == [21])
            if step.record.attempt:
                step.stop()

    overrides = SETTINGS | {"train.steps": 40, "guard.anchor_every": 10, "guard.patience": 2, "guard.lookback": 2}
    overrides |= {"optim.schedule": [[0, 1], [20, 1], [21, 1e5], [22, 1]], "optim.warmup_steps": 0}
    result = api.train(recipe_file, overrides | {"checkpoint.mirror": str(copy.path)}, nproc=1, callbacks=[Waits()])
    assert result.step == 11 and checkpoint_files(copy) == checkpoint_files(RunFolder(result.run_dir))


def test_a_slow_store_does_not_hold_steps_up_and_gets_whole_checkpoints(train, tmp_path, monkeypatch):
    upload, run = Store.upload, RunFolder(tmp_path / "run")

    def after_the_last_step(store, path, name):
        if name.endswith(".safetensors"):
            wait_until(lambda: events(run, "finish"), 60)
        upload(store, path, name)

    monkeypatch.setattr(Store, "upload", after_the_last_step)
    train("run", SETTINGS | {"checkpoint.mirror": f"file://{tmp_path}/store"})
    assert checkpoint_files(RunFolder(tmp_path / "store")) == checkpoint_files(run) and not events(
        run, "mirror failure"
    )


def test_a_mirror_that_cannot_work_is_refused_before_training(train, tmp_path):
    with pytest.raises(InputError, match="no URL that fsspec knows"):
        train("run", {"checkpoint.mirror": "nonsense://a/b"})
    assert not (tmp_path / "run").exists()


def test_no_run_begins_while_the_store_that_may_hold_it_is_away(train, tmp_path, monkeypatch):
    overrides = SETTINGS | {"checkpoint.mirror": str(tmp_path / "store")}
    shutil.rmtree(train("run", overrides, stop_at=4).path)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="It may hold this run"):
        patch.setattr(Store, "_path", lambda *_: 1 / 0)
        train("run", overrides)
    assert [event["step"] for event in events(train("run", overrides), "start")] == [0, 4]


@pytest.mark.parametrize("place", ["store", "run"])
@pytest.mark.parametrize("name", ["recipe.yaml", "evals.jsonl", "tokenizer/mine.txt", "checkpoints/mine.pt"])
def test_a_users_files_are_written_over_neither_in_a_mirror_nor_by_a_restore(train, tmp_path, place, name):
    overrides = SETTINGS | {"checkpoint.mirror": str(tmp_path / "store")}
    if place == "run":
        shutil.rmtree(train("run", overrides, stop_at=0).path)
    (tmp_path / place / name).parent.mkdir(parents=True)
    (tmp_path / place / name).write_text("mine")
    with pytest.raises(InputError, match=name.partition("/")[0]):
        train("run", overrides)
    assert (tmp_path / place / name).read_text() == "mine"


def test_a_second_writer_ends_the_first(recipe_file, unbroken, tmp_path):
    overrides, copy = SETTINGS | {"checkpoint.mirror": str(tmp_path / "store")}, RunFolder(tmp_path / "store")

    class Meanwhile(extend.Callback):
        def before_step(self, step):
            if step == 6:
                wait_until(lambda: saved_steps(copy)[-1:] == [4] and not (tmp_path / "run/.mirror.tmp").exists())
                shutil.copytree(tmp_path / "run", tmp_path / "other")
                assert start_ostro("train", tmp_path / "other", "--nproc", 1, "--stop-at", 9).wait() == 0
            if step == 7:
                wait_until(lambda: " " in (tmp_path / "run/.writer").read_text())

    with pytest.raises(InputError, match="written from another copy"):
        api.train(recipe_file, overrides, nproc=1, callbacks=[Meanwhile()])
    assert saved_steps(copy)[-1] == copy.last_step() == 9 and RunFolder(tmp_path / "run").last_step() == 6
    run = train_on(1, recipe_file, tmp_path / "run", overrides)
    assert bits(run) == bits(unbroken) and [event["step"] for event in events(run, "start")] == [0, 4, 9]


def test_a_copy_that_took_another_way_is_set_aside(train, tmp_path):
    overrides = SETTINGS | {"checkpoint.mirror": str(tmp_path / "store")}
    shutil.copytree(train("run", overrides, stop_at=2).path, tmp_path / "other")
    theirs = train("other", overrides, stop_at=6)
    own = bits(train("run", SETTINGS | {"guard.skip_steps": [4]}, stop_at=8))
    run = train("run", overrides, stop_at=6)
    assert bits(run) == bits(theirs) != own[:6]
    aside = RunFolder(run.path / "set-aside-1")
    assert bits(aside) == own and saved_steps(aside) == [6, 8] and api.generate(aside.path, "the")


def test_a_long_upload_is_waited_for_and_a_silent_one_is_not(train, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "UPLOAD_TIMEOUT", 0.5)
    damage, upload, released = Checkpoint.damage, Store.upload, threading.Event()
    monkeypatch.setattr(Checkpoint, "damage", lambda *given: time.sleep(0.8) or damage(*given))  # a large one's hashing
    train("run", {"checkpoint.mirror": str(tmp_path / "store")}, stop_at=0)
    assert saved_steps(RunFolder(tmp_path / "store")) == [0]

    def silent(store, *given):
        with store._calling("write"):
            released.wait(60)
        upload(store, *given)

    monkeypatch.setattr(Store, "upload", silent)
    with pytest.raises(RunError, match="stopped answering"):
        train("run", {"checkpoint.mirror": str(tmp_path / "store")}, stop_at=0)
    released.set()


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)], ids=str)
def test_no_history_of_faults_loses_a_checkpoint(tiny, tmp_path, url, seeds):
    assert sum(mirror_histories.check(tiny, tmp_path, url, seeds).values()) > len(seeds)


@pytest.mark.slow
def test_the_histories_catch_a_mirror_that_trusts_a_stale_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(remote.Contents, "supersedes", lambda found, run: found.manifests and not run.checkpoints.all())
    monkeypatch.setattr(remote.Contents, "standing", lambda *_: [])
    with pytest.raises(AssertionError, match="lost"):
        mirror_histories.check(tiny, tmp_path, f"file://{tmp_path}/store", range(40))
