"""Which changes a resume may make: those that leave the run's past as it is."""

import hashlib
import logging
import math
import shlex
from contextlib import suppress
from pathlib import Path

from ostro.config.data import Source
from ostro.config.differences import Difference, differences
from ostro.config.fields import Trait, is_due, name_of
from ostro.config.recipe import TRAINING_KINDS, R, Recipe, ResolvedRecipe, plugin_uses
from ostro.config.schema import has_trait
from ostro.data.corpus import Corpus
from ostro.data.sources import is_local, locate
from ostro.data.tokens import TokenStream
from ostro.errors import InputError, OstroError
from ostro.files import digest
from ostro.ops.portable import VERSION
from ostro.optim.schedules import learning_rate
from ostro.plugins import registry
from ostro.plugins.code import read_code
from ostro.plugins.loading import codes_in_force
from ostro.progress import muted
from ostro.runs.events import changing_bits, saved_step
from ostro.runs.folder import RunFolder

log = logging.getLogger("ostro")
_LENGTH = {"train.steps", "optim.decay_steps"}
CHUNK = 2**22  # tokens hashed at a time


def refuse_new_bits(run: RunFolder, recipe: ResolvedRecipe) -> None:
    """Refuse changes that would alter a resumed run's bits. A new layout passes, as may a new length."""
    changes = changing_bits(differences(run.recipe, recipe), run.recipe, recipe)
    _refuse_other_arithmetic(run)
    for change in [change for change in changes if has_trait(change.key, Trait.ONLY_ROUNDING)]:
        log.warning("%s. From here on the run agrees with an unbroken one only to rounding.", change)
        changes.remove(change)
    done = _last_kept(run)
    # What a rollback gave up can still be replayed, so it is part of the past.
    reached = max([done, *(event["step"] for event in run.events if event["event"] == "rollback")])
    past = range(run.timeline.origin.step + 1, reached + 1)
    free = {change.key for change in changes if not past and has_trait(change.key, Trait.FREE_UNTIL_A_STEP)}
    if _skipped(run.recipe, past) == _skipped(recipe, past):
        free.add("guard.skip_steps")
    free |= {change.key for change in changes if recipe.pins.frozen and _is_a_move(change)}
    changes = [change for change in changes if change.key not in free]
    if _trains_with_the_same_code(run, recipe):
        changes = [change for change in changes if not change.key.startswith("plugins")]
    if changes and {change.key for change in changes} <= _LENGTH:
        _check_new_length(run, recipe, done)
    elif changes:
        edited = any(change.key.startswith("plugins") for change in changes)
        own_copy = f" With its own copy of the code, it goes on as: ostro train {shlex.quote(str(run.path))}"
        raise InputError(
            f"{run.path} is at step {done}, and resuming it with this recipe would change its bits:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"Undo that, or choose a new run_dir: with fork.from={shlex.quote(str(run.path))} it goes on from here."
            + (own_copy if edited else "")
        )


def _is_a_move(change: Difference) -> bool:
    """Tell whether a frozen model has a new path. Its pin has shown that its weights are the same."""
    is_a_model = isinstance(change.new, str) and Path(change.new).is_absolute() and Path(change.new).is_dir()
    holds_weights = is_a_model and any(Path(change.new).glob("*.safetensors"))
    return change.key.startswith("train.objective.") and bool(change.old) and holds_weights


def _refuse_other_arithmetic(run: RunFolder) -> None:
    for event in run.events:
        if event["event"] == "start" and event.get("portable", VERSION) != VERSION:
            raise InputError(
                f"{run.path} has version {event['portable']} of the portable arithmetic, and this release of Ostro has "
                f"version {VERSION}. Resume it with the release that began it, or a later one."
            )


