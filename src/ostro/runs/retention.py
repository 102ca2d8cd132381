"""Which checkpoints stay. Ostro deletes only files that it wrote, and only after a newer whole checkpoint."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from ostro.config.fields import is_due
from ostro.config.recipe import Recipe
from ostro.files import scratch_name
from ostro.runs.checkpoint import EMA, MANIFEST, OWN_FILE, WEIGHTS, Checkpoint, Checkpoints, Damaged, write_manifest

log = logging.getLogger("ostro")
ANCHORS_KEPT = 2  # a divergence just after an anchor goes back to the one before


def is_anchor(recipe: Recipe, step: int) -> bool:
    return recipe.guard.enabled and step % recipe.guard.anchor_every == 0


def recent(steps: list[int], recipe: Recipe) -> set[int]:
    """Of the steps of some checkpoints, oldest first, those that are kept for a resume or a rollback."""
    anchors = [step for step in steps if is_anchor(recipe, step)]
    return {*steps[-recipe.checkpoint.keep :], *anchors[-ANCHORS_KEPT:]}


def prune(checkpoints: Checkpoints, recipe: Recipe, protected: set[int], newest: int) -> None:
    """To be called once the checkpoint of step `newest` is whole."""
    policy = recipe.checkpoint
    steps = [each.step for each in checkpoints.all() if each.step <= newest]
    kept = protected | recent(steps, recipe)
    for step in steps:
        try:
            if step not in kept and not is_due(policy.permanent, step):
                delete(checkpoints.at(step))
            elif step not in kept and policy.permanent_weights_only:
                with suppress(Damaged):
                    _drop_optimizer(checkpoints.at(step))
        except OSError as error:  # the next save tries again
            log.warning("Cannot prune %s: %s. Training goes on.", checkpoints.at(step).path, error.strerror)


def delete(checkpoint: Checkpoint) -> None:
    """If the folder holds only Ostro's files, it vanishes in one rename. A user's files stay where they are."""
    files = list(checkpoint.path.iterdir())
    ours = [file for file in files if file.name == MANIFEST or OWN_FILE.fullmatch(file.name)]
    if len(ours) == len(files):
        remains = checkpoint.path.rename(scratch_name(checkpoint.path))
        try:
            shutil.rmtree(remains)
        except OSError as error:  # as on NFS, while anyone has one of the files open
            log.warning("Cannot remove %s: %s. The next launch tries again.", remains, error.strerror)
    else:
        for file in ours:
            file.unlink()


def replace(target: Checkpoint, staging: Path) -> None:
    """Give a whole checkpoint its name, in place of any earlier one of that step. A user's files there are kept."""
    if target.path.exists():
        delete(target)
    if target.path.exists():
        for file in list(target.path.iterdir()):
            file.rename(staging / file.name)
    staging.replace(target.path)


def set_aside(checkpoint: Checkpoint) -> None:
    """Free a damaged checkpoint's name, and keep what is left of it."""
    names = (checkpoint.path.with_name(f"damaged-{number}-{checkpoint.path.name}") for number in range(1, 10**6))
    checkpoint.path.rename(next(name for name in names if not name.exists()))


def clear_unfinished(checkpoints: Checkpoints) -> None:
    """Remove what a killed save or deletion left."""
    for folder in checkpoints.path.glob(".step-*.tmp"):
        shutil.rmtree(folder, ignore_errors=True)


def _drop_optimizer(checkpoint: Checkpoint) -> None:
    manifest = checkpoint.manifest
    if not checkpoint.weights_only:
        weights = {name: entry for name, entry in manifest["files"].items() if entry["slot"] in (WEIGHTS, EMA)}
        write_manifest(checkpoint.path, manifest | {"files": weights, "weights_only": True})
        for name in manifest["files"].keys() - weights:
            (checkpoint.path / name).unlink(missing_ok=True)
