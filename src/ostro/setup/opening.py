"""Gets a run folder ready for the ranks: begins a new run or a fork, or checks that a resume is sound."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from ostro.config.architecture import RESOLVED_KEYS
from ostro.config.data import Source
from ostro.config.differences import differences
from ostro.config.recipe import Recipe
from ostro.config.timeline import Ledger
from ostro.data.chat.kinds import kinds_as_before
from ostro.data.corpus import Corpus
from ostro.data.epochs import layout_of
from ostro.data.locate import find, is_local
from ostro.data.record import begin_corpus, pin_revisions, record_of, refuse_trained_text
from ostro.data.reporter import Silent
from ostro.data.sources import training_sources
from ostro.errors import InputError, RunError, require
from ostro.files import to_json
from ostro.hf.families import family_of
from ostro.model.implementations import check_document_masks
from ostro.ops.plan import plan_of
from ostro.plugins.code import read_code
from ostro.plugins.loading import loaded
from ostro.progress import LogReporter
from ostro.runs import retention
from ostro.runs.folder import RunFolder
from ostro.runs.provenance import refuse_suspect
from ostro.runs.restarts import saved_step
from ostro.setup.fork_data import refuse_ancestors_text, warn_of_repeats
from ostro.setup.forking import NO_PARENT, fork_point, inheritance, named_point
from ostro.setup.kernels import missing_for_kernels, with_checked_plan, with_plan
from ostro.setup.long_context import trained_length
from ostro.setup.models import Model, Trained, open_model
from ostro.setup.new_tokens import growth, note_end_of_turn, resumed_tokenizer, starting_tokenizer
from ostro.setup.pins import has_same_weights, pin_text, pin_weights
from ostro.setup.plugin_checks import check_names, check_training, with_typed_options
from ostro.setup.resolving import (
    check_model,
    pin_hub_models,
    require_same_shapes,
    resolve_model,
    resolve_rest,
)
from ostro.setup.resuming import (
    check_against_metrics,
    has_no_past,
    note_lost_lines,
    refuse_edits,
    refuse_new_bits,
    without_spelt_defaults,
)
from ostro.setup.schedule_warnings import warn_of_long_warmup
from ostro.setup.scored_text import note_new_text, scored_text
from ostro.setup.trial_of_auto import resolve_with_trials
from ostro.setup.trusting import note_as_trusted
from ostro.setup.tuning import local_hardware

log = logging.getLogger("ostro")


@contextmanager
def opened(run: RunFolder, recipe: Recipe) -> Iterator[None]:
    """Leaves the resolved recipe, the tokenizer and the metadata in the folder, and the tokens in the cache.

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
    """Whoever mends a plug-in that failed before any step was saved can run the same command again."""
    if not (run.has_begun() and run.recipe.plugins and has_no_past(run)):
        return False
    return [each.sha256 for each in run.recipe.plugins] != [each.sha256 for each in recipe.plugins]


def _forget_beginning(run: RunFolder) -> None:
    log.info("The plug-ins have changed, and %s has saved no step yet, so it begins again.", run.path)
    for journal in run.step_journals:
        journal.path.unlink(missing_ok=True)
    for checkpoint in run.checkpoints.all():
        retention.delete(checkpoint)


def check_paths(recipe: Recipe) -> None:
    """So that a wrong path is told before anything is downloaded or trained."""
    tasks = [Source(path=task.data) for task in recipe.eval.tasks if task.data]
    for source in filter(is_local, [*training_sources(recipe.data), *recipe.data.validation, *tasks]):
        find(source, Silent())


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


