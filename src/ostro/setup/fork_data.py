"""A fork's data beside its parent's: what has changed, and where each source goes on."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from ostro.config.recipe import Recipe, settled
from ostro.config.timeline import Timeline
from ostro.data.batches import mixture_of
from ostro.data.continuation import Order, Reading
from ostro.data.corpus import Corpus
from ostro.data.epochs import Extent, layout_of
from ostro.data.order import windows_in
from ostro.data.packed_forks import ParentState, continue_with_packing
from ostro.data.record import refuse_trained_text
from ostro.errors import InputError, OstroError
from ostro.model.cost import sequence_cost
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.lineage import lineage_of

log = logging.getLogger("ostro")
Identity = list[dict[str, Any]]  # as `Corpus.identity` gives it


def data_changes(corpus: Corpus, parent: RunFolder) -> Iterator[str]:
    """What a comparison of the recipes does not show. Files go by their last names, since model cards have these."""
    old = parent.metadata["data"]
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
    recipe: Recipe, corpus: Corpus, parent: RunFolder, checkpoint: Checkpoint
) -> tuple[list[int] | None, Order | None, dict[str, float]]:
    """The offsets to the fork's draws, its order, and the share of each source that it cannot help repeating."""
    old = parent.metadata["data"]
    new = corpus.identity()
    position = checkpoint.ledger.sequences
    if not position:
        return None, None, {}
    warn_of_repeats(parent)
    seq_len = parent.recipe.data.seq_len
    packed_before = parent.metadata.get("packed") or [None] * len(old)
    sizes = [count or windows_in(each["tokens"], seq_len) for each, count in zip(old, packed_before)]
    draws = mixture_of(parent.recipe.data, parent.timeline, sizes, parent.metadata["draw_offsets"]).counts(position)
    timeline = Timeline(recipe.train, sequence_cost(recipe.model, recipe.data.seq_len), checkpoint.ledger)
    mixture = mixture_of(recipe.data, timeline, [each.sequences(recipe.data.seq_len) for each in corpus.train])
    dealt, in_all = mixture.counts(position), mixture.counts(timeline.after(settled(recipe.train.steps)).sequences)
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


def warn_of_repeats(run: RunFolder) -> None:
    """Forks of run folder format 1 went on with a source only if its files, place, seed and length were the same."""
    if "order" in run.metadata or not run.metadata["lineage"] or not run.timeline.origin.step:
        return
    link = run.metadata["lineage"][-1]
    repeats = any(change.startswith(("seed:", "data.seq_len:")) for change in link["changes"])
    if not repeats and not link["same_data"]:
        try:
            repeats = _shares_moved_text(RunFolder(link["run"]).metadata["data"], run.metadata["data"])
        except InputError:  # the parent is gone, so it cannot be ruled out
            repeats = True
    if repeats:
        log.warning(
            "%s was forked by an earlier Ostro, in an order that may repeat text which its parent has seen. It keeps "
            "that order. A new fork of %s at step %d would go on with the unseen text.",
            *(run.path, link["run"], link["step"]),
        )


def _shares_moved_text(old: Identity, new: Identity) -> bool:
    before = _files(old)
    contents = set(before.values())
    return any(
        _digests(old)[index : index + 1] != [source["digest"]]
        and any(name in before or file in contents for name, file in source["files"].items())
        for index, source in enumerate(new)
    )


def _parents_layouts(parent: RunFolder, new: Identity, layouts: list[list[Extent]]) -> list[list[Extent]]:
    """Format 1 has none on record. A source whose layout cannot be worked out gets an empty one."""
    if "layouts" in parent.metadata:
        return [[Extent(*extent) for extent in layout] for layout in parent.metadata["layouts"]]
    same = dict(zip(_digests(new), layouts))
    sizes = {extent.file: extent.tokens for layout in layouts for extent in layout}
    found = [same.get(source["digest"]) or _end_to_end(source, sizes) for source in parent.metadata["data"]]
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
    """From new contents to those that the parent had under the same name."""
    before = _files(old)
    known = set(before.values())
    return {file: before[name] for name, file in _files(new).items() if name in before and file not in known}
