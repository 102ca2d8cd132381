"""Silent data corruption (SDC): how it is found, and how a run recovers."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ostro.config.fields import is_due
from ostro.errors import InputError
from ostro.files import digest
from ostro.model.loss import leaves_of
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.events import last_unsuspected_step, setup_differences
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runtime import machine
from ostro.train.guard import Corrupted
from ostro.train.prefetch import StepBatch
from ostro.train.rerun import first_difference, rollbacks_for, steps_up_to
from ostro.train.restoring import describe_launch, restore
from ostro.train.state import Rollback, StepRecord
from ostro.train.trainer import Observer, Trainer

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
log = logging.getLogger("ostro")
CLEAN_STEPS = 200  # that must repeat after a checkpoint, for the fault to be taken to have begun later
MAX_SEARCH = 32  # repeats of a step that is known to have gone wrong once, to catch the rank at it
Results = dict[Hashable, list[tuple[int, Hashable]]]  # a piece of work -> (who did it, what came out), for each time


class CrossCheck:
    """Has the ranks repeat each other's passes, and raises `Corrupted` if the bits differ.

    A model replica is the ranks that a micro-batch passes through: one, unless the model or its experts are divided. A
    replica can take the place of any other in a pass, whatever the reducer then does with the gradients.
    """

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run = run
        self.trainer = trainer
        self.world = trainer.world
        self.data_ranks = trainer.layout.data_ranks
        self._replicas = self.data_ranks.size // trainer.sharding.expert
        self._replica = self.data_ranks.rank % self._replicas  # ranks that divide the experts lie that far apart
        self._replica_of = self.world.gather(self._replica)  # by rank
        self._every = trainer.recipe.guard.crosscheck_every
        self._is_first = True
        self.enabled = bool(self._every)

    def is_due(self, batch: StepBatch) -> bool:
        at_an_end = self._replicas > 1 and (self._is_first or batch.step == self.trainer.steps)
        self._is_first = False
        return self.enabled and (at_an_end or is_due(self._every, batch.step))

    def forward_backward(self, batch: StepBatch) -> Tensor:
        """Make a step's passes, after one of another replica's, whose gradients they overwrite."""
        self._compare_weights(batch.step)
        results: Results = defaultdict(list)
        repeat = partial(self._repeat, batch, results, None)
        repeat(shift=1, limit=1)
        losses = repeat(shift=0)
        self._vote(batch.step, results, partial(repeat, limit=1))
        return losses

    def confirm_skip(self, batch: StepBatch, losses: Tensor, verdict: StepRecord) -> None:
        """Compute a step that the guard would skip once more. Its own passes come last, to leave its gradients."""
        trainer, step = self.trainer, batch.step
        if not (self.enabled and verdict.skipped) or trainer.guard.passes_over(trainer.state.guard, step):
            return
        first_norms = self._norms()
        self._compare_weights(step)
        results: Results = defaultdict(list)
        repeat = partial(self._repeat, batch, results, verdict.loss_scale)
        repeat(shift=1)
        again = repeat(shift=0)
        self._vote(step, results, repeat)
        changed = self.world.gather(bool(checksum(again) != checksum(losses)))
        if any(changed):
            replicas = {replica for replica, differs in zip(self._replica_of, changed) if differs}
            decided = len(replicas) < self._replicas or self._replicas == 1
            self._stop(step, "a micro-batch's loss", replicas, decided)
        if self.world.any(self._norms() != first_norms)[0]:
            for _ in range(MAX_SEARCH):
                repeat(shift=0)
                self._vote(step, results, repeat)
            self._stop(step, "the step's gradient", set(), decided=False)

    def _repeat(
        self, batch: StepBatch, results: Results, loss_scale: float | None, shift: int, limit: int | None = None
    ) -> Tensor:
        """Make the passes of the replica that is `shift` further on, or its first few, and add everyone's `results`."""
        other = replace(
            self.data_ranks, rank=self.data_ranks.rank - self._replica + (self._replica + shift) % self._replicas
        )
        passes = other.accumulation_steps(batch.micro_batches)[:limit] if shift else None  # its own go the usual way
        checksums = PassChecksums()
        losses = self.trainer.forward_backward(batch, passes, checksums, loss_scale)
        members = defaultdict(list)
        for replica, found in zip(self._replica_of, self.world.gather(checksums.collect())):
            members[replica].append(found)
        for replica, found in members.items():
            for index, result in enumerate(zip(*found)):
                results[(replica + shift) % self._replicas, index].append((replica, result))
        return losses

    def _vote(self, step: int, results: Results, repeat: Callable[..., Tensor]) -> None:
        """Raise if any results differ, naming the outvoted after a third replica's run and each one's own again."""
        if _differ(results):
            for shift in (2, 1, self._replicas):
                repeat(shift=shift)
            self._stop(step, "a micro-batch", *_outvoted(results.values()))

    def _compare_weights(self, step: int) -> None:
        """Check that ranks that hold the same rows of the weights have the same bits in them."""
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
            announce_corruption(self.run, self.trainer, step, "the weights' update", sorted(ranks), decided)

    def _stop(self, step: int, what: str, replicas: set[int], decided: bool) -> NoReturn:
        ranks = [rank for rank, replica in enumerate(self._replica_of) if replica in replicas]
        announce_corruption(self.run, self.trainer, step, what, ranks, decided)

    def _norms(self) -> int:
        return int(checksum(self.trainer.sums.gradient_norms()))


