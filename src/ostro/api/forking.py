"""Where a fork starts, and what it takes from its parent beside the checkpoint."""

import logging
from pathlib import Path
from typing import Any

from ostro.config.differences import differences
from ostro.config.recipe import Recipe
from ostro.config.timeline import Timeline
from ostro.data.batches import mixture_of
from ostro.errors import InputError, RunError
from ostro.model.cost import sequence_cost
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder

log = logging.getLogger("ostro")
NO_PARENT: dict[str, Any] = {"lineage": [], "inherited_rollbacks": [], "draw_offsets": None}


def named_point(recipe: Recipe) -> tuple[Path, int | None]:
    """The parent and the step, whether `fork.from` is a run or one of its checkpoints."""
    assert recipe.fork is not None
    path, step = Path(recipe.fork.parent), recipe.fork.step
    if path.parent.name == "checkpoints" and path.name.removeprefix("step-").isdigit():
        return path.parent.parent, Checkpoint(path).step if step is None else step
    return path, step


def fork_point(recipe: Recipe) -> tuple[RunFolder, Checkpoint]:
    path, step = named_point(recipe)
    parent = RunFolder.existing(path)
    checkpoint = parent.checkpoints.newest_whole() if step is None else parent.checkpoints.exactly(step)
    if checkpoint is None:
        raise InputError(f"{path} has no whole checkpoint to fork from.")
    if damage := checkpoint.damage():
        raise RunError(f"Cannot fork from step {checkpoint.step}: {damage}. Choose another fork.step.")
    if checkpoint.weights_only:
        raise InputError(f"{checkpoint.path} holds weights only. Start from it with model.from instead of a fork.")
    return parent, checkpoint


def inheritance(
    recipe: Recipe, identity: list[dict[str, Any]], parent: RunFolder, checkpoint: Checkpoint
) -> dict[str, Any]:
    """The facts that a fork records."""
    if recipe.model.start_from != parent.recipe.model.start_from:
        raise InputError("A fork's weights come from its parent, so model.from would have no effect. Leave one out.")
    if (parent.recipe.optim.name, recipe.optim.name) == ("muon", "adamw"):
        raise InputError(
            "Muon keeps no second moments for AdamW to go on with. Start from its weights, with model.from."
        )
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
        "draw_offsets": _draw_offsets(recipe, identity, parent, checkpoint),
    }


def _draw_offsets(
    recipe: Recipe, identity: list[dict[str, Any]], parent: RunFolder, checkpoint: Checkpoint
) -> list[int]:
    """Whatever the new weights, each source goes on where the parent left it, and a new one from its start."""
    old, position = parent.facts["data"], checkpoint.ledger.sequences
    theirs = mixture_of(
        parent.recipe.data, parent.timeline, [each["tokens"] for each in old], parent.facts["draw_offsets"]
    )
    timeline = Timeline(recipe.train, sequence_cost(recipe.model, recipe.data.seq_len), checkpoint.ledger)
    ours = mixture_of(recipe.data, timeline, [each["tokens"] for each in identity])
    unclaimed, offsets = list(zip((each["digest"] for each in old), theirs.counts(position))), []
    for source, count in zip(identity, ours.counts(position)):
        match = next((index for index, (digest, _) in enumerate(unclaimed) if digest == source["digest"]), None)
        drawn = 0 if match is None else unclaimed.pop(match)[1]
        offsets.append(drawn * parent.recipe.data.seq_len // recipe.data.seq_len - count)
    return offsets