def _trains_with_the_same_code(run: RunFolder, recipe: Recipe) -> bool:
    """Tell whether the plug-ins that have come, gone or changed only watch. The recipe's must be loaded."""
    uses = [use for use in plugin_uses(recipe) if use.kind in TRAINING_KINDS]
    training = {registry.find(use.kind, name_of(use.choice)).sha256 for use in uses}
    before, now = {str(each.sha256): each for each in run.plugins}, codes_in_force()
    if not training or not training <= before.keys():
        return not training
    shared = {name for sha256 in training for name in now[sha256].files}
    changed = [now.get(sha256) or read_code(before[sha256]) for sha256 in before.keys() ^ now.keys()]
    return all(code.only_defines(shared) for code in changed)


def without_spelt_defaults(recipe: R, run: RunFolder) -> R:
    """Give a key its value on record, where the two only differ in whether they spell out what it comes to."""
    changes = [each for each in differences(run.recipe, recipe) if None in (each.old, each.new) and each.changes_bits]
    meant = _meant(run) if changes else {}
    same = [each for each in changes if each.key in meant and meant[each.key] in (each.old, each.new)]
    return recipe.with_values({each.key: each.old for each in same})


def _meant(run: RunFolder) -> dict[str, object]:
    """Return the effective values, in a run, of the keys that may be left out."""
    recipe = run.recipe
    found: dict[str, object] = {f"model.{at}_dropout": recipe.model.dropout for at in ("attention", "embedding")}
    found["data.seed"] = recipe.seed
    if len(kinds := {bool(source.chat) for source in recipe.data.train}) == 1:
        found["data.pack"] = "documents" if kinds.pop() else "stream"
    with suppress(OstroError):  # its files have moved
        for number, source in enumerate(run.batches().corpus.train):
            own: dict[str, object] = {"encoding": "utf-8", "special_tokens": False, "chat": False}
            own |= {"split": "train"} if source.source.dataset else {}
            own |= {"weight": 1} if len(recipe.data.train) == 1 else {}
            for key, values in (("format", {file.format for file in source.files}), ("field", set(source.fields))):
                own |= {key: values.pop()} if len(values) == 1 else {}
            found |= {f"data.train.{number}.{key}": value for key, value in own.items()}
    return found


def note_lost_lines(run: RunFolder) -> None:
    """Name a journal that ends before a line which the last launch must have written."""
    starts = [event["step"] for event in run.events if event["event"] == "start"]
    steps = range(_last_kept(run) - 1, starts[-1] if starts else 2**62, -1)
    validates = run.recipe.data.validation or run.recipe.data.validation_fraction
    cadences = {run.evals: run.recipe.eval.every if validates else 0, run.probes: run.recipe.probes.every}
    for journal, cadence in cadences.items():
        due = next((step for step in steps if is_due(cadence, step)), None) if cadence else None
        if due and due > (last := max((line["step"] for line in journal.tail(1)), default=0)):
            log.warning(
                "%s has been cut, and is missing its lines after step %d. The weights are sound.", journal.path, last
            )
            run.record_event("missing lines", due, file=journal.path.name, after=last)


def refuse_edits(run: RunFolder, *wanted: Recipe) -> None:
    """Refuse an edit to the run's recipe.yaml that changes the bits, unless a `wanted` recipe has it too."""
    if (edited := run.edited_recipe()) is None:
        return
    edits = differences(run.recipe, edited)
    for recipe in wanted:
        differing = {change.key for change in differences(edited, recipe)}
        edits = [edit for edit in edits if edit.key in differing]
    file = run.path / "recipe.yaml"
    shown = "; ".join(map(str, edits))
    if changing_bits(edits, run.recipe):
        raise InputError(f"{file} has been edited ({shown}). Undo that, or delete the file: run.json has the original.")
    if edits and wanted:
        log.warning("%s had been edited (%s), but the recipe that was given counts.", file, shown)


