"""Loads a recipe: files that extend one another, then overrides, then validation."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ostro.config.architecture import EXPERT_SHAPES, MODEL_KINDS, RESOLVED_KEYS, ROUTING
from ostro.config.data import Source, default_name
from ostro.config.fields import BUILT_IN, WITHOUT_PLUGINS, Needs, OneOf, ReplacedBy, Shorthand, Trait, UnusedKey
from ostro.config.presets import settings_for, under_mup
from ostro.config.recipe import Recipe
from ostro.config.schema import describe_mistakes, keys_with, properties
from ostro.config.yaml_text import MAX_DEPTH, parse_yaml, read_yaml
from ostro.errors import InputError, nearest
from ostro.files import digest, local_path, read_json
from ostro.urls import copy_name, hide, is_url, redacted

log = logging.getLogger("ostro")
SHIPPED = Path(__file__).parent / "recipes"
MAX_FILES = 64
_RUN_RECIPES = ("recipe.yaml", "run.json")  # the second has the original of the first

RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | Recipe
Overrides = Sequence[str] | Mapping[str, Any]
Fetch = Callable[[str, dict[str, Any], Path], Path]  # ("fork" or "model", that section, the run folder) -> a copy

_PLAIN_SECTIONS = {key for key, field in Recipe.model_fields.items() if isinstance(field.default, BaseModel)}
_PLAIN_SECTIONS -= {"tokenizer"}
_SOURCES = ("data.train", "data.validation")
_FIRST_OVERRIDES = ("fork.from", "size", "model.from", "model.implementation")  # which undo others


@dataclass
class _Layer:
    values: dict[str, Any]
    origins: dict[str, str]  # dotted key -> where it was written
    is_size: bool = False  # what a `size` stands for
    run: Path | None = None  # the run folder whose resolved recipe this is


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(recipe: RecipeLike, overrides: Overrides = ()) -> Recipe:
    """Read a file, a shipped recipe or a mapping, with overrides such as `optim.lr=1e-3`."""
    return load_with_own_values(recipe, overrides)[0]


def load_with_own_values(
    recipe: RecipeLike, overrides: Overrides = (), fetch: Fetch | None = None
) -> tuple[Recipe, dict[str, Any]]:
    """Load a recipe, and also return its values as written, without those that a fork takes from its parent.

    `fetch` gives the local copy that stands for a URL in `fork.from` or `model.from`.
    """
    name = "run"
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(recipe, Mapping):
        layers = _expand(_Layer(_with_plain_paths(recipe), {"": "the recipe"}), Path(), [], [])
    else:
        path = _find(os.fspath(recipe), Path())
        name = path.stem
        layers = _read(path, [], [])
        if layers[-1].run:  # which may have been moved
            layers[-1].values["run_dir"] = str(path.parent)
    layers += _override_layers(overrides)
    own = _flatten(layers).values
    run_dir = own.get("run_dir") or f"runs/{name}"
    folder = local_path(str(run_dir), "run_dir")
    if fetch:
        _download_start(layers, folder, fetch)
    _note_withdrawn_choices(layers)
    _drop_others_mirrors(layers, folder)
    if isinstance(parent := _section(_flatten(layers), "fork").get("from"), str):
        inherited = _inherited(folder, Path(parent).expanduser())
        _drop_others_mirrors(inherited, folder)
        layers = _of_a_fork(inherited, _without_withdrawn_model(layers))
    if base_width := _section(_flatten(layers), "model").get("base_width"):
        layers = [_Layer(under_mup(each.values, base_width), {}) if each.is_size else each for each in layers]
    merged = _flatten(layers)
    merged.values |= {"run_dir": run_dir, "pins": merged.values.get("pins") or {}}
    try:
        context = None if merged.values.get("plugins") else WITHOUT_PLUGINS
        return Recipe.model_validate(merged.values, context=context), own
    except ValidationError as error:
        words, first = redacted(describe_mistakes(error, merged.values, merged.origins)), error.errors()[0]
        if isinstance(unused := first.get("ctx", {}).get("error"), UnusedKey):
            raise UnusedKey(words, ".".join([*map(str, first["loc"]), unused.key]), unused.default) from None
        raise InputError(words) from None


def _download_start(layers: list[_Layer], folder: Path, fetch: Fetch) -> None:
    """Put a local copy in place of the URL that a run's first weights come from, and pin the URL."""
    own = _flatten(layers)
    key = "fork" if _section(own, "fork").get("from") else "model"
    url = place = _section(own, key).get("from")
    if not is_url(place) and isinstance(pinned := _section(own, "pins").get("url"), str):
        if copy_name(pinned) not in Path(str(place)).parts:  # a resolved recipe has that, unless it has been edited
            layers.append(_Layer({"pins": {"url": None}}, {}))
            return
        url = pinned + "".join(re.findall(r"/checkpoints/step-\d+$", str(place)))
    if isinstance(url, str) and is_url(url):
        copy = str(fetch(key, _section(own, key) | {"from": hide(url)}, folder))
        for layer in layers:
            if _section(layer, key).get("from") == place:
                layer.values[key] = layer.values[key] | {"from": copy}
        layers.append(_Layer({"pins": {"url": re.sub(r"/checkpoints/step-\d+/?$", "", hide(url))}}, {}))


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() or any(folder.glob("checkpoints/step-*/manifest.json"))


