"""`launch_slurm`: a job that puts itself back in the queue until its run is finished, or a sweep's array of such."""

import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ostro.config.loader import Overrides
from ostro.config.recipe import Recipe
from ostro.config.yaml_text import MAX_BYTES, dump_yaml
from ostro.errors import InputError, RunError
from ostro.files import digest, local_path, refuse_to_overwrite, write_text
from ostro.plugins import loading
from ostro.plugins.code import with_copies_in
from ostro.runtime.worker import BEGAN
from ostro.setup.checks import check_names
from ostro.setup.models import PathLike
from ostro.setup.opening import check_paths
from ostro.setup.ranks import check_ranks
from ostro.setup.resolving import draft_model
from ostro.setup.trusting import load_trusted
from ostro.tools.plan import plan
from ostro.tools.sweep.grid import Grid, Recipes, expand, pinned_like_its_peers, with_one_tokenizer, without_own_report
from ostro.tools.sweep.sharing import with_one_precision
from ostro.tools.text import Lines, short_path
from ostro.tools.train import MISTAKE_FILE
from ostro.urls import redacted

log = logging.getLogger("ostro")
FOLDER = "slurm"  # in the run folder: what a job reads, which later edits do not reach
SAVE_TIMEOUT = 600  # seconds that torchrun gives its workers after a signal
GPU_THREADS = 4  # that `threads: auto` gives a process with a GPU
_WHOLE_NODES = ["--exclusive", "--mem=0"]
_SCRIPT = r"""#!/bin/bash
{directives}
set -eo pipefail
export {began}=$(date +%s)  # the time limit counts from here, through any restart
cd {folder}

# Your environment's set-up, from --setup.
{setup}

python={python}
restarts={restarts}
{task}
rm -f "${mistake_variable}"

# SIGUSR1 has the ranks save and exit. torchrun, which would die of it, ignores it.
trap 'scancel --signal=USR1 "$job" || true' USR1
main=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={save_timeout}
srun --kill-on-bad-exit=1 bash -c '
    trap "" USR1
    ulimit -Sn "$(ulimit -Hn)"  # the first node has sockets for every rank
    export PET_RDZV_CONF=is_host=$((SLURM_NODEID == 0)),read_timeout=600,join_timeout=1800
    exec "$@"' torchrun "$python" -m torch.distributed.run \
    --nnodes {nodes} --nproc-per-node {nproc} --max-restarts "$restarts" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "{endpoint}:$((20000 + SLURM_JOB_ID % 10000))" \
    -m ostro train --json --trust-code -- {recipe} "$@" &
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
verdict=0
"$python" -m ostro.api.requeueing "$run" "$SLURM_JOB_ID" "$outcome" || verdict=$?
if ((verdict == 0)); then
    scontrol requeue "$job"
elif [[ $outcome == overrun ]]; then
    wait "$training"
elif ((verdict != 3)); then
    status=1  # the run is not finished
fi
exit "$status"
"""
_ONE_RUN = """job=$SLURM_JOB_ID
run={run_dir}
export {mistake_variable}=$run/{subfolder}/mistake-$SLURM_JOB_ID"""
_ARRAY = """# Each task's run folder and recipe.
names=(
    {names}
)
recipes=(
    {recipes}
)
job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID  # one task's SLURM_JOB_ID is also that of the whole array
run={sweep}/${{names[SLURM_ARRAY_TASK_ID]}}
recipe=$run/{subfolder}/${{recipes[SLURM_ARRAY_TASK_ID]}}
export {mistake_variable}={failures}/${{names[SLURM_ARRAY_TASK_ID]}}
if [[ -n $SLURM_CPUS_PER_TASK ]]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # which srun does not inherit
fi"""


@dataclass(frozen=True)
class SlurmJob:
    script: str
    job_id: str | None
    runs: list[str] = field(default_factory=list)  # of an array, in the order of its tasks


