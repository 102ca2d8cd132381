"""`train`: opens the run folder, then starts the ranks, or is one of them under torchrun."""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.loader import Overrides, RecipeLike, load_recipe
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.runs.folder import RunFolder
from ostro.runtime.launch import interruptible, launch
from ostro.runtime.worker import call, run_under_torchrun, under_torchrun
from ostro.setup.opening import opened
from ostro.setup.resolving import check_gpus, check_ranks, micro_batches, processes_for, with_absolute_paths
from ostro.train.result import TrainResult

if TYPE_CHECKING:
    from ostro.runtime.world import World

log = logging.getLogger("ostro")
EACH_RANK = "ostro.train.rank:run_rank"
SHARING_TIMEOUT = 10  # seconds for a network file system to show a new file


def train(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    nproc: int | None = None,
    stop_at: int | None = None,
    profile: bool = False,
) -> TrainResult:
    """Train a recipe, or resume it if its run folder exists.

    `nproc` defaults to filling the cores or the GPUs, and never changes the bits. `stop_at` saves and
    returns at that step without changing the schedule. `profile` writes a trace of a few steps in the
    run folder. Ctrl-C saves, and then raises `Interrupted`.
    """
    return interruptible(lambda: train_since(time.time(), recipe, overrides, nproc, stop_at, profile))


def train_since(
    began: float,
    recipe: RecipeLike,
    overrides: Overrides,
    nproc: int | None,
    stop_at: int | None = None,
    profile: bool = False,
) -> TrainResult:
    """`train`, with the time limit counted from `began`."""
    if stop_at is not None and stop_at < 0:
        raise InputError(f"Cannot stop at step {stop_at}: steps count from 0.")
    if under_torchrun():
        options = recipe, overrides, nproc, stop_at, profile, began
        return TrainResult(**run_under_torchrun(lambda world: train_as_rank(world, *options)))
    loaded = with_absolute_paths(load_recipe(recipe, overrides))
    if nproc is not None:
        check_ranks(loaded, nproc)
    run = RunFolder(loaded.run_dir or "")
    with run.claimed(), opened(run, loaded), _failure_on_record(run):
        processes = processes_for(run.recipe, nproc)
        _judge_ranks(run.recipe, processes, processes)
        arguments = {"folder": str(run.path), "stop_at": stop_at, "began": began, "profile": profile}
        return TrainResult(**launch(EACH_RANK, arguments, processes))


def train_as_rank(
    world: "World",
    recipe: RecipeLike,
    overrides: Overrides = (),
    nproc: int | None = None,
    stop_at: int | None = None,
    profile: bool = False,
    began: float | None = None,
) -> dict[str, Any]:
    """`train` for processes that someone else has started. The leader prepares while the others wait."""
    began = began or time.time()
    with ExitStack() as stack:
        if world.is_main:
            if nproc not in (None, world.size):
                raise InputError(f"torchrun has started {world.size} processes. Leave --nproc out.")
            loaded = with_absolute_paths(load_recipe(recipe, overrides))
            check_ranks(loaded, world.size)
            run = RunFolder(loaded.run_dir or "")
            stack.enter_context(run.claimed())
        folder = world.broadcast_json(str(run.path) if world.is_main else None)
        _check_shared(Path(folder), world)
        if world.is_main:
            stack.enter_context(opened(run, loaded))
            stack.enter_context(_failure_on_record(run))
            _judge_ranks(run.recipe, world.size, world.local_size)
        world.barrier()
        return call(EACH_RANK, world, {"folder": folder, "stop_at": stop_at, "began": began, "profile": profile})


@contextmanager
def _failure_on_record(run: RunFolder) -> Iterator[None]:
    """For what the ranks cannot record themselves: a bug, a rank that was killed, or memory that ran out."""
    try:
        yield
    except Exception as error:
        from ostro.report.run_page import write_own_report

        with suppress(OSError):
            if not isinstance(error, InputError) and run.status() == "start":
                run.events.cut_after(None)
                step = (run.metrics.last() or {"step": run.timeline.origin.step})["step"]
                run.record_event("failure", step, error=str(error))
                write_own_report(run)
        raise


def _check_shared(folder: Path, world: "World") -> None:
    token = folder / world.broadcast_json(f".shared-{uuid.uuid4().hex}")
    if world.is_main:
        token.touch()
    world.barrier()
    deadline = time.monotonic() + SHARING_TIMEOUT
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(world.gather(token.exists())) if not sees]
    if world.is_main:
        token.unlink()
    if blind:
        raise InputError(
            f"Rank(s) {', '.join(map(str, blind[:8]))} cannot see what rank 0 writes in {folder}. "
            "Set run_dir to a folder that all the machines share."
        )


def _judge_ranks(recipe: Recipe, ranks: int, local_ranks: int) -> None:
    check_gpus(recipe, local_ranks)
    per_model = recipe.parallel.ranks_per_model
    if ranks > per_model * (count := micro_batches(recipe)):
        log.warning(
            "There are %d ranks but only %d micro-batch(es) in a step, so %d will idle. Use fewer processes, "
            "or a smaller train.micro_batch_size in a new run.",
            *(ranks, count, ranks - per_model * count),
        )
