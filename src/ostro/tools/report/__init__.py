"""`report`: writes the HTML page of some runs, or of a sweep."""

from pathlib import Path

from ostro.runs.sweep_folder import SweepFolder
from ostro.setup.models import PathLike
from ostro.tools.html import named_paths, page_path, runs_in
from ostro.tools.ranking import label_of, read_sweep, section_of, without_seeds
from ostro.tools.report.run_page import write_report


def report(*runs: PathLike, out: PathLike | None = None) -> str:
    """Write one HTML page on a run, which may be live, or on several overlaid. Returns its path."""
    folders = runs_in(named_paths(runs))
    path = page_path(out or (runs[0] if len(runs) == 1 else "."), "report.html")
    if len(runs) == 1 and (sweep := SweepFolder(runs[0])).exists():
        result = read_sweep(sweep)
        bands = {Path(run.run_dir): label_of(without_seeds(run.settings)) or "all seeds" for run in result.runs}
        order = {place: index for index, place in enumerate(bands)}
        write_report(sorted(folders, key=lambda run: order.get(run.path, len(order))), path, section_of(result), bands)
    else:
        write_report(folders, path)
    return str(path)
