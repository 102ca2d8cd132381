"""Learning rate schedules."""

import math
from collections.abc import Callable

from ostro.config.fields import is_plugin, name_of
from ostro.config.recipe import OptimSection, ResolvedOptim
from ostro.errors import InputError
from ostro.ops.arithmetic import arithmetic
from ostro.plugins.registry import bound

# From the share of the decay that is done to the share of the way down that is left.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + arithmetic().cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "wsd": lambda done: 1 - done,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(optim: ResolvedOptim, steps: int, step: int) -> float:
    """Return the learning rate of a step, counted from 1.

    Warm-up ends on the peak, and the last step has the final value.
    """
    warmup, start = optim.warmup_steps, optim.warmup_from
    peak = optim.lr * _own_share(optim, steps, step)
    steps, step = steps - start, step - start
    if step <= warmup:
        return peak * step / warmup
    hold = max(warmup, steps - optim.cool_down_steps) if optim.holds_the_peak else warmup
    decay = _DECAYS.get(optim.schedule) if isinstance(optim.schedule, str) else None
    if decay is None or step <= hold:
        return peak
    left = decay(min(1.0, (step - hold) / max(1, steps - hold)))
    return peak * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * left)


def _own_share(optim: OptimSection, steps: int, step: int) -> float:
    """Return the share of the peak that a schedule of points or a plug-in gives. Both go by the run's own steps."""
    schedule = optim.schedule
    if isinstance(schedule, list):
        return arithmetic().interpolate(step, schedule)
    if not is_plugin("schedule", schedule):
        return 1.0
    share = bound("schedule", schedule, "optim.schedule")(step, steps)
    if not hasattr(share, "__float__") or not 0 <= float(share) < math.inf:
        raise InputError(
            f"The schedule {name_of(schedule)} gives {share!r} at step {step}. It should give a share of the peak."
        )
    return float(share)
