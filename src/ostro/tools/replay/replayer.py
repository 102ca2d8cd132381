"""Reruns a step from a checkpoint, checks that the bits repeat, and explains it. Writes nothing."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from ostro.config.recipe import ProbesSection, ResolvedRecipe
from ostro.data.batches import phase_starts
from ostro.errors import InputError, RunError
from ostro.plugins.loading import loaded
from ostro.probes.records import collapsed_routers
from ostro.probes.watch import Probes
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.events import launch_of, setup_differences
from ostro.runs.folder import RunFolder, describe_link
from ostro.runs.journal import Record
from ostro.runtime.world import World
from ostro.tools.compare import tokens_differ, unexplained
from ostro.tools.replay import Replay, findings
from ostro.tools.replay.experiments import Reruns, Weights, inspect_batch, odd_documents, score
from ostro.tools.replay.findings import NO_TARGETS, Mismatch, ReplayFindings, Score, Trouble, find_trouble, value_of
from ostro.tools.replay.verdict import NEAR_ONSET, verdict_of
from ostro.train.probing import probed
from ostro.train.rerun import first_difference, rollbacks_of, steps_up_to
from ostro.train.restoring import describe_launch, restore
from ostro.train.state import StepRecord
from ostro.train.trainer import Trainer, open_trainer

BASELINE_STEPS = 3  # healthy ones, which are probed too
BASELINE_PROBES = 20  # of the run's own
MAX_LEAD = 32  # steps before the onset from which a rerun differs: a slow rise is seen late
MAX_DETOUR = 2000  # steps before the nearest checkpoint
OTHER_BATCHES = 3
SPACING = 8  # steps between those
ODD_NORM = 4  # times the other batches'
ATTENTION_LOGITS, RESIDUAL_STREAM = (r".*\.attend", "max"), (r"blocks\.\d+", "rms")  # probes' names, and a moment


def replay_step(
    world: World, folder: str, step: int, attempt: int | None, trusted: dict[str, Any], quick: bool = False
) -> dict[str, Any]:
    """Replay a step on one rank. `trusted` is the run's recipe without any code that is not to be run."""
    recipe = ResolvedRecipe.model_validate(trusted)
    with loaded(recipe.plugins, RunError):
        result = _Replayer(world, RunFolder(folder), step, attempt, quick).replay(recipe.probes)
    return world.broadcast(asdict(result))  # only the main rank has the probes


