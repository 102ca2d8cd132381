"""`report`, `sweep` and `scaling`: looking at runs, and at many of them together."""

import csv
import io
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import TYPE_CHECKING

from ostro.api.models import PathLike
from ostro.api.resolving import resolve_model
from ostro.api.training import train
from ostro.config.loader import RecipeLike, load_recipe
from ostro.errors import InputError, RunError
from ostro.files import digest, write_text
from ostro.model import cost
from ostro.runs.folder import RunFolder

if TYPE_CHECKING:
    from ostro.analysis.scaling import ScalingLaw

log = logging.getLogger("ostro")
MOST_RUNS = 1000


def _runs_in(paths: Sequence[PathLike]) -> list[RunFolder]:
    """Run folders, or folders of them such as a sweep's."""
    runs = []
    for path in map(Path, paths):
        within = (
            [] if RunFolder(path).exists() else [RunFolder(file.parent) for file in sorted(path.glob("*/run.json"))]
        )
        runs += [run for run in within if run.exists()] or [RunFolder.existing(path)]
    if not runs:
        raise InputError("Name at least one run.")
    return runs


def report(*runs: PathLike, out: PathLike | None = None) -> str:
    """Write one HTML page on a run, which may be live, or on several overlaid. Returns its path."""
    from ostro.analysis.report import write_report

    folders = _runs_in(runs)
    path = Path(out or (Path(runs[0]) if len(runs) == 1 else Path()) / "report.html").expanduser()
    write_report(folders, path)
    return str(path)


def scaling(
    *sources: PathLike, flops: float | None = None, non_embedding: bool = False, out: PathLike | None = None
) -> "ScalingLaw":
    """Fit a scaling law to finished runs, or to CSV files of parameters, tokens and loss.

    `flops` asks for the best size at that budget, and `out` for a plot.
    """
    from ostro.analysis.page import write_page
    from ostro.analysis.points import points_of_runs, points_of_table
    from ostro.analysis.scaling import fit_law

    if flops is not None and not 0 < flops < math.inf:
        raise InputError(f"The budget is a positive number of FLOPs, such as 1e21, not {flops}.")
    folders = [source for source in sources if Path(source).is_dir()]
    if non_embedding and not folders:
        raise InputError("A CSV file's parameters are taken as they are; only runs can leave embeddings out.")
    points = points_of_runs(_runs_in(folders), non_embedding) if folders else []
    points += [point for source in sources if source not in folders for point in points_of_table(Path(source))]
    law = fit_law(points, flops)
    if out is None:
        return law
    write_page(Path(out), "scaling.js", {"law": asdict(law), "points": [point._asdict() for point in points]})
    return replace(law, plot=os.fspath(out))


@dataclass(frozen=True)
class SweptRun:
    settings: dict[str, str]
    run_dir: str
    state: str  # finished, stopped or failed
    parameters: int
    tokens: int | None = None
    flops: int | None = None
    loss: float | None = None  # on the first validation set, at the end


@dataclass(frozen=True)
class SeedGroup:
    settings: dict[str, str]
    seeds: int
    mean: float
    deviation: float | None  # the sample standard deviation


@dataclass(frozen=True)
class Sweep:
    folder: str
    runs: list[SweptRun]
    groups: list[SeedGroup]  # over seeds, best first, if the seed was swept
    finished: bool


def sweep(recipe: RecipeLike, grid: Sequence[str], *, nproc: int | None = None) -> Sweep:
    """Train every combination of overrides such as `model.width=64,128`, one after another.

    Calling it again goes on where it stopped. A run that fails does not stop the others.
    """
    choices = [[f"{key}={value}" for value in _values(text)] for key, _, text in (each.partition("=") for each in grid)]
    if any("=" not in each for each in grid) or any(len(c) > 1 and c[0].startswith("run_dir=") for c in choices):
        raise InputError("A sweep takes KEY=A,B,C, and one run_dir under which its runs go.")
    if (count := math.prod(map(len, choices))) > MOST_RUNS:
        raise InputError(f"This grid has {count:,} runs, and a sweep may have {MOST_RUNS:,}.")
    combinations = list(product(*choices))
    recipes = [load_recipe(recipe, combination) for combination in combinations]  # every mistake before any work
    for each in recipes:
        resolve_model(each, None if each.model.start_from else 1)
    named = any(each.startswith("run_dir=") for each in grid)
    folder, runs = Path(f"{recipes[0].run_dir}{'' if named else '-sweep'}").expanduser(), list[SweptRun]()
    for number, (combination, loaded) in enumerate(zip(combinations, recipes), 1):
        varied = [setting for setting, options in zip(combination, choices) if len(options) > 1]
        log.info("Run %d of %d: %s", number, count, " ".join(varied))
        runs.append(_run_one(loaded, folder / _folder_name(varied), dict(s.split("=", 1) for s in varied), nproc))
        _write_table(folder / "sweep.csv", runs)
        if runs[-1].state == "stopped":
            break
    return Sweep(str(folder), runs, _over_seeds(runs), len(runs) == count and runs[-1].state != "stopped")


def _values(text: str) -> list[str]:
    """Split at commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        values = [*values, ""] if token == "," and not depth else [*values[:-1], values[-1] + token]
    return list(dict.fromkeys(values))


def _folder_name(settings: list[str]) -> str:
    name = ",".join(settings) or "run"
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:120]
    return name if safe == name else f"{safe}-{digest(name)[:6]}"


def _run_one(recipe: RecipeLike, path: Path, settings: dict[str, str], nproc: int | None) -> SweptRun:
    from ostro.analysis.points import final_loss

    run = RunFolder(path)
    try:
        result = train(recipe, {"run_dir": str(path)}, nproc=nproc)
    except RunError as error:
        if not run.exists():
            raise
        log.warning("%s failed: %s", path.name, error)
        return SweptRun(settings, str(path), "failed", cost.parameters(run.recipe.model))
    state, size = "finished" if result.finished else "stopped", cost.parameters(run.recipe.model)
    return SweptRun(settings, str(path), state, size, result.tokens, result.flops, final_loss(run))


def _write_table(path: Path, runs: list[SweptRun]) -> None:
    """The finished runs, as `scaling` reads them."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*runs[0].settings, "parameters", "tokens", "flops", "loss"])
    writer.writerows([*r.settings.values(), r.parameters, r.tokens, r.flops, r.loss] for r in runs if r.loss)
    write_text(path, text.getvalue())


def _over_seeds(runs: list[SweptRun]) -> list[SeedGroup]:
    losses: dict[tuple[tuple[str, str], ...], list[float]] = {}
    for run in runs:
        if run.loss is not None and "seed" in run.settings:
            losses.setdefault(tuple(pair for pair in run.settings.items() if pair[0] != "seed"), []).append(run.loss)
    groups = [
        SeedGroup(dict(key), len(each), mean(each), stdev(each) if each[1:] else None) for key, each in losses.items()
    ]
    return sorted(groups, key=lambda group: group.mean)
