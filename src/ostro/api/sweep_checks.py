"""Keeps a sweep's runs comparable, and says before any compute is spent where they cannot be."""

import logging
from contextlib import suppress

from ostro.api.corpora import open_data
from ostro.api.grids import Grid, GridPoint
from ostro.config.recipe import Recipe
from ostro.data.packing import Packing
from ostro.errors import InputError
from ostro.files import digest
from ostro.plugins.loading import loaded
from ostro.runs.folder import RunFolder
from ostro.setup.opening import check_resume
from ostro.setup.resolving import with_absolute_paths

log = logging.getLogger("ostro")


def check_grid(grid: Grid) -> None:
    """Refuse a grid whose recipe is no longer that of the runs which it has already."""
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
            log.warning("These runs will not be ranked: they have no validation text and tokenizer in common.")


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
    return [
        recipe.tokenizer.plain(),
        recipe.model.start_from,
        recipe.data.plain() | {"seed": 0},
        recipe.eval.max_tokens,
    ]


def _validation_sets(recipe: Recipe) -> set[str]:
    """Identify what each set scores. The token cache names its files by their text and their tokenizer."""
    with loaded(recipe.plugins):
        recipe, corpus, _ = open_data(with_absolute_paths(recipe))
    found = set()
    for name, stream in corpus.validation.items():
        left_out = len(Packing(stream, recipe.data.seq_len).too_long) if recipe.data.packs(stream.is_chat) else 0
        parts = sorted(f"{part.tokens.path} {part.span}" for part in stream.parts)
        found.add(digest([name, parts, left_out, recipe.eval.max_tokens]))
    return found
