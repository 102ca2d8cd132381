"""Resolves all that a recipe leaves open, once, and without regard to the number of ranks."""

import glob
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from ostro.config.data import GLOB_SIGNS, DataSection, Source, TokenizerSection
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.config.timeline import Timeline, Totals
from ostro.data.build import trained_tokenizer
from ostro.data.sources import is_local
from ostro.data.tokenizer import (
    DEFAULT,
    Tokenizer,
    apply_changes,
    extend_vocabulary,
    find_file,
    has_tokenizer,
    load_tokenizer,
    read_model_files,
)
from ostro.data.tokenizer_files import read_backend
from ostro.errors import InputError
from ostro.hf.config import generation_settings
from ostro.hub import on_disk, pin
from ostro.model import cost
from ostro.ops.plan import GRID_BITS, MIN_EPS, Hardware, automatic_reduce
from ostro.optim.schedules import learning_rate
from ostro.parallel.estimate import check_division
from ostro.runs.checkpoint import MANIFEST
from ostro.runs.folder import RunFolder
from ostro.runtime import machine
from ostro.setup import tuning
from ostro.setup.forking import with_parents_settings, with_smooth_schedule
from ostro.setup.long_context import with_yarn
from ostro.setup.models import open_model, still_names
from ostro.specs import spec_of
from ostro.specs.built_in import check_context
from ostro.urls import is_url

log = logging.getLogger("ostro")

THREADED_WIDTH = 256  # from which, or if compiled, two threads beat two processes, whose gradients must be exchanged
MAX_TOKENS = 2**62  # positions in the stream of tokens are 64-bit integers


