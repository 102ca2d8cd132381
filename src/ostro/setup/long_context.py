"""The length that weights have learned, and the YaRN settings that take them past it."""

import re
from contextlib import suppress
from pathlib import Path

from ostro.config.recipe import Recipe
from ostro.errors import InputError, OstroError
from ostro.runs import record
from ostro.runs.checkpoint import MANIFEST
from ostro.runs.folder import RunFolder
from ostro.setup.forking import named_point
from ostro.setup.models import Model, Published, open_model


def trained_length(source: Model) -> int:
    """Return the longest sequence that the weights were trained on, in this run or in one that it goes on from."""
    return source.window if isinstance(source, Published) else _length_of(source.run)


def _length_of(run: RunFolder) -> int:
    recipe = run.recipe
    inherited = run.window
    if not run.start_length and (start := recipe.model.start_from) and (Path(start) / MANIFEST).exists():
        with suppress(OstroError):  # earlier releases kept no record of it, and that run may be gone
            if not run.checkpoints.holds(Path(start)):
                inherited = trained_length(open_model(start, checked=True))
    changes = []
    with suppress(record.Unreadable):  # the weights are to stay usable
        changes = [change for link in run.metadata.lineage for change in link["changes"]]
    parents = [int(found[1]) for change in changes if (found := re.match(r"data\.seq_len: (\d+) ->", change))]
    return min(recipe.model.context, max(recipe.data.seq_len, inherited, *parents))


def with_yarn(recipe: Recipe, earlier: Recipe | None) -> Recipe:
    """Fill in what a `yarn` scaling leaves out, from the weights that the run starts from and from its length."""
    scaling = recipe.model.rope_scaling
    length = recipe.data.seq_len
    if not (scaling and scaling.kind == "yarn" and (recipe.fork or recipe.model.start_from)):
        return recipe
    original = scaling.original_context
    if "original_context" not in scaling.model_fields_set:
        original = _original_context(recipe, earlier)
    if not scaling.factor and length <= original:
        raise InputError(
            f"YaRN stretches the {original} positions that these weights have learned to data.seq_len. Set that to "
            f"more than {original}, or give model.rope_scaling a factor."
        )
    filled = scaling.plain() | {"original_context": original, "factor": scaling.factor or length / original}
    values: dict[str, object] = {"model.rope_scaling": filled}
    if not (recipe.fork or recipe.model.context or scaling.factor):  # a fork's context follows by itself
        values["model.context"] = length
    return recipe.with_values(values)


def _original_context(recipe: Recipe, earlier: Recipe | None) -> int:
    """Return YaRN's original context. An earlier one stays, in a resume and in a second extension."""
    if earlier and (kept := earlier.model.rope_scaling) and kept.kind == "yarn":
        return kept.original_context
    if recipe.fork:
        parent = RunFolder.existing(named_point(recipe)[0])
        model = parent.recipe.model.architecture
        length = _length_of(parent)
    else:
        source = open_model(recipe.model.start_from or "")
        model = source.architecture
        length = trained_length(source)
    if model.positions != "rope":
        raise InputError("YaRN stretches rotary positions, and these weights have a learned table of them instead.")
    if model.rope_scaling and model.rope_scaling.kind != "yarn":
        raise InputError(
            f"These weights have {model.rope_scaling.kind} scaling, which YaRN would replace. Raise "
            "model.rope_scaling.factor instead, or give YaRN both its factor and its original_context."
        )
    return model.rope_scaling.original_context if model.rope_scaling else length
