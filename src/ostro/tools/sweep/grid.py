"""From recipes and `KEY=A,B,C` to the runs of a sweep, with every mistake told before any work."""

import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from ostro.config.fields import UnusedKey
from ostro.config.loader import Overrides, RecipeLike
from ostro.config.recipe import Recipe
from ostro.data.build import trained_tokenizer
from ostro.data.packing import Packing
from ostro.data.validation import text_scored
from ostro.errors import InputError
from ostro.files import digest
from ostro.plugins.loading import loaded
from ostro.runs.folder import RunFolder
from ostro.runs.sweep_folder import RECIPE, Settings, SweepFolder
from ostro.setup.checks import check_names
from ostro.setup.opening import check_resume
from ostro.setup.resolving import as_read, draft_model, with_absolute_paths
from ostro.setup.trusting import load_trusted
from ostro.tools.data import open_data
from ostro.urls import redacted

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
            words = "%s also holds %d run(s) outside this grid, which `report` and `scaling` will see."
            log.info(words, self.folder.path, len(others))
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
    found: list[tuple[Settings, Recipe]] = []
    unused_in_all: dict[str, UnusedKey] = {}
    for (label, base), overrides in product(bases.items(), product(*choices)):
        recipe, unused = _without_unused_keys(
            partial(load_trusted, base, trust_code=trust_code, may_be_a_run=may_be_a_run), overrides
        )
        unused_in_all = unused if not found else {key: error for key, error in unused_in_all.items() if key in unused}
        settings = {RECIPE: label} if len(bases) > 1 else {}
        settings |= dict(_label(each, options) for each, options in zip(overrides, choices) if len(options) > 1)
        found.append((settings, recipe))
    if unused_in_all:
        raise next(iter(unused_in_all.values()))
    is_named = any(each.startswith("run_dir=") for each in grid)
    folder = SweepFolder(f"{found[0][1].run_dir}{'' if is_named else '-sweep'}")
    return Grid(folder, [_point(folder, *each) for each in found])


def _without_unused_keys(
    load: Callable[[Overrides], Recipe], overrides: Sequence[str]
) -> tuple[Recipe, dict[str, UnusedKey]]:
    """Load one point, with each key that has no effect there at its default. It may have one at other points."""
    unused: dict[str, UnusedKey] = {}
    while True:
        kept = [each for each in overrides if each.partition("=")[0] not in unused]
        try:
            recipe = load([*kept, *(f"{key}={json.dumps(error.default)}" for key, error in unused.items())])
            with loaded(recipe.plugins):
                check_names(recipe)
                draft_model(recipe)
            return recipe, unused
        except UnusedKey as error:
            if error.key in unused:
                raise
            unused[error.key] = error


def _label(override: str, options: list[str]) -> list[str]:
    """Return the key and the value to show. URLs that differ only in their secrets are numbered."""
    is_ambiguous = len(set(map(redacted, options))) < len(options)
    return (redacted(override) + (f"-{options.index(override) + 1}" if is_ambiguous else "")).split("=", 1)


def _by_label(recipes: Recipes) -> dict[str, RecipeLike]:
    """Label each recipe by its file's name, or by its path where two have the same name, or else by its number."""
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


def without_own_report(recipe: Recipe) -> Recipe:
    """A sweep has one page. Its runs write their own only if the recipe says so."""
    return recipe if "report" in recipe.trackers.model_fields_set else recipe.with_values({"trackers.report": False})


