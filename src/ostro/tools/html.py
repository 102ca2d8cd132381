"""Self-contained HTML pages: a script, its data, and Plotly, with nothing to fetch."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ostro.errors import InputError
from ostro.files import local_path, refuse_to_overwrite, to_json, write_text
from ostro.runs.folder import RunFolder
from ostro.runs.sweep_folder import SweepFolder
from ostro.setup.models import PathLike

_PAGES = Path(__file__).parent / "pages"
_SHELL = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>Ostro</title>
<style>{style}</style>
<main></main>
<script id="data" type="application/json">{data}</script>
<script>{plotly}</script>
<script>{script}</script>
</html>
"""


def write_page(path: Path, scripts: list[str], data: dict[str, Any]) -> None:
    """Write one HTML page. Users' text reaches it only as JSON, which the scripts only ever set as text."""
    refuse_to_overwrite(path, "<title>Ostro</title>", "Move it away, or name another with --out.")
    spec = find_spec("plotly")  # importing it would take longer than writing the page
    assert spec and spec.origin
    page = _SHELL.format(
        style=(_PAGES / "style.css").read_text(encoding="utf-8"),
        data=to_json(data).replace("<", "\\u003c"),
        plotly=(Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        script="".join((_PAGES / name).read_text(encoding="utf-8") for name in ("common.js", *scripts)),
    )
    try:
        write_text(path, page, durable=False)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from None


def named_paths(sources: Sequence[PathLike]) -> list[Path]:
    """Return the arguments as paths, without the bookkeeping files that `runs/sweep/*` matches beside the runs."""
    if any(isinstance(source, list | tuple) for source in sources):
        raise InputError("Give each run as an argument of its own, as in report(*runs).")
    paths = [Path(source).expanduser() for source in sources]
    return [path for path in paths if not SweepFolder(path.parent).is_bookkeeping(path, paths)] or paths


def runs_in(paths: Sequence[Path]) -> list[RunFolder]:
    """Open the runs at `paths`, which are run folders, or folders of them such as a sweep's."""
    runs = []
    for path in paths:
        within = [] if RunFolder(path).exists() else list(map(RunFolder, sorted(path.glob("*/"))))
        if SweepFolder(path).exists() and not any(run.exists() for run in within):
            raise InputError(f"No run of the sweep in {path} has begun yet.")
        runs += [run for run in within if run.exists()] or [RunFolder.existing(path)]
    if not runs:
        raise InputError("Name at least one run.")
    return runs


def page_path(place: PathLike, name: str) -> Path:
    path = local_path(place, "The page")
    return path / name if path.is_dir() else path
