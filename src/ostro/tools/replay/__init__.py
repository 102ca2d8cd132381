"""`replay`: reruns one step, and explains it."""

import os
from dataclasses import dataclass
from typing import Any

from ostro.config.recipe import TRAINING_KINDS
from ostro.progress import if_slow
from ostro.runs.folder import RunFolder
from ostro.runtime.launch import launch_or_join
from ostro.runtime.worker import rank_counts
from ostro.setup.checks import for_this_machine
from ostro.setup.models import PathLike
from ostro.setup.ranks import check_gpus, check_ranks, fitted, processes_for
from ostro.setup.trusting import trusted_recipe
from ostro.tools.replay.verdict import Verdict
from ostro.tools.text import Lines, place_in, table


@dataclass(frozen=True)
class Replay:
    step: int
    attempt: int
    checkpoint: int
    reproduced: bool
    first_mismatch: int | None
    loss: float
    grad_norm: float
    skipped: str | None
    first_non_finite: str | None  # a module, or a parameter if only its gradient is
    direction: str | None  # forward or backward
    unusual_layers: list[dict[str, Any]]  # name, kind, value, usual
    unusual_parameters: list[dict[str, Any]]
    documents: list[dict[str, Any]]  # file, record, loss, targets, text
    notes: list[str]
    probes: dict[str, Any]
    verdict: Verdict
    collapsed_routers: list[dict[str, Any]]  # name, experts, share, dead


def replay(
    run: PathLike,
    step: int,
    *,
    attempt: int | None = None,
    nproc: int | None = None,
    trust_code: bool = False,
    quick: bool = False,
) -> Replay:
    """Rerun and explain one step, which may have been skipped, rolled back or fatal. The run is not changed.

    `quick` starts from the nearest checkpoint, and leaves out the reruns that the verdict rests on.
    """
    folder = RunFolder.existing(os.fspath(run))
    recipe = trusted_recipe(folder, trust_code, TRAINING_KINDS)
    here = for_this_machine(folder.recipe)
    order = {"folder": str(folder.path), "step": step, "attempt": attempt, "trusted": recipe.plain(), "quick": quick}
    processes, local_processes = rank_counts(processes_for(here, nproc))
    check_ranks(fitted(folder.recipe, processes), processes)
    check_gpus(here, local_processes)
    with if_slow(f"Replaying step {step} from a checkpoint before it."):
        result = launch_or_join("ostro.tools.replay.replayer:replay_step", order, processes)
    return Replay(**result | {"verdict": Verdict(**result["verdict"])})


def _verdict(verdict: Verdict) -> Lines:
    if verdict.cause == "none":
        yield f"\nVerdict: no trouble. {verdict.summary}"
        return
    cause: str = verdict.cause
    if cause != "unknown":
        cause += " (confident)" if verdict.confident else " (likely)"
    yield f"\nVerdict: {cause}. The trouble began at step {verdict.began_at}."
    yield verdict.summary
    yield from (f"  - {line}" for line in verdict.evidence)
    if verdict.experiments:
        yield ""
        yield from table(
            [["experiment", "loss", "gradient norm"], *(list(each.values()) for each in verdict.experiments)]
        )


def describe(result: Replay) -> Lines:
    verdict = "the same bits as recorded" if result.reproduced else "NOT the bits that were recorded"
    yield f"Step {result.step}, attempt {result.attempt}, rerun from step {result.checkpoint}: {verdict}."
    skipped = f"; skipped: {result.skipped}" if result.skipped else ""
    yield f"Loss {result.loss:.4f}, gradient norm {result.grad_norm:.4g}{skipped}."
    yield from result.notes
    if result.first_non_finite:
        yield f"First non-finite: {result.first_non_finite}, in the {result.direction} pass."
    yield from _verdict(result.verdict)
    for title, entries in (("Layers", result.unusual_layers), ("Parameters", result.unusual_parameters)):
        if entries:
            yield f"\n{title} furthest from their healthy past (root mean square):"
            yield from table([["name", "of", "now", "usual"], *(list(entry.values()) for entry in entries)])
    if documents := result.verdict.documents:
        yield f"\nDocuments of step {documents[0]['step']} that healthy weights find most unusual:"
    elif result.verdict.cause in ("none", "unknown"):  # under another cause they are innocent
        documents = result.documents
        yield "\nDocuments with the highest loss:"
    for each in documents:
        reward = f", reward {each['reward']:g}" if "reward" in each else ""
        place = place_in(each["file"], each["record"])
        yield f"  {place}: loss {each['loss']:.3f} over {each['targets']} tokens{reward}"
        yield f"    {each['text'][:200]!r}"
