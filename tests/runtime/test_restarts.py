import json
import signal
import subprocess
import sys
from functools import partial

import pytest

from ostro import api, extend
from ostro.api import InputError, RunError
from ostro.runtime import watchdog
from tests.faults import launch_forked, launched, mishap, sleep_for_ever, slow_evaluation
from tests.ranks import in_own_process, train_on
from tests.support import RunFolder, bits, events, free_port, start_ostro, wait_until

OFTEN = {"checkpoint.every": 2}
IMPATIENT = OFTEN | {"runtime.stall_minutes": 0.03}


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return bits(train_on(1, tiny, tmp_path_factory.mktemp("unbroken") / "run"))


def processes(run):
    return [event["processes"] for event in events(run, "start")]


@pytest.mark.parametrize(("kind", "nproc"), [("die", 1), ("raise", 2)])
def test_a_rank_that_fails_once_is_restarted_to_the_same_bits(tiny, tmp_path, unbroken, kind, nproc):
    fault = mishap(kind, nproc - 1, at=4, once=tmp_path / "struck")
    run, error = launched(tiny, tmp_path / "run", OFTEN, fault, nproc=nproc, restarts=1)
    (restart,) = events(run, "restart")
    assert error is None and bits(run) == unbroken and processes(run) == [nproc, nproc]
    assert (restart["cause"], restart["rank"], restart["step"]) == ("crash", nproc - 1, 3)
    assert not (run.path / ".live").exists()


def test_without_restarts_a_death_ends_the_run(tiny, tmp_path):
    run, error = launched(tiny, tmp_path / "run", OFTEN, mishap("die", 1, at=4), nproc=2)
    assert "Rank 1 was ended by SIGKILL" in str(error) and not events(run, "restart")
    assert api.status(run.path).runs[0].state == "failed"


def test_a_rank_that_keeps_failing_is_left_out(tiny, tmp_path, unbroken):
    run, error = launched(tiny, tmp_path / "run", OFTEN, mishap("die", 0, at=4), nproc=2, restarts=5)
    assert error is None and bits(run) == unbroken and processes(run) == [2, 2, 1]


def test_launches_that_make_no_progress_are_given_up(tiny, tmp_path):
    run, error = launched(tiny, tmp_path / "run", {}, mishap("die", "all", at=2), nproc=1, restarts=50)
    assert isinstance(error, RunError) and len(events(run, "restart")) == 3


def test_a_divergence_and_a_mistake_are_not_retried(tiny, tmp_path):
    run, error = launched(tiny, tmp_path / "run", {"optim.lr": 1e30, "guard.enabled": False}, nproc=1, restarts=5)
    assert "diverged" in str(error) and processes(run) == [1] and not events(run, "restart")
    run, error = launched(
        tiny, tmp_path / "other", {"probes.activations": {"nothing": ["moments"]}}, nproc=1, restarts=5
    )
    assert isinstance(error, InputError) and not events(run, "restart")


@pytest.mark.parametrize(
    ("kind", "words"),
    [("sleep", "in sleep_for_ever"), pytest.param("freeze", "has stopped answering", marks=pytest.mark.slow)],
)
def test_a_hang_names_its_rank_and_is_restarted(tiny, tmp_path, unbroken, kind, words):
    fault = mishap(kind, 1, at=3, once=tmp_path / "struck")
    run, error = launched(tiny, tmp_path / "run", IMPATIENT, fault, nproc=2, restarts=1)
    (failure,) = events(run, "failure")
    assert error is None and bits(run) == unbroken
    assert (failure["cause"], failure["rank"]) == ("hang", 1) and words in failure["error"]


def signalled_while_hung(tiny, folder):
    watchdog.SIGNAL_LIMIT = 1

    overrides = {"run_dir": str(folder), "runtime.stall_minutes": 0.3}
    return launch_forked(tiny, overrides, mishap("signal", 1, at=2), {"nproc": 2, "restarts": 5})


@pytest.mark.slow
def test_a_signal_ends_a_launch_that_hangs_and_nothing_restarts_it(tiny, tmp_path):
    error = in_own_process(signalled_while_hung, tiny, tmp_path / "run")
    assert "was asked to stop" in str(error) and "for 0:00:0" in str(error)
    assert not events(RunFolder(tmp_path / "run"), "restart")


