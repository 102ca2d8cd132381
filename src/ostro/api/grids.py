"""From recipes and `KEY=A,B,C` to the runs of a sweep, with every mistake told before any work."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from ostro.config.loader import Overrides, RecipeLike
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.files import digest
from ostro.plugins.loading import loaded
from ostro.runs.sweep_folder import RECIPE, Settings, SweepFolder
from ostro.setup.plugin_checks import check_names
from ostro.setup.resolving import check_model
from ostro.setup.trusting import load_trusted

log = logging.getLogger("ostro")
MAX_RUNS = 1000
Recipes = RecipeLike | Sequence[RecipeLike]


@dataclass(frozen=True)
class GridPoint:
    name: str  # of its run folder
    settings: Settings
    recipe: Recipe  # with its own run_dir and mirror, and its code screened


@dataclass(frozen=True)
class Grid:
    folder: SweepFolder
    points: list[GridPoint]

    def record(self) -> None:
        names = {point.name: point.settings for point in self.points}
        if others := {file.parent.name for file in self.folder.path.glob("*/run.json")} - names.keys():
            log.warning(
                "%s also holds %d run(s) outside this grid, which `report` and `scaling` will see.",
                self.folder.path,
                len(others),
            )
        self.folder.write_grid(names)


def expand(recipes: Recipes, grid: Overrides, trust_code: bool, may_be_a_run: bool = True) -> Grid:
    if isinstance(grid, str | Mapping):
        raise InputError('A grid is a list, such as ["optim.lr=1e-3,3e-3", "seed=0,1,2"].')
    bases = _by_label(recipes)
    choices = [[f"{key}={value}" for value in _values(text)] for key, _, text in (each.partition("=") for each in grid)]
    if any("=" not in each for each in grid) or any(len(c) > 1 and c[0].startswith("run_dir=") for c in choices):
        raise InputError("A sweep takes KEY=A,B,C, and one run_dir under which its runs go.")
    if any(each.startswith(f"{RECIPE}=") for each in grid):
        raise InputError("To sweep over recipes, name them one after another, as in: ostro sweep a.yaml b.yaml")
    if (count := len(bases) * math.prod(map(len, choices))) > MAX_RUNS:
        raise InputError(f"This grid has {count:,} runs, and a sweep may have {MAX_RUNS:,}.")
    found = []
    for (label, base), overrides in product(bases.items(), product(*choices)):
        recipe = load_trusted(base, overrides, trust_code, may_be_a_run=may_be_a_run)
        with loaded(recipe.plugins):
            check_names(recipe)
            check_model(recipe)
        settings = {RECIPE: label} if len(bases) > 1 else {}
        settings |= dict(each.split("=", 1) for each, options in zip(overrides, choices) if len(options) > 1)
        found.append((settings, recipe))
    is_named = any(each.startswith("run_dir=") for each in grid)
    folder = SweepFolder(f"{found[0][1].run_dir}{'' if is_named else '-sweep'}")
    return Grid(folder, [_point(folder, *each) for each in found])


def _by_label(recipes: Recipes) -> dict[str, RecipeLike]:
    """Each goes by its file's name, or by its path where two have the same name, or else by its number."""
    if isinstance(recipes, str) and not Path(recipes).expanduser().exists():
        recipes = recipes.split(",")
    listed = [recipes] if isinstance(recipes, str | os.PathLike | Mapping | Recipe) else list(recipes)
    if not listed:
        raise InputError("Name at least one recipe.")
    paths = [os.fspath(each) if isinstance(each, str | os.PathLike) else str(n) for n, each in enumerate(listed, 1)]
    names = [re.sub(r"\.ya?ml$", "", Path(path).name) for path in paths]
    labels = [name if name and names.count(name) == 1 else path for name, path in zip(names, paths)]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise InputError(f"The recipe {twice} is named twice. To repeat a run, sweep over seeds, as with seed=0,1,2.")
    return dict(zip(labels, listed))


def _values(text: str) -> list[str]:
    """Split at commas that are outside brackets and quotes."""
    values = [""]
    depth = 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        if token == "," and not depth:
            values.append("")
            continue
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token, 0)
        values[-1] += token
    return list(dict.fromkeys(values))


def _point(folder: SweepFolder, settings: Settings, recipe: Recipe) -> GridPoint:
    name = ",".join(sorted(f"{key}={value}" for key, value in settings.items())) or "run"
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:120]
    name = name if safe == name else f"{safe}-{digest(name)[:6]}"
    places = {"run_dir": str(folder.path / name)}
    if recipe.checkpoint.mirror:
        places["checkpoint.mirror"] = f"{recipe.checkpoint.mirror.rstrip('/')}/{name}"
    return GridPoint(name, settings, recipe.with_values(places))