def resolve(
    recipe: Recipe,
    hardware: Hardware,
    origin: Totals = Totals(),  # noqa: B008
    earlier: ResolvedRecipe | None = None,
    parent: ResolvedRecipe | None = None,
) -> ResolvedRecipe:
    """Replace each `auto` that decides the bits, in the order in which they depend on one another.

    The model must have been resolved. A resume keeps its `earlier` choices, and a new fork those of its `parent` that
    fit. The kernels are the table's first choices, which `with_checked_plan` has yet to try.
    """
    if parent:
        resolved = resolve(with_parents_settings(recipe, parent), hardware, origin)
        return with_smooth_schedule(resolved, recipe, parent, origin.step)
    if earlier and "warmup_from" not in recipe.optim.model_fields_set:
        recipe = recipe.with_values({"optim.warmup_from": earlier.optim.warmup_from})

    values: dict[str, Any] = {}

    def choose(key: str, automatic: Any) -> Any:
        """Resolve a key to the value that was given, or else to the earlier one, or else to the automatic."""
        section, name = key.split(".")
        given = getattr(getattr(recipe, section), name)
        kept = getattr(getattr(earlier, section), name) if earlier else "auto"
        values[key] = next((value for value in (given, kept) if value != "auto"), automatic)
        return values[key]

    timeline = Timeline(recipe.train, cost.sequence_cost(recipe.model, recipe.data.seq_len), origin)
    steps = timeline.length()
    if timeline.after(steps).tokens >= MAX_TOKENS:
        key = next((key for key in ("tokens", "flops") if getattr(recipe.train, key)), "steps")
        raise InputError(
            f"train.{key} asks for more than {MAX_TOKENS:.1e} tokens, the most that a run can count. Lower it."
        )
    if steps <= origin.step:
        raise InputError(f"The fork starts at step {origin.step}, and would end at {steps}. Raise train.steps.")
    values |= {"train.steps": steps, "train.tokens": None, "train.flops": None}
    on_gpu = choose("runtime.device", hardware.device) == "cuda"
    choose("train.precision", tuning.precision(recipe, hardware))
    compiled = choose("runtime.compile", tuning.compiles(recipe, hardware))
    start = values["optim.warmup_from"] = _warmup_start(recipe, origin)
    choose("optim.warmup_steps", 0 if isinstance(recipe.optim.schedule, list) else min(2000, (steps - start) // 20))
    if recipe.optim.holds_the_peak:
        choose("optim.decay_steps", min(steps // 5, steps - origin.step))

    # The micro-batch follows from one sequence's memory, which follows from the kernels. So a draft comes first.
    values["runtime.kernels"] = {}
    draft = ResolvedRecipe.of(recipe, values | {"train.micro_batch_size": 1, "runtime.threads": 1})
    draft = tuning.with_plan(draft, hardware, recipe.runtime.kernels)
    # Under the portable arithmetic, what decides the bits is chosen as on a CPU.
    tuned_for = Hardware("cpu", hardware.memory) if recipe.runtime.arithmetic == "portable" else hardware
    micro = choose("train.micro_batch_size", tuning.micro_batch_size(draft, tuned_for))
    if any(size % micro for size in recipe.train.batch_sizes):  # a resume with a new batch size, to be refused
        micro = values["train.micro_batch_size"] = tuning.micro_batch_size(draft, tuned_for)
    cores = machine.cores()
    busy = recipe.train.batch_size // micro * recipe.parallel.ranks_per_model
    max_processes = max(1, cores // 2) if compiled or recipe.model.width >= THREADED_WIDTH else cores
    choose("runtime.threads", min(cores, 4) if on_gpu else cores // min(max_processes, busy))
    reduce = choose("parallel.reduce", automatic_reduce(recipe, tuned_for.device, micro, compiled))
    if reduce == "exact" and recipe.optim.eps < MIN_EPS:
        raise InputError(
            f"parallel.reduce=exact rounds gradients to steps of {2.0**-GRID_BITS:.1e}, which an optim.eps of "
            f"{recipe.optim.eps:g} would magnify. Raise it to {MIN_EPS:g} or more, or set parallel.reduce=ordered."
        )
    if recipe.probes.noise_scale and max(recipe.train.batch_sizes) == micro:
        raise InputError(
            "probes.noise_scale compares a step's micro-batches, and this run has only one. Lower "
            "train.micro_batch_size or raise train.batch_size."
        )
    if earlier and "lr_factor" not in recipe.guard.model_fields_set:  # here `auto` is a rule, which a run keeps
        values["guard.lr_factor"] = earlier.guard.lr_factor
    kept = earlier.runtime.kernels if earlier and earlier.runtime.compile == compiled else None
    return tuning.with_plan(ResolvedRecipe.of(recipe, values), hardware, recipe.runtime.kernels, kept)


def _warmup_start(recipe: Recipe, origin: Totals) -> int:
    start = recipe.optim.warmup_from
    if start and not recipe.fork:
        raise InputError("optim.warmup_from is for a fork, and this run has no fork.from. Leave it out.")
    if start != "fork" and start > origin.step:
        raise InputError(f"optim.warmup_from is {start}, but the fork starts at step {origin.step}. Set it to `fork`.")
    return origin.step if start == "fork" else start


def resolve_model(recipe: Recipe, vocabulary: int | None, earlier: Recipe | None = None) -> Recipe:
    """Resolve the architecture and the sequence length. `earlier` is the run that this one goes on from."""
    recipe = with_yarn(recipe, earlier)
    section = recipe.model
    start, base = section.start_from, None
    if start:
        pinned = earlier.model.start_from if earlier else None
        if earlier and pinned and still_names(start, pinned):  # the source may have moved on, or gone
            start, base = pinned, earlier.model.architecture
        else:
            source = open_model(start, implementation=section.implementation)
            start, base = source.name, source.architecture
        if section.changes().get("implementation", base.implementation) != base.implementation:
            raise InputError(f"{start} has model.implementation={base.implementation}. Start from an export of it.")
    architecture, seq_len = spec_of(base or section).resolve(recipe, base, vocabulary, earlier)
    architecture = architecture.model_copy(update={"counts": spec_of(architecture).counts(seq_len)})
    check_division(architecture, recipe.parallel)
    check_context(architecture, seq_len, recipe.parallel)
    model = architecture.plain() | {"preset": section.preset, "from": start}
    return recipe.with_values({"model": model, "data.seq_len": seq_len})


def resolve_objective(recipe: Recipe, earlier: RunFolder | None = None, is_fork: bool = False) -> Recipe:
    """Resolve the objective, once the model has been. `earlier` is the run that this one goes on from."""
    if recipe.train.objective:
        from ostro.setup import objectives  # which imports torch

        recipe = objectives.resolve(recipe, earlier, is_fork)
    else:
        recipe = recipe.with_values({"train.demands": {}, "pins.frozen": None})
    for source in (*recipe.data.train, *recipe.data.validation):
        if source.by_record and source.chat != recipe.train.demands.reads:
            objective = "dpo" if source.chat == "pairs" else "grpo"
            raise InputError(f"{source.location} holds {source.chat}. Set train.objective={objective}, or other data.")
    return recipe


def draft_model(recipe: Recipe, earlier: Recipe | None = None) -> Recipe:
    """Resolve the model without its tokenizer, to refuse a bad one before any is downloaded or trained."""
    return resolve_model(recipe, None if recipe.model.start_from else 1, earlier)


def warn_of_long_warmup(recipe: ResolvedRecipe) -> None:
    optim = recipe.optim
    steps = recipe.train.steps
    end = optim.warmup_from + optim.warmup_steps
    if end > steps or (end == steps and optim.schedule != "constant"):
        log.warning(
            "The warm-up lasts until step %d and the run ends at step %d, so the learning rate rises to %.3g (optim.lr "
            "is %.3g) and never decays. Lower optim.warmup_steps, or set it to auto.",
            *(end, steps, learning_rate(optim, steps, steps), optim.lr),
        )


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """Make a recipe's local paths absolute, so that it works from any folder."""

    def anchored(path: str | None, always: bool = False) -> str | None:
        local = Path(path or "").expanduser()
        return str(local.absolute()) if path and (always or local.exists()) else path

    def pattern(path: str | None) -> str | None:
        """Anchor a path or a glob. Brackets in the current folder's name must not become part of a glob."""
        if not path or not is_local(Source(path=path)):
            return path
        is_glob = any(sign in path for sign in GLOB_SIGNS) and not Path(path).exists()
        return str(Path(glob.escape(str(Path.cwd())) if is_glob else Path.cwd(), Path(path).expanduser()))

    def task(each: Any) -> dict[str, Any]:
        name = f"lm-eval:{anchored(each.task_file)}" if each.task_file else each.task
        return each.plain() | {"task": name, "name": each.label, "data": pattern(each.data)}

    values: dict[str, Any] = {
        "run_dir": anchored(recipe.run_dir, always=True),
        "tokenizer": recipe.tokenizer.plain() | {"path": anchored(recipe.tokenizer.path)},
        "model.from": anchored(recipe.model.start_from),
        "eval.tasks": [task(each) for each in recipe.eval.tasks],
        "probes.plugins": [anchored(plugin, always=True) for plugin in recipe.probes.plugins],
    }
    if template := recipe.tokenizer.template_location:
        values["tokenizer"]["chat_template"] = anchored(template)
    for key in ("train", "validation"):
        values[f"data.{key}"] = [
            source.plain() | {"path": pattern(source.path), "dataset": anchored(source.dataset)}
            for source in getattr(recipe.data, key)
        ]
    if (mirror := recipe.checkpoint.mirror) and not is_url(mirror):
        values["checkpoint.mirror"] = anchored(mirror, always=True)
    if recipe.fork:
        values["fork.from"] = anchored(recipe.fork.parent, always=True)
    return recipe.with_values(values)


def pin_hub_models(recipe: Recipe, earlier: Recipe | None) -> Recipe:
    """Give the hub's model and tokenizer their commits, or those of the run that this one goes on from."""
    values = dict[str, Any]()
    section = recipe.tokenizer
    if start := recipe.model.start_from:
        values["model.from"] = pin(start, "model", earlier.model.start_from if earlier else None)
    is_default = not (section.path or section.train or start)
    if section.path or (is_default and (earlier is None or earlier.tokenizer.path)):
        path = pin(section.path or DEFAULT, "tokenizer", earlier.tokenizer.path if earlier else None)
        values["tokenizer"] = section.plain() | {"path": path}
    return recipe.with_values(values)


def find_tokenizer(recipe: Recipe) -> Tokenizer:
    section = recipe.tokenizer
    start = start_with_tokenizer(recipe)
    if section.train:
        tokenizer = trained_tokenizer(section, as_read(recipe))
    else:
        tokenizer = load_tokenizer(section.path or start or DEFAULT, section.eos, section.bos, section.add_tokens)
    tokenizer.adopt_model(read_model_files(find_file(start).parent) if start else {})
    if start and (section.train or section.path) and has_tokenizer(start):
        extend_vocabulary(tokenizer, start)
    apply_changes(tokenizer, section)
    generation_settings(tokenizer)  # a damaged file is told now, and not when the run has ended
    return tokenizer


def as_read(recipe: Recipe) -> DataSection:
    """Return the data with its training sources marked as what the objective reads, before that has been resolved."""
    if not recipe.train.objective:
        return recipe.data
    from ostro.setup.objectives import build_objective

    if (reads := build_objective(draft_model(recipe)).reads) == "text":
        return recipe.data
    return recipe.with_values({f"data.train.{index}.chat": reads for index in range(len(recipe.data.train))}).data


def start_with_tokenizer(recipe: Recipe) -> str | None:
    """Return the place that has the tokenizer of `model.from`: for a checkpoint, its run."""
    start = recipe.model.start_from
    return str(Path(start).parent.parent) if start and (Path(start) / MANIFEST).exists() else start


def same_tokenizer(recipe: Recipe, earlier: RunFolder) -> bool:
    """Tell whether the recipe names the tokenizer that a run began with. The run goes on with its own copy."""
    section = recipe.tokenizer.without_template()
    theirs = earlier.recipe.tokenizer.without_template()
    kept = earlier.tokenizer
    name = section.path or start_with_tokenizer(recipe) or DEFAULT
    # A file that has only been moved is the same, though the settings beside it may count for more today.
    moved = not section.train and (section.eos, section.bos) == (theirs.eos, theirs.bos)
    if section != theirs and not (moved and _holds_as_written(name, kept)):
        return find_tokenizer(recipe).digest == kept.digest
    if not section.train and (folder := on_disk(name, "tokenizer.json")) and not _reads_as(folder, section, kept):
        log.warning("A new run would read the tokenizer %s otherwise. This one keeps that of %s.", name, earlier.path)
    return True


def _reads_as(folder: Path, section: TokenizerSection, kept: Tokenizer) -> bool:
    with suppress(InputError):
        today = load_tokenizer(folder, section.eos, section.bos, section.add_tokens)
        today.adopt_model(kept.model_files)
        return today.digest == kept.digest
    return False


def _holds_as_written(name: str, kept: Tokenizer) -> bool:
    with suppress(InputError):
        return Tokenizer(read_backend(find_file(name)), kept.eos, kept.bos).digest == kept.digest
    return False
