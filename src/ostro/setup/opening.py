"""Gets a run folder ready for the ranks: begins a new run or a fork, or checks that a resume is sound."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

from ostro.config.architecture import RESOLVED_KEYS
from ostro.config.data import DataSection, Source
from ostro.config.differences import differences, flatten
from ostro.config.recipe import R, Recipe, ResolvedRecipe
from ostro.config.timeline import Totals
from ostro.data.corpus import Corpus, kinds_as_before
from ostro.data.fork_order import layout_of
from ostro.data.record import begin_corpus, pin_revisions, record_of, refuse_trained_text
from ostro.data.sources import find, is_local, training_sources
from ostro.errors import InputError, RunError, first_line, require
from ostro.files import digest, to_json
from ostro.hf.families import family_of
from ostro.hub import is_hub_id
from ostro.plugins.code import read_code
from ostro.plugins.loading import loaded
from ostro.progress import if_slow, muted
from ostro.runs import retention
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.events import refuse_suspect, saved_step
from ostro.runs.folder import RunFolder
from ostro.runs.mirror import mend_from_mirror
from ostro.runs.record import RunRecord
from ostro.setup import resolving, resuming
from ostro.setup.checks import check_names, check_portable, check_training, with_typed_options
from ostro.setup.forking import fork_point, inheritance, named_point, refuse_ancestors_text
from ostro.setup.long_context import trained_length
from ostro.setup.models import Model, Published, Trained, open_model, weights_hash
from ostro.setup.new_tokens import growth, note_chat_settings, resumed_tokenizer, starting_tokenizer
from ostro.setup.ranks import check_memory, min_ranks
from ostro.setup.trusting import note_as_trusted
from ostro.setup.tuning import local_hardware, missing_for_kernels, with_checked_plan
from ostro.specs import spec_of
from ostro.specs.built_in import require_same_shapes
from ostro.urls import bare

log = logging.getLogger("ostro")


@contextmanager
def opened(run: RunFolder, recipe: Recipe) -> Iterator[None]:
    """Begin or resume a run: store its resolved recipe, tokenizer and metadata, and put its tokens in the cache.

    Some mistakes show only once the ranks have a model. A resume that meets one keeps its old recipe.
    """
    if recipe.trackers.wandb and find_spec("wandb") is None:
        require("wandb", "wandb", "trackers.wandb")
    note_as_trusted(recipe)
    with loaded(recipe.plugins), _naming_failed_writes():
        check_names(recipe)
        recipe = with_typed_options(recipe)
        codes = list(map(read_code, recipe.plugins))
        recipe = recipe.with_values({"plugins": [each.plain() | {"copies": None} for each in recipe.plugins]})
        anew = _begins_anew(run, recipe)
        earlier = (run.recipe, run.metadata, _launches(run)) if run.has_begun() and not anew else None
        if earlier:
            _resume(run, recipe)
        else:
            _begin(run, recipe, anew)
        for code in codes:
            code.copy_to(run.path / "plugins")
    try:
        yield
    except InputError:
        if earlier and _launches(run) == earlier[2]:
            run.write(*earlier[:2])
        raise


def _begins_anew(run: RunFolder, recipe: Recipe) -> bool:
    """Tell whether plug-ins changed before any step was saved, so that the same command restarts a mended run."""
    if not (run.has_begun() and run.recipe.plugins and resuming.has_no_past(run)):
        return False
    return [each.sha256 for each in run.recipe.plugins] != [each.sha256 for each in recipe.plugins]


def _forget_beginning(run: RunFolder) -> None:
    log.info("The plug-ins have changed, and %s has saved no step yet, so it begins again.", run.path)
    for journal in run.step_journals:
        journal.path.unlink(missing_ok=True)
    for checkpoint in run.checkpoints.all():
        retention.delete(checkpoint)


@muted()
def check_paths(recipe: Recipe) -> None:
    """Refuse a wrong local data path before anything is downloaded or trained."""
    tasks = [Source(path=task.data) for task in recipe.eval.tasks if task.data]
    for source in filter(is_local, [*training_sources(recipe.data), *recipe.data.validation, *tasks]):
        find(source)


@contextmanager
def _naming_failed_writes() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Cannot write {error.filename}: {error.strerror}. Make room, and run the command again."
        ) from None


def _launches(run: RunFolder) -> int:
    return sum(event["event"] == "start" for event in run.events)


def _begin(run: RunFolder, given: Recipe, anew: bool) -> None:
    if not anew:
        _refuse_to_overwrite(run, given)
    check_paths(given)
    chosen = list(flatten(given.model_dump(by_alias=True, exclude_unset=True)))
    parent, checkpoint = fork_point(given) if given.fork else (None, None)
    earlier = parent.recipe if parent else None
    origin = checkpoint.ledger if checkpoint else Totals()
    given = resolving.pin_hub_models(given, earlier)
    draft = resolving.draft_model(given, earlier)  # which has opened `model.from`, so that it need not be hashed again
    start = None
    if draft.model.start_from and not parent:
        start = open_model(draft.model.start_from, checked=True, implementation=draft.model.implementation)
    if isinstance(start, Trained):
        _ = start.tokenizer  # which must be the one that these weights were trained with
        refuse_suspect(start.run, start.checkpoint.step)

    pinned = _pin_weights(given, start or checkpoint)
    has_same_weights = given.pins.weights and given.pins.weights[8:] == str(pinned.pins.weights)[8:]  # by any name
    if start and not has_same_weights:
        _refuse_overruled_model(given, start)
    given, tokenizer = starting_tokenizer(pinned, parent)
    recipe = resolving.resolve_model(given, tokenizer.size, earlier or draft)
    recipe = _resolve_and_check(resolving.resolve_objective(recipe, parent, is_fork=True), origin, earlier)
    resolving.warn_of_long_warmup(recipe)
    check_training(recipe, start.checkpoint if isinstance(start, Trained) else checkpoint)
    if parent and checkpoint:
        resuming.refuse_edits(parent)
        require_same_shapes(parent.recipe.model.architecture, recipe.model.architecture, str(parent.path))
        recipe = recipe.with_values({"fork": {"from": str(parent.path), "step": checkpoint.step}})
    recipe = recipe.with_values({"data": pin_revisions(recipe.data, earlier.data if earlier else None).plain()})
    corpus = begin_corpus(recipe.data, tokenizer, parent.metadata if parent else None)
    if parent and origin.step:
        refuse_ancestors_text(corpus, parent)
        if corpus.data.validation and {each.chat for each in corpus.data.train}.isdisjoint(
            each.chat for each in corpus.data.validation
        ):
            log.warning("No validation set is of the kind that this fork trains on. data.validation=[] holds one out.")
    grown, before = growth(recipe, corpus, parent), recipe.data
    recipe = _pin_text(recipe.with_values({"data": corpus.data.plain()}), corpus)
    _recheck_masks(recipe, before)
    if recipe.train.objective:
        from ostro.setup.objectives import check_inputs

        check_inputs(recipe, corpus)
    recipe = with_checked_plan(recipe, given.runtime, earlier)
    note_chat_settings(corpus)
    found = _data_metadata(recipe, corpus) | grown
    if parent and checkpoint:
        found |= inheritance(recipe, corpus, parent, checkpoint)
    elif isinstance(start, Trained):
        found["start_length"] = trained_length(start)
    metadata = RunRecord(tokenizer=tokenizer.digest, origin=asdict(origin), chosen=chosen, **found)
    if anew:
        _forget_beginning(run)
    run.write(recipe, metadata)  # first, so that whatever fails below, the folder is known to be a run's
    tokenizer.save(run.path / "tokenizer")
    run.write(recipe, replace(metadata, tokenizer_files=run.tokenizer_files()))

    if start:
        log.info("The compute that went into %s is not counted: tokens and FLOPs start from zero.", start.name)
    try:
        family_of(recipe.model.architecture)
    except InputError as error:
        log.warning("This model can be trained but not exported. %s", error)


def _refuse_to_overwrite(run: RunFolder, recipe: Recipe) -> None:
    if run.checkpoints.all():
        raise InputError(
            f"{run.path} has checkpoints, but its run.json and recipe.yaml are missing. Restore them, or choose "
            "another run_dir."
        )
    run.refuse_other_files(bool(recipe.plugins))


def _refuse_overruled_model(recipe: Recipe, start: Model) -> None:
    """Refuse or warn if a resolved recipe, which has every model key, overrules another `model.from`'s settings."""
    given, own = recipe.model.changes(), start.architecture.plain()
    if not (given.keys() >= RESOLVED_KEYS and start.architecture.is_built_in):
        return
    if keys := [
        f"model.{key}={to_json(own[key])}" for key in own if key != "counts" and given.get(key, own[key]) != own[key]
    ]:
        words = f"The recipe's keys overrule the settings of {start.name}, which are {' '.join(keys)}."
        if recipe.pins.weights:
            raise InputError(f"{words} Give those as overrides, or keep the recipe's with pins.weights=null.")
        log.warning("%s", words)


