"""`audit`: recomputes a run, and compares it with its record."""

import os
from typing import TYPE_CHECKING, Any

from ostro.config.recipe import TRAINING_KINDS, ResolvedRecipe
from ostro.errors import InputError
from ostro.progress import if_slow
from ostro.runs.events import launch_of
from ostro.runs.folder import RunFolder
from ostro.runtime import machine
from ostro.runtime.launch import launch_or_join
from ostro.runtime.worker import rank_counts
from ostro.setup.checks import for_this_machine
from ostro.setup.models import PathLike
from ostro.setup.ranks import check_gpus, check_ranks, fitted, min_ranks, processes_for
from ostro.setup.trusting import trusted_recipe
from ostro.tools.audit.stretches import Audit, Span, SpanResult, sample_of, spans_of, summarize
from ostro.tools.text import Lines

if TYPE_CHECKING:
    from ostro.runtime.world import World


def audit(run: PathLike, sample: int | None = None, *, nproc: int | None = None, trust_code: bool = False) -> Audit:
    """Recompute a run from its checkpoints, and compare every step and checkpoint. The run is not changed.

    `sample` takes only so many of the spans between checkpoints, at random.
    """
    if sample is not None and sample < 1:
        raise InputError(f"A sample has at least one stretch, not {sample}.")
    folder = RunFolder.existing(os.fspath(run))
    recipe = for_this_machine(trusted_recipe(folder, trust_code, TRAINING_KINDS))
    spans = spans_of(folder)
    chosen = sample_of(spans, sample)
    usual = processes_for(recipe, None)
    if _needs_its_layout(recipe):
        usual = launch_of(folder, chosen[-1].last).get("processes", usual)
    alone = not _needs_its_layout(recipe) and min_ranks(recipe) == 1
    side_by_side = len(chosen) > 1 and alone and _fits_one_rank(recipe, nproc or usual)
    if side_by_side:
        room = machine.gpus() if recipe.runtime.device == "cuda" else machine.cores() // recipe.runtime.threads
        usual = max(1, min(room, len(chosen)))
    processes, local_processes = rank_counts(usual if nproc is None else nproc)
    check_ranks(fitted(recipe, processes), processes)
    check_gpus(recipe, local_processes)

    order = {"folder": str(folder.path), "spans": chosen, "trusted": recipe.plain(), "side_by_side": side_by_side}
    with if_slow(f"Recomputing {sum(each.last - each.checkpoint for each in chosen):,} steps."):
        audited, findings = launch_or_join(_audit_rank, order, processes)
    return summarize(folder, spans, [Span(*each) for each in audited], [SpanResult(*each) for each in findings])


def _audit_rank(world: "World", **order: Any) -> Any:
    from ostro.tools.audit.auditor import audit_stretches  # imports torch

    return audit_stretches(world, **order)


def _needs_its_layout(recipe: ResolvedRecipe) -> bool:
    """Return whether the run has other bits on one rank, or cannot run there."""
    settings = recipe.parallel
    has_native_sums = settings.reduce == "native" or (settings.replicas > 1 and settings.reduce != "exact")
    return has_native_sums or settings.ranks_per_model > 1 or settings.offload


def _fits_one_rank(recipe: ResolvedRecipe, processes: int) -> bool:
    from ostro.parallel.estimate import memory_per_rank

    sharing = 1 if recipe.runtime.device == "cuda" else processes
    return memory_per_rank(recipe, 1, "none").total * sharing < 0.8 * machine.memory(recipe.runtime.device)


def describe(result: Audit) -> Lines:
    scope = f"{result.steps_checked:,} of {result.steps:,} steps, in {len(result.stretches):,} stretch(es)"
    if result.passed:
        yield f"Passed: {scope}, give the bits that are on record and in the checkpoints."
    else:
        yield f"FAILED at step {result.first_differing_step}: {result.problem}."
        yield f"{scope}, hold."
    yield from result.notes
