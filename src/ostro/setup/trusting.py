"""No surprise code. A recipe that you train runs its plug-ins; those that come with a run need your trust."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ostro.config.fields import BUILT_IN, name_of, options_of
from ostro.config.loader import Overrides, RecipeLike, load_with_own_values
from ostro.config.recipe import TRAINING_KINDS, Plugin, R, Recipe, ResolvedRecipe, plugin_uses
from ostro.errors import InputError
from ostro.files import digest, file_digest
from ostro.plugins.code import is_trusted, read_code, trust
from ostro.runs.folder import RunFolder
from ostro.setup.downloading import fetch_origin

log = logging.getLogger("ostro")
_ADVICE = "If you have read that code and trust it, add --trust-code."


def load_trusted(
    recipe: RecipeLike,
    overrides: Overrides,
    trust_code: bool,
    trains: bool = True,
    needs: Collection[str] = TRAINING_KINDS,
    may_be_a_run: bool = True,
) -> Recipe:
    """Load a recipe as `load_recipe` does, with its plug-ins pinned by their hashes.

    Untrusted code is refused if it is of a kind that the command `needs`, and otherwise left out. Unless the recipe
    `may_be_a_run`, a run's code always needs trust.
    """
    loaded, own = load_with_own_values(recipe, overrides, fetch_origin)
    names = {Path(each.path).name for each in loaded.plugins}
    adopted = [each for each in _plugins_of_start(loaded) if Path(each.path).name not in names]
    if adopted and not trust_code and not all(map(_is_trusted, adopted)):
        raise InputError(
            f"The model of {loaded.model.start_from or 'a teacher'} needs the code in {adopted[0].copies}. {_ADVICE}"
        )
    is_from_a_run = not (trains and may_be_a_run) and _is_of_a_run(recipe)
    if not trust_code and (loaded.fork or is_from_a_run or not trains):
        may_be_inherited = is_from_a_run or (loaded.fork and isinstance(recipe, Recipe))
        loaded = _screened(loaded, needs, [] if may_be_inherited else _texts_in(own), watches=trains)
    return loaded.with_values({"plugins": [pinned(each).plain() for each in (*adopted, *loaded.plugins)]})


def trusted_recipe(run: RunFolder, trust_code: bool, needs: Collection[str]) -> ResolvedRecipe:
    """Return a run's recipe without untrusted code, for a command that runs only its plug-ins and its probes."""
    recipe = run.recipe.model_copy(update={"plugins": run.plugins})
    return recipe if trust_code else _screened(recipe.with_values({"eval.tasks": []}), needs, [], watches=True)


def plugins_for(run: RunFolder, trust_code: bool, needs: Collection[str], asked: bool = False) -> list[Plugin]:
    """Return a run's plug-ins if they are `asked` for or supply a kind in `needs`. Refuse untrusted ones."""
    if not asked and not any(use.kind in needs for use in plugin_uses(run.recipe)):
        return []
    if not trust_code and not all(map(_is_trusted, run.plugins)):
        raise InputError(
            f"This needs the plug-ins in {run.path / 'plugins'}, which you have not trained with. {_ADVICE}"
        )
    return run.plugins


def note_as_trusted(recipe: Recipe) -> None:
    """Record the code of a recipe that is being trained as trusted."""
    files = _loose_files(recipe)
    names = [*(f"{each.path} (sha256 {str(each.sha256)[:12]})" for each in recipe.plugins), *files]
    if names:
        log.info("Running the code of %s.", ", ".join(names))
        trust(filter(None, [*(each.sha256 for each in recipe.plugins), *map(_hash_of, files)]))


def _is_of_a_run(recipe: RecipeLike) -> bool:
    if not isinstance(recipe, str | os.PathLike):
        return False
    path = Path(recipe)
    return RunFolder(path).exists() or (path.name in ("recipe.yaml", "run.json") and RunFolder(path.parent).exists())


