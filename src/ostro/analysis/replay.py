"""Reruns a step from a checkpoint, checks that the bits repeat, and explains it. Writes nothing."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

import torch

from ostro.analysis.comparison import tokens_differ, unexplained
from ostro.config.recipe import ProbesSection, Recipe
from ostro.errors import InputError, RunError
from ostro.plugins.loading import loaded
from ostro.probes.non_finite import NonFiniteTracer
from ostro.probes.records import scale_in
from ostro.probes.routing import collapsed_routers
from ostro.probes.watch import Probes
from ostro.progress import LogReporter, Progress
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.launches import launch_of, setup_differences
from ostro.runtime.world import World
from ostro.train.inspection import probed
from ostro.train.process import open_trainer
from ostro.train.restoring import describe_launch, restore
from ostro.train.state import Rollback, StepRecord
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")
BASELINE_STEPS = 3  # before the one in question, which are probed too
MAX_SHOWN = 5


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
    collapsed_routers: list[dict[str, Any]] = field(default_factory=list)  # name, experts, share, dead


def replay_step(world: World, folder: str, step: int, attempt: int | None, trusted: dict[str, Any]) -> dict[str, Any]:
    """`trusted` is the run's recipe without any code that is not to be run."""
    recipe = Recipe.model_validate(trusted)
    with loaded(recipe.plugins, RunError):
        return _replay(world, RunFolder(folder), step, attempt, recipe.probes)


def _replay(world: World, run: RunFolder, step: int, attempt: int | None, settings: ProbesSection) -> dict[str, Any]:
    attempt, recorded = _recorded(run, step, attempt)
    history = _rollbacks(run)
    # Later rollbacks replaced everything after their anchors, checkpoints included.
    latest = min([step - 1, *(each.anchor for each in history[attempt:])])
    checkpoint = run.checkpoints.newest_whole(latest, world)
    if checkpoint is None:
        raise InputError(f"{run.path} has no whole checkpoint at or before step {latest} to replay from.")
    with open_trainer(run.recipe, run.batches(LogReporter()), world) as trainer:
        restore(trainer, checkpoint)
        trainer.state.guard.rollbacks = history[:attempt]
        probes = Probes(trainer.model, _every_probe(settings), world, trainer.layout)
        usual = [line for line in run.probes if line["step"] <= latest and line["phase"] == "train"][-20:]
        mismatch, progress = None, Progress("replaying", step, checkpoint.step, quiet=True)
        for current in range(checkpoint.step + 1, step + 1):
            if current == step:
                culprit, documents = _examine(trainer, step)
            if current >= step - BASELINE_STEPS:
                with probed(trainer, probes, current):
                    record = trainer.step()
                usual.append(probes.collect() | {"loss_scale": record.loss_scale})
            else:
                record = trainer.step()
            if mismatch is None and not _repeats(record, recorded.get(current)):
                mismatch = [recorded[current], record.line()]
            progress.update(current)
        seen, notes = usual.pop(), list(_notes(run, trainer, record, mismatch, culprit))
    collapsed = list(collapsed_routers(seen, run.recipe.model.experts_per_token))
    notes += [
        f"The router {each['name']} has collapsed: {each['share']:.0%} of its load is on expert(s) "
        f"{', '.join(map(str, each['experts']))}, and {each['dead']} of {run.recipe.model.experts} got no token."
        for each in collapsed
    ]
    result = asdict(
        Replay(
            step=step,
            attempt=attempt,
            checkpoint=checkpoint.step,
            reproduced=mismatch is None,
            first_mismatch=mismatch[0]["step"] if mismatch else None,
            loss=record.loss,
            grad_norm=record.grad_norm,
            skipped=record.skipped,
            first_non_finite=culprit[0] if culprit else None,
            direction=culprit[1] if culprit else None,
            unusual_layers=_furthest(seen, usual, ("activation", "activation_gradient")),
            unusual_parameters=_furthest(seen, usual, ("weight", "gradient")),
            documents=documents,
            notes=notes,
            probes=seen,
            collapsed_routers=collapsed,
        )
    )
    return world.broadcast(result)  # only the leader has the probes


def _rollbacks(run: RunFolder) -> list[Rollback]:
    """A fork's list begins with those that it inherited."""
    own = {event["attempt"]: event["rollback"] for event in run.events if event["event"] == "rollback"}
    listed = [*run.metadata["inherited_rollbacks"], *(own[attempt] for attempt in sorted(own))]
    return [Rollback(**each) for each in listed]


def _recorded(run: RunFolder, step: int, attempt: int | None) -> tuple[int, dict[int, Record]]:
    """The attempt to replay (by default the latest to reach the step), and its line for each step."""
    lines = sorted((line for line in [*run.abandoned, *run.metrics] if line["step"] <= step), key=_attempt)
    attempts = sorted({_attempt(line) for line in lines if line["step"] == step})
    if not attempts:
        reached = max((line["step"] for line in run.metrics), default=0)
        raise InputError(f"{run.path} has no record of step {step}; its last is step {reached}.")
    if attempt is not None and attempt not in attempts:
        raise InputError(f"Step {step} was taken in attempt(s) {', '.join(map(str, attempts))}, not in {attempt}.")
    chosen = attempts[-1] if attempt is None else attempt
    return chosen, {line["step"]: line for line in lines if _attempt(line) <= chosen}