def _differ(results: Results) -> bool:
    return any(len({result for _, result in times}) > 1 for times in results.values())


def _outvoted(works: Iterable[list[tuple[int, Hashable]]]) -> tuple[set[int], bool]:
    """Return the workers that disagree with themselves or a majority, and True; else all that disagree, and False."""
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


def checksum(tensor: Tensor) -> Tensor:
    """Return the wrapping sum of a tensor's bits, element by element."""
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    return dense.view(_INTEGERS[dense.element_size()]).sum(dtype=torch.int64)


class PassChecksums(Observer):
    """Checksums each pass's losses, and its gradients before any sum, by hooks on the leaves of its autograd graph."""

    def __init__(self) -> None:
        self._passes: list[list[Tensor]] = []
        self._in_backward: list[Tensor] = []
        self._hooks: dict[Node, Any] = {}

    def before_backward(self, output: Tensor, losses: Tensor) -> None:
        terms = [checksum(output), checksum(losses).to(output.device)]
        self._passes.append(terms)
        output.register_hook(partial(self._begin_backward, terms))  # a pipeline has several passes under way
        for leaf, _ in leaves_of(output):
            if leaf not in self._hooks:
                self._hooks[leaf] = leaf.register_prehook(self._take)

    def collect(self) -> list[int]:
        """Remove the hooks, and return each pass's checksum. Call it once all the passes have ended."""
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        return torch.stack([torch.stack(terms).sum() for terms in self._passes]).tolist()

    def _begin_backward(self, terms: list[Tensor], _: Tensor) -> None:
        self._in_backward = terms

    def _take(self, gradients: tuple[Tensor | None, ...]) -> None:
        terms = self._in_backward
        terms.extend([checksum(each).to(terms[0].device) for each in gradients if each is not None])


