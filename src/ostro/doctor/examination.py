"""What the ranks do, in order. Every rank returns the same checks."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from ostro.config.recipe import Recipe, settled
from ostro.doctor.checks import Check, count_ranks
from ostro.doctor.collectives import COLLECTIVES, check_collective
from ostro.doctor.devices import describe_ranks, measure_ranks
from ostro.doctor.kernels import check_kernels
from ostro.doctor.ranks import check_agreement, check_arithmetic, check_setup, check_speed
from ostro.doctor.reproducibility import RANK_COUNT, REFERENCE, REPEAT, RESUME, check_run
from ostro.doctor.trial import Trial
from ostro.errors import RunError
from ostro.ops.kernels import compute_dtype
from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World
from ostro.train.guard import Diverged

log = logging.getLogger("ostro")
Train = Callable[..., dict[str, Any]]  # (world, recipe, overrides, stop_at=) -> how the launch ended


def on_all_ranks(world: World, trial: Trial, train: Train) -> Iterator[Check]:
    log.info("Testing the devices and the collectives of %s.", count_ranks(world.size))
    recipe = Recipe.model_validate(trial.recipe)
    for check in check_hardware(world, recipe):
        if check.status == "failed":  # told at once, since training on such hardware may crash
            log.warning("The %s check failed. %s", check.name, check.measured)
        yield check
    with repeatable(world.device(recipe.runtime.device), settled(recipe.runtime.threads)):
        kernels = check_kernels(world, recipe)
    yield kernels

    log.info("Training steps %d to %d.", trial.first_step + 1, trial.last_step)
    if trial.recipe["runtime"]["compile"]:
        log.info("The first step compiles, which can take a minute or two.")
    _run(world, trial, train, REFERENCE, [trial.last_step])
    with _silenced(logging.WARNING, "Training them again."):
        _run(world, trial, train, REPEAT, [trial.last_step])
    yield _judged(world, trial, REPEAT)

    if trial.resume_step == trial.first_step:
        yield Check(RESUME, "skipped", "The recipe has only one step.", "Raise train.steps.")
        return
    with _silenced(logging.WARNING, f"Training them with a save and a resume at step {trial.resume_step}."):
        _run(world, trial, train, RESUME, [trial.resume_step, trial.last_step])
    yield _judged(world, trial, RESUME)


def on_other_ranks(world: World, trial: Trial, train: Train) -> Iterator[Check]:
    with _silenced(logging.WARNING, f"Training them on {count_ranks(world.size)}."):
        _run(world, trial, train, RANK_COUNT, [trial.last_step])
    yield _judged(world, trial, RANK_COUNT)


def check_hardware(world: World, recipe: Recipe) -> list[Check]:
    """With the device, the precision, the threads and the kernels that the recipe trains with."""
    device = world.device(recipe.runtime.device)
    threads = settled(recipe.runtime.threads)
    with repeatable(device, threads):
        ranks = describe_ranks(world, device, threads)
        results = measure_ranks(world, device, compute_dtype(recipe.train.precision))
        return [
            check_setup(ranks),
            check_arithmetic(ranks, results),
            check_agreement(ranks, results),
            check_speed(ranks, [result.flops for result in results], recipe.train.precision),
            *(check_collective(name, world, device, ranks) for name in COLLECTIVES),
        ]


def _run(world: World, trial: Trial, train: Train, name: str, stops: list[int]) -> None:
    """Each launch builds a new model and optimizer, which know of the one before only what is on disk."""
    run = RunFolder(trial.run_dir(name))
    for stop in stops:
        try:
            with _silenced(logging.INFO):
                ending = train(world, trial.recipe, {"run_dir": str(run.path)}, stop_at=stop)
        except Diverged as error:  # its last line points to the scratch folder, which is about to go
            raise RunError(f"The recipe diverges in its first steps. {str(error).splitlines()[0]}") from None
        if ending["signalled"]:
            raise RunError("The doctor was stopped before its checks were complete.")
    world.barrier()
    if world.is_main:
        shutil.rmtree(run.checkpoints.path, ignore_errors=True)  # so that the disk holds one run's at a time
    world.barrier()


def _judged(world: World, trial: Trial, name: str) -> Check:
    return Check(**world.broadcast_json(asdict(check_run(trial, name)) if world.is_main else None))


@contextmanager
def _silenced(level: int, instead: str | None = None) -> Iterator[None]:
    """The runs' progress would count towards steps that never come, and their warnings are the first run's again."""
    if instead:
        log.info("%s", instead)
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)
