"""Learning rate schedules."""

import math

from ostro.config.recipe import OptimSection, settled


def learning_rate(optim: OptimSection, steps: int, step: int) -> float:
    """The rate of a step, counted from 1. Warm-up ends on the peak, and the last step has the final rate."""
    warmup, start = settled(optim.warmup_steps), settled(optim.warmup_from)
    steps, step = steps - start, step - start
    if step <= warmup:
        return optim.lr * step / warmup
    hold = max(warmup, steps - settled(optim.decay_steps)) if optim.schedule == "wsd" else warmup
    if optim.schedule == "constant" or step <= hold:
        return optim.lr
    done = min(1.0, (step - hold) / max(1, steps - hold))
    left = (1 + math.cos(math.pi * done)) / 2 if optim.schedule == "cosine" else 1 - done
    return optim.lr * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * left)
