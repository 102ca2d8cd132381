"""`doctor`: resolves what to test, and starts the ranks for it, or is one of them under torchrun."""

import os
import textwrap
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.loader import Overrides, RecipeLike
from ostro.config.recipe import Recipe
from ostro.errors import InputError, OstroError
from ostro.runs.folder import RunFolder
from ostro.runtime import machine
from ostro.runtime.launch import launch, on_stop_signals
from ostro.runtime.worker import call, run_under_torchrun, under_torchrun
from ostro.setup.opening import opened
from ostro.setup.ranks import check_gpus, check_ranks, processes_for
from ostro.setup.resolving import with_absolute_paths
from ostro.setup.trusting import load_trusted
from ostro.tools.doctor.checks import (
    STEPS,
    Check,
    Diagnosis,
    DoctorPlan,
    builtin_recipe,
    for_test_run,
    outside_promise,
    scratch_beside,
    skipped_rank_count,
    unfinished_rank_count,
    write_corpus,
)
from ostro.tools.text import Lines
from ostro.tools.train import LaunchOptions, train_as_rank

if TYPE_CHECKING:
    from ostro.runtime.world import World


def doctor(
    recipe: RecipeLike | None = None, overrides: Overrides = (), *, nproc: int | None = None, trust_code: bool = False
) -> Diagnosis:
    """Test that this machine, or the ranks that torchrun has started, keep the promise of the same bits.

    Trains a small model, or the first steps of `recipe`: twice, across a resume, and on another number of ranks. Also
    times a matmul and the collectives, and checks their results. The recipe's own run folder is left alone.
    """
    started = int(os.environ["WORLD_SIZE"]) if under_torchrun() else None
    if started and nproc not in (None, started):
        raise InputError(f"torchrun has started {started} processes. Leave --nproc out.")
    joining = (started or 1) > 1  # a lone rank of torchrun's has to start a second one itself
    with ExitStack() as cleanup, on_stop_signals(_interrupt):

        def prepare_on_main(world: "World") -> dict[str, Any]:
            values = None
            if world.is_main:
                values = asdict(_prepare(recipe, overrides, trust_code, world.size, world.local_size, cleanup))
            world.barrier()  # tokenizing may outlast the timeout of other collectives
            return world.broadcast_json(values)

        if joining:
            plan = DoctorPlan(**run_under_torchrun(prepare_on_main))
        else:
            plan = _prepare(recipe, overrides, trust_code, started or nproc, None, cleanup)
        checks = _checks_on(plan.ranks, plan, joining)
        checks += _checks_on_other_ranks(plan, joining)
    return Diagnosis(all(check.status != "failed" for check in checks), checks)


def _interrupt(number: int) -> None:
    """Turn a stop signal into KeyboardInterrupt, so that the scratch folder is removed on SIGTERM too."""
    raise KeyboardInterrupt


def _prepare(
    recipe: RecipeLike | None,
    overrides: Overrides,
    trust_code: bool,
    ranks: int | None,
    local_ranks: int | None,
    cleanup: ExitStack,
) -> DoctorPlan:
    """Resolve every `auto` and fill the token cache, as `train` would. Only torchrun gives `local_ranks`."""
    builtin = builtin_recipe(ranks or machine.gpus(), shared=local_ranks is not None)
    loaded = with_absolute_paths(
        load_trusted(builtin if recipe is None else recipe, overrides, trust_code, may_be_a_run=False)
    )
    if ranks is not None:
        check_ranks(loaded, ranks)
    folder = cleanup.enter_context(scratch_beside(Path(loaded.run_dir or "")))
    if recipe is None and not loaded.data.train:
        loaded = loaded.with_values({"data.train": str(write_corpus(folder))})
    draft = RunFolder(folder / "draft")
    with draft.claimed(), opened(draft, for_test_run(loaded, draft.path)):
        resolved = draft.recipe.model_copy(update={"plugins": draft.plugins})
        first = draft.timeline.origin.step
    ranks = processes_for(resolved, ranks)
    check_gpus(resolved, local_ranks or ranks)
    return DoctorPlan(str(folder), resolved.plain(), first, min(first + STEPS, resolved.train.steps), ranks)


def _checks_on(ranks: int, plan: DoctorPlan, joining: bool) -> list[Check]:
    arguments = {"values": asdict(plan)}
    if joining:
        found = run_under_torchrun(lambda world: call(examine, world, arguments), ranks)
    else:
        found = launch(examine, arguments, ranks)
    return [Check(**check) for check in found]


def _checks_on_other_ranks(plan: DoctorPlan, joining: bool) -> list[Check]:
    if settings := outside_promise(Recipe.model_validate(plan.recipe).parallel):
        return [skipped_rank_count(settings)]
    try:
        return _checks_on(plan.other_ranks, plan, joining)
    except OstroError as error:
        if joining:  # the other ranks have gone
            raise
        return [unfinished_rank_count(plan, error)]


def examine(world: "World", values: dict[str, Any]) -> list[dict[str, Any]]:
    from ostro.tools.doctor.examination import on_all_ranks, on_other_ranks  # imports torch

    plan = DoctorPlan(**values)
    work = on_all_ranks if world.size == plan.ranks else on_other_ranks

    def train(world: "World", recipe: RecipeLike, overrides: Overrides, stop_at: int) -> dict[str, Any]:
        options = LaunchOptions(stop_at=stop_at, trust_code=True)  # screened already
        return train_as_rank(world, recipe, overrides, options)

    return [asdict(check) for check in work(world, plan, train)]


def describe(result: Diagnosis) -> Lines:
    width = max(len(check.name) for check in result.checks)
    for check in result.checks:
        status = check.status.replace("failed", "FAILED")
        lead = f"  {status:7}  {check.name:{width}}  "
        for text in filter(None, (*check.measured.splitlines(), check.advice)):
            lines = textwrap.wrap(text, 120 - len(lead), break_long_words=False, break_on_hyphens=False)
            for line in lines:
                yield lead + line
                lead = " " * len(lead)
    verdict = "Passed." if result.passed else "FAILED."
    for status, label in (("failed", "To mend"), ("warning", "To look at"), ("skipped", "Not tested")):
        if names := [check.name for check in result.checks if check.status == status]:
            verdict += f" {label}: {', '.join(names)}."
    yield verdict
