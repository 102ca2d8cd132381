"""Gets a run folder ready for the ranks: begins a new run or a fork, or checks that a resume is sound."""

import logging
import shlex
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ostro.api.resolving import find_tokenizer, local_hardware, require_same_shapes, resolve_model, resolve_rest
from ostro.config.differences import Difference, differences
from ostro.config.recipe import Recipe, settled
from ostro.config.timeline import Ledger, learning_rate
from ostro.data.corpus import open_corpus, training_sources
from ostro.data.home import Silent
from ostro.data.locate import is_local, locate
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError, RunError, require
from ostro.hf.families import family_of
from ostro.progress import LogReporter
from ostro.runs.checkpoint import MANIFEST, Checkpoint
from ostro.runs.folder import RunFolder

log = logging.getLogger("ostro")


def open_run(run: RunFolder, recipe: Recipe) -> None:
    """Leaves the resolved recipe, the tokenizer and the facts in the folder, and the tokens in the cache."""
    if recipe.trackers.wandb and find_spec("wandb") is None:
        require("wandb", "wandb", "trackers.wandb")
    if run.has_begun():
        _resume(run, recipe)
    else:
        _begin(run, recipe)


def fork_point(recipe: Recipe) -> tuple[RunFolder, Checkpoint]:
    assert recipe.fork is not None
    path, step = Path(recipe.fork.parent), recipe.fork.step
    if (path / MANIFEST).exists():
        path, step = path.parent.parent, Checkpoint(path).step if step is None else step
    parent = RunFolder.existing(path)
    checkpoint = parent.checkpoints.newest_whole() if step is None else parent.checkpoints.exactly(step)
    if checkpoint is None:
        raise InputError(f"{path} has no whole checkpoint to fork from.")
    if damage := checkpoint.damage():
        raise RunError(f"Cannot fork from step {checkpoint.step}: {damage}. Choose another fork.step.")
    if checkpoint.weights_only:
        raise InputError(f"{checkpoint.path} holds weights only. Start from it with model.from instead of a fork.")
    return parent, checkpoint


def _begin(run: RunFolder, recipe: Recipe) -> None:
    foreign = [
        name for name in ("recipe.yaml", "metrics.jsonl", "checkpoints", "tokenizer") if (run.path / name).exists()
    ]
    if foreign and not (run.path / "run.json").exists():
        raise InputError(f"{run.path} is no run of Ostro's, but has a {foreign[0]}. Choose another run_dir.")
    for source in filter(is_local, [*training_sources(recipe.data), *recipe.data.validation]):
        locate(source, Silent())  # a wrong path is told before anything is downloaded or trained
    parent, checkpoint = fork_point(recipe) if recipe.fork else (None, None)
    earlier, origin = parent.recipe if parent else None, checkpoint.ledger if checkpoint else Ledger()
    resolve_model(recipe, None if recipe.model.start_from else 1, earlier)  # and so is a model that cannot be

    tokenizer = _tokenizer(recipe, parent)
    recipe = resolve_rest(resolve_model(recipe, tokenizer.size, earlier), local_hardware(recipe), origin)
    if parent and checkpoint:
        require_same_shapes(parent.recipe.model.architecture, recipe.model.architecture, str(parent.path))
        recipe = recipe.with_values({"fork": {"from": str(parent.path), "step": checkpoint.step}})
    identity = open_corpus(recipe.data, tokenizer, LogReporter()).identity()
    facts = {"tokenizer": tokenizer.digest, "data": identity, "origin": asdict(origin)}
    run.write(recipe, facts | _lineage(recipe, identity, parent, checkpoint))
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
    if recipe.tokenizer != earlier.recipe.tokenizer and find_tokenizer(recipe).digest != earlier.tokenizer.digest:
        raise InputError(
            f"The recipe's tokenizer is not the one that {earlier.path} was trained with. "
            f"Set tokenizer={earlier.path / 'tokenizer'}, or begin a new run in another run_dir."
        )
    return earlier.tokenizer


def _lineage(
    recipe: Recipe, identity: list[dict[str, Any]], parent: RunFolder | None, checkpoint: Checkpoint | None
) -> dict[str, Any]:
    if parent is None or checkpoint is None:
        return {"lineage": [], "inherited_rollbacks": []}
    changes = [change for change in differences(parent.recipe, recipe) if change.changes_bits]
    same_files = [source["digest"] for source in identity] == [source["digest"] for source in parent.facts["data"]]
    link = {
        "run": str(parent.path),
        "step": checkpoint.step,
        "fingerprint": checkpoint.manifest["fingerprint"],
        "changes": [str(change) for change in changes if not change.key.startswith("fork")],
        "same_data": same_files and not any(change.key.startswith("data.") for change in changes),
    }
    log.info("Forking %s at step %d, with %s.", parent.path, checkpoint.step, "; ".join(link["changes"]) or "no change")
    return {
        "lineage": [*parent.facts["lineage"], link],
        "inherited_rollbacks": checkpoint.manifest["state"]["guard"]["rollbacks"],
    }


def _resume(run: RunFolder, recipe: Recipe) -> None:
    stored, tokenizer = run.recipe, _tokenizer(recipe, run)
    if recipe.fork and stored.fork and Path(recipe.fork.parent).is_relative_to(stored.fork.parent):
        step = stored.fork.step if recipe.fork.step is None else recipe.fork.step
        recipe = recipe.with_values({"fork": {"from": stored.fork.parent, "step": step}})
    recipe = resolve_model(recipe, tokenizer.size, stored)
    recipe = resolve_rest(recipe, local_hardware(recipe), run.timeline.origin, stored)
    changes = differences(stored, recipe)
    _refuse_new_bits(run, recipe, [change for change in changes if change.changes_bits])
    corpus = open_corpus(recipe.data, tokenizer, LogReporter())
    run.check_data(corpus)
    if changes:
        log.info("Changed since the last launch: %s.", "; ".join(map(str, changes)))
        run.write(recipe, run.facts | {"data": corpus.identity()})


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