def _attempt(line: Record) -> int:
    return line.get("attempt", 0)


def _repeats(record: StepRecord, line: Record | None) -> bool:
    """A skipped step leaves the fingerprint as it was, so its loss and norm are compared too."""
    numbers = [value if math.isfinite(value) else None for value in (record.loss, record.grad_norm)]
    return line is None or [record.fingerprint, *numbers] == [line["fingerprint"], line["loss"], line["grad_norm"]]


def _every_probe(settings: ProbesSection) -> ProbesSection:
    everywhere = ["moments", "range"]

    def widened(patterns: dict[str, list[str]]) -> dict[str, list[str]]:
        return patterns | {"**": everywhere + patterns.get("**", [])}

    patterns = {key: widened(getattr(settings, key)) for key in ("activations", "gradients", "parameters")}
    return ProbesSection(**settings.plain() | patterns | {"micro_batches": 2**31})


def _examine(trainer: Trainer, step: int) -> tuple[tuple[str, str] | None, list[dict[str, Any]]]:
    """An eager pass over the step: what went non-finite first, and the documents with the highest loss."""
    tracer, windows, shards = (NonFiniteTracer(trainer.model), trainer.batches.windows(step), trainer.layout.shards)
    with tracer.attached():
        losses = trainer.backpropagate(step, windows, watcher=lambda _: tracer.next_micro_batch())
    losses, culprit = trainer.world.reduce(losses), tracer.first(trainer.world)
    if not losses.isfinite().all() and (culprit is None or culprit[1] == "backward"):
        culprit = "head", "forward"
    norms = trainer.sums.gradient_norms().tolist()
    overflowed = [shard.name for shard, norm in zip(shards, norms) if math.isinf(norm)]
    if culprit is None and overflowed:
        culprit = overflowed[-1], "backward"

    documents: list[dict[str, Any]] = []
    for row, window in zip(losses.nan_to_num(torch.inf, torch.inf), windows):
        for file, record, places, tokens in trainer.batches.excerpts(window):
            if len(targets := row[max(0, places.start - 1) : places.stop - 1]):
                documents.append(
                    {
                        "file": file,
                        "record": record,
                        "loss": float(targets.mean()),
                        "targets": len(targets),
                        "text": tokens,
                    }
                )
    # A mean over a few tokens says little, so short scraps come last.
    enough = min(8, trainer.recipe.data.seq_len // 2)
    worst = sorted(documents, key=lambda each: (each["targets"] >= enough, each["loss"]), reverse=True)[:MAX_SHOWN]
    return culprit, [each | {"text": trainer.batches.corpus.tokenizer.decode(each["text"])} for each in worst]


def _furthest(seen: Record, usual: list[Record], kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    """By the ratio of a tensor's root mean square to its median in earlier probes."""
    found = []
    for kind in kinds:
        for name, statistics in seen.get(kind, {}).items():
            earlier = [rms for line in usual if (rms := _rms(line, kind, name)) and math.isfinite(rms)]
            if earlier and "moments" in statistics:
                value, typical = _rms(seen, kind, name), median(earlier)
                distance = abs(math.log(value / typical)) if 0 < value < math.inf else math.inf
                found.append((distance, {"name": name, "kind": kind, "value": value, "usual": typical}))
    finite = [pair for pair in found if math.isfinite(pair[0])]  # what is not finite has been named already
    return [entry for _, entry in sorted(finite or found, key=lambda pair: -pair[0])[:MAX_SHOWN]]


def _rms(line: Record, kind: str, name: str) -> Any:
    rms = line.get(kind, {}).get(name, {}).get("moments", {}).get("rms")
    return rms and rms / scale_in(line, kind)


def _notes(
    run: RunFolder, trainer: Trainer, record: StepRecord, mismatch: list[Record] | None, culprit: tuple[str, str] | None
) -> Iterator[str]:
    for line in run.abandoned:
        if line["step"] == record.step and line["attempt"] < record.attempt and line.get("skipped") != record.skipped:
            outcome = f"was skipped: {line['skipped']}" if line.get("skipped") else "was taken"
            yield f"Before a rollback this step {outcome}. To see that, add --attempt {line['attempt']}."
    if mismatch:
        step = mismatch[0]["step"]
        launches = [launch_of(run, step), describe_launch(trainer)]
        changes = list(setup_differences(*launches))
        if tokens_differ(mismatch):
            changes.insert(0, "the data: its tokens are not those that it had, so a token file or the cache changed")
        reason = f"That may be because of: {'; '.join(changes)}" if changes else unexplained(launches, mismatch)
        yield f"The bits did not repeat at step {step}. {reason[0].upper()}{reason[1:]}."
    if culprit is None and not math.isfinite(record.loss + record.grad_norm):
        yield "The step is not finite as trained, but the fault did not recur in the eager pass that explains it."
