"""Seconds from `ostro train` to the end of its first step, on a warm cache, against those to import torch."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.common import PLAIN_ARGUMENTS, run_ostro, run_python, show


def to_first_step(*options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "ostro",
            "train",
            "quickstart",
            f"run_dir={folder}/run",
            *PLAIN_ARGUMENTS,
            "--stop-at=1",
            *options,
        ]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            (seconds,) = [time.perf_counter() - began for line in process.stderr or () if "step 1/" in line]
    return seconds


def main() -> None:
    run_ostro("prepare", "quickstart")
    importing = "import os, torch; print(0, flush=True); os._exit(0)"
    rounds = [(run_python("-c", importing).seconds, to_first_step("--nproc=1"), to_first_step()) for _ in range(3)]
    show(["import torch", "1 process", "every core"], [median(column) for column in zip(*rounds)])


if __name__ == "__main__":
    main()