def check_resume(run: RunFolder, recipe: Recipe) -> None:
    """Raise what a resume with this recipe would be refused for, and write nothing."""
    with loaded(recipe.plugins):
        if run.has_begun() and not _begins_anew(run, recipe):
            run.reopen_corpus(_resumed_recipe(run, with_typed_options(recipe)).data)


def _resumed_recipe(run: RunFolder, recipe: Recipe) -> ResolvedRecipe:
    stored = run.recipe
    recipe, tokenizer = resumed_tokenizer(resolving.pin_hub_models(recipe, stored), run)
    recipe = recipe.with_values({"pins": stored.pins.plain()})
    if run.metadata.format == 1:
        resuming.check_against_metrics(run)
    if recipe.fork and stored.fork:
        parent, step = named_point(recipe)
        recipe = recipe.with_values({"fork": {"from": str(parent), "step": stored.fork.step if step is None else step}})
    if bool(recipe.data.validation) != bool(stored.data.validation) and stored.data.validation_fraction:
        raise InputError(
            f"Adding the first data.validation, or removing the last, changes which documents {run.path} holds out "
            "of its training data. Score a new set with eval.tasks, or go on in a fork."
        )
    recipe = recipe.with_values({"data": kinds_as_before(pin_revisions(recipe.data, stored.data), stored.data).plain()})
    hardware = local_hardware(recipe)
    recipe = resolving.resolve_objective(resolving.resolve_model(recipe, tokenizer.size, stored), run)
    resolved = resuming.without_spelt_defaults(resolving.resolve(recipe, hardware, run.timeline.origin, stored), run)
    resuming.refuse_new_bits(run, resolved)
    is_same_plan = resolved.runtime.kernels == stored.runtime.kernels  # which may change only before the first step
    return resolved if is_same_plan else with_checked_plan(resolved, recipe.runtime, stored)


