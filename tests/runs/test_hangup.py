import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support import RunFolder, events, saved_steps, wait_until


def started(recipe_file, *prefix, **options):
    command = [*prefix, sys.executable, "-m", "ostro", "train", recipe_file, "train.steps=100000", "--nproc=1"]
    process, run = subprocess.Popen(command, **options), RunFolder(recipe_file.with_name("run"))
    return process, run


def steps_of(run):
    return run.metrics.path.read_text().count("\n") if run.metrics.path.exists() else 0


def test_a_terminal_that_hangs_up_leaves_the_run_saved(recipe_file):
    outer, inner = pty.openpty()
    process, run = started(recipe_file, stdout=inner, stderr=inner)
    try:
        wait_until(lambda: steps_of(run))
        os.close(outer)
        process.send_signal(signal.SIGHUP)
        process.wait(60)
    finally:
        process.kill()
        os.close(inner)
    assert process.returncode == 0
    (stop,) = events(run, "stop")
    assert stop["reason"] == "signal" and saved_steps(run)[-1] == stop["step"] == steps_of(run)


@pytest.mark.slow
def test_under_nohup_the_run_goes_on(recipe_file):
    process, run = started(recipe_file, "nohup", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: steps_of(run))
        process.send_signal(signal.SIGHUP)
        then = steps_of(run)
        wait_until(lambda: steps_of(run) > then + 5 or process.poll() is not None)
        assert not events(run, "stop") and process.poll() is None
    finally:
        process.kill()
        process.wait()
