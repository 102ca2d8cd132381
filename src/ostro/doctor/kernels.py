"""Checks and times every back end that could run a recipe here. The times are only shown: no plan follows from them."""

from dataclasses import asdict
from typing import Any

from ostro.config.recipe import Recipe, settled
from ostro.doctor.checks import Check
from ostro.ops.check import examine, is_used
from ostro.ops.plan import has_plain_attention, plan_of, runnable
from ostro.runtime.world import World
from ostro.setup.tuning import local_hardware

MAX_REFERENCE_SCORES = 2**28  # the reference's attention keeps them all


def check_kernels(world: World, recipe: Recipe) -> Check:
    """The main rank does the work, and every rank returns its result."""
    return Check(**world.broadcast_json(asdict(_check(world, recipe)) if world.is_main else None))


def _check(world: World, recipe: Recipe) -> Check:
    if recipe.runtime.arithmetic == "portable":
        return Check("kernels", "skipped", "The portable kernels must give a known result at each launch.")
    device, plan = world.device(recipe.runtime.device), plan_of(recipe)
    scores = settled(recipe.train.micro_batch_size) * recipe.model.heads * recipe.data.seq_len**2
    figures: dict[str, Any] = {}
    lines = []
    for operation in filter(lambda operation: is_used(operation, recipe), plan):
        names = runnable(operation, recipe, local_hardware(recipe))
        if operation == "attention" and scores > MAX_REFERENCE_SCORES:
            keeps_scores = ["reference", *([] if has_plain_attention(recipe) else ["sdpa"])]
            names = [name for name in names if name == plan[operation] or name not in keeps_scores]
        verdicts = {name: examine(operation, name, recipe, device, timed=True) for name in names}
        figures[operation] = {
            name: each._asdict() | {"chosen": name == plan[operation]} for name, each in verdicts.items()
        }
        said = [
            f"{name}{' (chosen)' if name == plan[operation] else ''} "
            + (each.fault or f"{1e3 * (each.seconds or 0):.3g} ms, off by {each.error:.0e}")
            for name, each in verdicts.items()
        ]
        lines.append(f"{operation}: {'; '.join(said)}.")
    faulty = [each for found in figures.values() for each in found.values() if each["fault"]]
    if any(each["chosen"] for each in faulty):
        return Check("kernels", "failed", "\n".join(lines), "Name another in runtime.kernels.", figures=figures)
    advice = "The run does not use the faulty ones." if faulty else None
    return Check("kernels", "warning" if faulty else "passed", "\n".join(lines), advice, figures=figures)