def _run_of(recipe: Path) -> Path | None:
    """Return the run folder, if the file is a run's resolved recipe."""
    return recipe.parent if recipe.name in _RUN_RECIPES and _is_run(recipe.parent) else None


def _find(name: str, folder: Path, asker: Path | None = None) -> Path:
    if is_url(name):
        raise InputError(f"A recipe is a local file, and not a URL like {hide(name)}. Download it first.")
    path = folder / Path(name).expanduser()
    for candidate in (path, *(path / file for file in _RUN_RECIPES), SHIPPED / f"{name}.yaml", SHIPPED / name):
        if candidate.is_file():
            return candidate
    shipped = shipped_recipes()
    if "=" in name and not asker:
        raise InputError(f"The recipe comes before the overrides, as in: quickstart {redacted(name)}")
    raise InputError(
        f"{f'{asker} extends {name}, but there' if asker else 'There'} is no recipe at {path}. "
        f"Give a YAML file, or a shipped recipe such as {nearest(name, shipped)} ({', '.join(shipped)})."
    )


def _read(path: Path, chain: list[Path], seen: list[Path]) -> list[_Layer]:
    if path.resolve() in chain:
        raise InputError(f"`extends` goes round in a circle: {' -> '.join(map(str, [*chain, path]))}.")
    seen.append(path)
    if len(seen) > MAX_FILES:
        raise InputError(f"{chain[0]} extends over {MAX_FILES} files, which is the most that a recipe may.")
    if path.name == "run.json" and "origin" in (record := read_json(path)):
        if not isinstance(record.get("recipe"), dict):
            raise InputError(f"{path.with_name('recipe.yaml')} is missing, and this run has no other copy. Restore it.")
        return [_Layer(_with_plugins_found(record["recipe"], path), {"": str(path)}, run=_run_of(path))]
    try:
        values, lines = read_yaml(path, path.with_name("run.json") if _run_of(path) else None)
    except InputError as error:
        if path.suffix.lower() in (".yaml", ".yml"):
            raise
        raise InputError(f"{error} To train on it as text, write: quickstart data.train={path}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold keys and values, such as `data: {{train: corpus.txt}}`.")
    # A section whose keys have all been commented out says nothing.
    values = {key: value for key, value in values.items() if value is not None or key not in _PLAIN_SECTIONS}
    origins = {key: f"{path}, line {line}" for key, line in lines.items()}
    layer = _Layer(_with_plugins_found(values, path), origins, run=_run_of(path))
    return _expand(layer, path.parent, [*chain, path.resolve()], seen)


