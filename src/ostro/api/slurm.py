"""`launch_slurm`: an sbatch script that puts itself back in the queue until the run is finished."""

import logging
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ostro.api.planning import plan
from ostro.api.restarting import MISTAKE_FILE
from ostro.config.loader import Overrides, RecipeLike
from ostro.config.recipe import Recipe
from ostro.config.yaml_text import dump_yaml
from ostro.errors import InputError, RunError
from ostro.files import digest, local_path, write_text
from ostro.plugins import loading
from ostro.plugins.code import read_code
from ostro.setup.models import PathLike
from ostro.setup.opening import check_paths
from ostro.setup.plugin_checks import check_names
from ostro.setup.ranks import check_ranks
from ostro.setup.resolving import check_model
from ostro.setup.trusting import load_trusted

log = logging.getLogger("ostro")
FOLDER = "slurm"  # in the run folder: what a job reads, which later edits do not reach
SAVE_SECONDS = 600  # that torchrun gives its workers after a signal
_SCRIPT = r"""#!/bin/bash
{directives}
set -eo pipefail
cd {folder}

# Your environment's set-up, from --setup.
{setup}

python={python}
run={run_dir}
restarts={restarts}
export {mistake_variable}=$run/{subfolder}/mistake-$SLURM_JOB_ID
rm -f "${mistake_variable}"

# SIGUSR1 has the ranks save and exit. torchrun, which would die of it, ignores it.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1
main=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={save_seconds}
srun --kill-on-bad-exit=1 bash -c 'trap "" USR1; exec "$@"' torchrun "$python" -m torch.distributed.run \
    --nnodes {nodes} --nproc-per-node {nproc} --max-restarts "$restarts" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "{endpoint}:$((20000 + SLURM_JOB_ID % 10000))" \
    -m ostro train --json --trust-code -- {recipe} &
training=$!

# Ostro saves and exits by itself before the time is up, unless an evaluation or an upload holds it up.
while kill -0 "$training" 2>/dev/null && ((SECONDS < {last_second})); do
    sleep 1 || true
done
status=0
if kill -0 "$training" 2>/dev/null; then
    outcome=overrun
elif wait "$training"; then
    outcome=stopped
elif [[ -e ${mistake_variable} ]]; then
    exit 2
else
    outcome=failed
    status=1
    ((restarts > 0)) || exit 1
fi
if "$python" -m ostro.api.requeueing "$run" "$SLURM_JOB_ID" "$outcome"; then
    scontrol requeue "$SLURM_JOB_ID"
elif [[ $outcome == overrun ]]; then
    wait "$training"
fi
exit "$status"
"""


@dataclass(frozen=True)
class SlurmJob:
    script: str
    job_id: str | None


