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


def pin_weights(recipe: Recipe, start: Model | Checkpoint | None) -> Recipe:
    """A hub model needs none, since its name has its commit."""
    if start is None or (isinstance(start, Published) and is_hub_id(start.name)):
        return recipe
    if isinstance(start, Published):
        files = sorted([start.folder / "config.json", *start.folder.glob("*.safetensors")])
        found = digest([content_hash(file, LogReporter()) for file in files])
    else:
        found = (start.checkpoint if isinstance(start, Trained) else start).manifest["fingerprint"]
    return _pinned(recipe, "weights", found, recipe.fork.parent if recipe.fork else recipe.model.start_from)


def pin_text(recipe: Recipe, corpus: Corpus) -> Recipe:
    files = [[file.whole_digest or file.digest for file in source.files] for source in corpus.train]
    recipe = _pinned(recipe, "data", digest(files), "The training data")
    found = digest([corpus.tokenizer.digest, corpus.tokenizer.chat_templates])
    return _pinned(recipe, "tokenizer", found, "The tokenizer or its chat template")


def _pinned(recipe: Recipe, key: str, found: str, what: str | None) -> Recipe:
    if getattr(recipe.pins, key) not in (None, found[:16]):
        raise InputError(
            f"{what} has changed since the run that this one repeats, or is compared with, began. Put the old one "
            f"back, or take it as it is with pins.{key}=null; a sweep then needs another run_dir."
        )
    return recipe.with_values({f"pins.{key}": found[:16]})
