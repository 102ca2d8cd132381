"""`sweep`: a grid of runs, and its table."""

import logging
import os
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from ostro.errors import InputError, RunError
from ostro.plugins.code import with_copies_in
from ostro.plugins.loading import patched_by_script
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.sweep_folder import SweepFolder
from ostro.runtime.launch import interruptible
from ostro.runtime.worker import under_torchrun
from ostro.setup.models import PathLike
from ostro.setup.opening import check_paths
from ostro.setup.ranks import check_ranks
from ostro.tools.inference import evaluate
from ostro.tools.ranking import (
    Sweep,
    SweptRun,
    group_table,
    label_of,
    ranked,
    read_run,
    read_sweep,
    run_table,
    with_results,
    write_table,
)
from ostro.tools.report import report
from ostro.tools.sweep.grid import (
    Grid,
    Recipes,
    check_grid,
    expand,
    pinned_like_its_peers,
    with_one_tokenizer,
    without_own_report,
)
from ostro.tools.sweep.sharing import Sharing, SideBySide, branches_of, share_out, with_one_precision
from ostro.tools.text import Lines, short_path, table
from ostro.tools.train import LaunchOptions, launch_training
from ostro.train.state import TrainResult

log = logging.getLogger("ostro")


def sweep(
    recipe: Recipes,
    grid: Sequence[str] = (),
    *,
    nproc: int | None = None,
    jobs: int | None = None,
    rank_by: str | None = None,
    trust_code: bool = False,
) -> Sweep:
    """Train every combination of a recipe, or of a list of them, and of overrides such as `model.width=64,128`.

    `jobs` runs go side by side, on `nproc` processes each. With neither, as many do as the GPUs or the cores allow.
    Calling it again goes on where it stopped. A run that fails does not stop the others. Given only a sweep's folder,
    it trains nothing and tells how the sweep stands. `rank_by` is a validation set or a task's metric, such as
    `lambada:accuracy`. Steps that runs have in common are trained once.
    """
    if isinstance(recipe, str | os.PathLike) and (folder := SweepFolder(recipe)).exists():
        return _as_it_stands(folder, grid, rank_by)
    return interruptible(lambda: _sweep(expand(recipe, grid, trust_code), nproc, jobs, rank_by))


def evaluate_sweep(
    sweep: PathLike,
    task: str = "perplexity",
    data: PathLike | None = None,
    *,
    rank_by: str | None = None,
    **options: Any,
) -> Sweep:
    """Score each finished run of a sweep on a task, as `evaluate` does, and rank them as the sweep does."""
    standing = read_sweep(SweepFolder(sweep))
    if not any(run.state == "finished" for run in standing.runs):
        raise InputError(f"No run of the sweep in {sweep} has finished yet.")
    runs = []
    for run in standing.runs:
        unscored = replace(run, loss=None, validation={}, metrics={}, scored={})
        if run.state == "finished":
            unscored = with_results(unscored, [evaluate(run.run_dir, task, data, **options)])
        runs.append(unscored)
    result = ranked(standing.folder, runs, standing.finished, rank_by)
    return replace(result, runs=[replace(run, loss=run.metrics.get(f"{task}:loss")) for run in result.runs])


def _as_it_stands(folder: SweepFolder, grid: Sequence[str], rank_by: str | None) -> Sweep:
    if grid:
        raise InputError(f"{folder.path} is a sweep's folder. To add to it, give the recipe and run_dir={folder.path}.")
    result = read_sweep(folder, rank_by)
    with suppress(OSError):  # it may be someone else's
        write_table(folder, result.runs)
    return result


