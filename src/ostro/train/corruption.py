"""What follows a computation that did not repeat: the diagnosis, and the search for a checkpoint that it spared."""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from ostro.progress import Progress
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.train.failures import Corrupted
from ostro.train.recomputing import first_difference, rollbacks_for
from ostro.train.restoring import restore
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")
CLEAN_STEPS = 200  # that must repeat after a checkpoint, for the fault to be taken to have begun later


class Finding(NamedTuple):
    step: int
    what: str  # that came out differently
    ranks: list[int]
    decided: bool  # whether those ranks are at fault, or are only the ones that disagree


def announce_corruption(run: RunFolder, trainer: Trainer, finding: Finding) -> NoReturn:
    """Every rank must call it."""
    world = trainer.world
    own = {"rank": world.rank, "host": os.uname().nodename, "device": str(trainer.device)}
    everyone = world.gather(own | {"local_rank": world.local_rank})
    suspects = [everyone[rank] for rank in finding.ranks]
    all_wrong = len(suspects) == world.size > trainer.sharding.ranks_per_model * trainer.sharding.expert
    decided = finding.decided and not all_wrong  # no fault of the hardware strikes everywhere at once
    if world.is_main:
        culprit = suspects[0] if decided and len(suspects) == 1 else dict.fromkeys(everyone[0])
        run.record_event("corruption", finding.step, **culprit, what=finding.what, decided=decided, suspects=suspects)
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
        f"Silent corruption at step {finding.step}: {finding.what} came out differently when it was computed again. "
        f"{verdict}{' A plug-in that keeps state of its own has the same effect.' if has_code else ''}\n"
        "Earlier steps may be wrong too. The next launch recomputes them; with --restarts it leaves out a device "
        "that has been named."
    )


def last_sound_step(run: RunFolder, trainer: Trainer, corruptions: list[Record]) -> int:
    """That of the newest checkpoint that is older than the suspects' work, or after which the record repeats.

    A cross-check that passed proves nothing of the steps around it, since a fault may come and go. The trainer's
    state is lost. Every rank must call it.
    """
    since = _first_step_with(run, corruptions)
    world = trainer.world
    lines = {line["step"]: line for line in run.metrics.undamaged()}
    for step in world.broadcast_json([each.step for each in reversed(run.checkpoints.all()) if each.step > since]):
        checkpoint = run.checkpoints.at(step)
        steps = range(step + 1, step + CLEAN_STEPS + 1)
        usable = world.broadcast_json(all(each in lines for each in steps)) and not checkpoint.damage(world)
        if usable and not checkpoint.weights_only and not first_wrong_step(run, trainer, checkpoint, steps, lines):
            return step
    return since


def first_wrong_step(
    run: RunFolder, trainer: Trainer, checkpoint: Checkpoint, steps: range, lines: Mapping[int, Record]
) -> int | None:
    """Take the steps after a checkpoint again. The main rank's record counts."""
    recorded, rollbacks = trainer.world.broadcast_json(
        [[lines.get(step) for step in steps], rollbacks_for(run, [lines[step] for step in steps if step in lines])]
    )
    restore(trainer, checkpoint, rollbacks)
    progress = Progress(f"checking the steps after {checkpoint.step}", len(steps), quiet=True)
    for done, line in enumerate(recorded, 1):
        if first_difference(trainer.step(), line):
            return steps[done - 1]
        progress.update(done)
    return None


def _first_step_with(run: RunFolder, corruptions: list[Record]) -> int:
    """The step from which a suspect's machine took part."""
    hosts = {each["host"] for event in corruptions for each in event["suspects"]}
    starts = [event for event in run.events.undamaged() if event["event"] == "start"]
    if all(event["suspects"] for event in corruptions):
        starts = [each for each in starts if hosts & {rank.get("host") for rank in each.get("ranks", [each])}]
    return min((each["step"] for each in starts), default=run.timeline.origin.step)
