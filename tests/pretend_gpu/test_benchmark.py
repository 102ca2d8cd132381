"""The GPU benchmark's own command line, on the pretend GPU."""

import re
import subprocess
import sys

import pytest

from benchmarks.gpu import ROOT, Bench, PartFailed

TIMING = re.compile(r"/s\b|, ms|speed|\d%")


@pytest.mark.slow
def test_the_benchmark_trains_beside_transformers_and_prints_no_timing(shim, corpus):
    command = [sys.executable, "-m", "benchmarks.gpu", corpus, "--pretend", "--only", "train"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ours, theirs = re.findall(r"loss +([\d.]+) to ([\d.]+)", done.stdout)
    assert all(float(last) < float(first) - 0.5 for first, last in (ours, theirs))
    assert "cuda, bf16" in done.stdout and not TIMING.search(done.stdout + done.stderr)


@pytest.mark.parametrize("pretend", [False, True])
def test_only_a_real_gpus_timings_are_reported(tmp_path, capsys, pretend):
    Bench("", pretend, tmp_path, 0).report("A part", {"loss": 1}, {"tokens/s": 2})
    assert bool(TIMING.search(capsys.readouterr().out)) != pretend


def test_a_part_is_stopped_at_its_deadline(tmp_path):
    with pytest.raises(PartFailed, match="ran out of time"):
        Bench("", False, tmp_path, 0).python("-c", "import time; time.sleep(600)")
