"""`status`: how runs stand. Imports no torch."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from ostro.config.differences import flatten
from ostro.errors import InputError
from ostro.runs.events import open_corruptions, saved_step
from ostro.runs.folder import STATUSES, RunFolder, is_held
from ostro.runs.journal import Record
from ostro.runtime.watchdog import INTERVAL, Beat, read_beats
from ostro.tools.text import Lines, cell, duration, short_path, table

MAX_DEPTH = 3  # of folders above a run, as in runs/project/sweep
INTERVENTIONS = ("restart", "requeue", "corruption", "rollback", "skip", "damaged checkpoint", "mirror failure")
RECENT_STEPS = 50  # that the speed is taken from
MIN_QUIET = 60.0  # seconds without progress, or five steps, after which a run counts as stalled


@dataclass(frozen=True)
class RunStatus:
    run_dir: str
    state: str  # running, stalled, stopped, failed or finished
    step: int = 0
    steps: int | None = None  # unknown until the recipe is resolved
    loss: float | None = None
    seconds_left: float | None = None  # of training, at its recent speed
    checkpoint: int | None = None  # the step of the last
    interventions: dict[str, int] = field(default_factory=dict)  # counts of events, by kind
    detail: str | None = None  # why it stopped, failed or stalled


@dataclass(frozen=True)
class Status:
    runs: list[RunStatus]


def status(*runs: str | os.PathLike[str]) -> Status:
    """Return the state and the progress of runs. A folder stands for the runs in it, those of sweeps included."""
    if not runs or any(isinstance(path, list | tuple) for path in runs):
        raise InputError("Give at least one run, and each as an argument of its own, as in status(*runs).")
    found: dict[Path, RunFolder] = {}
    for path in runs:
        within = list(_runs_under(Path(path).expanduser().absolute(), MAX_DEPTH))
        if not within:
            raise InputError(f"{path} is neither a run folder nor a folder of runs.")
        for run in within:
            found.setdefault(run.path.resolve(), run)
    return Status([status_of(run) for run in found.values()])


def _runs_under(path: Path, depth: int) -> Iterator[RunFolder]:
    run = RunFolder(path)
    if run.exists() or is_being_opened(run):
        yield run
    elif depth:
        for folder in sorted(path.glob("[!.]*/")):
            yield from _runs_under(folder, depth - 1)


def status_of(run: RunFolder) -> RunStatus:
    if is_being_opened(run):
        return RunStatus(str(run.path), "running", detail="preparing its data")
    try:
        return _status_of(run)
    except InputError as error:  # one damaged run must not hide the others
        return RunStatus(str(run.path), "failed", detail=str(error))


def is_being_opened(run: RunFolder) -> bool:
    """Return whether a first launch holds the folder. It tokenizes before it writes what makes the folder a run's."""
    return not run.exists() and is_held(run.path)


def _status_of(run: RunFolder) -> RunStatus:
    events = list(run.events.undamaged())
    recent = run.metrics.tail(RECENT_STEPS)
    steps = run.recipe.train.steps or 0
    step = recent[-1]["step"] if recent else run.metadata.origin["step"]
    state, detail = _state(run, [event for event in events if event["event"] in STATUSES])
    if state in ("stopped", "failed") and open_corruptions(run):
        detail = f"{detail} Its checkpoints may be wrong until it is resumed."
    speeds = [line["tokens_per_second"] for line in recent if line.get("tokens_per_second")]
    tokens_left = (steps - step) * run.recipe.train.batch_size * run.recipe.data.seq_len
    counts = Counter(event["event"] for event in events)
    return RunStatus(
        run_dir=str(run.path),
        state=state,
        step=step,
        steps=steps,
        loss=recent[-1]["loss"] if recent else None,
        seconds_left=tokens_left / median(speeds) if speeds else None,
        checkpoint=saved_step(run),
        interventions={kind: counts[kind] for kind in INTERVENTIONS if counts[kind]},
        detail=detail,
    )


def _state(run: RunFolder, launches: list[Record]) -> tuple[str, str | None]:
    last = launches[-1] if launches else {"event": "none"}
    beats = read_beats(run.path)
    if last["event"] == "finish" and last["step"] == run.recipe.train.steps:
        return "finished", None
    # Not every file system shows one machine's locks to another.
    elsewhere = [beat for beat in beats if beat.host != os.uname().nodename]
    if is_held(run.path) or any(time.time() - beat.time < MIN_QUIET + INTERVAL for beat in elsewhere):
        return _live_state(beats)
    if last["event"] == "failure":
        return "failed", last["error"]
    if last["event"] == "start":
        return "failed", "It was killed, or its machine went down."
    return "stopped", last.get("reason", "It has not begun.")


def _live_state(beats: list[Beat]) -> tuple[str, str | None]:
    if not beats:
        return "running", "starting or ending"
    quiet = time.time() - max(beat.progressed for beat in beats)
    usual = max(MIN_QUIET, *(5 * beat.slowest_step for beat in beats))
    answers = [beat for beat in beats if time.time() - beat.time < MIN_QUIET]
    if slow := next((beat.waiting_for for beat in answers if beat.waiting_for), None):
        return "running", f"waiting for {slow}"
    if quiet > min(usual, beats[0].limit or usual):
        return "stalled", f"No rank has made progress for {quiet:.0f} s."
    return "running", None


def describe(result: Status) -> Lines:
    rows = [["run", "state", "step", "loss", "time left", "checkpoint", "interventions"]]
    for run in result.runs:
        left = duration(run.seconds_left / 3600) if run.seconds_left else "-"
        steps, loss, saved = ("-" if each is None else cell(each) for each in (run.steps, run.loss, run.checkpoint))
        events = ", ".join(f"{count} x {kind}" for kind, count in run.interventions.items()) or "-"
        rows.append([short_path(run.run_dir), run.state, f"{run.step:,}/{steps}", loss, left, saved, events])
    yield from table(rows)
    for run in result.runs:
        if run.detail and run.state in ("failed", "stalled"):
            yield f"\n{short_path(run.run_dir)}: {run.detail}"


def curves(run: str | os.PathLike[str]) -> dict[str, dict[int, float]]:
    """Return each number that a run has logged, by step. An evaluation's are named as in `held-out/loss`."""
    folder = RunFolder.existing(os.fspath(run))
    found: dict[str, dict[int, float]] = {}
    lines = [("", line) for line in folder.metrics] + [(f"{line['name']}/", line) for line in folder.evals]
    for prefix, line in lines:
        for key, value in flatten(line).items():
            if key != "step" and (value is None or isinstance(value, int | float)):
                found.setdefault(prefix + key, {})[line["step"]] = math.nan if value is None else value
    return found
