"""Warnings about learning rate schedules that are valid, and seldom meant."""

import logging
import math

from ostro.config.choices import is_plugin
from ostro.config.recipe import Recipe, settled
from ostro.optim.schedules import learning_rate
from ostro.runs.checkpoint import Checkpoint

log = logging.getLogger("ostro")
JUMP = 1.5  # a change by this factor in one step is no part of a schedule


def warn_of_long_warmup(recipe: Recipe) -> None:
    optim = recipe.optim
    steps = settled(recipe.train.steps)
    end = settled(optim.warmup_from) + settled(optim.warmup_steps)
    if end > steps or (end == steps and optim.schedule != "constant"):
        log.warning(
            "The warm-up lasts until step %d and the run ends at step %d, so the learning rate rises to %.3g (optim.lr "
            "is %.3g) and never decays. Lower optim.warmup_steps, or set it to auto.",
            *(end, steps, learning_rate(optim, steps, steps), optim.lr),
        )


def warn_of_forks_schedule(recipe: Recipe, parent: Recipe, checkpoint: Checkpoint) -> None:
    step = checkpoint.step
    factor = math.prod(each["lr_factor"] for each in checkpoint.manifest["state"]["guard"]["rollbacks"])
    if factor != 1:
        log.warning(
            "The parent's rollbacks multiplied its learning rate by %.3g, and the fork inherits that: its peak is "
            "%.3g, where optim.lr is %.3g.",
            *(factor, factor * recipe.optim.lr, recipe.optim.lr),
        )
    if not step or (recipe.optim.warmup_from == step and recipe.optim.warmup_steps):
        return
    if is_plugin("schedule", parent.optim.schedule) and parent.optim.schedule != recipe.optim.schedule:
        return  # its code may not be loaded
    last, due = (factor * _learning_rate(parent, at) for at in (step, step + 1))
    first = factor * _learning_rate(recipe, step + 1)
    left = settled(recipe.train.steps) - step
    decay_has_begun = recipe.optim.holds_the_peak and settled(recipe.optim.decay_steps) > left
    if first > JUMP * max(last, due):
        log.warning(
            "The learning rate jumps from %.3g in the parent's step %d to %.3g in the fork's first, which may cause a "
            "loss spike. To warm up again, set optim.warmup_from=fork and optim.warmup_steps, in a new run_dir.",
            *(last, step, first),
        )
    elif decay_has_begun and JUMP * factor * _learning_rate(recipe, step) < min(last, factor * recipe.optim.lr):
        log.warning(
            "The learning rate drops from %.3g in the parent's step %d to %.3g in the fork's first, since the decay "
            "of %d steps begins before the fork. To decay from here, set optim.decay_steps=%d, in a new run_dir.",
            *(last, step, first, recipe.optim.decay_steps, left),
        )


def _learning_rate(recipe: Recipe, step: int) -> float:
    """A schedule that begins at a fork has no learning rate before its first step."""
    first = settled(recipe.optim.warmup_from) + 1
    return learning_rate(recipe.optim, settled(recipe.train.steps), max(step, first))
