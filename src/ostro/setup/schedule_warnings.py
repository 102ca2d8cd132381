"""Warnings about learning rate schedules that are valid, and seldom meant."""

import logging

from ostro.config.recipe import Recipe, settled
from ostro.optim.schedules import learning_rate

log = logging.getLogger("ostro")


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
