"""`status`."""

import os
from collections.abc import Iterator
from pathlib import Path

from ostro.analysis.status import Status, is_being_opened, status_of
from ostro.errors import InputError
from ostro.runs.folder import RunFolder

MAX_DEPTH = 3  # of folders above a run, as in runs/project/sweep


def status(*runs: str | os.PathLike[str]) -> Status:
    """How runs stand. A folder stands for the runs in it, those of sweeps included."""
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
