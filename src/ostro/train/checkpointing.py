"""Keeps a run's checkpoints and its journals in step: on a save, on a resume and on a rollback."""

import logging
import time

from ostro.config.fields import is_due
from ostro.errors import InputError, RunError
from ostro.model.surgery import upcycled
from ostro.progress import if_slow
from ostro.runs import retention
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.events import open_corruptions, refuse_foreign
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.mirror import mend_from_mirror
from ostro.runs.saver import Saver
from ostro.setup.models import open_model
from ostro.specs import spec_of
from ostro.train.guard import describe_rollback
from ostro.train.rerun import RateTrial, needs_search, search_rate
from ostro.train.restoring import restore, restore_from_parent, save, with_new_tokens
from ostro.train.sdc import announce_corruption, first_wrong_step, last_sound_step, other_setup
from ostro.train.state import StepRecord
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")


class CheckpointManager:
    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run = run
        self.trainer = trainer
        self.world = trainer.world
        self._saver = Saver(run, self.world, self._prune)
        self._pruner: retention.Pruner | None = None
        self._kept = self.world.broadcast(self.world.is_main and sorted(retention.kept_for_peers(run)))
        self._saved_at = time.monotonic()

    def resume(self) -> bool:
        """Restore the last intact checkpoint. Return False if the run has yet to begin."""
        if self.world.is_main:
            retention.clear_unfinished(self.run.checkpoints)
            for journal in (self.run.events, self.run.abandoned):
                journal.cut_after(None)
        if not self.world.broadcast_json(bool(self.run.checkpoints.all())):
            if self.world.broadcast_json(self.world.is_main and self.run.metrics.last() is not None):
                raise InputError(f"{self.run.path} has a record of steps but no checkpoints. Choose a new run_dir.")
            return False
        if self.world.broadcast_json(self.world.is_main and bool(open_corruptions(self.run))):
            self._undo()
        else:
            self._go_back(None)
        if self.world.is_main:
            self._note_gap()
        return True

    def begin(self) -> None:
        """Set up the first weights, and save them, so that a run with steps on record always has a checkpoint."""
        recipe = self.run.recipe
        trainer = self.trainer
        with if_slow("Setting up the weights, and saving them."):
            if recipe.fork:
                restore_from_parent(trainer, self.run, RunFolder(recipe.fork.parent), recipe.fork.step or 0)
                if not self.run.metadata.lineage[-1]["same_data"] or recipe.optim.warmup_from == recipe.fork.step:
                    trainer.state.guard.forget_history()
            elif recipe.model.start_from:
                source = open_model(recipe.model.start_from, checked=True, implementation=recipe.model.implementation)
                weights = with_new_tokens(source.weights, source.architecture, self.run)
                trainer.begin(upcycled(weights, source.architecture, recipe.model.architecture, recipe.seed))
            else:
                trainer.begin(spec_of(recipe.model.architecture).initial_weights(recipe.seed))
            self._cut_journals()
            self.save()
            self.finish()

    def save_if_due(self, leaving: bool) -> None:
        self._saver.check()
        policy, step = self.run.recipe.checkpoint, self.trainer.state.step
        overdue = (
            policy.every_minutes and self.world.any(time.monotonic() - self._saved_at > 60 * policy.every_minutes)[0]
        )
        scheduled = is_due(policy.every, step) or is_due(policy.permanent, step) or step in self._kept
        if leaving or overdue or scheduled or retention.is_anchor(self.run.recipe, step):
            self.save()

    def save(self) -> None:
        if self.world.is_main:
            for journal in self.run.step_journals:
                journal.sync()  # a checkpoint must never be ahead of the record
        save(self.trainer, self._saver)
        self._saved_at = time.monotonic()

    def finish(self, timeout: float | None = None) -> None:
        self._saver.wait(timeout)

    def roll_back(self, record: StepRecord, confirm: bool) -> None:
        """Roll back from a divergence, to any checkpoint at or before the anchor.

        From an earlier one, the loop arrives at the anchor again. Killed anywhere in here, the run resumes before the
        divergence, meets it again, and ends up here.
        """
        if confirm:
            self._confirm_divergence(record.step)
        state = self.trainer.state.guard
        rollbacks = [*state.rollbacks, self.trainer.guard.plan_rollback(state, record.step, record.skipped)]
        self.finish()
        plan = rollbacks[-1]
        attempt = len(rollbacks)
        run = self.run
        trials: list[RateTrial] = []
        if needs_search(self.trainer, plan) and (start := run.checkpoints.newest_intact(plan.anchor, self.world)):
            plan, trials = search_rate(self.trainer, start, rollbacks)
            rollbacks[-1] = plan
        if self.world.is_main:
            self._set_aside_records(plan.anchor)
            known = {event["attempt"]: event["rollback"] for event in run.events if event["event"] == "rollback"}
            if known.get(attempt) != plan.model_dump():
                ends = [plan.diverged_at, *(trial.last_step for trial in trials)]
                lost = sum(run.timeline.after(end).flops - run.timeline.after(plan.anchor).flops for end in ends)
                details = {"flops_lost": lost, "trials": [trial._asdict() for trial in trials]}
                run.record_event("rollback", plan.diverged_at, attempt=attempt, rollback=plan.model_dump(), **details)
        log.warning("%s", describe_rollback(plan, record.skipped))
        self._go_back(plan.anchor)
        self.trainer.state.guard.rollbacks = rollbacks

    def _confirm_divergence(self, step: int) -> None:
        """Rerun the steps that led to a divergence, since one corrupted update may be its cause.

        They must repeat, and so end in the same state.
        """
        run = self.run
        state = self.trainer.state
        self.finish()
        onset = self.trainer.guard.onset(state.guard, step)
        before = max(run.timeline.origin.step, onset - 1 - run.recipe.guard.lookback)
        if checkpoint := run.checkpoints.newest_intact(before, self.world):
            lines = {line["step"]: line for line in run.metrics.tail(step - checkpoint.step)}
            steps = range(checkpoint.step + 1, step + 1)
            if other_setup(run, self.trainer, steps):  # under which they would differ anyway
                return
            if wrong := first_wrong_step(run, self.trainer, checkpoint, steps, lines):
                announce_corruption(run, self.trainer, wrong, "a step before a divergence", [], decided=False)
            self.trainer.state = state

    def _undo(self) -> None:
        """Go back to before a silent corruption.

        The event comes last, so that a launch that is killed in here does it again.
        """
        reached = self.run.last_step()
        self._go_back(self.world.broadcast_json(last_sound_step(self.run, self.trainer)), keeps_all=True)
        if self.world.is_main:
            self.run.record_event("recompute", self.trainer.state.step, up_to=reached)
        log.warning("Recomputing from step %d, since later steps may have been corrupted.", self.trainer.state.step)

    def _note_gap(self) -> None:
        """Warn of steps that are missing from the metrics.

        The metrics are on disk before their checkpoint is, so those steps have been lost since.
        """
        run = self.run
        step = self.trainer.state.step
        missing = set(range(run.timeline.origin.step + 1, step + 1)) - {
            line["step"] for line in run.metrics.undamaged()
        }
        if missing:
            gap = {"steps": len(missing), "first": min(missing), "last": max(missing)}
            log.warning(
                "%s has been cut or damaged, and lacks %d step(s) from %d to %d. Training is not affected, but they "
                "cannot be compared or replayed.",
                *(run.metrics.path, *gap.values()),
            )
            if not any(event["event"] == "missing metrics" and gap.items() <= event.items() for event in run.events):
                run.record_event("missing metrics", step, **gap)

    def _prune(self, newest: int) -> None:
        """Delete old checkpoints. The first one and the anchors of past rollbacks stay, for replays."""
        protected = {self.run.timeline.origin.step, *(each.anchor for each in self.trainer.state.guard.rollbacks)}
        self._pruner = self._pruner or retention.Pruner(self.run)
        self._pruner.prune(protected.union(self._kept), newest)

    def _set_aside_records(self, anchor: int) -> None:
        run = self.run
        known = {(line["step"], line["attempt"]) for line in self.run.abandoned}
        lines: dict[int, Record] = {
            line["step"]: {"attempt": 0} | line for line in run.metrics if line["step"] > anchor
        }
        for key, journal in (("evals", run.evals), ("probes", run.probes)):
            for record in journal:
                lines.get(record["step"], {}).setdefault(key, []).append(record)
        run.abandoned.append(*(line for step, line in lines.items() if (step, line["attempt"]) not in known))
        run.abandoned.sync()

    def _cut_journals(self) -> None:
        if self.world.is_main:
            for journal in self.run.step_journals:
                journal.cut_after(self.trainer.state.step)

    def _newest_intact(self, up_to: int | None) -> tuple[Checkpoint | None, list[tuple[Checkpoint, str]]]:
        """Return the newest intact checkpoint, and the damaged ones that come after it."""
        damaged: list[tuple[Checkpoint, str]] = []
        found = self.run.checkpoints.newest_intact(up_to, self.world, on_damage=lambda *pair: damaged.append(pair))
        return found, damaged

    def _go_back(self, up_to: int | None, keeps_all: bool = False) -> None:
        """Restore the newest intact checkpoint up to a step, and cut the journals back to it.

        Later checkpoints are set aside if they are permanent, or if the run `keeps_all`. A replay gives the rest.
        """
        self._pruner = None
        found, damaged = self._newest_intact(up_to)
        if damaged:
            mended = [mend_from_mirror(self.run, each.step) for each, _ in damaged if self.world.is_main]
            if self.world.broadcast_json(any(mended)):
                found, damaged = self._newest_intact(up_to)
        if found is None:
            reason = f": {damaged[0][1]}" if damaged else ""
            raise RunError(
                f"{self.run.path} has no whole checkpoint to go on from{reason}. Restore one, or choose a new run_dir."
            )
        restore(self.trainer, found)
        if self.world.is_main:
            refuse_foreign(self.run, [found])
        self.world.barrier()
        if self.world.is_main:
            for checkpoint, damage in damaged:
                self.run.record_event("damaged checkpoint", checkpoint.step, damage=damage)
                retention.mark_damaged(checkpoint)
            later = [each for each in self.run.checkpoints.all() if up_to is not None and each.step > up_to]
            kept = [each for each in later if keeps_all or retention.is_permanent(self.run, each.step)]
            retention.set_aside(self.run, kept)
            for checkpoint in reversed(later):
                if checkpoint.path.exists():
                    retention.delete(checkpoint)
        self._cut_journals()
        self.world.barrier()
