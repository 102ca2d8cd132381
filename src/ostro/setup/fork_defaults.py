"""What a fork makes of the settings that were settled for its parent: it keeps each one, unless that would misfit."""

import logging
import math

from ostro.config.choices import is_plugin
from ostro.config.recipe import Recipe, settled
from ostro.errors import InputError
from ostro.optim.schedules import learning_rate

log = logging.getLogger("ostro")
JUMP = 1.5  # a rise by this factor in one step is no part of a schedule


def with_parents_settings(recipe: Recipe, parent: Recipe) -> Recipe:
    """Fill in the loader's `SETTLED_ANEW`, where the fork's own recipe leaves them out."""
    values: dict[str, object] = {}
    if "micro_batch_size" not in recipe.train.model_fields_set:
        values["train.micro_batch_size"] = math.gcd(settled(parent.train.micro_batch_size), *recipe.train.batch_sizes)
    for key in {"warmup_from", "warmup_steps"} - recipe.optim.model_fields_set:
        values[f"optim.{key}"] = getattr(parent.optim, key)
    if "decay_steps" not in recipe.optim.model_fields_set and recipe.optim.holds_the_peak:
        values["optim.decay_steps"] = parent.optim.decay_steps
    return recipe.with_values(values)


def with_smooth_schedule(resolved: Recipe, given: Recipe, parent: Recipe, step: int) -> Recipe:
    """A cool-down decays over its own steps, and a fork that goes on after a decay warms up again."""
    if not step or any(is_plugin("schedule", each.optim.schedule) for each in (resolved, parent)):
        return resolved
    chosen, left = given.optim.model_fields_set, settled(resolved.train.steps) - step
    decays_early = resolved.optim.holds_the_peak and settled(resolved.optim.decay_steps) > left
    if "decay_steps" not in chosen and decays_early and _share(resolved, step) < _share(parent, step) > 0.99:
        log.info("The fork decays over its own %d steps.", left)
        return resolved.with_values({"optim.decay_steps": left})
    ours, theirs = _share(resolved, step + 1), max(_share(parent, step), _share(parent, step + 1))
    jumps = ours > JUMP * theirs and ours * resolved.optim.lr > JUMP * theirs * parent.optim.lr
    if "warmup_from" in chosen or not jumps or isinstance(resolved.optim.schedule, list):
        return resolved
    warmup = settled(resolved.optim.warmup_steps) if "warmup_steps" in chosen else min(2000, max(1, left // 20))
    if warmup >= max(2, left):
        raise InputError(
            f"The parent's learning rate has decayed, and the fork's {left} step(s) are too few to warm up again over "
            f"{warmup}. Lower optim.warmup_steps, or set optim.warmup_from=0 to jump."
        )
    log.info("The parent's learning rate had decayed, so the fork warms up again, over %d step(s).", warmup)
    values = {"optim.warmup_from": step, "optim.warmup_steps": warmup}
    if "decay_steps" not in chosen and resolved.optim.holds_the_peak:
        values["optim.decay_steps"] = min(settled(resolved.optim.decay_steps), max(1, left - warmup))
    return resolved.with_values(values)


def _share(recipe: Recipe, step: int) -> float:
    """Return the share of the peak. A schedule that begins at a fork has none before its first step."""
    first = settled(recipe.optim.warmup_from) + 1
    return learning_rate(recipe.optim.model_copy(update={"lr": 1.0}), settled(recipe.train.steps), max(step, first))