def _resume(run: RunFolder, given: Recipe) -> None:
    stored, recipe = run.recipe, _resumed_recipe(run, given)
    changes = differences(stored, recipe)
    if saved_step(run) != recipe.train.steps and (missing := missing_for_kernels(recipe)):
        raise InputError(missing)
    resuming.refuse_edits(run, given, recipe)
    if any(change.key in ("parallel.tensor", "parallel.context") for change in changes):
        check_portable(recipe)
        spec_of(recipe.model.architecture).check(recipe)
    corpus = run.reopen_corpus(recipe.data)
    refuse_trained_text(corpus, run.metadata, str(run.path), lambda: corpus)
    recipe = recipe.with_values({"data": corpus.data.plain()})  # a new validation set may hold conversations
    _recheck_masks(recipe, stored.data)
    metadata = replace(run.metadata, **_data_metadata(recipe, corpus))
    if stored.checkpoint.permanent not in (0, recipe.checkpoint.permanent):
        ended = [stored.checkpoint.permanent, saved_step(run) or 0]
        metadata = replace(metadata, permanent=[*metadata.permanent, ended])

    if changes:
        log.info("Changed since the last launch: %s.", "; ".join(map(str, changes)))
    if recipe.train.steps != stored.train.steps:
        resolving.warn_of_long_warmup(recipe)
    run.events.cut_after(None)
    first = run.timeline.origin.step
    if recipe.train.demands.frozen_parameters and not run.checkpoints.at(first).path.exists():
        mend_from_mirror(run, first)  # which may be the objective's reference
    resuming.note_lost_lines(run)
    resuming.note_new_text(run, metadata.scored_text)
    if changes or metadata != run.metadata or run.needs_mending():
        run.write(recipe, metadata)