def launch_slurm(
    recipe: Recipes,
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
    sweep: bool = False,
    jobs: int | None = None,
    trust_code: bool = False,
) -> SlurmJob:
    """Write an sbatch script that requeues itself until the run is finished, and submit it if asked.

    `nproc` is per node, with a GPU each unless the recipe's device is the CPU. `sbatch` holds further
    options, such as `--partition=gpu`, and `setup` shell commands to run first, such as `module load cuda`.
    `restarts` is how often each job resumes after a failure, before it is requeued; with 0 a failure ends it.
    A job that would not fit in the memory of that kind of `gpu`, or leave some idle, is refused but for `force`.

    With `sweep`, the recipe and the overrides are a sweep's, and the script is an array with a task for each of its
    runs, of which `jobs` go at a time.
    """
    if isinstance(sbatch, str) or isinstance(setup, str) or restarts < 0:
        raise InputError("`sbatch` and `setup` are lists of lines, and `restarts` is at least 0.")
    if min(nodes, nproc) < 1:
        raise InputError(f"A job needs at least one node and one process on each, not {nodes} and {nproc}.")
    if jobs is not None and (jobs < 1 or not sweep):
        raise InputError("--jobs is how many runs of a --sweep go at a time, and at least 1.")
    if any(redacted(line) != line for line in (*setup, *sbatch)):
        raise InputError("--setup or --sbatch has a URL with a secret. Put it in a file, and `source` that in --setup.")
    grid, recipes = _runs(recipe, overrides, sweep, trust_code)
    on_gpu = recipes[0].runtime.device != "cpu"
    minutes = _minutes(time)
    if any((each.runtime.device != "cpu") != on_gpu for each in recipes):
        raise InputError("An array's tasks get the same resources. Launch the runs on GPUs and those on CPUs apart.")
    recipes = recipes if on_gpu else with_one_precision(recipes)
    _check_runs(recipes, nodes, nproc, gpu if on_gpu and not force else None)
    home = (grid.folder.path if grid else Path(recipes[0].run_dir or "")).expanduser().absolute()
    options = [f"--nodes={nodes}", "--ntasks-per-node=1", f"--time={time}", "--requeue", "--open-mode=append"]
    if on_gpu:
        options.append(f"--gpus-per-node={nproc}")
    options += _part_of_a_node(recipes, nproc) if grid and nodes == 1 else _WHOLE_NODES
    if grid:
        options.append(f"--array=0-{len(recipes) - 1}" + (f"%{jobs}" if jobs else ""))
    else:  # one job at a time, even where the file system's locks do not reach other nodes
        options.append("--dependency=singleton")
    directives = _directives(home, "%A_%a" if grid else "%j", options, sbatch)

    path = local_path(out or home / ("sweep.sbatch" if grid else "train.sbatch"), "The script").absolute()
    refuse_to_overwrite(path, "-m ostro train", "Move it away, or name another with --out.")
    try:
        (home / "logs").mkdir(parents=True, exist_ok=True)  # Slurm does not
        frozen = [_freeze(_for_a_job(each, minutes, on_gpu)) for each in recipes]
        if grid:
            grid.record()
        script = _SCRIPT.format(
            directives=directives,
            folder=shlex.quote(str(Path.cwd())),
            setup="\n".join(setup),
            python=shlex.quote(sys.executable),
            restarts=restarts,
            began=BEGAN,
            task=_task(home, grid, frozen),
            mistake_variable=MISTAKE_FILE,
            save_timeout=SAVE_TIMEOUT,
            nodes=nodes,
            nproc=nproc,
            endpoint="$main" if nodes > 1 else "localhost",
            recipe='"$recipe"' if grid else shlex.quote(str(frozen[0])),
            last_second=int(60 * (minutes - min(1, minutes / 20))),
        )
        write_text(path, script)
    except OSError as error:
        raise InputError(f"Cannot write {error.filename or path}: {error.strerror}.") from None
    if not submit and any(name in path.read_text() for path in frozen for name in ("?hidden-", "://hidden-")):
        log.info("The script has no secrets. Add --submit, or give sbatch the whole URLs as overrides after its name.")
    runs = [str(home / point.name) for point in grid.points] if grid else []
    return SlurmJob(str(path), _submit(path) if submit else None, runs)


def _runs(recipe: Recipes, overrides: Overrides, sweep: bool, trust_code: bool) -> tuple[Grid | None, list[Recipe]]:
    """Load the recipes to launch, and screen their plug-ins here so that the jobs need not."""
    if sweep:
        grid = with_one_tokenizer(expand(recipe, overrides, trust_code, may_be_a_run=False))
        return grid, [without_own_report(pinned_like_its_peers(grid, point)) for point in grid.points]
    if not isinstance(recipe, str | os.PathLike | Mapping | Recipe):
        raise InputError("Several recipes make a sweep. Add --sweep.")
    loaded = load_trusted(recipe, overrides, trust_code, may_be_a_run=False)
    with loading.loaded(loaded.plugins):
        check_names(loaded)
        draft_model(loaded)
    return None, [loaded]


def _check_runs(recipes: list[Recipe], nodes: int, nproc: int, gpu: str | None) -> None:
    missing = set()
    for recipe in recipes:
        check_ranks(recipe, nodes * nproc)
        try:
            check_paths(recipe)
        except InputError as error:
            missing.add(str(error))
        if gpu:
            _check_plan(recipe, nodes, nproc, gpu)
    for words in sorted(missing):
        log.warning("%s The job will fail, unless its nodes see other files.", words)


def _part_of_a_node(recipes: list[Recipe], nproc: int) -> list[str]:
    """Request only the cores needed, so that small runs share a node. On a CPU, `threads: auto` fills any node."""
    threads = [each.runtime.threads for each in recipes]
    if "auto" in threads and recipes[0].runtime.device == "cpu":
        return _WHOLE_NODES
    return [f"--cpus-per-task={nproc * max(GPU_THREADS if count == 'auto' else count for count in threads)}"]