def _with_plugins_found(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Locate a recipe file's plug-ins: a run's copies, or files beside it that are not in the current folder."""

    def found(plugin: Any) -> Any:
        if isinstance(plugin, dict | str) and _run_of(path):
            return Shorthand("path").expand(plugin) | {"copies": str(path.parent.absolute() / "plugins")}
        is_beside = isinstance(plugin, str) and plugin.endswith(".py") and (path.parent / plugin).is_file()
        return str(path.parent / plugin) if is_beside and not Path(plugin).exists() else plugin

    plugins = values.get("plugins")
    return values | {"plugins": list(map(found, plugins))} if isinstance(plugins, list) else values


def _expand(layer: _Layer, folder: Path, chain: list[Path], seen: list[Path]) -> list[_Layer]:
    """Return the layers that this one extends, in order, and then itself."""
    bases = layer.values.pop("extends", None) or []
    asker = chain[-1] if chain else None
    layers = []
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise InputError(f"{asker or 'The recipe'}: `extends` takes a path, a name or a list of them.")
        layers += _read(_find(base, folder, asker), chain, seen)
    return [*layers, *_sized(layer)]


def _sized(layer: _Layer) -> list[_Layer]:
    """Expand `size` into a layer of its own, which gives way to the keys beside it and after it."""
    if "size" not in layer.values:
        return [layer]
    return [_Layer(settings_for(layer.values.pop("size")), {}, is_size=True), layer]


def _inherited(own: Path, parent: Path) -> list[_Layer]:
    """Read the recipe that a fork starts from: its parent's, or once begun its own, whatever becomes of the parent."""
    begun = [own] if (own / "checkpoints").exists() else []
    for folder in (*begun, parent, parent.parent.parent):  # the parent may be named by one of its checkpoints
        files = [folder / name for name in _RUN_RECIPES if (folder / name).is_file()]
        if files and _is_run(folder):
            layers = _read(files[0], [], [])
            layers[-1].values.pop("fork", None)
            layers[-1].values.pop("pins", None)
            layers[-1].values = _without_kernels(layers[-1])  # `setup.kernels` keeps those that still suit
            return layers
    return []


def _of_a_fork(inherited: list[_Layer], layers: list[_Layer]) -> list[_Layer]:
    """Put a fork's layers after its parent's, without what is `ANEW_IN_A_FORK`. Their exclusions add up."""
    is_forking = [bool(_section(layer, "fork")) for layer in layers]
    for layer in (*inherited, *layers[: len(layers) - 1 - is_forking[::-1].index(True)]):
        theirs, ours = (list(map(str, _section(each, "fork").values())) for each in (layer, _flatten(layers)))
        if layer.run and theirs != ours:
            for section, name in (key.split(".") for key in keys_with(Trait.ANEW_IN_A_FORK)):
                _section(layer, section).pop(name, None)
    old, new = (_section(_flatten(each), "data").get("exclude") for each in (inherited, layers))
    if not (isinstance(old, list) and isinstance(new, list) and new):
        return [*inherited, *layers]
    known = set(map(digest, old))
    both = [*old, *(each for each in new if digest(each) not in known)]
    return [*inherited, *layers, _Layer({"data": {"exclude": both}}, {})]


def _drop_others_mirrors(layers: list[_Layer], run_dir: Path) -> None:
    """Drop another run's `checkpoint.mirror`, from which a new run_dir would be restored, and not trained."""
    for layer in layers:
        if layer.run and layer.run.resolve() != run_dir.resolve():
            _section(layer, "checkpoint").pop("mirror", None)


def _without_withdrawn_model(layers: list[_Layer]) -> list[_Layer]:
    """Drop the model keys that a `model.from` discards, so that they do not overrule those of a fork's parent."""
    first = next((index for index, layer in enumerate(layers) if _section(layer, "model").get("from")), 0)
    if not first:
        return layers
    before = _flatten(layers[:first])
    return [_Layer(_without_own_model(before), before.origins), *layers[first:]]


def _override_layers(overrides: Overrides) -> Iterable[_Layer]:
    if isinstance(overrides, str):
        raise InputError(f"Overrides are a list or a dictionary, such as [{overrides!r}].")
    pairs = _with_plain_paths(overrides).items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    seen: dict[str, Any] = {}
    for key, value in sorted(pairs, key=lambda pair: pair[0] not in _FIRST_OVERRIDES):
        if key in seen:
            raise InputError(f"The overrides give {key} twice. Keep one of the two.")
        if key == "extends" or key.count(".") >= MAX_DEPTH:
            raise InputError(f"{key} cannot be an override. Write it in a recipe file.")
        if key == "model.preset" and value and seen.get("model.from"):
            raise InputError("The overrides give model.from and model.preset, which are two models. Keep one of them.")
        seen[key] = value
        for part in reversed(key.split(".")):
            value = {part: value}
        yield from _sized(_Layer(value, {key: "overrides"}))


def _with_plain_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_plain_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_plain_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise InputError(f"An override is KEY=VALUE, such as optim.lr=1e-3, but this one is {redacted(text)!r}.")
    if value.startswith(("[", "{", '"', "'")) or value in ("null", "~"):
        return key, parse_yaml(value, f"The override of {key}")[0]
    return key, value  # text stays text; the schema reads it as a number or a flag where one belongs


def _flatten(layers: list[_Layer]) -> _Layer:
    merged, has_resolved_plan = _Layer({}, {}), False
    for layer in layers:
        if _section(layer, "model").get("from") and not _section(merged, "model").get("from"):
            merged.values = _without_own_model(merged)
        if _is_transformers(layer) and not _is_transformers(merged):  # whose class replaces the architecture so far
            kept = {key: value for key, value in _section(merged, "model").items() if key in ("from", "config")}
            merged.values = merged.values | {"model": {key: value for key, value in kept.items() if value}}
        if has_resolved_plan and any(_sets(layer, key) for key in keys_with(Trait.DECIDES_KERNELS)):
            merged.values, has_resolved_plan = _without_kernels(merged), False
        has_resolved_plan |= _section(layer, "model").keys() >= RESOLVED_KEYS and _sets(layer, "runtime.kernels")
        replaced = [pin for pin, by in properties(ReplacedBy, "pins") if any(_sets(layer, key) for key in by.keys)]
        kept = {pin: value for pin, value in _section(merged, "pins").items() if pin not in replaced}
        merged.values = _merge(merged.values | {"pins": kept}, layer.values, "")
        merged.origins |= layer.origins
    return merged


def _section(layer: _Layer, name: str) -> dict[str, Any]:
    return found if isinstance(found := layer.values.get(name), dict) else {}


def _sets(layer: _Layer, key: str) -> bool:
    section, _, name = key.partition(".")
    return name in _section(layer, section) if name else section in layer.values


def _without_kernels(layer: _Layer) -> dict[str, Any]:
    return layer.values | {"runtime": {k: v for k, v in _section(layer, "runtime").items() if k != "kernels"}}


def _is_transformers(layer: _Layer) -> bool:
    return _section(layer, "model").get("implementation") == "transformers"


def _without_own_model(earlier: _Layer) -> dict[str, Any]:
    """Drop the architecture and the tokenizer that were to be trained, since `model.from` brings its own."""
    kept = {key: v for key, v in _section(earlier, "model").items() if "dropout" in key or v == "transformers"}
    values = earlier.values | {"model": kept}
    if _section(earlier, "tokenizer").get("train"):
        del values["tokenizer"]
    return values


def _note_withdrawn_choices(layers: list[_Layer]) -> None:
    """Warn if `model.from` discards a mixture, a plug-in part or muP, which the user may well mean to keep."""
    first = next((index for index, layer in enumerate(layers) if _section(layer, "model").get("from")), 0)
    earlier = _section(_flatten(layers[:first]), "model")
    kept = _section(_flatten(layers), "model")
    choices = (*EXPERT_SHAPES, *ROUTING, *MODEL_KINDS, "base_width")
    given = [key for key in choices if earlier.get(key) and earlier[key] not in BUILT_IN.get(key, ())]
    lost = [key for key in given if key not in kept]
    if lost and not earlier.keys() >= RESOLVED_KEYS:
        log.warning(
            "model.from brings its own architecture, so these keys of the recipe have no effect: %s. To keep one, "
            "give it beside model.from.",
            ", ".join(f"model.{key}" for key in lost),
        )


def _merge(old: Any, new: Any, key: str) -> Any:
    if not isinstance(new, dict) or key in keys_with(Trait.REPLACED_WHOLE):
        return new
    if short := dict(properties(Shorthand)).get(key):
        old = short.expand(old)
    if key in _SOURCES and isinstance(old, dict):  # a lone source, which `new` may name by its number or its name
        picks_it = all(each.isdigit() or (each == _source_name(old) and isinstance(new[each], dict)) for each in new)
        old = [old] if picks_it else old
    if isinstance(old, list):
        return _merge_into_list(old, new, key)
    merged = old.copy() if isinstance(old, dict) and not _starts_afresh(old, new, key) else {}
    for name in _withdrawn(merged, new, key):
        merged.pop(name, None)
    for name, value in new.items():
        merged[name] = _merge(merged.get(name), value, f"{key}.{name}".lstrip("."))
    return merged


def _withdrawn(old: dict[str, Any], new: dict[str, Any], section: str) -> list[str]:
    """List a section's earlier keys that its `new` ones replace, or leave without effect."""
    groups = properties(OneOf, section)
    chosen = {each.group for name, each in groups if new.get(name) is not None}
    rivals = [name for name, each in groups if each.group in chosen and each.yields and new.get(name) is None]
    unused = [name for name, need in properties(Needs, section) if need.key in new and not need.test(new[need.key])]
    has_other_optimizer = section == "optim" and "name" in new and old.get("name", new["name"]) != new["name"]
    return [*rivals, *unused, *(["options"] if has_other_optimizer else [])]


def _starts_afresh(old: dict[str, Any], new: dict[str, Any], key: str) -> bool:
    """Return whether a new mapping replaces the old one, and is not merged with it.

    A step belongs to its run and an option to its plug-in. A resolved model leaves a preset nothing to decide.
    """
    if (key, Shorthand("name")) in properties(Shorthand):
        return new.get("name", old.get("name")) != old.get("name")
    if key == "model.rope_scaling":  # YaRN finds its own settings
        return new.get("kind") == "yarn" and old.get("kind", "yarn") != "yarn"
    if key == "model" and old.keys() >= RESOLVED_KEYS:
        return new.get("preset") not in (None, old.get("preset"))
    return key == "fork" and "from" in old and new.get("from", old["from"]) != old["from"]


def _source_name(source: Any) -> str:
    given = source if isinstance(source, dict) else {"path": source}
    return str(given.get("name") or default_name(str(given.get("path") or given.get("dataset"))))


def _merge_into_list(old: list[Any], new: dict[str, Any], key: str) -> Any:
    """Merge into a list: `data.train.1.weight=2` changes one item, and `data.train.field=body` the only item."""
    if key in _SOURCES:  # `data.train.web.weight=2` names a source
        names = [_source_name(each) for each in old]
        is_named = {name: names.count(name) == 1 and isinstance(value, dict) for name, value in new.items()}
        new = {str(names.index(name)) if is_named[name] else name: value for name, value in new.items()}
        if unknown := [name for name in new if not str(name).isdigit() and name not in Source.model_fields and old[1:]]:
            raise InputError(f"{key} has no one source named {unknown[0]}. It has: {', '.join(names)}.")
    if not all(str(index).isdigit() for index in new):
        return _merge(old[0], new, key) if len(old) == 1 else new
    items = list(old)
    for index, value in new.items():
        if int(index) >= len(items):
            raise InputError(f"There is no {key}.{index}: the list has {len(items)} items, counted from 0.")
        items[int(index)] = _merge(items[int(index)], value, key)
    return items
