"""What follows a computation that did not repeat: the diagnosis, and the search for a checkpoint that it spared."""

import logging
import os
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple, NoReturn

from ostro.errors import InputError
from ostro.progress import Progress
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.launches import setup_differences
from ostro.runs.restarts import last_unsuspected_step
from ostro.runtime import machine
from ostro.train.failures import Corrupted
from ostro.train.recomputing import first_difference, rollbacks_for
from ostro.train.restoring import describe_launch, restore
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
    card = {"uuid": machine.gpu_uuid(world.local_rank)} if trainer.device.type == "cuda" else {}
    everyone = world.gather(own | {"local_rank": world.local_rank} | card)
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
        "Earlier steps may be wrong too. The next launch recomputes them, without a device that has been named."
    )


def last_sound_step(run: RunFolder, trainer: Trainer) -> int:
    """Find the newest checkpoint that the user trusts, that is older than the suspects' work, or after which the
    record repeats.

    A cross-check that passed proves nothing of the steps around it, since a fault may come and go. The trainer's
    state is lost. Every rank must call it.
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
