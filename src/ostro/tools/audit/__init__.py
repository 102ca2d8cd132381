"""`audit`: recomputes a run, and compares it with its record."""

import os
import random
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ostro.config.recipe import TRAINING_KINDS, ResolvedRecipe
from ostro.errors import InputError
from ostro.parallel.estimate import memory_per_rank
from ostro.progress import if_slow
from ostro.runs.checkpoint import Checkpoint, Damaged
from ostro.runs.events import launch_of
from ostro.runs.folder import RunFolder
from ostro.runtime import machine
from ostro.runtime.launch import launch_or_join
from ostro.runtime.worker import rank_counts
from ostro.setup.checks import for_this_machine
from ostro.setup.models import PathLike
from ostro.setup.ranks import check_gpus, check_ranks, fitted, min_ranks, processes_for
from ostro.setup.trusting import trusted_recipe
from ostro.tools.text import Lines


class Span(NamedTuple):
    checkpoint: int
    last: int  # the step of the next checkpoint that can be resumed from, or the last on record


class SpanResult(NamedTuple):
    steps_checked: int
    differing_step: int | None
    problem: str | None


@dataclass(frozen=True)
class Audit:
    passed: bool
    steps_checked: int
    first_differing_step: int | None
    problem: str | None  # with that step
    steps: int  # that the run has taken
    stretches: list[tuple[int, int]]  # the first and the last step of each that was recomputed
    notes: list[str]


def audit(run: PathLike, sample: int | None = None, *, nproc: int | None = None, trust_code: bool = False) -> Audit:
    """Recompute a run from its checkpoints, and compare every step and checkpoint. The run is not changed.

    `sample` takes only so many of the spans between checkpoints, at random.
    """
    if sample is not None and sample < 1:
        raise InputError(f"A sample has at least one stretch, not {sample}.")
    folder = RunFolder.existing(os.fspath(run))
    recipe = for_this_machine(trusted_recipe(folder, trust_code, TRAINING_KINDS))
    chosen = spans = _spans_of(folder)
    if sample is not None:  # drawn afresh each time, so that whoever made the run cannot know which
        chosen = sorted(random.SystemRandom().sample(spans, min(sample, len(spans))))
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
        audited, findings = launch_or_join("ostro.tools.audit.auditor:audit_stretches", order, processes)
    return _summarize(folder, spans, [Span(*each) for each in audited], [SpanResult(*each) for each in findings])


def _spans_of(run: RunFolder) -> list[Span]:
    checkpoints = run.checkpoints.all()
    end = max([run.last_step(), *(each.step for each in checkpoints)])
    starts = [each.step for each in checkpoints if each.step < end and _can_resume(each)]
    if not starts:
        raise InputError(f"{run.path} has no steps after a checkpoint, so there is nothing to audit.")
    return [Span(*pair) for pair in zip(starts, [*starts[1:], end])]


def _summarize(run: RunFolder, spans: list[Span], chosen: list[Span], findings: list[SpanResult]) -> Audit:
    origin = run.timeline.origin.step
    notes = []
    failures = [(each.differing_step, each.problem) for each in findings if each.differing_step is not None]
    recorded = [line["step"] for line in run.metrics]
    if missing := set(range(origin + 1, spans[-1].last + 1)).difference(recorded):
        failures.append((min(missing), f"metrics.jsonl has no line for it, and lacks {len(missing):,} in all"))
    if repeated := [later for earlier, later in pairwise(recorded) if later <= earlier]:
        failures.append((repeated[0], "metrics.jsonl has it twice, or out of order"))
    if spans[0].checkpoint > origin:
        failures.append((origin + 1, f"there is no checkpoint before step {spans[0].checkpoint} to recompute from"))
    if run.recipe.model.start_from and not run.recipe.fork:
        notes.append(f"The first checkpoint was not compared with {run.recipe.model.start_from}.")
    if run.recipe.fork and run.metadata.new_tokens is not None:
        notes.append("The first checkpoint has rows for new tokens, and was not compared with the parent's.")
    step, problem = min(failures, key=lambda failure: failure[0]) if failures else (None, None)
    checked = sum(each.steps_checked for each in findings)
    recomputed = [(each.checkpoint + 1, each.last) for each in chosen]
    return Audit(not failures, checked, step, problem, spans[-1].last - origin, recomputed, notes)


def _can_resume(checkpoint: Checkpoint) -> bool:
    try:
        return not checkpoint.weights_only
    except Damaged:  # which its span will say
        return True


def _needs_its_layout(recipe: ResolvedRecipe) -> bool:
    """Return whether the run has other bits on one rank, or cannot run there."""
    settings = recipe.parallel
    has_native_sums = settings.reduce == "native" or (settings.replicas > 1 and settings.reduce != "exact")
    return has_native_sums or settings.ranks_per_model > 1 or settings.offload


def _fits_one_rank(recipe: ResolvedRecipe, processes: int) -> bool:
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