def _data_metadata(recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    layouts = [[list(extent) for extent in layout_of(source)] for source in corpus.train]
    return record_of(corpus) | {"layouts": layouts, "scored_text": resuming.scored_text(recipe, corpus)}


def _pin_weights(recipe: Recipe, start: Model | Checkpoint | None) -> Recipe:
    """Pin the starting weights by content, for repeats and sweeps. A hub model's name already has its commit."""
    if start is None or (isinstance(start, Published) and is_hub_id(start.name)):
        return recipe.with_values({"pins.weights": None})
    place = str(start.path) if isinstance(start, Checkpoint) else start.name
    name = bare(recipe.pins.url) if recipe.pins.url else place
    return _pinned(recipe, "weights", name, weights_hash(start), name)


def _pin_text(recipe: R, corpus: Corpus) -> R:
    """Pin the training data and the tokenizer by content, so that a repeat or a sweep's other runs have the same."""
    names = [bare(source.location) for source in (*recipe.data.train, *recipe.data.validation)]
    files = [[file.whole_digest or file.digest for file in source.files] for source in corpus.train]
    leaks = [each.tolist() for each in corpus.exclusions.leaks]
    recipe = _pinned(recipe, "data", names, [files, leaks], "The training data, or the validation text in it,")
    found = [corpus.tokenizer.digest, corpus.tokenizer.chat_templates]
    named = [recipe.tokenizer.plain(), recipe.model.start_from, recipe.tokenizer.train and recipe.pins.data]
    return _pinned(recipe, "tokenizer", named, found, "The tokenizer or its chat template")


def _pinned(recipe: R, key: str, names: object, contents: object, what: str) -> R:
    """Set or check a pin: a hash of an input's names, and one of its contents. It does not hold for other names."""
    pin, earlier = f"{digest(names)[:8]}-{digest(contents)[:16]}", getattr(recipe.pins, key) or ""
    if earlier[:8] == pin[:8] and earlier != pin:
        raise InputError(
            f"{what} has changed since the run that this one repeats, or is compared with, began. Put the old one "
            f"back, or take it as it is with pins.{key}=null; a sweep then needs another run_dir."
        )
    return recipe.with_values({f"pins.{key}": pin})


def _resolve_and_check(recipe: Recipe, origin: Totals, parent: ResolvedRecipe | None = None) -> ResolvedRecipe:
    """Resolve a new run's `auto` settings, and dry-run its model with them.

    Other people's models may fail in bf16 on a CPU, or may not compile. Then `auto` does without, and says so.
    """

    def without(key: str, value: object, reason: str) -> ResolvedRecipe:
        plainer = _resolve_and_check(recipe.with_values({key: value}), origin, parent)
        log.info("%s is %s, since %s", key, str(value).lower(), reason)
        return plainer

    resolved = resolving.resolve(recipe, local_hardware(recipe), origin, parent=parent)
    ranks = [int(os.environ.get(name, min_ranks(recipe))) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    check_memory(resolved, ranks[0], ranks[1])  # before a dry run runs out of it
    check_portable(resolved)
    try:
        counts = spec_of(resolved.model.architecture).check(
            resolved.with_values({"runtime.compile": recipe.runtime.compile is True})
        )
    except InputError as error:
        if (recipe.train.precision, resolved.train.precision, resolved.runtime.device) != ("auto", "bf16", "cpu"):
            raise
        return without("train.precision", "fp32", f"the model's dry run failed in bf16: {error}")
    resolved = resolved.with_values({"model.counts": counts and counts.plain()})
    if recipe.runtime.compile == "auto" and resolved.runtime.compile and (obstacle := _obstacle_to_compile(resolved)):
        return without("runtime.compile", False, obstacle)
    return resolved


@if_slow("Trying the compiler.")
def _obstacle_to_compile(recipe: ResolvedRecipe) -> str | None:
    from ostro.ops.compiling import build_something, start_afresh, traced

    start_afresh()
    reason = "torch.compile does not work here"
    try:
        if recipe.runtime.device == "cpu":
            build_something()
        reason = "the blocks do not compile as whole graphs"
        spec_of(recipe.model.architecture).check_compiles(recipe, traced)
    except Exception as error:  # of other people's code, or of the compiler's
        return f"{reason}: {first_line(error)}"
    return None


def _recheck_masks(recipe: ResolvedRecipe, before: DataSection) -> None:
    """Check the model again if a source has turned out to hold conversations, which are packed under masks."""
    now, then = ([data.packs(each.chat) for each in (*data.train, *data.validation)] for data in (recipe.data, before))
    if now != then:
        spec_of(recipe.model.architecture).check_masks(recipe)
