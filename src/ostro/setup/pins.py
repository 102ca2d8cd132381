"""Pins what a run begins from by its content, so that a repeat, or another run of its sweep, has the same."""

from ostro.config.recipe import Recipe
from ostro.data.corpus import Corpus
from ostro.data.hashes import content_hash
from ostro.errors import InputError
from ostro.files import digest
from ostro.hub import is_hub_id
from ostro.progress import LogReporter
from ostro.runs.checkpoint import Checkpoint
from ostro.setup.models import Model, Published, Trained
from ostro.urls import bare


def pin_weights(recipe: Recipe, start: Model | Checkpoint | None) -> Recipe:
    """A hub model needs none, since its name has its commit."""
    if start is None or (isinstance(start, Published) and is_hub_id(start.name)):
        return recipe.with_values({"pins.weights": None})
    if isinstance(start, Published):
        files = sorted([start.folder / "config.json", *start.folder.glob("*.safetensors")])
        found = [content_hash(file, LogReporter()) for file in files]
    else:
        found = (start.checkpoint if isinstance(start, Trained) else start).manifest["fingerprint"]
    place = str(start.path) if isinstance(start, Checkpoint) else start.name
    name = bare(recipe.pins.url) if recipe.pins.url else place
    return _pinned(recipe, "weights", name, found, name)


def has_same_weights(one: Recipe, other: Recipe) -> bool:
    return bool(one.pins.weights) and str(one.pins.weights)[8:] == str(other.pins.weights)[8:]


def pin_text(recipe: Recipe, corpus: Corpus) -> Recipe:
    names = [bare(source.location) for source in (*recipe.data.train, *recipe.data.validation)]
    files = [[file.whole_digest or file.digest for file in source.files] for source in corpus.train]
    leaks = [each.tolist() for each in corpus.exclusions.leaks]
    recipe = _pinned(recipe, "data", names, [files, leaks], "The training data, or the validation text in it,")
    found = [corpus.tokenizer.digest, corpus.tokenizer.chat_templates]
    named = [recipe.tokenizer.plain(), recipe.model.start_from, recipe.tokenizer.train and recipe.pins.data]
    return _pinned(recipe, "tokenizer", named, found, "The tokenizer or its chat template")


def _pinned(recipe: Recipe, key: str, names: object, contents: object, what: str) -> Recipe:
    """A pin is a hash of an input's names, and one of its contents. It does not hold for other names."""
    pin, earlier = f"{digest(names)[:8]}-{digest(contents)[:16]}", getattr(recipe.pins, key) or ""
    if earlier[:8] == pin[:8] and earlier != pin:
        raise InputError(
            f"{what} has changed since the run that this one repeats, or is compared with, began. Put the old one "
            f"back, or take it as it is with pins.{key}=null; a sweep then needs another run_dir."
        )
    return recipe.with_values({f"pins.{key}": pin})
