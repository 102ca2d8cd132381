"""Where a fork starts, and what it takes from its parent: settings, the learning rate and the data order."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ostro.config.differences import Difference, differences
from ostro.config.fields import is_plugin
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.config.timeline import Timeline
from ostro.data.batches import mixture_of
from ostro.data.corpus import Corpus
from ostro.data.fork_order import Extent, Order, ParentState, Reading, continue_with_packing, layout_of
from ostro.data.order import windows_in
from ostro.data.record import refuse_trained_text
from ostro.errors import InputError, OstroError, RunError
from ostro.model.cost import sequence_cost
from ostro.optim.schedules import learning_rate
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.events import refuse_foreign, refuse_suspect
from ostro.runs.folder import RunFolder, describe_link
from ostro.runs.lineage import lineage_of

log = logging.getLogger("ostro")

JUMP = 1.5  # a rise by this factor in one step is no part of a schedule
Identity = list[dict[str, Any]]  # as `Corpus.identity` gives it


def named_point(recipe: Recipe) -> tuple[Path, int | None]:
    """Return the parent and the step, whether `fork.from` is a run or one of its checkpoints."""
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
    checkpoint = parent.checkpoints.newest_intact() if step is None else parent.checkpoints.exactly(step)
    if checkpoint is None:
        raise InputError(f"{path} has no whole checkpoint to fork from.")
    if damage := checkpoint.damage():
        raise RunError(f"Cannot fork from step {checkpoint.step}: {damage}. Choose another fork.step.")
    if checkpoint.weights_only:
        raise InputError(f"{checkpoint.path} holds weights only. Start from it with model.from instead of a fork.")
    refuse_foreign(parent, [checkpoint])
    refuse_suspect(parent, checkpoint.step)
    return parent, checkpoint


def inheritance(recipe: ResolvedRecipe, corpus: Corpus, parent: RunFolder, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the metadata that a fork records: its lineage, its parent's rollbacks and its data order."""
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
    for earlier in reversed(parent.metadata.lineage):
        log.info("That is a fork of %s.", describe_link(earlier))
    if (factor := math.prod(each["lr_factor"] for each in checkpoint.manifest["state"]["guard"]["rollbacks"])) != 1:
        log.info("The parent's rollbacks multiplied its learning rate by %.3g, and the fork inherits that.", factor)
    offsets, order, repeated = data_order(recipe, corpus, parent, checkpoint)
    metadata = {
        "lineage": [*parent.metadata.lineage, link | ({"repeated": repeated} if repeated else {})],
        "inherited_rollbacks": checkpoint.manifest["state"]["guard"]["rollbacks"],
        "draw_offsets": offsets,
        "order": order.model_dump(mode="json") if order else None,
    }
    return metadata | ({"start_length": parent.start_length} if parent.start_length else {})


def _reorders_data(change: Difference) -> bool:
    """Tell whether a change reorders the data. Exclusions do not count, so that the guard keeps its history."""
    return change.key.startswith("data.") and not change.key.startswith("data.exclude")


def with_parents_settings(recipe: Recipe, parent: ResolvedRecipe) -> Recipe:
    """Fill in the keys that are `ANEW_IN_A_FORK`, where the fork's own recipe leaves them out."""
    values: dict[str, object] = {}
    if "micro_batch_size" not in recipe.train.model_fields_set:
        values["train.micro_batch_size"] = math.gcd(parent.train.micro_batch_size, *recipe.train.batch_sizes)
    for key in {"warmup_from", "warmup_steps"} - recipe.optim.model_fields_set:
        values[f"optim.{key}"] = getattr(parent.optim, key)
    if "decay_steps" not in recipe.optim.model_fields_set and recipe.optim.holds_the_peak:
        values["optim.decay_steps"] = parent.optim.decay_steps
    return recipe.with_values(values)


