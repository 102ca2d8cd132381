"""The GPU benchmark's own command line, on the pretend GPU."""

import os
import re
import subprocess
import sys

import pytest

from tests.pretend_gpu.process import search_path


@pytest.mark.slow
def test_the_benchmark_trains_every_contender_and_prints_no_timing(shim, corpus):
    command = [sys.executable, "-m", "benchmarks.speed", "gpu-llama", "--text", corpus, "--pretend", "--rounds", "1"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path()}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ((first, last),) = re.findall(r"loss ([\d.]+) to ([\d.]+)", done.stdout)
    assert float(last) < float(first) - 0.5
    assert "cuda, bf16" in done.stdout and "tokens/s" not in done.stdout
    assert {"fp8", "transformers, compiled"} <= set(done.stderr.splitlines())