def _directives(home: Path, log_name: str, options: list[str], sbatch: Sequence[str]) -> str:
    if re.search(r'["\\\n\r]', str(home)):
        raise InputError(f"Slurm cannot write its output in {str(home)!r}. Leave quotes and backslashes out of it.")
    if strange := [option for option in sbatch if not re.fullmatch(r"--?\w[\w-]*(=[^\n\r\"]*)?", option)]:
        raise InputError(f"An sbatch option looks like --partition=gpu, on one line, and not like {strange[0]!r}.")
    if any(re.match(r"(--time|-t|--nodes|-N)=", option) for option in sbatch):
        raise InputError("The script has to know the time and the nodes. Give them as --time and --nodes.")
    if any(re.match(r"(--array|-a)=", option) for option in sbatch):
        raise InputError("An array's tasks are the runs of a --sweep, and --jobs says how many go at a time.")
    name = re.sub(r"[^\w.-]", "_", home.name) + f"-{digest(str(home))[:6]}"  # which no other run has
    output = f"{str(home).replace('%', '%%')}/logs/slurm-{log_name}.out"
    options = [f"--job-name={name}", *options, f"--output={output}", *sbatch]
    return "\n".join("#SBATCH " + re.sub(r"=(.*[\s#'].*)", r'="\1"', option, count=1) for option in options)


def _task(home: Path, grid: Grid | None, frozen: list[Path]) -> str:
    """Return the lines of the script that tell a job its run."""
    shared = {"mistake_variable": MISTAKE_FILE, "subfolder": FOLDER}
    if not grid:
        return _ONE_RUN.format(run_dir=shlex.quote(str(home)), **shared)
    return _ARRAY.format(
        names="\n    ".join(shlex.quote(point.name) for point in grid.points),
        recipes="\n    ".join(path.name for path in frozen),
        sweep=shlex.quote(str(home)),
        failures=shlex.quote(str(home / grid.folder.failures.name)),
        **shared,
    )


def _for_a_job(recipe: Recipe, minutes: float, on_gpu: bool) -> Recipe:
    limit = min(minutes - min(10, minutes / 5), recipe.runtime.time_limit_minutes or minutes)
    settings = {"runtime.time_limit_minutes": limit, "runtime.device": "cuda" if on_gpu else "cpu"}
    return recipe.with_values(settings | {"run_dir": str(Path(recipe.run_dir or "").expanduser().absolute())})


def _freeze(recipe: Recipe) -> Path:
    """Copy the recipe and its plug-ins under a content hash, so that a job in the queue keeps its own."""
    folder = Path(recipe.run_dir or "") / FOLDER
    values = with_copies_in(folder, recipe).model_dump(mode="json", by_alias=True, exclude_unset=True)
    path = folder / f"recipe-{digest(values)[:12]}.yaml"
    if len((text := dump_yaml(values)).encode()) > MAX_BYTES:
        raise InputError(f"A job's recipe may have {MAX_BYTES // 1024} KiB. List fewer sources, with patterns.")
    write_text(path, text)
    return path


def _check_plan(recipe: Recipe, nodes: int, nproc: int, gpu: str) -> None:
    planned = plan(recipe, nproc=nodes * nproc, gpu=gpu, gpus_per_node=nproc, trust_code=True)  # screened already
    if (needed := planned.memory_per_rank["total"]) > planned.gpu_memory:
        advice = f"Add {' '.join(planned.recommended)}" if planned.recommended else "Use more nodes"
        raise InputError(
            f"This job needs about {needed >> 30:,} GiB on each GPU, and a {gpu} has {planned.gpu_memory >> 30}. "
            f"{advice}, name your GPUs with --gpu, or go ahead with --force."
        )
    if planned.idle_ranks:
        micro_batches = (planned.ranks - planned.idle_ranks) // recipe.parallel.ranks_per_model
        sequences, takers = micro_batches * planned.micro_batch_size, planned.ranks // recipe.parallel.ranks_per_model
        sizes = [size for size in range(1, sequences // takers + 1) if sequences % size == 0]
        fix = f"train.micro_batch_size={sizes[-1]}" if sizes else f"train.batch_size={takers} train.micro_batch_size=1"
        raise InputError(
            f"{planned.idle_ranks:,} of the {planned.ranks:,} GPUs would idle, since a step has {micro_batches} "
            f"micro-batch(es). Add {fix} before the run begins, use fewer GPUs, or go ahead with --force."
        )


def _minutes(time: str) -> float:
    """Parse a Slurm time limit into minutes: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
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


def describe(job: SlurmJob) -> Lines:
    if job.job_id:
        yield f"Submitted {job.script} as job {job.job_id}."
    else:
        yield f"Wrote {job.script}. To submit it: sbatch {shlex.quote(short_path(job.script))}"
    if job.runs:
        folder = shlex.quote(short_path(str(Path(job.runs[0]).parent)))
        yield f"It is an array of {len(job.runs):,} runs. To see how they stand: ostro sweep {folder}"
