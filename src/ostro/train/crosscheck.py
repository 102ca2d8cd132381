"""Finds silent data corruption: ranks repeat each other's passes, which must give the same bits."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from ostro.config.fields import is_due
from ostro.config.recipe import settled
from ostro.data.order import Window
from ostro.files import digest
from ostro.runs.folder import RunFolder
from ostro.train.checksums import PassChecksums, checksum
from ostro.train.corruption import Finding, announce_corruption
from ostro.train.state import StepRecord
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")
MAX_SEARCH = 32  # repeats of a step that is known to have gone wrong once, to catch the rank at it
Results = dict[Hashable, list[tuple[int, Hashable]]]  # a piece of work -> (who did it, what came out), for each time


class CrossCheck:
    """Takes the trainer's steps.

    A team is the ranks that a micro-batch passes through: one, unless the model or its experts are divided. A team
    can take the place of any other in a pass, whatever the reducer then does with the gradients.
    """

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run = run
        self.trainer = trainer
        self.world = trainer.world
        self.data = trainer.layout.data
        self._teams = self.data.size // trainer.sharding.expert  # ranks that divide the experts lie so far apart
        self._team = self.data.rank % self._teams
        self._team_of = self.world.gather(self._team)  # by rank
        self._every = trainer.recipe.guard.crosscheck_every
        self._is_first = True
        self._losses = torch.empty(0)  # this rank's, in the last step
        self.enabled = bool(self._every)

    def step(self) -> StepRecord:
        trainer = self.trainer
        step = self.trainer.state.step + 1
        at_an_end = self._teams > 1 and (self._is_first or step == trainer.steps)
        due = self.enabled and (at_an_end or is_due(self._every, step))
        self._is_first = False
        trainer.passes = self._checked_passes if due else self._plain_passes
        try:
            record = trainer.step()
        finally:
            trainer.passes = None
        if self.enabled and record.skipped and not trainer.guard.passes_over(trainer.state.guard, step):
            with self._loss_scale(record.loss_scale):
                self._confirm(step, trainer.batches.windows(step))
        return record

    def _plain_passes(self, step: int, windows: list[Window]) -> Tensor:
        self._losses = self.trainer.backpropagate(step, windows)
        return self._losses

    def _checked_passes(self, step: int, windows: list[Window]) -> Tensor:
        """The other team's pass comes first, since it overwrites the gradients."""
        self._compare_replicas(step)
        results: Results = defaultdict(list)
        self._repeat(step, windows, results, shift=1, limit=1)
        self._losses = self._repeat(step, windows, results, shift=0)
        if _differ(results):
            self._decide(step, windows, results, limit=1)
        return self._losses

    def _confirm(self, step: int, windows: list[Window]) -> None:
        """A skipped step left the weights as they were. Its own passes come last, to leave its gradients too."""
        first_losses = self._losses
        first_norms = self._norms()
        self._compare_replicas(step)
        results: Results = defaultdict(list)
        self._repeat(step, windows, results, shift=1)
        losses = self._repeat(step, windows, results, shift=0)
        if _differ(results):
            self._decide(step, windows, results)
        changed = self.world.gather(bool(checksum(losses) != checksum(first_losses)))
        if any(changed):
            teams = {team for team, differs in zip(self._team_of, changed) if differs}
            self._stop(step, "a micro-batch's loss", teams, decided=len(teams) < self._teams or self._teams == 1)
        if self.world.any(self._norms() != first_norms)[0]:
            for _ in range(MAX_SEARCH):
                self._repeat(step, windows, results, shift=0)
                if _differ(results):
                    self._decide(step, windows, results)
            self._stop(step, "the step's gradient", set(), decided=False)

    def _repeat(
        self, step: int, windows: list[Window], results: Results, shift: int, limit: int | None = None
    ) -> Tensor:
        """Make the passes of the team that is `shift` further on, or its first few, and add everyone's `results`."""
        count = len(windows) // settled(self.trainer.recipe.train.micro_batch_size)
        other = replace(self.data, rank=self.data.rank - self._team + (self._team + shift) % self._teams)
        # A step's own passes must go the usual way.
        assigned = other.accumulation_steps(count)[:limit] if shift else None
        checksums = PassChecksums()
        losses = self.trainer.backpropagate(step, windows, assigned=assigned, observe=checksums.observe)
        by_rank = self.world.gather(checksums.collect())
        members = defaultdict(list)
        for team, found in zip(self._team_of, by_rank):
            members[team].append(found)
        for team, found in members.items():
            for index, result in enumerate(zip(*found)):
                results[(team + shift) % self._teams, index].append((team, result))
        return losses

    def _decide(self, step: int, windows: list[Window], results: Results, limit: int | None = None) -> NoReturn:
        """A third team's result, and each team's own once more."""
        for shift in (2, 1, self._teams):
            self._repeat(step, windows, results, shift, limit)
        suspects, decided = _outvoted(results.values())
        self._stop(step, "a micro-batch", suspects, decided)

    def _compare_replicas(self, step: int) -> None:
        """Ranks that hold the same rows must have the same bits in them."""
        if self.world.size == 1:
            return
        held = [shard for shard in self.trainer.layout.shards if shard.rows]
        part = digest([f"{shard.name} {shard.rows} {shard.columns}" for shard in held])
        sums = torch.stack([checksum(shard.weight) for shard in held]).tolist() if held else []
        results: Results = defaultdict(list)
        for rank, (its_part, result) in enumerate(self.world.gather([part, digest(sums)])):
            results[its_part].append((rank, result))
        if _differ(results):
            ranks, decided = _outvoted(results.values())
            announce_corruption(self.run, self.trainer, Finding(step, "the weights' update", sorted(ranks), decided))

    def _stop(self, step: int, what: str, teams: set[int], decided: bool) -> NoReturn:
        ranks = [rank for rank, team in enumerate(self._team_of) if team in teams]
        announce_corruption(self.run, self.trainer, Finding(step, what, ranks, decided))

    def _norms(self) -> int:
        return int(checksum(self.trainer.sums.gradient_norms()))

    @contextmanager
    def _loss_scale(self, scale: float | None) -> Iterator[None]:
        state = self.trainer.state
        now = self.trainer.state.loss_scale
        state.loss_scale = scale
        try:
            yield
        finally:
            state.loss_scale = now


def _differ(results: Results) -> bool:
    return any(len({result for _, result in times}) > 1 for times in results.values())


def _outvoted(works: Iterable[list[tuple[int, Hashable]]]) -> tuple[set[int], bool]:
    """Those who disagree with themselves or with a majority, and True. Failing that, all who disagree, and False."""
    wrong: set[int] = set()
    disputing: set[int] = set()
    for times in works:
        answers = defaultdict(set)
        for worker, result in times:
            answers[worker].add(result)
        wrong |= {worker for worker, own in answers.items() if len(own) > 1}
        steady = {worker: result for worker, result in times if len(answers[worker]) == 1}
        votes = Counter(steady.values())
        if len(votes) > 1:
            usual, count = votes.most_common(1)[0]
            if 2 * count > len(steady):
                wrong |= {worker for worker, result in steady.items() if result != usual}
            else:
                disputing |= steady.keys()
    return (wrong, True) if wrong else (disputing, False)