def launch_slurm(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    nodes: int = 1,
    nproc: int = 8,
    time: str = "24:00:00",
    sbatch: Sequence[str] = (),
    setup: Sequence[str] = (),
    restarts: int = 3,
    out: PathLike | None = None,
    submit: bool = False,
    gpu: str = "h100",
    force: bool = False,
    trust_code: bool = False,
) -> SlurmJob:
    """Write the script, and submit it if asked.

    `nproc` is per node, with a GPU each unless the recipe's device is the CPU. `sbatch` holds further
    options, such as `--partition=gpu`, and `setup` shell commands to run first, such as `module load cuda`.
    `restarts` is how often each job resumes after a failure, before it is requeued; with 0 a failure ends it.
    A job that would not fit in the memory of that kind of `gpu` is refused, but for `force`.
    """
    if isinstance(sbatch, str) or isinstance(setup, str) or restarts < 0:
        raise InputError("`sbatch` and `setup` are lists of lines, and `restarts` is at least 0.")
    loaded = load_trusted(recipe, overrides, trust_code, may_be_a_run=False)  # so the job need not screen it again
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
    run_dir, minutes = Path(loaded.run_dir or "").expanduser().absolute(), _minutes(time)
    on_gpu = loaded.runtime.device != "cpu"
    if on_gpu and not force:
        _check_memory(loaded, nodes, nproc, gpu)
    name = re.sub(r"[^\w.-]", "_", run_dir.name)
    if re.search(r'["\\\n\r]', str(run_dir)):
        raise InputError(f"Slurm cannot write its output in {str(run_dir)!r}. Leave quotes and backslashes out of it.")
    options = [f"--job-name={name}", f"--nodes={nodes}", "--ntasks-per-node=1", "--exclusive", "--mem=0"]
    options += [f"--gpus-per-node={nproc}"] if on_gpu else []
    options += [f"--time={time}", "--requeue", "--open-mode=append"]
    options += [f"--output={str(run_dir).replace('%', '%%')}/logs/slurm-%j.out"]
    if strange := [option for option in sbatch if not re.fullmatch(r"--?\w[\w-]*(=[^\n\r\"]*)?", option)]:
        raise InputError(f"An sbatch option looks like --partition=gpu, on one line, and not like {strange[0]!r}.")
    if any(re.match(r"(--time|-t|--nodes|-N)=", option) for option in sbatch):
        raise InputError("The script has to know the time and the nodes. Give them as --time and --nodes.")
    options = [re.sub(r"=(.*[\s#'].*)", r'="\1"', option, count=1) for option in [*options, *sbatch]]

    limit = min(minutes - min(10, minutes / 5), loaded.runtime.time_limit_minutes or minutes)
    settings = {"runtime.time_limit_minutes": limit, "runtime.device": "cuda" if on_gpu else "cpu"}
    path = local_path(out or run_dir / "train.sbatch", "The script").absolute()
    try:
        (run_dir / "logs").mkdir(parents=True, exist_ok=True)  # Slurm does not
        frozen = _freeze(loaded.with_values(settings | {"run_dir": str(run_dir)}), run_dir / FOLDER)
        script = _SCRIPT.format(
            directives="\n".join(f"#SBATCH {option}" for option in options),
            folder=shlex.quote(str(Path.cwd())),
            setup="\n".join(setup),
            python=shlex.quote(sys.executable),
            run_dir=shlex.quote(str(run_dir)),
            restarts=restarts,
            mistake_variable=MISTAKE_FILE,
            subfolder=FOLDER,
            save_seconds=SAVE_SECONDS,
            nodes=nodes,
            nproc=nproc,
            endpoint="$main" if nodes > 1 else "localhost",
            recipe=shlex.quote(str(frozen)),
            last_second=int(60 * (minutes - min(1, minutes / 20))),
        )
        write_text(path, script)
    except OSError as error:
        raise InputError(f"Cannot write {error.filename or path}: {error.strerror}.") from None
    return SlurmJob(str(path), _submit(path) if submit else None)


def _freeze(recipe: Recipe, folder: Path) -> Path:
    """A copy of the recipe and its plug-ins, named by its content, so that a job in the queue keeps its own."""
    plugins = []
    for plugin in recipe.plugins:
        copies = folder / f"plugins-{str(plugin.sha256)[:12]}"
        read_code(plugin).copy_to(copies)
        plugins.append(plugin.plain() | {"copies": str(copies)})
    values = recipe.with_values({"plugins": plugins}).model_dump(mode="json", by_alias=True, exclude_unset=True)
    path = folder / f"recipe-{digest(values)[:12]}.yaml"
    write_text(path, dump_yaml(values))
    return path


def _check_memory(recipe: Recipe, nodes: int, nproc: int, gpu: str) -> None:
    planned = plan(recipe, nproc=nodes * nproc, gpu=gpu, gpus_per_node=nproc, trust_code=True)  # screened already
    if (needed := planned.memory_per_rank["total"]) > planned.gpu_memory:
        advice = f"Add {' '.join(planned.recommended)}" if planned.recommended else "Use more nodes"
        raise InputError(
            f"This job needs about {needed >> 30:,} GiB on each GPU, and a {gpu} has {planned.gpu_memory >> 30}. "
            f"{advice}, name your GPUs with --gpu, or go ahead with --force."
        )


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
