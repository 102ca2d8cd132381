"""The text that a run is scored on may change between launches, but not in silence."""

import hashlib
import logging

from ostro.config.data import Source
from ostro.config.recipe import Recipe
from ostro.data.corpus import Corpus
from ostro.data.locate import is_local, locate
from ostro.data.reporter import Silent
from ostro.data.tokens import TokenStream
from ostro.files import digest
from ostro.runs.folder import RunFolder

log = logging.getLogger("ostro")
CHUNK = 2**22  # tokens


def scored_text(recipe: Recipe, corpus: Corpus) -> dict[str, str]:
    """A hash for each validation set and each task with local files. What is held out goes with the training data."""
    sets = corpus.validation if recipe.data.validation else {}
    hashes = {f"validation ({name})": _hash_of(stream) for name, stream in sets.items()}
    for task in recipe.eval.tasks:
        if task.data and is_local(source := Source(path=task.data)):
            hashes[task.label] = digest([task.field, *(file.digest for file in locate(source, Silent(), "test"))])[:16]
    return hashes


def note_new_text(run: RunFolder, hashes: dict[str, str]) -> None:
    for name, earlier in run.metadata.get("scored_text", {}).items():
        if hashes.get(name, earlier) != earlier:
            step = max((checkpoint.step for checkpoint in run.checkpoints.all()), default=0)
            log.warning(
                "The text of %s has changed since the last launch. Its results up to step %d cannot be compared "
                "with later ones.",
                *(name, step),
            )
            run.record_event("evaluation data changed", step, name=name)


def _hash_of(stream: TokenStream) -> str:
    hashed = hashlib.sha256()
    for start in range(0, stream.size, CHUNK):
        hashed.update(stream.read(start, min(CHUNK, stream.size - start)).astype("<u4").tobytes())
    return hashed.hexdigest()[:16]
