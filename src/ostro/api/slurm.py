"""`launch_slurm`: an sbatch script that puts itself back in the queue until the run is finished."""

import json
import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ostro.config.loader import Overrides
from ostro.errors import InputError, RunError
from ostro.files import local_path, write_text
from ostro.plugins import loading
from ostro.setup.models import PathLike
from ostro.setup.opening import check_paths
from ostro.setup.plugin_checks import check_names
from ostro.setup.ranks import check_ranks
from ostro.setup.resolving import check_model
from ostro.setup.trusting import load_trusted

log = logging.getLogger("ostro")
_SCRIPT = """#!/bin/bash
{directives}
set -euo pipefail
cd {folder}

# Ostro saves and exits before the job's time is up. A failure ends the job, and is not requeued.
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
result=$(srun --kill-on-bad-exit=1 {python} -m torch.distributed.run \\
    --nnodes {nodes} --nproc-per-node {nproc} --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \\
    --rdzv-endpoint "$leader:$((20000 + SLURM_JOB_ID % 10000))" \\
    -m ostro train --json{flags} -- {arguments})
printf '%s\\n' "$result"
if [[ $result == *'"finished": false'* && $result == *'"reason": "time limit"'* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
"""


@dataclass(frozen=True)
class SlurmJob:
    script: str
    job_id: str | None


def launch_slurm(
    recipe: PathLike,
    overrides: Overrides = (),
    *,
    nodes: int = 1,
    nproc: int = 8,
    time: str = "24:00:00",
    sbatch: Sequence[str] = (),
    out: PathLike | None = None,
    submit: bool = False,
    trust_code: bool = False,
) -> SlurmJob:
    """Write the script, and submit it if asked.

    `nproc` is per node, with a GPU each unless the recipe's device is the CPU. `sbatch` holds further
    options, such as `--partition=gpu`.
    """
    if not isinstance(recipe, str | os.PathLike):
        raise InputError("A Slurm job reads its recipe itself. Give the path of a YAML file, or a shipped name.")
    loaded = load_trusted(recipe, overrides, trust_code, may_be_a_run=False)
    if min(nodes, nproc) < 1:
        raise InputError(f"A job needs at least one node and one process on each, not {nodes} and {nproc}.")
    check_ranks(loaded, nodes * nproc)
    with loading.loaded(loaded.plugins):
        check_names(loaded)
        check_model(loaded)
    try:
        check_paths(loaded)
    except InputError as error:
        log.warning("%s The job will fail, unless its nodes see other files.", error)
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in overrides.items()]
    run_dir, minutes = Path(loaded.run_dir or "").expanduser(), _minutes(time)
    key = "runtime.time_limit_minutes"
    limit = min(minutes - min(10, minutes / 5), loaded.runtime.time_limit_minutes or minutes)
    arguments = [os.fspath(recipe), *(each for each in overrides if not each.startswith(f"{key}=")), f"{key}={limit:g}"]
    name = re.sub(r"[^\w.-]", "_", run_dir.name)
    options = [f"--job-name={name}", f"--nodes={nodes}", "--ntasks-per-node=1", "--exclusive", f"--time={time}"]
    options += ["--requeue", "--open-mode=append", *[f"--gpus-per-node={nproc}"] * (loaded.runtime.device != "cpu")]
    if strange := [option for option in sbatch if not re.fullmatch(r"--?\w[\w-]*(=[^\n\r\"]*)?", option)]:
        raise InputError(f"An sbatch option looks like --partition=gpu, on one line, and not like {strange[0]!r}.")
    options += [re.sub(r"=(.*[\s#'].*)", r'="\1"', option, count=1) for option in sbatch]
    script = _SCRIPT.format(
        directives="\n".join(f"#SBATCH {option}" for option in options),
        folder=shlex.quote(str(Path.cwd())),
        python=shlex.quote(sys.executable),
        flags=" --trust-code" if trust_code else "",
        nodes=nodes,
        nproc=nproc,
        arguments=shlex.join(arguments),
    )
    path = local_path(out or run_dir / "train.sbatch", "The script").absolute()
    try:
        write_text(path, script)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return SlurmJob(str(path), _submit(path) if submit else None)


def _minutes(time: str) -> float:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)) or not time.strip("0:-"):
        raise InputError(f"The time is written as in Slurm, such as 24:00:00 or 2-00:00:00, not {time!r}.")
    parts = [int(part) for part in match[2].split(":")]
    units = (60, 1, 1 / 60) if match[1] or len(parts) == 3 else (1, 1 / 60)
    return int(match[1] or 0) * 1440 + sum(part * unit for part, unit in zip(parts, units))


def _submit(path: Path) -> str:
    try:
        done = subprocess.run(["sbatch", "--parsable", str(path)], capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise InputError(f"There is no sbatch on this machine. Submit {path} from a login node.") from None
    if done.returncode:
        raise RunError(f"sbatch refused {path}: {done.stderr.strip()}")
    return done.stdout.strip().partition(";")[0]
