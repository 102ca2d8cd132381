"""Steps that two runs have in common, which one trains and the other takes over.

It is a fork that changes nothing: the run gets its peer's checkpoint, and with it the records up to that step.
"""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from heapq import merge
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ostro.config.differences import flatten
from ostro.config.fields import value_at
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.config.timeline import Timeline, Totals
from ostro.data.batches import phase_starts
from ostro.errors import OstroError
from ostro.files import digest, sync
from ostro.optim.schedules import learning_rate
from ostro.plugins.loading import loaded, patched_by_script
from ostro.runs import retention
from ostro.runs.checkpoint import MANIFEST, Checkpoint, Damaged
from ostro.runs.events import saved_step, setup_differences, suspicion
from ostro.runs.folder import RunFolder
from ostro.runs.trackers import tracking

log = logging.getLogger("ostro")
# These bear on a step only through `Course.steps`. Runs must agree in all other keys but their places.
_LENGTH = ("train.steps", "train.tokens", "train.flops")
_SCHEDULE = ("optim.schedule*", "optim.warmup_steps", "optim.decay_steps", "optim.final_lr_fraction")
_BY_STEP = (*_LENGTH, *_SCHEDULE, "train.batch_ramp", "guard.skip_steps", "data.train.*.weight")
_PLACES = ("run_dir", "checkpoint.mirror", "runtime.time_limit_minutes", "pins.*")
_OF_A_STEP = ("start", "skip", "epoch", "loss scale")  # the events that are taken over


def family_of(recipe: Recipe) -> str:
    """Hash what runs must have in common to share any step. A callback may act on anything, so its run shares none."""
    values = flatten(recipe.plain())
    kept = {key: values[key] for key in values if not any(fnmatchcase(key, each) for each in _BY_STEP + _PLACES)}
    return digest([kept, recipe.run_dir if recipe.callbacks else None])


@dataclass(frozen=True)
class Course:
    """What a recipe prescribes for each step after the `origin`."""

    recipe: ResolvedRecipe
    origin: int

    @cached_property
    def steps(self) -> NDArray[np.float64]:
        recipe, phases = self.recipe, set(phase_starts(self.recipe.data))
        timeline = Timeline(recipe.train, Totals(), Totals())
        spans = [span if isinstance(span, tuple) else (span, span) for span in recipe.guard.skip_steps]

        def prescribed(step: int) -> list[float]:
            weights = (-1 if each.weight is None else value_at(each.weight, step) for each in recipe.data.train)
            flags = step in phases, any(first <= step <= last for first, last in spans)
            rate = learning_rate(recipe.optim, recipe.train.steps, step)
            return [rate, len(timeline.sequences(step)), *flags, *weights]

        with loaded(recipe.plugins):  # The last step is left out: the guard and the evaluations treat it apart.
            return np.array(list(map(prescribed, range(self.origin + 1, recipe.train.steps))), np.float64, ndmin=2)

    def common(self, other: "Course") -> int:
        """Return the last step up to which two runs of one family are the same."""
        length = min(each.recipe.train.steps - each.origin - 1 for each in (self, other))
        if not length or self.origin != other.origin:
            return self.origin
        differs = np.flatnonzero((self.steps[:length] != other.steps[:length]).any(1))
        return self.origin + int(differs[0] if len(differs) else length)

    def branch_steps(self, others: Sequence["Course"]) -> list[int]:
        """List the steps at which other runs part from this one, and at which a longer one would."""
        longer = replace(self, recipe=self.recipe.with_values({"train.steps": 2 * self.recipe.train.steps}))
        return sorted({self.common(each) for each in (*others, longer)} - {self.origin})


def share_steps(run: RunFolder, peers: Sequence[str], branch_steps: Sequence[int]) -> None:
    """Take over the furthest checkpoint that a peer has on this run's course, and have it keep some for the others."""
    known = retention.kept_for_peers(run)
    if new := [step for step in branch_steps if step not in known]:
        run.record_event("keep", run.last_step(), steps=new)
    if not _is_untroubled(run):
        return
    own, offers = _course_of(run), []
    for peer in map(RunFolder, peers):
        with suppress(OstroError, OSError):  # a damaged run has nothing to give
            if peer.has_begun() and _inputs_of(peer) == _inputs_of(run) and _is_untroubled(peer, "rollback"):
                last = min(own.common(_course_of(peer)), _last_to_give(peer, run.recipe))
                common = [each for each in peer.checkpoints.all() if each.step <= last]
                offers += [(peer, each) for each in common if not suspicion(peer, each.step)]
    for peer, checkpoint in sorted(offers, key=lambda offer: -offer[1].step):
        with suppress(OstroError, FileNotFoundError):  # it is damaged, or has just been pruned
            if checkpoint.step <= (saved_step(run) or own.origin) or _take_over(run, peer, checkpoint):
                return


