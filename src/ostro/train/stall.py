"""Follows the level of the loss, to tell when it has stayed well above its own best.

It uses only operations whose result IEEE 754 fixes, so it decides alike on every machine.
"""

import math
from itertools import pairwise

from ostro.config.recipe import GuardSection
from ostro.train.state import GuardState

MIN_WINDOW = 8
RECOVERY = 0.1  # the share of its rise that a loss must give back in half a history


def window_of(settings: GuardSection) -> int:
    """The steps whose mean loss is the level."""
    return max(MIN_WINDOW, settings.history // 4)


def follow_level(settings: GuardSection, state: GuardState, step: int) -> None:
    """To be called once the step's loss is in the history."""
    window = window_of(settings)
    if len(state.losses) < window:
        return
    level = _mean(state.losses[-window:])
    state.best_level = level if state.best_level is None else min(level, state.best_level)
    margin = max(settings.stall_margin, settings.sigmas * _noise(state.losses) / math.sqrt(window))
    rise = level - state.best_level
    state.high_steps = state.high_steps + 1 if rise > margin else 0
    if rise <= margin / 4:
        state.near_best_at = step


def has_stalled(settings: GuardSection, state: GuardState) -> bool:
    """Whether the level has been high for a whole history, and is not on its way back, as it is after a spike."""
    if state.best_level is None or state.high_steps < settings.history:
        return False
    half = len(state.losses) // 2
    earlier, later = _mean(state.losses[:half]), _mean(state.losses[half:])
    return earlier - later < RECOVERY * (earlier - state.best_level)


def _mean(losses: list[float]) -> float:
    return math.fsum(losses) / len(losses)


def _noise(losses: list[float]) -> float:
    """The standard deviation of one step's loss. Differences between neighbours leave a trend out of it."""
    squares = [(later - earlier) * (later - earlier) for earlier, later in pairwise(losses)]
    return math.sqrt(math.fsum(squares) / (2 * len(squares)))
