"""Runs each contender in a process of its own, so that its memory is its own too."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ostro.tools import text

# For runs that are too short to repay compiling, and for studies whose figures are of the plain kernels.
PLAIN = {"train.precision": "fp32", "runtime.compile": False}
PLAIN_ARGUMENTS = [f"{key}={value}".lower() for key, value in PLAIN.items()]


@dataclass(frozen=True)
class Outcome:
    result: Any  # the JSON on the last line of its standard output
    seconds: float
    peak_mb: float  # resident, of the largest process


def run_python(*arguments: object, python: str = sys.executable, **environment: str) -> Outcome:
    began = time.perf_counter()
    command = [python, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Outcome(json.loads(output.splitlines()[-1]), time.perf_counter() - began, peak)


def run_ostro(*arguments: object, **environment: str) -> Outcome:
    return run_python("-m", "ostro", *arguments, "--json", **environment)


def function_call(job: str, *arguments: Any) -> list[str]:
    """Python's arguments to call `module:function` with JSON arguments, and print its result."""
    program = (
        "import json, pkgutil, sys; print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))"
    )
    return ["-c", program, job, json.dumps(arguments)]


def run_function(job: str, *arguments: Any, python: str = sys.executable, **environment: str) -> Outcome:
    return run_python(*function_call(job, *arguments), python=python, **environment)


def show(*rows: Sequence[Any]) -> None:
    print("\n".join(text.table(rows)), flush=True)