def _sweep(grid: Grid, nproc: int | None, jobs: int | None, rank_by: str | None) -> Sweep:
    for point in grid.points:
        check_paths(point.recipe)
        if nproc is not None:
            check_ranks(point.recipe, nproc)
    grid = with_one_tokenizer(grid)
    check_grid(grid)
    alike = with_one_precision([point.recipe for point in grid.points])
    grid = replace(grid, points=[replace(point, recipe=recipe) for point, recipe in zip(grid.points, alike)])
    sharing = _sharing(grid, nproc, jobs)
    grid.record()
    points = [replace(point, recipe=with_copies_in(grid.folder.path, point.recipe)) for point in grid.points]
    has_report = points[0].recipe.trackers.report
    points = [replace(point, recipe=without_own_report(point.recipe)) for point in points]
    branches = branches_of([point.recipe for point in points])
    tally, pinned = _Tally(grid), partial(pinned_like_its_peers, grid)
    began = time.time()  # a time limit is the whole sweep's
    if sharing:
        log.info("Training %d runs at a time, on up to %d process(es) each.", sharing.jobs, max(sharing.processes))
        SideBySide(points, branches, pinned, sharing, began).run(tally.attend)
    else:
        for index, (point, branch) in enumerate(zip(points, branches)):
            request = LaunchOptions(
                nproc, trust_code=True, began=began, peers=branch.peers, branch_steps=branch.branch_steps
            )
            if not tally.attend(index, partial(launch_training, pinned(point), (), request)):
                break
    if has_report and os.environ.get("RANK", "0") == "0":
        try:
            report(grid.folder.path)
        except InputError as error:
            log.warning("The report was not written: %s", error)
    return tally.result(rank_by)


def _sharing(grid: Grid, nproc: int | None, jobs: int | None) -> Sharing | None:
    obstacle = "torchrun has started the processes" if under_torchrun() else None
    if patched := patched_by_script():
        obstacle = f"this script has replaced {patched[0]}, which new processes would not see"
    if obstacle and (jobs or 1) > 1:
        raise InputError(f"These runs cannot go side by side: {obstacle}. Leave --jobs out.")
    return None if obstacle else share_out([point.recipe for point in grid.points], nproc, jobs)


class _Tally:
    """The runs that this launch has dealt with. Several threads may add to it."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._runs: dict[int, SweptRun] = {}
        self._cut_short = False
        self._steps = 0
        self._lock = threading.Lock()

    def attend(self, index: int, train: Callable[[], TrainResult]) -> bool:
        """Train one run and record it. Return whether the sweep goes on, as it does after a callback's stop."""
        point = self.grid.points[index]
        folder = self.grid.folder
        log.info("Run %d of %d: %s", index + 1, len(self.grid.points), label_of(point.settings))
        folder.forget_failure(point.name)
        run = folder.run(point.name)
        known = sum(1 for _ in run.events.undamaged())
        try:
            result = train()
            must_end = result.signalled or result.reason == "time limit"
            self._cut_short |= must_end and not result.finished
        except (InputError, RunError) as error:
            log.warning("%s failed: %s", point.name, error)
            folder.note_failure(point.name, str(error))
            must_end = isinstance(error, RunError) and error.after_signal
        with self._lock:
            self._steps += _steps_trained(run, list(run.events.undamaged())[known:])
            self._runs[index] = read_run(folder, point.name, point.settings)
            write_table(folder, self._in_order())
        return not must_end

    def result(self, rank_by: str | None) -> Sweep:
        finished = len(self._runs) == len(self.grid.points) and not self._cut_short
        result = ranked(str(self.grid.folder.path), self._in_order(), finished, rank_by)
        return replace(result, steps_trained=self._steps)

    def _in_order(self) -> list[SweptRun]:
        return [self._runs[index] for index in sorted(self._runs)]


def _steps_trained(run: RunFolder, events: list[Record]) -> int:
    """Count the steps that one launch computed, from its events. Those before a `shared` one are a peer's."""
    own = list(takewhile(lambda event: event["event"] != "shared", reversed(events)))
    starts = [event["step"] for event in own if event["event"] == "start"]
    again = sum(event["step"] - event["rollback"]["anchor"] for event in own if event["event"] == "rollback")
    return run.last_step() - starts[-1] + again if starts else 0


def describe(result: Sweep) -> Lines:
    if result.runs:
        yield from table(run_table(result))
    if result.groups:
        yield "\nOver seeds:"
        yield from table(group_table(result))
    yield ""
    yield from (f"{Path(run.run_dir).name}: {run.error}" for run in result.runs if run.error)
    yield from result.notes
    if result.steps_trained:
        yield f"This command trained {result.steps_trained:,} steps."
    if not result.finished:
        yield "Not all runs have ended. The command that began the sweep goes on with it."
    yield f"To see the curves: ostro report {shlex.quote(short_path(result.folder))}"