class _Replayer:
    def __init__(self, world: World, run: RunFolder, step: int, attempt: int | None, quick: bool) -> None:
        self.world = world
        self.run = run
        self.step = step
        self.quick = quick
        self.attempt, self.recorded = _recorded(run, step, attempt)
        self.trouble = self._trouble_in(self.recorded)
        own = Score(*(value_of(self.recorded[step], key) for key in Score._fields))
        self.found = ReplayFindings(step, self.trouble, _has_own_code(run), own, _changes(run))

        history = rollbacks_of(run)
        origin = run.timeline.origin.step
        # Later rollbacks replaced everything after their anchors, checkpoints included.
        self.latest = min([step - 1, *(each.anchor for each in history[self.attempt :])])
        onset = self.trouble.onset if self.trouble else step
        lead = min(max(step - onset, NEAR_ONSET + 1), MAX_LEAD) if self.trouble else 0
        self.start = max(origin, onset - 1 - lead)  # the last step that is taken to be untouched by the trouble
        self.last_healthy = max(self.start, onset - 1 - NEAR_ONSET)
        self.checkpoint = self._checkpoint()
        others = _other_batches(self.trouble, self.start, step) if self.trouble else []
        recipe = run.recipe.with_values({"run_dir": str(run.path)})
        rollbacks = history[: self.attempt]
        self.reruns = Reruns(recipe, run.batches(), world, self.checkpoint, rollbacks, self.start, step, others)

    def _checkpoint(self) -> Checkpoint:
        """Choose a checkpoint from before the trouble, for its healthy weights, unless that is a long way round."""
        checkpoints = self.run.checkpoints
        nearest = checkpoints.newest_intact(self.latest, self.world)
        if nearest is None:
            raise InputError(f"{self.run.path} has no whole checkpoint at or before step {self.latest} to replay from.")
        if self.quick or nearest.step <= self.start:
            return nearest
        healthy = checkpoints.newest_intact(self.start, self.world)
        return healthy if healthy and nearest.step - healthy.step <= MAX_DETOUR else nearest

    def _trouble_in(self, lines: dict[int, Record]) -> Trouble | None:
        return find_trouble([lines[step] for step in sorted(lines)], phase_starts(self.run.recipe.data))

    def replay(self, settings: ProbesSection) -> Replay:
        found = self.found
        until = min(self.start, self.latest)
        on_record = (line for line in self.run.probes if line["phase"] == "train" and line["step"] <= until)
        usual = list(on_record)[-BASELINE_PROBES:]
        record, seen, documents = self._pass(_every_probe(settings), usual)
        observed = [findings.largest(seen, usual, *each) for each in (ATTENTION_LOGITS, RESIDUAL_STREAM)]
        others = [findings.is_out_of_range(seen), findings.weights_ratio(seen, usual)]
        grown, (found.out_of_range, found.weights_ratio) = self.world.broadcast([observed, others])
        found.logits, found.residual = (findings.Growth(*each) if each else None for each in grown)
        can_rerun = not self.quick and self.checkpoint.step <= self.start
        collapsed = list(collapsed_routers(seen, self.run.recipe.model.experts_per_token))
        notes = list(_notes(self.run, record, found, collapsed))
        if not can_rerun and not self.quick:
            notes.append(
                f"The verdict has no experiments: they need a checkpoint of step {self.start} or earlier, and none "
                f"is within {MAX_DETOUR:,} steps of the nearest. A step before {self.checkpoint.step} may have one."
            )
        culprit = found.first_non_finite
        return Replay(
            step=self.step,
            attempt=self.attempt,
            checkpoint=self.checkpoint.step,
            reproduced=found.mismatch is None,
            first_mismatch=found.mismatch.step if found.mismatch else None,
            loss=record.loss,
            grad_norm=record.grad_norm,
            skipped=record.skipped,
            first_non_finite=culprit[0] if culprit else None,
            direction=culprit[1] if culprit else None,
            unusual_layers=findings.furthest(seen, usual, ("activation", "activation_gradient")),
            unusual_parameters=findings.furthest(seen, usual, ("weight", "gradient")),
            documents=documents,
            notes=notes,
            probes=seen,
            verdict=verdict_of(found, self.reruns if can_rerun else None),
            collapsed_routers=collapsed,
        )

    def _pass(self, settings: ProbesSection, usual: list[Record]) -> tuple[StepRecord, Record, list[dict[str, Any]]]:
        """Rerun from the checkpoint to the step. Add to the findings, and add healthy steps' probes to `usual`."""
        found = self.found
        step = self.step
        lines = dict(self.recorded)
        # A probe's activations are those of the weights before its step.
        last_usual = step - 1
        if self.trouble:
            last_usual = min(max(self.start, self.checkpoint.step + 1), self.trouble.onset - 1)
        with open_trainer(self.reruns.recipe, self.reruns.batches, self.world) as trainer:
            restore(trainer, self.checkpoint, self.reruns.rollbacks)
            probes = Probes(trainer.model, settings, self.world, trainer.layout)
            for current in steps_up_to(trainer, step, "replaying"):
                if self.trouble:
                    self._score_weights(trainer, self.trouble)
                if current == step:
                    found.first_non_finite, documents = inspect_batch(trainer, step)
                is_probed = current == step or 0 <= last_usual - current < BASELINE_STEPS
                # A probe has the weights after its step, and the last healthy step's update may be what did the harm.
                weights = _probe_weights(trainer, probes) if is_probed and current < step else {}
                with probed(trainer, probes, current) if is_probed else nullcontext():
                    record = trainer.step()
                if is_probed:
                    usual.append(probes.collect() | weights | {"loss_scale": record.loss_scale})
                if found.mismatch is None and first_difference(record, self.recorded.get(current)):
                    found.mismatch = _mismatch(self.run, trainer, self.recorded[current], record)
                lines[current] = record.line()
            if record.loss_scale is not None and not math.isfinite(record.loss + record.grad_norm) and not self.quick:
                self.reruns.overflowed = Weights.of(trainer)  # the step was skipped, so they are those that it had
        found.trouble_recurs = found.mismatch is None or self._trouble_in(lines) is not None
        return record, usual.pop(), documents

    def _score_weights(self, trainer: Trainer, trouble: Trouble) -> None:
        """Score the weights before a step, if they are the last ones or healthy ones to compare those with."""
        found = self.found
        done = trainer.state.step
        if done == self.step - 1:
            found.other_batches = score(trainer, self.step, self.reruns.other_batches)
        if trouble.healthy and done in (self.start, self.last_healthy):
            others = score(trainer, self.step, self.reruns.other_batches)
            found.healthy_other_batches = min(others, found.healthy_other_batches or others)
            if done == self.last_healthy:
                self._find_odd_batches(trainer, trouble, others)

    def _find_odd_batches(self, trainer: Trainer, trouble: Trouble, others: Score) -> None:
        """Find the batches that are outliers under healthy weights.

        Those between the onset and the step matter only if the trouble began with one.
        """
        found = self.found
        found.healthy_step = trainer.state.step
        steps = range(found.healthy_step + 1, self.step + 1)
        skipped = {step: self.recorded.get(step, {}).get("skipped") for step in steps}
        for step in (step for step in steps if skipped[step] != NO_TARGETS):
            if step < trouble.onset + NEAR_ONSET or found.odd_batches or step == self.step:
                found.healthy_this_batch = own = score(trainer, self.step, [step])
                if abs(own.loss - others.loss) > trouble.margin or own.grad_norm > ODD_NORM * others.grad_norm:
                    found.odd_batches[step] = own
        found.learned_from = [step for step in found.odd_batches if step < self.step and not skipped[step]]
        for step in (*found.learned_from[:1], self.step):
            if step in found.odd_batches:
                found.odd_documents[step] = odd_documents(trainer, step, others.loss)