def announce_corruption(
    run: RunFolder, trainer: Trainer, step: int, what: str, ranks: list[int], decided: bool
) -> NoReturn:
    """Record that `what` came out differently, and raise `Corrupted`. Every rank must call it.

    If it is `decided`, the `ranks` are at fault. Otherwise they are only the ones that disagree.
    """
    world = trainer.world
    own = {"rank": world.rank, "host": os.uname().nodename, "device": str(trainer.device)}
    card = {"uuid": machine.gpu_uuid(world.local_rank)} if trainer.device.type == "cuda" else {}
    everyone = world.gather(own | {"local_rank": world.local_rank} | card)
    suspects = [everyone[rank] for rank in ranks]
    all_wrong = len(suspects) == world.size > trainer.sharding.ranks_per_model * trainer.sharding.expert
    decided = decided and not all_wrong  # no fault of the hardware strikes everywhere at once
    if world.is_main:
        culprit = suspects[0] if decided and len(suspects) == 1 else dict.fromkeys(everyone[0])
        run.record_event("corruption", step, **culprit, what=what, decided=decided, suspects=suspects)
        run.events.sync()
    world.barrier()  # the first rank to fail ends the others

    names = ", ".join("rank {rank} ({device} on {host})".format(**each) for each in suspects[:8])
    if decided and not suspects[1:]:
        verdict = f"The fault is with {names}."
    elif decided:
        verdict = f"The fault is with one or more of {names}."
    elif suspects:
        verdict = f"There is no majority to decide among {names}."
    else:
        verdict = "It did not recur, so no rank can be named."
    has_code = trainer.recipe.plugins and (not decided or world.size == 1)
    raise Corrupted(
        f"Silent corruption at step {step}: {what} came out differently when it was computed again. "
        f"{verdict}{' A plug-in that keeps state of its own has the same effect.' if has_code else ''}\n"
        "Earlier steps may be wrong too. The next launch recomputes them, without a device that has been named."
    )


def last_sound_step(run: RunFolder, trainer: Trainer) -> int:
    """Find the step of the newest checkpoint that a corruption has spared.

    That is one that the user trusts, that is older than the suspects' work, or after which the record repeats.

    A cross-check that passed proves nothing of the steps around it, since a fault may come and go. The trainer's state
    is lost. Every rank must call it.
    """
    events = [event for event in run.events.undamaged() if event["event"] in ("corruption", "trusted")]
    trusted, since = trainer.world.broadcast_json([events[-1], last_unsuspected_step(run)] if events else None)
    if trusted["event"] == "trusted":
        return trusted["step"]
    world = trainer.world
    lines = {line["step"]: line for line in run.metrics.undamaged()}
    for step in world.broadcast_json([each.step for each in reversed(run.checkpoints.all()) if each.step > since]):
        checkpoint = run.checkpoints.at(step)
        steps = range(step + 1, step + CLEAN_STEPS + 1)
        usable = world.broadcast_json(all(each in lines for each in steps)) and not checkpoint.damage(world)
        if not usable or checkpoint.weights_only:
            continue
        if not first_wrong_step(run, trainer, checkpoint, steps, lines):
            return step
        if difference := other_setup(run, trainer, steps):
            raise InputError(
                f"{run.path} has met silent corruption, and its steps cannot be checked here, where they need not "
                f"repeat ({difference}). Resume on the earlier set-up, or name a checkpoint that you trust with "
                f"--recompute-from STEP. Those up to step {since} are older than the suspects' work."
            )
    return since


def other_setup(run: RunFolder, trainer: Trainer, steps: range) -> str | None:
    """Say how this launch differs from one that computed some steps, if that may change their bits."""
    now = describe_launch(trainer)
    starts = [event for event in run.events.undamaged() if event["event"] == "start"]
    # A launch's steps stand up to the earliest one that a later launch began from.
    ends = [*accumulate((each["step"] for each in reversed(starts[1:])), min, initial=steps.stop)][::-1]
    theirs = [each for each, end in zip(starts, ends) if max(each["step"] + 1, steps.start) <= min(end, steps[-1])]
    return trainer.world.broadcast_json(
        next((words for each in theirs for words in setup_differences(each, now)), None)
    )


def first_wrong_step(
    run: RunFolder, trainer: Trainer, checkpoint: Checkpoint, steps: range, lines: Mapping[int, Record]
) -> int | None:
    """Rerun the steps after a checkpoint, and return the first that differs from the main rank's record."""
    rollbacks = rollbacks_for(run, [lines[step] for step in steps if step in lines])
    recorded, listed = trainer.world.broadcast_json(
        [[lines.get(step) for step in steps], [each.model_dump() for each in rollbacks]]
    )
    restore(trainer, checkpoint, [Rollback(**each) for each in listed])
    for step in steps_up_to(trainer, steps[-1], f"checking the steps after {checkpoint.step}"):
        if first_difference(trainer.step(), recorded[step - steps.start]):
            return step
    return None
