"""Where a fork starts, and what it takes from its parent beside the checkpoint."""

import logging
import math
from pathlib import Path
from typing import Any

from ostro.config.choices import is_plugin
from ostro.config.differences import Difference, differences
from ostro.config.recipe import Recipe
from ostro.data.corpus import Corpus
from ostro.errors import InputError, RunError
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder, describe_link
from ostro.runs.provenance import refuse_foreign, refuse_suspect
from ostro.setup.fork_data import data_changes, data_order

log = logging.getLogger("ostro")
NO_PARENT: dict[str, Any] = {"lineage": [], "inherited_rollbacks": [], "draw_offsets": None, "order": None}


def named_point(recipe: Recipe) -> tuple[Path, int | None]:
    """The parent and the step, whether `fork.from` is a run or one of its checkpoints."""
    assert recipe.fork is not None
    path = Path(recipe.fork.parent)
    step = recipe.fork.step
    if path.parent.name == "checkpoints" and path.name.removeprefix("step-").isdigit():
        named = Checkpoint(path).step
        if step not in (None, named):
            raise InputError(f"fork.from is the checkpoint of step {named}, but fork.step is {step}. Leave that out.")
        return path.parent.parent, named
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
    refuse_foreign(parent, [checkpoint])
    refuse_suspect(parent, checkpoint.step)
    return parent, checkpoint


def inheritance(recipe: Recipe, corpus: Corpus, parent: RunFolder, checkpoint: Checkpoint) -> dict[str, Any]:
    """The metadata that a fork records."""
    if recipe.model.start_from != parent.recipe.model.start_from:
        raise InputError("A fork's weights come from its parent, so model.from would have no effect. Leave one out.")
    if (parent.recipe.optim.name, recipe.optim.name) == ("muon", "adamw"):
        raise InputError(
            "Muon keeps no second moments for AdamW to go on with. Start from its weights, with model.from."
        )
    names = parent.recipe.optim.name, recipe.optim.name
    if names[0] != names[1] and any(is_plugin("optimizer", name) for name in names):
        raise InputError(
            f"The optimizer {names[1]} cannot go on with the state of {names[0]}. Use model.from for its weights."
        )
    changes = [change for change in differences(parent.recipe, recipe) if change.changes_bits]
    told = [change for change in changes if not change.key.startswith("fork") and not change.is_a_sources_default]
    other_text = list(data_changes(corpus, parent))
    link: dict[str, Any] = {
        "run": str(parent.path),
        "step": checkpoint.step,
        "fingerprint": checkpoint.manifest["fingerprint"],
        "changes": [*map(str, told), *other_text],
        "same_data": not other_text and not any(map(_reorders_data, changes)),
    }
    log.info("Forking %s.", describe_link(link))
    for earlier in reversed(parent.metadata["lineage"]):
        log.info("That is a fork of %s.", describe_link(earlier))
    if (factor := math.prod(each["lr_factor"] for each in checkpoint.manifest["state"]["guard"]["rollbacks"])) != 1:
        log.info("The parent's rollbacks multiplied its learning rate by %.3g, and the fork inherits that.", factor)
    offsets, order, repeated = data_order(recipe, corpus, parent, checkpoint)
    metadata = {
        "lineage": [*parent.metadata["lineage"], link | ({"repeated": repeated} if repeated else {})],
        "inherited_rollbacks": checkpoint.manifest["state"]["guard"]["rollbacks"],
        "draw_offsets": offsets,
        "order": order.model_dump(mode="json") if order else None,
    }
    return metadata | ({"start_length": parent.start_length} if parent.start_length else {})


def _reorders_data(change: Difference) -> bool:
    """With other exclusions the guard keeps its history, so that they are the only difference."""
    return change.key.startswith("data.") and not change.key.startswith("data.exclude")