def _last_to_give(peer: RunFolder, recipe: ResolvedRecipe) -> int:
    """Return the last step of a peer that was no ending, and that was computed as this launch would."""
    from ostro.runtime.world import World, environment

    now = environment(World().device(recipe.runtime.device))
    now |= {key: getattr(recipe.parallel, key) for key in ("reduce", "offload", "tensor", "pipeline", "context")}
    for event in peer.events.undamaged():
        if event["event"] == "finish":
            return event["step"] - 1
        if event["event"] == "start":
            own = event | now | {"versions": event["versions"] | now["versions"]}
            own["ranks"] = [each | {"hardware": now["hardware"]} for each in event.get("ranks", ())]
            if any(setup_differences(event, own)) or event.get("patched") or patched_by_script():
                return event["step"]
    return peer.recipe.train.steps


def _has_no_rollback(checkpoint: Checkpoint, run: RunFolder) -> bool:
    """After a rollback a run is no longer its recipe's alone, even at an earlier step that it has saved again."""
    return checkpoint.manifest["state"]["guard"]["rollbacks"] == run.metadata.inherited_rollbacks


def _course_of(run: RunFolder) -> Course:
    return Course(run.recipe.model_copy(update={"plugins": run.plugins}), run.timeline.origin.step)


def _inputs_of(run: RunFolder) -> str:
    metadata = {key: value for key, value in vars(run.metadata).items() if key not in ("lineage", "chosen", "format")}
    link = [[each["fingerprint"], each["same_data"]] for each in run.metadata.lineage]
    return digest([family_of(run.recipe), run.recipe.pins.plain(), metadata, link])


def _is_untroubled(run: RunFolder, *tolerated: str) -> bool:
    troubles = {"corruption", "rollback", "evaluation data changed"}.difference(tolerated)
    return not any(event["event"] in troubles for event in run.events.undamaged())


def _take_over(run: RunFolder, peer: RunFolder, checkpoint: Checkpoint) -> bool:
    """Copy a peer's checkpoint and records. Killed anywhere in here, the run resumes from its last whole checkpoint."""
    origin, last = run.timeline.origin.step, checkpoint.step
    done = saved_step(run) or origin
    records = []
    for own, theirs in zip(run.step_journals, peer.step_journals):
        lines = takewhile(lambda line: line["step"] <= last, theirs)
        records.append([(line["step"], own, line) for line in lines if line["step"] > done])
    metrics = [line for *_, line in records[0]]
    if checkpoint.weights_only or len(metrics) != last - done or any("attempt" in line for line in metrics):
        return False
    is_as_recorded = metrics[-1]["fingerprint"] == checkpoint.manifest["fingerprint"]
    if not is_as_recorded or checkpoint.damage() or not _has_no_rollback(checkpoint, run):
        return False
    if not run.checkpoints.all():
        _copy(peer.checkpoints.exactly(origin), run)
    with loaded(run.plugins), tracking(run):
        for journal in run.step_journals:
            journal.cut_after(done)
        for _, journal, line in merge(*records, key=lambda record: record[0]):
            journal.append(line)
    for journal in run.step_journals:
        journal.sync()
    events = [each for each in peer.events.undamaged() if each["event"] in _OF_A_STEP]
    launches = [each for each in events if each["event"] == "start" and each["step"] < last]
    known = sum(each["step"] <= done for each in launches)
    run.events.cut_after(None)
    run.events.append(*(each | {"step": max(done, each["step"])} for each in launches[max(0, known - 1) :]))
    run.events.append(*(each for each in events if each["event"] != "start" and done < each["step"] <= last))
    run.record_event("shared", last, after=done, peer=peer.path.name, fingerprint=metrics[-1]["fingerprint"])
    run.record_event("stop", last, reason="shared steps")
    steps = [each.step for each in peer.checkpoints.all() if done < each.step <= last]
    wanted = retention.recent(steps, run.recipe) | retention.kept_for_peers(run)
    for step in (step for step in steps if step in wanted or retention.is_permanent(run, step)):
        with suppress(FileNotFoundError, Damaged):
            if _has_no_rollback(earlier := peer.checkpoints.at(step), run):
                _copy(earlier, run)
    log.info("Steps %d to %d are those of %s, which has trained them.", done + 1, last, peer.path.name)
    return True


def _copy(checkpoint: Checkpoint, run: RunFolder) -> None:
    run.check_writer()
    staging = run.checkpoints.path / f".{checkpoint.path.name}.tmp"
    staging.mkdir(parents=True, exist_ok=True)
    for name in (*checkpoint.manifest["files"], MANIFEST):
        sync(Path(shutil.copy(checkpoint.path / name, staging)))
    retention.replace(run.checkpoints.at(checkpoint.step), staging)