def _other_batches(trouble: Trouble, start: int, step: int) -> list[int]:
    """Choose healthy steps from long enough before `start` not to be fresh in any weights, or else the next step."""
    steps = [line["step"] for line in trouble.healthy]
    earlier = [each for each in steps if each <= start] or steps
    spaced = earlier[-SPACING::-SPACING] if len(earlier) >= SPACING * OTHER_BATCHES else earlier
    return spaced[:OTHER_BATCHES] or [step + 1]


def _has_own_code(run: RunFolder) -> bool:
    has_outside_code = bool(run.recipe.plugins) or not run.recipe.model.is_built_in
    return has_outside_code or any(event.get("patched") for event in run.events)


def _changes(run: RunFolder) -> dict[int, str]:
    changes = {step: f"The mixture's weights change at step {step}." for step in phase_starts(run.recipe.data)[1:]}
    for link in run.metadata.lineage[-1:]:
        changes[link["step"] + 1] = f"The run is a fork of {describe_link(link)}."
    return changes


def _recorded(run: RunFolder, step: int, attempt: int | None) -> tuple[int, dict[int, Record]]:
    """Return the attempt to replay (by default the latest to reach the step), and its line for each step."""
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


def _every_probe(settings: ProbesSection) -> ProbesSection:
    values: dict[str, Any] = settings.plain() | {"micro_batches": 2**31}
    for key in ("activations", "gradients", "parameters"):
        values[key]["**"] = ["moments", "range", *values[key].get("**", [])]
    return ProbesSection(**values)


def _probe_weights(trainer: Trainer, probes: Probes) -> Record:
    for shard in filter(probes.watches, trainer.layout.shards):
        probes.observe_parameter(shard, {"weight": shard.weight})
    return probes.collect()


def _mismatch(run: RunFolder, trainer: Trainer, line: Record, record: StepRecord) -> Mismatch:
    launches = [launch_of(run, record.step), describe_launch(trainer)]
    lines = [line, record.line()]
    changes = list(setup_differences(*launches))
    if other_tokens := tokens_differ(lines):
        changes.insert(0, "the data: its tokens are not those that it had, so a token file or the cache changed")
    reason = f"That may be because of: {'; '.join(changes)}" if changes else unexplained(launches, lines, run)
    if other_tokens:
        return Mismatch(record.step, "tokens", reason, record.fingerprint)
    is_on_record = "arithmetic" in launches[0] and "tokens_checksum" in line
    return Mismatch(record.step, "set-up" if changes or not is_on_record else "unexplained", reason, record.fingerprint)


def _notes(run: RunFolder, record: StepRecord, found: ReplayFindings, collapsed: list[dict[str, Any]]) -> Iterator[str]:
    for line in run.abandoned:
        if line["step"] == record.step and line["attempt"] < record.attempt and line.get("skipped") != record.skipped:
            outcome = f"was skipped: {line['skipped']}" if line.get("skipped") else "was taken"
            yield f"Before a rollback this step {outcome}. To see that, add --attempt {line['attempt']}."
    if mismatch := found.mismatch:
        yield f"The bits did not repeat at step {mismatch.step}. {mismatch.reason[0].upper()}{mismatch.reason[1:]}."
    if found.first_non_finite is None and not math.isfinite(record.loss + record.grad_norm):
        yield "The step is not finite as trained, but the fault did not recur in the eager pass that explains it."
    for each in collapsed:
        yield (
            f"The router {each['name']} has collapsed: {each['share']:.0%} of its load is on expert(s) "
            f"{', '.join(map(str, each['experts']))}, and {each['dead']} of {run.recipe.model.experts} got no token."
        )