def with_smooth_schedule(resolved: ResolvedRecipe, given: Recipe, parent: ResolvedRecipe, step: int) -> ResolvedRecipe:
    """Avoid a jump in a fork's learning rate: decay over its own steps, or warm up again after a decay."""
    if not step or any(is_plugin("schedule", each.optim.schedule) for each in (resolved, parent)):
        return resolved
    chosen, left = given.optim.model_fields_set, resolved.train.steps - step
    decays_early = resolved.optim.cool_down_steps > left
    if "decay_steps" not in chosen and decays_early and _share(resolved, step) < _share(parent, step) > 0.99:
        log.info("The fork decays over its own %d steps.", left)
        return resolved.with_values({"optim.decay_steps": left})
    ours, theirs = _share(resolved, step + 1), max(_share(parent, step), _share(parent, step + 1))
    jumps = ours > JUMP * theirs and ours * resolved.optim.lr > JUMP * theirs * parent.optim.lr
    if "warmup_from" in chosen or not jumps or isinstance(resolved.optim.schedule, list):
        return resolved
    warmup = resolved.optim.warmup_steps if "warmup_steps" in chosen else min(2000, max(1, left // 20))
    warmup = min(warmup, max(1, left // 2))  # a warm-up that was chosen for a whole run may outlast the fork
    log.info("The parent's learning rate had decayed, so the fork warms up again, over %d step(s).", warmup)
    values = {"optim.warmup_from": step, "optim.warmup_steps": warmup}
    if "decay_steps" not in chosen and resolved.optim.holds_the_peak:
        values["optim.decay_steps"] = min(resolved.optim.cool_down_steps, max(1, left - warmup))
    return resolved.with_values(values)


def _share(recipe: ResolvedRecipe, step: int) -> float:
    """Return the learning rate as a share of its peak. A schedule that begins at a fork has no earlier step."""
    first = recipe.optim.warmup_from + 1
    return learning_rate(recipe.optim.model_copy(update={"lr": 1.0}), recipe.train.steps, max(step, first))


def data_changes(corpus: Corpus, parent: RunFolder) -> Iterator[str]:
    """Describe the changes of data that the recipes do not show. Files go by base names, for model cards."""
    old = parent.metadata.data
    new = corpus.identity()
    if _digests(old) == _digests(new):
        return
    before, after = _files(old), _files(new)
    edited = _edited(old, new)
    kept = set(before.values()) & set(after.values()) | set(edited.values())
    groups = {
        "added": [name for name, file in after.items() if file not in kept and file not in edited],
        "edited": [name for name, file in after.items() if file in edited],
        "removed": [name for name, file in before.items() if file not in kept],
    }
    for verb, names in groups.items():
        if names:
            more = f" and {len(names) - 3:,} more" if names[3:] else ""
            yield f"training files {verb}: {', '.join(PurePosixPath(name).name for name in names[:3])}{more}"
    has_chats = any(source.chat for source in corpus.train)
    if sorted(_digests(old)) == sorted(_digests(new)):
        yield "the sources are listed in another order"
    elif has_chats and corpus.tokenizer.chat_templates != parent.tokenizer.chat_templates:
        yield "the chat template has changed"
    elif not any(groups.values()):
        yield "the training files are grouped, ordered, read or held out differently"
    if (then := sum(each["tokens"] for each in old)) != (now := sum(each["tokens"] for each in new)):
        yield f"training tokens: {then:,} -> {now:,}"


def refuse_ancestors_text(corpus: Corpus, parent: RunFolder) -> None:
    """Refuse to validate on what a fork's ancestors have trained on, as far as their data is still there."""
    for run in (parent, *(each.run for each in lineage_of(parent).ancestors)):
        with suppress(_Gone):
            refuse_trained_text(corpus, run.metadata, str(run.path), partial(_corpus_of, run))


class _Gone(Exception):
    pass


def _corpus_of(run: RunFolder) -> Corpus:
    try:
        return run.batches().corpus
    except OstroError:
        raise _Gone from None


def data_order(
    recipe: ResolvedRecipe, corpus: Corpus, parent: RunFolder, checkpoint: Checkpoint
) -> tuple[list[int] | None, Order | None, dict[str, float]]:
    """Return the offsets to a fork's draws, its order, and the share of each source that it must repeat."""
    old = parent.metadata.data
    new = corpus.identity()
    position = checkpoint.ledger.sequences
    if not position:
        return None, None, {}
    seq_len = parent.recipe.data.seq_len
    packed_before = parent.metadata.packed or [None] * len(old)
    sizes = [count or windows_in(each["tokens"], seq_len) for each, count in zip(old, packed_before)]
    draws = mixture_of(parent.recipe.data, parent.timeline, sizes, parent.metadata.draw_offsets).counts(position)
    timeline = Timeline(recipe.train, sequence_cost(recipe.model, recipe.data.seq_len), checkpoint.ledger)
    mixture = mixture_of(recipe.data, timeline, [each.sequences(recipe.data.seq_len) for each in corpus.train])
    dealt, in_all = mixture.counts(position), mixture.counts(timeline.after(recipe.train.steps).sequences)
    own = [last - first for first, last in zip(dealt, in_all)]
    ours = Reading(recipe.data_seed, recipe.data.seq_len, [layout_of(source) for source in corpus.train], own)
    theirs = Reading(parent.recipe.data_seed, seq_len, _parents_layouts(parent, new, ours.layouts))
    order = parent.order or Order.plain(len(old))
    for source, layout, drawn, size in zip(old, theirs.layouts, draws, sizes):
        if not layout:
            share = min(1.0, drawn / size)
            order = order.model_copy(update={"seen": order.seen | dict.fromkeys(source["files"].values(), share)})
    packed = [source.packing is not None for source in corpus.train]
    past = ParentState(theirs, order, draws, sizes, [count is not None for count in packed_before])
    result = continue_with_packing(past, ours, packed, checkpoint.step, _edited(old, new))

    repeated = {source.name: share for source, share in zip(corpus.train, result.repeated) if share}
    if recipe.data.seq_len != seq_len:
        cause = f"Sequences of {recipe.data.seq_len:,} tokens are cut anew, and too few avoid the parent's {seq_len:,}"
    elif any(packed) or any(past.packed):
        cause = "A packed source begins anew unless its files, chat template, data.seed and data.pack are the same"
    else:
        cause = "Files that were edited, listed again, or are read or held out in another way count as new"
    for name, share in repeated.items():
        percent = f"{100 * share:.3g}%"
        log.warning("The parent has seen about %s of %s, which this fork may repeat. %s.", percent, name, cause)
    return [draw - count for draw, count in zip(result.draws, dealt)], result.order, repeated


def _parents_layouts(parent: RunFolder, new: Identity, layouts: list[list[Extent]]) -> list[list[Extent]]:
    """Return the parent's layouts, worked out for format 1, which stores none. An unknown one is empty."""
    if parent.metadata.layouts is not None:
        return [[Extent(*extent) for extent in layout] for layout in parent.metadata.layouts]
    same = dict(zip(_digests(new), layouts))
    sizes = {extent.file: extent.tokens for layout in layouts for extent in layout}
    found = [same.get(source["digest"]) or _end_to_end(source, sizes) for source in parent.metadata.data]
    if not all(found):
        with suppress(OstroError):
            return [layout_of(source) for source in parent.reopen_corpus(parent.recipe.data).train]
    return found


def _end_to_end(source: dict[str, Any], sizes: dict[str, int]) -> list[Extent]:
    extents = []
    place = 0
    for file in source["files"].values():
        if size := sizes.get(file):
            extents.append(Extent(file, size, 0, size, place))
            place += size
    return extents if place == source["tokens"] else []


def _digests(identity: Identity) -> list[str]:
    return [source["digest"] for source in identity]


def _files(identity: Identity) -> dict[str, str]:
    return {name: file for source in identity for name, file in source["files"].items()}


def _edited(old: Identity, new: Identity) -> dict[str, str]:
    """Map each edited file's hash to the one that the parent had under the same name."""
    before = _files(old)
    known = set(before.values())
    return {file: before[name] for name, file in _files(new).items() if name in before and file not in known}