class Hangs(extend.Callback):
    def __init__(self, hang):
        self.hang = hang

    def on_step(self, step):
        if step.step == 2:
            self.hang()


def test_a_hang_in_the_callers_own_process_is_raised_there(recipe_file):
    with pytest.raises(RunError, match=r"(?s)Rank 0 on .* is stuck at.*in sleep_for_ever"):
        api.train(recipe_file, {"runtime.stall_minutes": 0.02}, nproc=1, callbacks=[Hangs(sleep_for_ever)])
    assert api.train(recipe_file, nproc=1).finished


@pytest.mark.slow
def test_an_evaluation_that_outlasts_the_limit_is_progress(tiny, tmp_path):

    overrides = {"runtime.stall_minutes": 0.02, "eval.sample_tokens": 12}
    run, error = launched(tiny, tmp_path / "run", overrides, partial(slow_evaluation, 0.2), nproc=1, restarts=1)
    assert error is None and not events(run, "restart")


DEADLOCK = """
import ctypes

@extend.callback("deadlock")
class Deadlock(extend.Callback):
    def on_step(self, step):
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2 if step.step == 2 else 0):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""


@pytest.mark.slow
def test_a_signal_ends_one_process_that_is_stuck_outside_python(recipe_file, plugin):
    run = RunFolder(recipe_file.with_name("run"))
    arguments = f"plugins={plugin(DEADLOCK)['plugins']}", "callbacks=[deadlock]", "--nproc=1"
    with start_ostro("train", recipe_file, *arguments) as process:
        try:
            wait_until(lambda: run.last_step() == 1)
            assert api.status(run.path).runs[0].state == "running"
            process.send_signal(signal.SIGTERM)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and "in on_step" in errors and events(run, "failure")[0]["cause"] == "hang"


FAULTY = """
import os, pathlib, time

@extend.mlp("plain")
class Plain(extend.MLP):
    def forward(self, x):
        y = super().forward(x)
        if not self.training or "FAULTS" not in os.environ:
            return y
        hung = pathlib.Path(os.environ["FAULTS"], "hung")
        if os.environ["LOCAL_RANK"] == "1" and not hung.exists():
            hung.touch()
            time.sleep(10**6)
        return y * 1.001 if os.environ["LOCAL_RANK"] == "0" else y
"""


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    return subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_torchrun_restarts_after_a_hang_and_leaves_a_faulty_device_out(recipe_file, plugin, train, monkeypatch):
    overrides = plugin(FAULTY) | {"model.mlp": "plain", "runtime.stall_minutes": 0.1}
    clean = train("clean", overrides)
    monkeypatch.setenv("FAULTS", str(recipe_file.parent))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = ["-m", "ostro", "train", recipe_file, *(f"{key}={value}" for key, value in overrides.items()), "--json"]
    with torchrun("--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=3", "--max-restarts=2", *arguments) as process:
        output, errors = process.communicate(timeout=280)
    run = RunFolder(recipe_file.with_name("run"))
    assert process.returncode == 0, errors
    assert json.loads(output)["finished"] and bits(run) == bits(clean) and processes(run) == [3, 3, 2]
    assert [event["cause"] for event in events(run, "restart")] == ["hang", "corruption"]
    assert (events(run, "failure")[0]["rank"], events(run, "corruption")[0]["rank"]) == (1, 0)


@pytest.mark.slow
def test_a_node_may_join_a_run_under_torchrun(recipe_file, train, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    run, endpoint = RunFolder(recipe_file.with_name("run")), f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    arguments = [endpoint, "--rdzv-id=job", "--nnodes=1:2", "--max-restarts=1", "--rdzv-conf=last_call_timeout=1"]
    arguments += ["-m", "ostro", "train", recipe_file, "train.steps=100000"]
    nodes = [torchrun(*arguments)]
    try:
        wait_until(lambda: run.last_step() > 2)
        nodes.append(torchrun(*arguments))
        wait_until(lambda: processes(run) == [1, 2] and run.last_step() > events(run, "start")[1]["step"] + 2)
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.communicate(timeout=60)
    steps = events(run, "start")[1]["step"] + 2
    assert bits(run)[:steps] == bits(train("whole", {"train.steps": 100000}, stop_at=steps))