def _begin(run: RunFolder, recipe: Recipe, anew: bool) -> None:
    if not anew:
        _refuse_to_overwrite(run, recipe)
    check_paths(recipe)
    parent, checkpoint = fork_point(recipe) if recipe.fork else (None, None)
    earlier = parent.recipe if parent else None
    origin = checkpoint.ledger if checkpoint else Ledger()
    recipe = pin_hub_models(recipe, earlier)
    draft = check_model(recipe, earlier)  # which has opened `model.from`, so that it need not be hashed again
    start = None
    if draft.model.start_from and not parent:
        start = open_model(draft.model.start_from, checked=True, implementation=draft.model.implementation)
    if isinstance(start, Trained):
        _ = start.tokenizer  # which must be the one that these weights were trained with
        refuse_suspect(start.run, start.checkpoint.step)

    pinned = pin_weights(recipe, start or checkpoint)
    if start and not has_same_weights(recipe, pinned):
        _refuse_overruled_model(recipe, start)
    recipe, tokenizer = starting_tokenizer(pinned, parent)
    recipe = resolve_with_trials(resolve_model(recipe, tokenizer.size, earlier or draft), origin, earlier)
    warn_of_long_warmup(recipe)
    check_training(recipe, start.checkpoint if isinstance(start, Trained) else checkpoint)
    if parent and checkpoint:
        refuse_edits(parent)
        require_same_shapes(parent.recipe.model.architecture, recipe.model.architecture, str(parent.path))
        recipe = recipe.with_values({"fork": {"from": str(parent.path), "step": checkpoint.step}})
    recipe = recipe.with_values({"data": pin_revisions(recipe.data, earlier.data if earlier else None).plain()})
    grown = growth(recipe, tokenizer, parent)
    corpus = begin_corpus(recipe.data, tokenizer, parent.metadata if parent else None, LogReporter())
    if parent and origin.step:
        refuse_ancestors_text(corpus, parent)
    had_masks = recipe.data.has_document_masks
    recipe = pin_text(recipe.with_values({"data": corpus.data.plain()}), corpus)
    if recipe.data.has_document_masks and not had_masks:  # a source has turned out to hold conversations
        check_training(recipe, None)
    check_document_masks(recipe.model, recipe.data)
    recipe = with_checked_plan(recipe, earlier)
    note_end_of_turn(corpus)
    metadata = _data_metadata(recipe, corpus) | grown | {"tokenizer": tokenizer.digest, "origin": asdict(origin)}
    metadata |= inheritance(recipe, corpus, parent, checkpoint) if parent and checkpoint else NO_PARENT
    if isinstance(start, Trained):
        metadata["start_length"] = trained_length(start)
    if anew:
        _forget_beginning(run)
    run.write(recipe, metadata)  # first, so that whatever fails below, the folder is known to be a run's
    tokenizer.save(run.path / "tokenizer")
    run.write(recipe, metadata | {"tokenizer_files": run.tokenizer_files()})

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
    """A resolved recipe has every key of its model, so with other weights in `model.from` it leaves them none."""
    given, own = recipe.model.changes(), start.architecture.plain()
    if not (given.keys() >= RESOLVED_KEYS and start.architecture.is_built_in):
        return
    if keys := [f"model.{key}={to_json(own[key])}" for key in own if key != "counts" and given[key] != own[key]]:
        words = f"The recipe's keys overrule the settings of {start.name}, which are {' '.join(keys)}."
        if recipe.pins.weights:
            raise InputError(f"{words} Give those as overrides, or keep the recipe's with pins.weights=null.")
        log.warning("%s", words)


def check_resume(run: RunFolder, recipe: Recipe) -> None:
    """Raise what a resume with this recipe would be refused for, and write nothing."""
    with loaded(recipe.plugins):
        if run.has_begun() and not _begins_anew(run, recipe):
            run.reopen_corpus(_resumed_recipe(run, with_typed_options(recipe)).data)


def _resumed_recipe(run: RunFolder, recipe: Recipe) -> Recipe:
    stored = run.recipe
    recipe, tokenizer = resumed_tokenizer(pin_hub_models(recipe, stored), run)
    recipe = recipe.with_values({"pins": stored.pins.plain()})
    if run.metadata["format"] == 1:
        check_against_metrics(run)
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
    recipe = recipe.with_values({"data": kinds_as_before(pin_revisions(recipe.data, stored.data), stored.data).plain()})
    recipe = unplanned = without_spelt_defaults(recipe, run)
    kept = plan_of(stored) if recipe.runtime.compile == stored.runtime.compile else None
    recipe = with_plan(recipe, local_hardware(recipe), kept)
    refuse_new_bits(run, recipe, [change for change in differences(stored, recipe) if change.changes_bits])
    return recipe if plan_of(recipe) == plan_of(stored) else with_checked_plan(unplanned, stored)  # before step 1


def _resume(run: RunFolder, given: Recipe) -> None:
    stored, recipe = run.recipe, _resumed_recipe(run, given)
    changes = differences(stored, recipe)
    if saved_step(run) != recipe.train.steps and (missing := missing_for_kernels(recipe)):
        raise InputError(missing)
    refuse_edits(run, given, recipe)
    if any(change.key in ("parallel.tensor", "parallel.context") for change in changes):
        check_training(recipe, None)
    corpus = run.reopen_corpus(recipe.data, LogReporter())
    refuse_trained_text(corpus, run.metadata, str(run.path), lambda: corpus)
    recipe = recipe.with_values({"data": corpus.data.plain()})  # a new validation set may hold conversations
    check_document_masks(recipe.model, recipe.data)
    metadata = run.metadata | _data_metadata(recipe, corpus)
    if stored.checkpoint.permanent not in (0, recipe.checkpoint.permanent):
        metadata["permanent"] = [*metadata.get("permanent", []), [stored.checkpoint.permanent, saved_step(run) or 0]]

    if changes:
        log.info("Changed since the last launch: %s.", "; ".join(map(str, changes)))
    if recipe.train.steps != stored.train.steps:
        warn_of_long_warmup(recipe)
    warn_of_repeats(run)
    run.events.cut_after(None)
    note_lost_lines(run)
    note_new_text(run, metadata["scored_text"])
    if changes or metadata != run.metadata or run.needs_mending():
        run.write(recipe, metadata)


def _data_metadata(recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    layouts = [[list(extent) for extent in layout_of(source)] for source in corpus.train]
    return record_of(corpus) | {"layouts": layouts, "scored_text": scored_text(recipe, corpus)}
