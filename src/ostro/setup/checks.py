"""Refuses before launch what the portable arithmetic, plug-ins or parameter groups would get wrong."""

import logging
from collections.abc import Iterator
from typing import Any

from ostro.config.fields import REPLACEABLE, is_plugin, name_of
from ostro.config.recipe import TRAINING_KINDS, OptimSection, Recipe, ResolvedRecipe, plugin_uses
from ostro.errors import InputError
from ostro.optim.schedules import learning_rate
from ostro.plugins.registry import bound, typed_options
from ostro.runs.checkpoint import Checkpoint
from ostro.runtime import machine
from ostro.specs import spec_of

log = logging.getLogger("ostro")

SCHEDULE_SAMPLES = 200


def check_names(recipe: Recipe) -> None:
    """Refuse unknown plug-in names, and settings that the plug-ins cannot have. The plug-ins must be loaded."""
    for use in plugin_uses(recipe):
        if use.kind not in REPLACEABLE:  # which are checked with the objective
            bound(*use)
    check_portable(recipe)
    if recipe.model.base_width and is_plugin("optimizer", recipe.optim.name):
        raise InputError(
            f"model.base_width has muP's learning rates for adamw and muon, and knows none for {recipe.optim.name}. "
            "Leave it out, and scale them with optim.groups."
        )
    if recipe.train.loss and recipe.parallel.tensor > 1:
        raise InputError(
            f"The loss {name_of(recipe.train.loss)} needs the logits of the whole vocabulary, which parallel.tensor "
            "divides. Use parallel.shard or parallel.pipeline instead."
        )


def with_typed_options(recipe: Recipe) -> Recipe:
    """Convert plug-ins' options, which overrides give as text, to the numbers or flags that they take."""
    values: dict[str, Any] = {}
    for kind, choice, key in plugin_uses(recipe):
        if kind in TRAINING_KINDS and kind not in ("reader", *REPLACEABLE) and isinstance(choice, dict):
            options = typed_options(kind, choice)
            values[key] = options if kind == "optimizer" else choice | options
    for use in ("train", "validation"):
        for index, source in enumerate(getattr(recipe.data, use)):
            if isinstance(source.format, dict):
                values[f"data.{use}.{index}.format"] = source.format | typed_options("reader", source.format)
    return recipe.with_values(values)


def check_training(recipe: ResolvedRecipe, start: Checkpoint | None) -> None:
    """Check the schedule, optimizer, parameter groups and plug-in shapes. The weights come from `start`."""
    optim = recipe.optim
    steps = recipe.train.steps
    has_torch_optimizer = is_plugin("optimizer", recipe.optim.name)
    if is_plugin("schedule", optim.schedule):
        for step in (*range(1, steps, 1 + steps // SCHEDULE_SAMPLES), steps):
            learning_rate(optim, steps, step)
    has_own_parts = recipe.model.plugin_parts or has_torch_optimizer
    if recipe.runtime.arithmetic == "portable" and (has_own_parts or recipe.train.loss):
        from ostro.specs.plugin import try_portably  # which imports torch

        try_portably(recipe)
    had_objective = recipe.fork and start and any(name.startswith("objective.") for name in start.manifest["shapes"])
    if not (has_own_parts or optim.groups or optim.update or recipe.train.objective or had_objective):
        return
    from ostro.model.parameters import specs_of  # these import torch, which a launcher otherwise does without
    from ostro.model.weights import state_of
    from ostro.optim.base import in_general, matching, settings_of
    from ostro.optim.torch_adapter import check_optimizer, takes_weight_decay
    from ostro.optim.update_rule import check_rule
    from ostro.setup.objectives import build_objective

    spec = spec_of(recipe.model.architecture)
    model = spec.skeleton()
    if recipe.train.objective:
        model.objective = build_objective(recipe)
    specs = specs_of(model)
    if optim.update:
        check_rule(bound("update", optim.update, "optim.update"), specs, recipe.parallel.tensor > 1)
    settings = settings_of(specs, optim)
    for group in optim.groups:
        names = matching(group.match, specs)
        log.info("The group %s has %d parameter(s): %s.", group.match, len(names), ", ".join(in_general(names)[:6]))
    if has_torch_optimizer:
        check_optimizer(optim, {len(each.shape) for each in specs.values()})
        is_chosen = {each.weight_decay for each in settings.values()} - {0, OptimSection().weight_decay}
        if not takes_weight_decay(optim) and is_chosen:
            raise InputError(f"The optimizer {optim.name} takes no weight_decay. Set optim.weight_decay=0.")
    if start:
        ours = {name: list(each.shape) for name, each in state_of(model).items()}
        theirs = start.manifest["shapes"]
        own = [name for name in ours | theirs if name.startswith("objective.")]
        if recipe.fork and any(ours.get(name) != theirs.get(name) for name in own):
            raise InputError("A fork keeps its parent's parameters, and this objective has others. Use model.from.")
        ours |= {name: theirs.get(name) for name in spec.vocabulary_parameters()}  # may grow
        # A mixture is built in, and may be upcycled from the start's MLPs.
        names = [name for name in ours | theirs if not (recipe.model.experts and ".mlp." in name) and name not in own]
        names = names if recipe.model.plugin_parts else []
        if name := next((name for name in names if ours.get(name) != theirs.get(name)), None):
            raise InputError(
                f"The plug-ins now give {name} the shape {ours.get(name)}, and in {start.path} it has "
                f"{theirs.get(name)}. Go back to the code that this was trained with, or begin a new run."
            )


def check_portable(recipe: Recipe) -> None:
    """Refuse settings that the portable arithmetic cannot keep bitwise identical. An unresolved `auto` passes."""
    if recipe.runtime.arithmetic != "portable":
        return
    parallel = recipe.parallel
    problems = []
    if recipe.optim.update:
        problems.append("optim.update has no portable form. Write an `extend.optimizer`.")
    if recipe.runtime.compile is True:
        problems.append("The compiler chooses kernels for the machine. Set runtime.compile=false.")
    if recipe.train.precision not in ("auto", "fp32"):
        problems.append(f"It has no {recipe.train.precision}. Set train.precision=fp32.")
    if parallel.reduce == "native":
        problems.append("parallel.reduce=native adds in an order that depends on the ranks. Leave that key out.")
    if parallel.reduce == "ordered" and parallel.replicas > 1:
        problems.append("parallel.replicas adds in an order that depends on the ranks. Set parallel.reduce=exact.")
    if parallel.context > 1:
        problems.append("parallel.context rounds each rank's gradient apart. Use parallel.tensor or pipeline.")
    if parallel.tensor > 1:
        for part in _rounded_when_divided(recipe):
            problems.append(f"parallel.tensor cannot divide {part} exactly. Use parallel.shard or parallel.pipeline.")
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"runtime.arithmetic=portable cannot keep the same bits with this recipe:{listed}")


def _rounded_when_divided(recipe: Recipe) -> Iterator[str]:
    model = recipe.model
    for kind, choice in model.plugin_parts.items():
        if kind != "norm" or model.qk_norm:
            yield f"the {kind} {name_of(choice)}"
    if model.experts:
        yield "the experts"
    if model.qk_norm == "all_heads":
        yield "a norm over all heads"


def for_this_machine(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Move a GPU's portable run to the CPU if there is no GPU here, since it has the same bits on either."""
    if recipe.runtime.arithmetic == "portable" and recipe.runtime.device == "cuda" and not machine.gpus():
        return recipe.with_values({"runtime.device": "cpu"})
    return recipe
