"""What an audit is to recompute, and what it found. Imports no torch."""

import random
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ostro.errors import InputError
from ostro.runs.checkpoint import Checkpoint, Damaged
from ostro.runs.folder import RunFolder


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


def spans_of(run: RunFolder) -> list[Span]:
    checkpoints = run.checkpoints.all()
    end = max([run.last_step(), *(each.step for each in checkpoints)])
    starts = [each.step for each in checkpoints if each.step < end and _can_resume(each)]
    if not starts:
        raise InputError(f"{run.path} has no steps after a checkpoint, so there is nothing to audit.")
    return [Span(*pair) for pair in zip(starts, [*starts[1:], end])]


def sample_of(spans: list[Span], count: int | None) -> list[Span]:
    """Draw `count` spans at random, afresh each time, so that whoever made the run cannot know which."""
    return spans if count is None else sorted(random.SystemRandom().sample(spans, min(count, len(spans))))


def summarize(run: RunFolder, spans: list[Span], chosen: list[Span], findings: list[SpanResult]) -> Audit:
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