def check_against_metrics(run: RunFolder) -> None:
    """Detect an edited recipe.yaml by the logged steps, for format 1, which has no other copy of its recipe."""
    optim = run.recipe.optim
    steps = run.recipe.train.steps
    timeline = run.timeline
    done = _last_kept(run)
    for line in run.metrics.undamaged():
        if line["step"] > done:
            return
        ledger = timeline.after(line["step"])
        expected: dict[str, float] = {"tokens": ledger.tokens, "flops": ledger.flops}
        if "attempt" not in line:  # a rollback may lower the learning rate
            expected["lr"] = learning_rate(optim, steps, line["step"])
        for key, value in expected.items():
            if not math.isclose(line.get(key, value), value):
                raise InputError(
                    f"{run.path / 'recipe.yaml'} has been edited: step {line['step']} had {key} {line[key]:g} in "
                    f"metrics.jsonl, and the recipe gives {value:g}. Undo the edit, and make the change in a fork."
                )


def has_no_past(run: RunFolder) -> bool:
    """Tell whether a run has never saved more than its first weights."""
    origin = run.timeline.origin.step
    went_on = any(
        each["event"] in ("start", "stop", "finish", "rollback") and each["step"] > origin for each in run.events
    )
    return [checkpoint.step for checkpoint in run.checkpoints.all()] == [origin] and not went_on


def _last_kept(run: RunFolder) -> int:
    step = saved_step(run)
    return run.timeline.origin.step if step is None else step


def _skipped(recipe: Recipe, steps: range) -> set[int]:
    spans = [span if isinstance(span, tuple) else (span, span) for span in recipe.guard.skip_steps]
    return {step for first, last in spans for step in range(max(first, steps.start), min(last + 1, steps.stop))}


def _check_new_length(run: RunFolder, recipe: ResolvedRecipe, done: int) -> None:
    old, new = run.recipe.train.steps, recipe.train.steps
    if new < done:
        raise InputError(f"{run.path} is already at step {done}, so train.steps cannot be {new}.")

    def learning_rates(step: int) -> tuple[float, float]:
        return learning_rate(run.recipe.optim, old, step), learning_rate(recipe.optim, new, step)

    past = range(recipe.optim.warmup_from + 1, done + 1)
    parted = next((step for step in past if len(set(learning_rates(step))) > 1), None)
    if parted is None:
        log.info("The run now ends at step %d. The learning rates so far are those that it would have had.", new)
        return
    fork = ["ostro", "train", str(run.path), f"run_dir={run.path}-{new}", f"fork.from={run.path}", f"train.steps={new}"]
    actual, wanted = learning_rates(done)
    raise InputError(
        f"train.steps: {old} -> {new} reshapes the {recipe.optim.schedule} schedule from step {parted} on, and the "
        f"run is at step {done}, where the learning rate was {actual:.3g} and would have been {wanted:.3g}. "
        "To go on along the new schedule, fork (add fork.step=N to start from an earlier checkpoint):\n"
        f"  {shlex.join(fork)}"
    )


@muted()
def scored_text(recipe: Recipe, corpus: Corpus) -> dict[str, str]:
    """Hash each validation set and each task's local files. Held-out text is hashed with the training data."""
    sets = corpus.validation if recipe.data.validation else {}
    hashes = {f"validation ({name})": _hash_of(stream) for name, stream in sets.items()}
    for task in recipe.eval.tasks:
        if task.data and is_local(source := Source(path=task.data)):
            hashes[task.label] = digest([task.field, *(file.digest for file in locate(source, "test"))])[:16]
    return hashes


def note_new_text(run: RunFolder, hashes: dict[str, str]) -> None:
    """Warn and record it if the text that a run is scored on has changed between launches."""
    for name, earlier in run.metadata.scored_text.items():
        if hashes.get(name, earlier) != earlier:
            step = saved_step(run) or 0
            log.warning(
                "The text of %s has changed since the last launch. Its results up to step %d cannot be compared "
                "with later ones.",
                *(name, step),
            )
            run.record_event("evaluation data changed", step, name=name)


def _hash_of(stream: TokenStream) -> str:
    hashed = hashlib.sha256()
    for start in range(0, stream.size, CHUNK):
        hashed.update(stream.read(start, min(CHUNK, stream.size - start)).astype("<u4").tobytes())
    return hashed.hexdigest()[:16]
