"""Gets a run folder ready for the ranks: begins a new run or a fork, or checks that a resume is sound."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec

from ostro.api.forking import NO_PARENT, fork_point, inheritance, named_point
from ostro.api.resolving import (
    check_model,
    find_tokenizer,
    local_hardware,
    pin_hub_models,
    require_same_shapes,
    resolve_model,
    resolve_rest,
    same_tokenizer,
)
from ostro.config.data import Source
from ostro.config.differences import Difference, differences
from ostro.config.recipe import Recipe, settled
from ostro.config.timeline import Ledger, learning_rate
from ostro.data.corpus import training_sources
from ostro.data.home import Silent
from ostro.data.locate import find, is_local
from ostro.data.record import begin_corpus, pin_revisions, record_of
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError, require
from ostro.hf.families import family_of
from ostro.progress import LogReporter
from ostro.runs.folder import RunFolder

log = logging.getLogger("ostro")


@contextmanager
def opened(run: RunFolder, recipe: Recipe) -> Iterator[None]:
    """Leaves the resolved recipe, the tokenizer and the facts in the folder, and the tokens in the cache.

    Some mistakes show only once the ranks have a model. A resume that meets one keeps its old recipe.
    """
    if recipe.trackers.wandb and find_spec("wandb") is None:
        require("wandb", "wandb", "trackers.wandb")
    if not run.has_begun():
        _begin(run, recipe)
        yield
        return
    before, launches = (run.recipe, run.facts), _launches(run)
    _resume(run, recipe)
    try:
        yield
    except InputError:
        if _launches(run) == launches:
            run.write(*before)
        raise


def check_paths(recipe: Recipe) -> None:
    """So that a wrong path is told before anything is downloaded or trained."""
    tasks = [Source(path=task.data) for task in recipe.eval.tasks if task.data]
    for source in filter(is_local, [*training_sources(recipe.data), *recipe.data.validation, *tasks]):
        find(source, Silent())


def _launches(run: RunFolder) -> int:
    return sum(event["event"] == "start" for event in run.events)


def _begin(run: RunFolder, recipe: Recipe) -> None:
    foreign = [
        name for name in ("recipe.yaml", "metrics.jsonl", "checkpoints", "tokenizer") if (run.path / name).exists()
    ]
    if foreign and not (run.path / "run.json").exists():
        raise InputError(f"{run.path} is no run of Ostro's, but has a {foreign[0]}. Choose another run_dir.")
    check_paths(recipe)
    parent, checkpoint = fork_point(recipe) if recipe.fork else (None, None)
    earlier, origin = parent.recipe if parent else None, checkpoint.ledger if checkpoint else Ledger()
    recipe = pin_hub_models(recipe, earlier)
    draft = check_model(recipe, earlier)  # which has opened `model.from`, so that it need not be hashed again

    tokenizer = _tokenizer(recipe, parent)
    recipe = resolve_rest(resolve_model(recipe, tokenizer.size, earlier or draft), local_hardware(recipe), origin)
    if parent and checkpoint:
        require_same_shapes(parent.recipe.model.architecture, recipe.model.architecture, str(parent.path))
        recipe = recipe.with_values({"fork": {"from": str(parent.path), "step": checkpoint.step}})
    recipe = recipe.with_values({"data": pin_revisions(recipe.data, earlier.data if earlier else None).plain()})
    corpus = begin_corpus(recipe.data, tokenizer, parent.facts if parent else None, LogReporter())
    identity, facts = corpus.identity(), record_of(corpus) | {"tokenizer": tokenizer.digest, "origin": asdict(origin)}
    run.write(
        recipe, facts | (inheritance(recipe, identity, parent, checkpoint) if parent and checkpoint else NO_PARENT)
    )
    tokenizer.save(run.path / "tokenizer")

    if recipe.model.start_from and not parent:
        log.info(
            "The compute that went into %s is not counted: tokens and FLOPs start from zero.", recipe.model.start_from
        )
    try:
        family_of(recipe.model.architecture)
    except InputError as error:
        log.warning("This model can be trained but not exported. %s", error)


def _tokenizer(recipe: Recipe, earlier: RunFolder | None) -> Tokenizer:
    """A run keeps its own copy, so it does not matter what has become of the original."""
    if earlier is None:
        return find_tokenizer(recipe)
    if not same_tokenizer(recipe, earlier):
        raise InputError(
            f"The recipe's tokenizer is not the one that {earlier.path} was trained with. "
            f"Set tokenizer={earlier.path / 'tokenizer'}, or begin a new run in another run_dir."
        )
    return earlier.tokenizer


def _resume(run: RunFolder, recipe: Recipe) -> None:
    recipe = pin_hub_models(recipe, run.recipe)
    stored, tokenizer = run.recipe, _tokenizer(recipe, run)
    if recipe.fork and stored.fork:
        parent, step = named_point(recipe)
        recipe = recipe.with_values({"fork": {"from": str(parent), "step": stored.fork.step if step is None else step}})
    if bool(recipe.data.validation) != bool(stored.data.validation) and stored.data.validation_fraction:
        raise InputError(
            f"Adding the first data.validation, or removing the last, changes which documents {run.path} holds out "
            "of its training data. Score a new set with eval.tasks, or go on in a fork."
        )
    recipe = resolve_model(recipe, tokenizer.size, stored)
    recipe = resolve_rest(recipe, local_hardware(recipe), run.timeline.origin, stored)
    recipe = recipe.with_values({"data": pin_revisions(recipe.data, stored.data).plain()})
    changes = differences(stored, recipe)
    _refuse_new_bits(run, recipe, [change for change in changes if change.changes_bits])
    corpus = run.reopen_corpus(recipe.data, LogReporter())
    if changes:
        log.info("Changed since the last launch: %s.", "; ".join(map(str, changes)))
    if changes or run.facts | record_of(corpus) != run.facts:
        run.write(recipe, run.facts | record_of(corpus))


def _refuse_new_bits(run: RunFolder, recipe: Recipe, changes: list[Difference]) -> None:
    """A checkpoint goes on under any layout, and a run may grow if that changes none of its past."""
    for change in changes:
        if change.key.startswith("parallel."):
            log.warning("%s. From here on the run agrees with an unbroken one only to rounding.", change)
    changes = [change for change in changes if not change.key.startswith("parallel.")]
    done = max((checkpoint.step for checkpoint in run.checkpoints.all()), default=0)
    if changes and {change.key for change in changes} <= {"train.steps", "optim.decay_steps"}:
        _check_new_length(run, recipe, done)
    elif changes:
        raise InputError(
            f"{run.path} is at step {done}, and resuming it with this recipe would change its bits:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"Undo that, or choose a new run_dir: with fork.from={shlex.quote(str(run.path))} it goes on from here."
        )


def _check_new_length(run: RunFolder, recipe: Recipe, done: int) -> None:
    old, new = settled(run.recipe.train.steps), settled(recipe.train.steps)
    if new < done:
        raise InputError(f"{run.path} is already at step {done}, so train.steps cannot be {new}.")

    def rates(step: int) -> tuple[float, float]:
        return learning_rate(run.recipe.optim, old, step), learning_rate(recipe.optim, new, step)

    parted = next((step for step in range(1, done + 1) if len(set(rates(step))) > 1), None)
    if parted is None:
        log.info("The run now ends at step %d. The learning rates so far are those that it would have had.", new)
        return
    fork = ["ostro", "train", str(run.path), f"run_dir={run.path}-{new}", f"fork.from={run.path}", f"train.steps={new}"]
    raise InputError(
        f"train.steps: {old} -> {new} reshapes the {recipe.optim.schedule} schedule from step {parted} on, and the "
        f"run is at step {done}, where the rate was {rates(done)[0]:.3g} and would have been {rates(done)[1]:.3g}. "
        "To go on along the new schedule, fork (add fork.step=N to start from an earlier checkpoint):\n"
        f"  {shlex.join(fork)}"
    )
