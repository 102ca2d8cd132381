"""Which checkpoints stay. Ostro deletes only files that it wrote, and sets aside what it cannot be sure of."""

import logging
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from ostro.config.fields import is_due
from ostro.config.recipe import Recipe
from ostro.files import scratch_name
from ostro.runs.checkpoint import EMA, MANIFEST, OWN_FILE, WEIGHTS, Checkpoint, Checkpoints, Damaged, write_manifest
from ostro.runs.folder import RunFolder

log = logging.getLogger("ostro")
ANCHORS_KEPT = 2  # a divergence just after an anchor goes back to the one before


def is_anchor(recipe: Recipe, step: int) -> bool:
    return recipe.guard.enabled and step % recipe.guard.anchor_every == 0


def is_permanent(run: RunFolder, step: int) -> bool:
    """Tell whether a step's checkpoint is permanent, by `checkpoint.permanent` of this or an earlier launch."""
    earlier = [cadence for cadence, last in run.metadata.permanent if step <= last]
    return any(is_due(cadence, step) for cadence in [run.recipe.checkpoint.permanent, *earlier])


def kept_for_peers(run: RunFolder) -> set[int]:
    """Return the steps at which other runs of a sweep part from this one. Each is saved, and stays."""
    return {step for event in run.events.undamaged() if event["event"] == "keep" for step in event["steps"]}


def recent(steps: list[int], recipe: Recipe) -> set[int]:
    """Return those of some checkpoints' steps, given oldest first, that are kept for a resume or a rollback."""
    anchors = [step for step in steps if is_anchor(recipe, step)]
    return {*steps[-recipe.checkpoint.keep :], *anchors[-ANCHORS_KEPT:]}


class Pruner:
    """Deletes old checkpoints. It lists the folder once, so a save costs the same however many are permanent."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._undecided = {each.step for each in run.checkpoints.all()}

    def prune(self, protected: set[int], newest: int) -> None:
        """Prune what is neither recent nor protected. Call it once the checkpoint of step `newest` is complete."""
        self._undecided.add(newest)
        steps = sorted(step for step in self._undecided if step <= newest)
        for step in sorted(set(steps) - protected - recent(steps, self.run.recipe)):
            checkpoint = self.run.checkpoints.at(step)
            try:
                with suppress(Damaged, FileNotFoundError):  # the user may have taken it away
                    if not is_permanent(self.run, step):
                        delete(checkpoint)
                    elif self.run.recipe.checkpoint.permanent_weights_only:
                        _drop_optimizer(checkpoint)
                self._undecided.remove(step)
            except OSError as error:  # the next save tries again
                log.warning("Cannot prune %s: %s. Training goes on.", checkpoint.path, error.strerror)


def delete(checkpoint: Checkpoint) -> None:
    """Delete a checkpoint, in one rename if it holds only Ostro's files. A user's files stay where they are."""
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
    """Give a complete checkpoint its name, in place of any earlier one of that step. A user's files there are kept."""
    if target.path.exists():
        delete(target)
    if target.path.exists():
        for file in list(target.path.iterdir()):
            file.rename(staging / file.name)
    staging.replace(target.path)


def mark_damaged(checkpoint: Checkpoint) -> None:
    """Free a damaged checkpoint's name, and keep what is left of it."""
    names = (checkpoint.path.with_name(f"damaged-{number}-{checkpoint.path.name}") for number in count(1))
    checkpoint.path.rename(next(name for name in names if not name.exists()))


def set_aside(run: RunFolder, checkpoints: list[Checkpoint]) -> None:
    """Move checkpoints that the run no longer stands on to a run folder of their own, with a copy of its records."""
    if not checkpoints:
        return
    run.check_writer()
    folder = next(path for path in (run.path / f"set-aside-{number}" for number in count(1)) if not path.exists())
    (folder / "checkpoints").mkdir(parents=True)
    for name in run.record_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run.path / name, folder / name)
    for checkpoint in reversed(checkpoints):
        shutil.move(checkpoint.path, folder / "checkpoints")
    log.info("Moved %d checkpoint(s), from step %d on, to %s.", len(checkpoints), checkpoints[0].step, folder)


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