def pinned(plugin: Plugin) -> Plugin:
    is_folder = plugin.sha256 is None and (Path(plugin.path) / "__init__.py").is_file()
    if plugin.is_path or is_folder:
        plugin = plugin.model_copy(update={"path": str(Path(plugin.path).expanduser().absolute())})
    return plugin.model_copy(update={"sha256": read_code(plugin).sha256})


def _is_trusted(plugin: Plugin) -> bool:
    return plugin.sha256 is not None and is_trusted(plugin.sha256)


def _plugins_of_start(recipe: Recipe) -> list[Plugin]:
    """Return the plug-ins that build `model.from` and the frozen models. Once begun, a run has its own copies."""
    own = RunFolder(recipe.run_dir or "")
    found: dict[str, Plugin] = {}
    for name in filter(None, (recipe.model.start_from, *_texts_in(options_of(recipe.train.objective or "")))):
        start = Path(name).expanduser()
        runs = [*([own] if name == recipe.model.start_from else []), RunFolder(start), RunFolder(start.parent.parent)]
        with suppress(OSError):  # an option that is no path
            if (run := next((run for run in runs if run.has_begun()), None)) and run.recipe.model.plugin_parts:
                found |= {Path(each.path).name: each for each in run.plugins}
    return list(found.values())


def _loose_files(recipe: Recipe) -> list[str]:
    """List the code that is run in place, with no copy in the run: probe plug-ins and lm-eval task files."""
    return [*recipe.probes.plugins, *(each.task_file for each in recipe.eval.tasks if each.task_file)]


def _hash_of(file: str) -> str | None:
    """Hash a file of code. An lm-eval task's hash covers the files beside it, which it can include and call."""
    path = Path(file).expanduser()
    try:
        if path.suffix.lower() not in (".yaml", ".yml"):
            return file_digest(path)
        beside = [each for each in path.parent.iterdir() if each.suffix in (".py", ".yml") or "yaml" in each.name]
        return digest([file_digest(path), *(file_digest(each) for each in sorted(beside) if each.is_file())])
    except OSError:
        return None


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, list | dict):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def _screened(recipe: R, needs: Collection[str], written: list[str], watches: bool) -> R:
    """Refuse or drop untrusted code that the user has not `written`. A command that `watches` runs probes and tasks."""
    plugins = [each for each in recipe.plugins if not _is_trusted(each) and (each.copies or each.path not in written)]
    files = [
        file
        for file in (_loose_files(recipe) if watches else ())
        if not {file, f"lm-eval:{file}"} & set(written) and not is_trusted(_hash_of(file) or "none")
    ]
    if not plugins and not files:
        return recipe
    where = ", ".join(
        [*(f"{each.path} (copied in {each.copies})" if each.copies else each.path for each in plugins), *files]
    )
    if plugins and (needed := next((use for use in plugin_uses(recipe) if use.kind in needs), None)):
        raise InputError(
            f"The {needed.kind} {name_of(needed.choice)} needs code that you have not trained with: {where}. {_ADVICE}"
        )
    log.warning("Leaving out code that only watches, and that you have not trained with: %s. %s", where, _ADVICE)
    return _without(recipe, bool(plugins), files)


def _without(recipe: R, plugins: bool, files: list[str]) -> R:
    tasks = [each for each in recipe.eval.tasks if each.task_file not in files and not (plugins and each.is_plugin)]
    kept = [file for file in recipe.probes.plugins if file not in files]
    values: dict[str, Any] = {"eval.tasks": [each.plain() for each in tasks], "probes.plugins": kept}
    if plugins:
        values |= {"plugins": [], "callbacks": [], "trackers.custom": []}
    if plugins or kept != recipe.probes.plugins:
        for key in ("activations", "gradients", "parameters"):
            patterns = getattr(recipe.probes, key).items()
            values[f"probes.{key}"] = {
                pattern: [name for name in names if name in BUILT_IN["statistic"]] for pattern, names in patterns
            }
    return recipe.with_values(values)