def with_one_tokenizer(grid: Grid) -> Grid:
    """Train one tokenizer on the text of all the runs that would each train their own, and keep it in the folder."""
    alike: dict[str, list[GridPoint]] = defaultdict(list)
    for point in grid.points:
        if point.recipe.tokenizer.train and not point.recipe.fork:
            alike[digest(point.recipe.tokenizer.plain())[:12]].append(point)
    changed = {}
    for key, points in alike.items():
        folder, section = (grid.folder.path / f"tokenizer-{key}").absolute(), points[0].recipe.tokenizer
        lists = [[s.model_copy(update={"weight": None, "name": None}) for s in p.recipe.data.train] for p in points]
        if all(each == lists[0] for each in lists) and not folder.exists():
            continue
        begun = {point.name: run for point in points if (run := grid.folder.run(point.name)).has_begun()}
        if not (folder / "tokenizer.json").exists():
            sources = {digest(each.plain()): each.plain() for listed in lists for each in listed}
            with loaded(points[0].recipe.plugins):
                if begun:
                    next(iter(begun.values())).tokenizer.save(folder)
                else:
                    on_all_text = points[0].recipe.with_values({"data.train": list(sources.values())})
                    trained_tokenizer(section, as_read(on_all_text)).save(folder)
        shared = section.plain() | {"train": None, "path": str(folder)}
        for point in (each for each in points if each.name not in begun or not begun[each.name].recipe.tokenizer.train):
            changed[point.name] = replace(point, recipe=point.recipe.with_values({"tokenizer": shared}))
    return replace(grid, points=[changed.get(point.name, point) for point in grid.points])


def check_grid(grid: Grid) -> None:
    """Refuse a grid whose recipe has changed since its runs began, and warn if its runs cannot be compared."""
    for point in grid.points:
        run = grid.folder.run(point.name)
        try:
            has_trained = run.has_begun() and run.last_step() > run.timeline.origin.step
        except InputError:  # one damaged run must not hold the others up
            continue
        try:
            if has_trained:
                check_resume(run, with_absolute_paths(point.recipe))
        except InputError as error:
            raise InputError(f"The sweep has changed since its runs began, so nothing is trained. {error}") from None
    kinds = {digest(_scored_inputs(point.recipe)): point.recipe for point in grid.points}
    with suppress(InputError):  # which that run's launch will tell
        if len(kinds) > 1 and not set.intersection(*map(_validation_sets, kinds.values())):
            log.warning(
                "These runs will not be ranked: they are not scored on the same text. `ostro eval` can rank them."
            )


def pinned_like_its_peers(grid: Grid, point: GridPoint) -> Recipe:
    """Give a run that has yet to begin the pins of those that have begun from inputs of the same names."""
    own, pins = _pinned_inputs(point.recipe), dict[str, str]()
    for other in () if grid.folder.run(point.name).has_begun() else grid.points:
        same = [pin for pin, inputs in _pinned_inputs(other.recipe).items() if inputs == own[pin] and pin not in pins]
        with suppress(InputError):
            if same and (run := RunFolder(other.recipe.run_dir or "")).has_begun():
                pins |= {pin: getattr(run.recipe.pins, pin) for pin in same}
    return point.recipe.with_values({f"pins.{pin}": value for pin, value in pins.items() if value})


def _pinned_inputs(recipe: Recipe) -> dict[str, object]:
    start, data = (recipe.model.start_from, recipe.fork), (recipe.data.train, recipe.data.validation)
    return {
        "weights": start,
        "data": data,
        "tokenizer": (start, recipe.tokenizer, recipe.tokenizer.train and recipe.data),
    }


def _scored_inputs(recipe: Recipe) -> object:
    data = recipe.data.plain() | {"seed": 0}
    return [recipe.tokenizer.plain(), recipe.model.start_from, data, recipe.eval.max_tokens]


def _validation_sets(recipe: Recipe) -> set[str]:
    """Identify what each set scores. The token cache names its files by their text and their tokenizer.

    A set that is scored whole is also known by its text alone, and then compares by bits per byte.
    """
    with loaded(recipe.plugins):
        recipe, corpus, _ = open_data(with_absolute_paths(recipe))
    found = set()
    for name, stream in corpus.validation.items():
        left_out = len(Packing(stream, recipe.data.seq_len).too_long) if recipe.data.packs(stream.is_chat) else 0
        parts = sorted(f"{part.tokens.path} {part.span}" for part in stream.parts)
        sample = [recipe.eval.max_tokens, stream.size > recipe.eval.max_tokens and recipe.data.seq_len]
        found.add(digest([name, parts, left_out, sample]))
        if not stream.is_chat and stream.size <= recipe.eval.max_tokens and not left_out:
            found.add(text_scored(recipe, corpus, name)["text_hash"])
    return found
