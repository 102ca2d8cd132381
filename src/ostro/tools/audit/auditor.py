"""Recomputes the spans between a run's checkpoints, and checks them against its record. Writes nothing."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from ostro.config.recipe import ResolvedRecipe
from ostro.errors import RunError
from ostro.files import to_json
from ostro.optim.torch_adapter import SLOT
from ostro.plugins.loading import loaded
from ostro.runs.checkpoint import EMA, WEIGHTS, Checkpoint
from ostro.runs.events import launch_of, setup_differences
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runtime.world import World
from ostro.specs import spec_of
from ostro.tools.audit import Span, SpanResult
from ostro.train.rerun import first_difference, rollbacks_for, steps_up_to
from ostro.train.restoring import describe_launch, restore, tensors_to_save
from ostro.train.state import State
from ostro.train.trainer import Trainer, open_trainer


def audit_stretches(
    world: World, folder: str, spans: list[list[int]], trusted: dict[str, Any], side_by_side: bool
) -> tuple[list[list[int]], list[SpanResult]]:
    """Recompute spans on one rank. Side by side, each rank takes some alone; otherwise all take each together."""
    spans = world.broadcast(spans)  # under torchrun each rank has drawn a sample of its own
    run = RunFolder(folder)
    recipe = ResolvedRecipe.model_validate(trusted | {"run_dir": folder})
    group = World(local_rank=world.local_rank, local_size=world.local_size) if side_by_side else world
    own = [Span(*each) for each in (spans[world.rank :: world.size] if side_by_side else spans)]
    with loaded(recipe.plugins, RunError), open_trainer(recipe, run.batches(), group) as trainer:
        auditor = _Auditor(run, trainer)
        findings = [auditor.check(span) for span in own]
    world.barrier()  # which waits for as long as another rank's spans take
    return spans, [each for found in world.gather(findings) for each in found] if side_by_side else findings


class _Auditor:
    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run = run
        self.trainer = trainer
        self.world = trainer.world
        self._lines = {line["step"]: line for line in run.metrics}
        self._saved = {each.step: each for each in run.checkpoints.all()}
        self._launch = describe_launch(trainer)

    def check(self, span: Span) -> SpanResult:
        first = self.run.checkpoints.at(span.checkpoint)
        steps = range(span.checkpoint + 1, span.last + 1)
        lines = [self._lines[step] for step in steps if step in self._lines]
        if problem := self._begin(first, lines):
            return SpanResult(0, first.step, problem)
        checked = 0
        for step in steps_up_to(self.trainer, span.last, f"auditing the steps after {first.step}"):
            line = self._lines.get(step)
            if key := first_difference(self.trainer.step(), line):
                return SpanResult(checked, step, f"its {key} is not the one in metrics.jsonl{self._excuses(step)}")
            if step in self._saved and (problem := self._unlike(self._saved[step])):
                return SpanResult(checked, step, problem)
            checked += 0 if line is None else 1
        return SpanResult(checked, None, None)

    def _begin(self, checkpoint: Checkpoint, lines: list[Record]) -> str | None:
        """Restore a span's first checkpoint, which must be what the record or the recipe says that it is."""
        run = self.run
        recipe = self.trainer.recipe
        if damage := checkpoint.damage(self.world):
            return damage
        expected = self._lines.get(checkpoint.step, {}).get("fingerprint")
        if checkpoint.step == run.timeline.origin.step and recipe.fork:
            expected = None if run.metadata.new_tokens is not None else run.metadata.lineage[-1]["fingerprint"]
        elif checkpoint.step == 0 and not recipe.model.start_from:
            self.trainer.begin(spec_of(recipe.model.architecture).initial_weights(recipe.seed))
            if problem := self._unlike(checkpoint):
                return problem
        try:
            restore(self.trainer, checkpoint, rollbacks_for(run, lines))
        except RunError:
            return f"{checkpoint.path} does not hold the weights that its manifest names"
        if expected not in (None, checkpoint.manifest["fingerprint"]):
            return f"{checkpoint.path} does not hold the weights that are on record for its step"
        return None

    def _unlike(self, checkpoint: Checkpoint) -> str | None:
        """Say how a checkpoint differs from the trainer's state. All of it is compared, not only its fingerprint."""
        if damage := checkpoint.damage(self.world):
            return damage
        parts = [part for found in self.world.gather(list(self._unlike_parts(checkpoint))[:1]) for part in found]
        return f"{checkpoint.path} does not hold what the steps lead to: it differs in {parts[0]}" if parts else None

    def _unlike_parts(self, checkpoint: Checkpoint) -> Iterator[str]:
        slots = tensors_to_save(self.trainer)
        if checkpoint.weights_only:
            slots = {slot: tensors for slot, tensors in slots.items() if slot in (WEIGHTS, EMA)}
        for slot, tensors in slots.items():
            for name, ours in tensors.items():
                rows = range(ours.first, ours.first + len(ours.values))
                try:
                    theirs = checkpoint.whole(slot, name) if slot == SLOT else checkpoint.source(slot)(name, rows)
                except RunError:
                    theirs = torch.empty(0)
                if theirs.numpy().tobytes() != ours.values.detach().cpu().numpy().tobytes():
                    yield f"the {slot.replace('_', ' ')} of {name}"
        if self.trainer.fingerprint() != checkpoint.manifest["fingerprint"]:
            yield "its fingerprint"
        if checkpoint.ledger != self.trainer.batches.timeline.after(checkpoint.step):
            yield "its totals"
        if _trained(self.trainer.state) != _trained(State.model_validate(checkpoint.manifest["state"])):
            yield "the state of the guard, the loss scale or the count of updates"

    def _excuses(self, step: int) -> str:
        if self.trainer.recipe.runtime.arithmetic == "portable":
            return ""
        changes = "; ".join(setup_differences(launch_of(self.run, step), self._launch))
        return f". That may be because this is not the set-up that it ran on ({changes})" if changes else ""


def _trained(state: State) -> Any:
    """Return the state to compare: without callbacks, which an audit does not run, or rollbacks, taken from events."""
    return json.loads(to_json(state.model_dump(exclude={"callbacks": True, "guard": {"rollbacks"}})))
