"""Resolves `runtime.kernels`: takes the table's back ends in turn, until one passes its check against the reference."""

import gc
import logging
import os
from typing import Any

from ostro.config.recipe import OPERATIONS, Recipe, settled
from ostro.errors import InputError, RankFailure, RunError
from ostro.ops.plan import BACKENDS, Hardware, Plan, candidates, lacking, plan_of, runnable
from ostro.progress import if_slow
from ostro.runtime import machine
from ostro.runtime.launch import launch_workers
from ostro.setup.tuning import local_hardware

log = logging.getLogger("ostro")
Choices = dict[str, list[str]]  # for each operation, the back ends to try


def _named(recipe: Recipe, hardware: Hardware) -> Plan:
    given = recipe.runtime.kernels
    if given == "reference":
        return {operation: runnable(operation, recipe, hardware)[-1] for operation in OPERATIONS}
    return {operation: name for operation, name in given.items() if name != "auto"} if isinstance(given, dict) else {}


def with_plan(recipe: Recipe, hardware: Hardware, kept: Plan | None = None) -> Recipe:
    """Fill in the table's first choices, unchecked. That will do for an estimate."""
    first = {operation: candidates(operation, recipe, hardware)[0] for operation in OPERATIONS}
    return recipe.with_values({"runtime.kernels": first | (kept or {}) | _named(recipe, hardware)})


def with_checked_plan(recipe: Recipe, parent: Recipe | None = None) -> Recipe:
    """Resolve the kernels of a run that begins. A fork keeps its parent's, unless the table now has others for it."""
    hardware = local_hardware(recipe)
    named = _named(recipe, hardware)
    if missing := _missing(named, recipe, "Leave it out, or set runtime.kernels=auto."):
        raise InputError(missing)
    choices: Choices = {operation: candidates(operation, recipe, hardware) for operation in OPERATIONS}
    asks_anew = recipe.runtime.kernels == "auto" and "kernels" in recipe.runtime.model_fields_set
    if parent and not asks_anew:
        for operation, name in plan_of(parent).items():
            is_same_case = choices[operation] == candidates(operation, parent, hardware)
            if is_same_case and name in runnable(operation, recipe, hardware):
                choices[operation] = list(dict.fromkeys([name, *choices[operation]]))
    choices |= {operation: [name] for operation, name in named.items()}
    plan = {}
    for operation, faults in _faults(recipe, choices).items():
        names = choices[operation]
        if len(faults) == len(names):
            raise InputError(f"The {operation} kernel {names[-1]} {faults[-1]}. Choose another in runtime.kernels.")
        for name, fault in zip(names, faults):
            log.warning("The %s kernel %s %s, so the run takes the next.", operation, name, fault)
        plan[operation] = names[len(faults)]
    return recipe.with_values({"runtime.kernels": plan})


def with_plain_kernels(recipe: Recipe) -> Recipe:
    """For work whose bits are not the run's: with no compiler, and with kernels that need nothing of the machine."""
    eager = recipe.with_values({"runtime.compile": False, "runtime.kernels": "auto"})
    return with_plan(eager, Hardware(recipe.runtime.device, 0))


def _missing(plan: Plan, recipe: Recipe, advice: str) -> str | None:
    hardware = local_hardware(recipe)
    for operation, name in plan.items():
        if need := lacking(operation, name, recipe, hardware):
            return f"runtime.kernels.{operation}={name} needs {need}. {advice}"
    return None


def missing_for_kernels(recipe: Recipe) -> str | None:
    """Say what keeps this machine from training with a resolved recipe's kernels, if anything does."""
    advice = "The run's bits depend on it. Go on where that is so, or in a fork, which takes the kernels that are here."
    return _missing(plan_of(recipe), recipe, advice)


def _faults(recipe: Recipe, choices: Choices) -> dict[str, list[str]]:
    if recipe.runtime.arithmetic == "portable" or (
        recipe.runtime.device == "cpu" and all(BACKENDS[key][names[0]].is_plain for key, names in choices.items())
    ):
        return {operation: [] for operation in choices}
    arguments = {"recipe": recipe.plain(), "choices": choices}
    with if_slow("Checking the kernels against their references."):
        if recipe.runtime.device == "cpu" or machine.gpus() == 1 or "RANK" in os.environ:
            return find_faults(None, **arguments)
        try:  # a launcher must hold nothing on a card, which its first rank may need all to itself
            return launch_workers(find_faults, arguments, [0])
        except RankFailure as failure:
            raise RunError(f"A kernel crashed in its check. Name others in runtime.kernels. {failure}") from None


def find_faults(_: object, recipe: Any, choices: Choices) -> dict[str, list[str]]:
    """For each operation, say what is wrong with each back end before the first sound one."""
    import torch

    from ostro.ops.check import examine
    from ostro.runtime.determinism import repeatable
    from ostro.runtime.world import World

    resolved = Recipe.model_validate(recipe)
    device = World().device(resolved.runtime.device)
    faults: dict[str, list[str]] = {operation: [] for operation in choices}
    with repeatable(device, settled(resolved.runtime.threads)):
        for operation, names in choices.items():
            for name in names:
                if not (fault := examine(operation, name, resolved, device).fault):
                    break
                faults[operation].append(fault)
        gc.collect()  # the compiler's traces hold on to the tensors
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return faults
