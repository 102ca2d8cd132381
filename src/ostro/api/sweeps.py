"""`sweep`: a grid of runs, and its table."""

import csv
import io
import logging
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean, stdev

from ostro.api.training import Request, launch_training
from ostro.config.loader import RecipeLike
from ostro.config.recipe import Recipe
from ostro.errors import InputError, RunError
from ostro.files import digest, write_text
from ostro.model import cost
from ostro.plugins.loading import loaded
from ostro.progress import printable
from ostro.runs.folder import RunFolder
from ostro.runtime.launch import interruptible
from ostro.setup.opening import check_paths
from ostro.setup.plugin_checks import check_names
from ostro.setup.ranks import check_ranks
from ostro.setup.resolving import check_model
from ostro.setup.trusting import load_trusted

log = logging.getLogger("ostro")
MAX_RUNS = 1000


@dataclass(frozen=True)
class SweptRun:
    settings: dict[str, str]
    run_dir: str
    state: str  # finished, stopped or failed
    parameters: int | None  # unknown if it could not begin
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


def sweep(recipe: RecipeLike, grid: Sequence[str], *, nproc: int | None = None, trust_code: bool = False) -> Sweep:
    """Train every combination of overrides such as `model.width=64,128`, one after another.

    Calling it again goes on where it stopped. A run that fails does not stop the others.
    """
    return interruptible(lambda: _sweep(recipe, grid, nproc, trust_code))


def _sweep(recipe: RecipeLike, grid: Sequence[str], nproc: int | None, trust_code: bool) -> Sweep:
    choices = [[f"{key}={value}" for value in _values(text)] for key, _, text in (each.partition("=") for each in grid)]
    if any("=" not in each for each in grid) or any(len(c) > 1 and c[0].startswith("run_dir=") for c in choices):
        raise InputError("A sweep takes KEY=A,B,C, and one run_dir under which its runs go.")
    if (count := math.prod(map(len, choices))) > MAX_RUNS:
        raise InputError(f"This grid has {count:,} runs, and a sweep may have {MAX_RUNS:,}.")
    combinations = list(product(*choices))
    recipes = [load_trusted(recipe, combination, trust_code) for combination in combinations]
    for each in recipes:  # every mistake before any work
        with loaded(each.plugins):
            check_names(each)
            check_model(each)
        check_paths(each)
        if nproc is not None:
            check_ranks(each, nproc)
    named = any(each.startswith("run_dir=") for each in grid)
    folder, runs = Path(f"{recipes[0].run_dir}{'' if named else '-sweep'}").expanduser(), list[SweptRun]()
    varied = [[setting for setting, options in zip(each, choices) if len(options) > 1] for each in combinations]
    if others := {file.parent.name for file in folder.glob("*/run.json")} - set(map(_folder_name, varied)):
        log.warning(
            "%s also holds %d run(s) outside this grid, which `report` and `scaling` will see.", folder, len(others)
        )
    began, finished = time.time(), True  # a time limit is the whole sweep's
    for number, (settings, each) in enumerate(zip(varied, recipes), 1):
        log.info("Run %d of %d: %s", number, count, " ".join(settings))
        run, must_end = _run_one(each, folder / _folder_name(settings), settings, nproc, began)
        runs.append(run)
        _write_table(folder / "sweep.csv", runs)
        if must_end and (run.state == "stopped" or number < count):
            finished = False
            break
    return Sweep(str(folder), runs, _over_seeds(runs), finished)


def _values(text: str) -> list[str]:
    """Split at commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        values = [*values, ""] if token == "," and not depth else [*values[:-1], values[-1] + token]
    return list(dict.fromkeys(values))


def _folder_name(settings: list[str]) -> str:
    name = ",".join(sorted(settings)) or "run"
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:120]
    return name if safe == name else f"{safe}-{digest(name)[:6]}"


def _run_one(recipe: Recipe, path: Path, varied: list[str], nproc: int | None, began: float) -> tuple[SweptRun, bool]:
    """The run, and whether the sweep is to stop too, which it does not for a callback."""
    from ostro.analysis.points import final_loss

    run, settings = RunFolder(path), dict(each.split("=", 1) for each in varied)
    places = {"run_dir": str(path)}
    if recipe.checkpoint.mirror:
        places["checkpoint.mirror"] = f"{recipe.checkpoint.mirror.rstrip('/')}/{path.name}"
    try:
        result = launch_training(recipe, places, Request(nproc, trust_code=True, began=began))
    except (InputError, RunError) as error:
        log.warning("%s failed: %s", path.name, error)
        size = cost.parameters(run.recipe.model) if run.exists() else None
        return SweptRun(settings, str(path), "failed", size), False
    state, size = "finished" if result.finished else "stopped", cost.parameters(run.recipe.model)
    must_end = result.signalled or result.reason == "time limit"
    return SweptRun(settings, str(path), state, size, result.tokens, result.flops, final_loss(run)), must_end


def _write_table(path: Path, runs: list[SweptRun]) -> None:
    """The finished runs, as `scaling` reads them."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(_as_text, runs[0].settings), "parameters", "tokens", "flops", "loss"])
    for run in runs:
        if run.loss:
            writer.writerow([*map(_as_text, run.settings.values()), run.parameters, run.tokens, run.flops, run.loss])
    write_text(path, text.getvalue())


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless an apostrophe comes first."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]+(e[+-]?\d+)?", cell)
    return ("'" if is_formula else "") + printable(cell)


def _over_seeds(runs: list[SweptRun]) -> list[SeedGroup]:
    losses: dict[tuple[tuple[str, str], ...], list[float]] = {}
    for run in runs:
        if run.loss is not None and "seed" in run.settings:
            losses.setdefault(tuple(pair for pair in run.settings.items() if pair[0] != "seed"), []).append(run.loss)
    groups = [
        SeedGroup(dict(key), len(each), mean(each), stdev(each) if each[1:] else None) for key, each in losses.items()
    ]
    return sorted(groups, key=lambda group: group.mean)
