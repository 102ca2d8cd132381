"""Whether a launch that failed is tried again, and which devices are left out."""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record

MAX_FRUITLESS = 3  # launches in a row that fail with no new checkpoint


class Device(NamedTuple):
    """A GPU, or on a CPU a process's place among those of its machine."""

    host: str
    local_rank: int
    uuid: str | None = None  # a GPU's, whose number and whose host's name may change

    def is_among(self, others: Iterable["Device"]) -> bool:
        return any(each.uuid == self.uuid if each.uuid else each[:2] == self[:2] for each in others)


def faulty_devices(run: RunFolder) -> set[Device]:
    """Return those that a cross-check has ever found to compute wrongly in this run."""
    named = [event for event in run.events.undamaged() if event["event"] == "corruption" and event["decided"]]
    return {Device(each["host"], each["local_rank"], each.get("uuid")) for event in named for each in event["suspects"]}


def open_corruptions(run: RunFolder) -> list[Record]:
    """The corruption events whose harm has yet to be undone."""
    latest_first = reversed(list(run.events.undamaged()))
    recent = takewhile(lambda event: event["event"] != "recompute", latest_first)
    return [event for event in recent if event["event"] == "corruption"]


def last_unsuspected_step(run: RunFolder) -> int | None:
    """Return the step after which a suspect's machine took part, if any corruption is open."""
    if not (corruptions := open_corruptions(run)):
        return None
    hosts = {each["host"] for event in corruptions for each in event["suspects"]}
    starts = [event for event in run.events.undamaged() if event["event"] == "start"]
    if all(event["suspects"] for event in corruptions):
        starts = [each for each in starts if hosts & {rank.get("host") for rank in each.get("ranks", [each])}]
    return min((each["step"] for each in starts), default=run.timeline.origin.step)


def last_failure(run: RunFolder) -> Record:
    """The event with which the last launch ended, if it failed and could say so."""
    last = run.last_status_event()
    return last if last and last["event"] == "failure" else {}


def saved_step(run: RunFolder) -> int | None:
    return max((checkpoint.step for checkpoint in run.checkpoints.all()), default=None)


def obstacle_to_restart(run: RunFolder, earlier: list[Record], processes: int) -> str | None:
    """Why another launch would be in vain. `earlier` has the restart events of the same command."""
    if last_failure(run).get("cause") == "divergence":
        return "it would diverge again"
    now = saved_step(run), processes
    fruitless = list(takewhile(lambda event: (event["checkpoint"], event["processes"]) == now, reversed(earlier)))
    if len(fruitless) >= MAX_FRUITLESS:
        return f"{MAX_FRUITLESS} restarts in a row have saved no new checkpoint"
    return None


def record_restart(run: RunFolder, processes: int, job: str | None = None) -> Record:
    """`job` tells the restarts of one command from those of another."""
    run.events.cut_after(None)
    failure = last_failure(run)
    details = {"cause": failure.get("cause", "crash"), "rank": failure.get("rank")}
    details |= {"checkpoint": saved_step(run), "processes": processes, "job": job}
    run.record_event("restart", run.last_step(), **details)
    return details
