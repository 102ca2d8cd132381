"""`report` and `scaling`: looking at runs, and at many of them together."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ostro.errors import InputError
from ostro.files import local_path
from ostro.runs.folder import RunFolder
from ostro.runs.sweep_folder import SweepFolder
from ostro.setup.models import PathLike

if TYPE_CHECKING:
    from ostro.analysis.scaling import ScalingLaw


def _paths(sources: Sequence[PathLike]) -> list[Path]:
    """Without what `runs/sweep/*` brings along beside the runs."""
    if any(isinstance(source, list | tuple) for source in sources):
        raise InputError("Give each run as an argument of its own, as in report(*runs).")
    paths = [Path(source).expanduser() for source in sources]
    return [path for path in paths if not SweepFolder(path.parent).is_bookkeeping(path, paths)] or paths


def _runs_in(paths: Sequence[Path]) -> list[RunFolder]:
    """Run folders, or folders of them such as a sweep's."""
    runs = []
    for path in paths:
        within = [] if RunFolder(path).exists() else list(map(RunFolder, sorted(path.glob("*/"))))
        if SweepFolder(path).exists() and not any(run.exists() for run in within):
            raise InputError(f"No run of the sweep in {path} has begun yet.")
        runs += [run for run in within if run.exists()] or [RunFolder.existing(path)]
    if not runs:
        raise InputError("Name at least one run.")
    return runs


def _page(place: PathLike, name: str) -> Path:
    path = local_path(place, "The page")
    return path / name if path.is_dir() else path


def report(*runs: PathLike, out: PathLike | None = None) -> str:
    """Write one HTML page on a run, which may be live, or on several overlaid. Returns its path."""
    from ostro.analysis.ranking import label_of, read_sweep, without_seeds
    from ostro.analysis.sweep_tables import section_of
    from ostro.report.run_page import write_report

    folders = _runs_in(_paths(runs))
    path = _page(out or (runs[0] if len(runs) == 1 else "."), "report.html")
    if len(runs) == 1 and (sweep := SweepFolder(runs[0])).exists():
        result = read_sweep(sweep)
        bands = {Path(run.run_dir): label_of(without_seeds(run.settings)) or "all seeds" for run in result.runs}
        order = {place: index for index, place in enumerate(bands)}
        write_report(sorted(folders, key=lambda run: order.get(run.path, len(order))), path, section_of(result), bands)
    else:
        write_report(folders, path)
    return str(path)


def scaling(
    *sources: PathLike, flops: float | None = None, non_embedding: bool = False, out: PathLike | None = None
) -> "ScalingLaw":
    """Fit a scaling law to finished runs, or to CSV files of parameters, tokens and loss.

    `flops` asks for the best size at that budget, and `out` for a plot.
    """
    from ostro.analysis.points import points_of_runs, points_of_table
    from ostro.analysis.scaling import fit_law
    from ostro.report.html import write_page

    if flops is not None and not 0 < flops < math.inf:
        raise InputError(f"The budget is a positive number of FLOPs, such as 1e21, not {flops}.")
    paths = _paths(sources)
    folders = [path for path in paths if path.is_dir()]
    if non_embedding and not folders:
        raise InputError("A CSV file's parameters are taken as they are; only runs can leave embeddings out.")
    points = points_of_runs(_runs_in(folders), non_embedding) if folders else []
    points += [point for path in paths if path not in folders for point in points_of_table(path)]
    law = fit_law(points, flops)
    if out is None:
        return law
    out = _page(out, "scaling.html")
    write_page(out, ["scaling.js"], {"law": asdict(law), "points": [point._asdict() for point in points]})
    return replace(law, plot=os.fspath(out))
