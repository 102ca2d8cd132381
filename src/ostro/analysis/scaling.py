"""Fits L = E + A / N^alpha + B / D^beta, as Hoffmann et al. 2022 did: a Huber loss on log L."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.errors import InputError
from ostro.progress import Progress

HUBER = 1e-3
RESAMPLES = 200
MIN_POINTS = 6  # one more than the law's constants
Array = NDArray[np.float64]


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float
    label: str


@dataclass(frozen=True)
class Allocation:
    """The best use of a budget, taking FLOPs = 6 x parameters x tokens."""

    flops: float
    parameters: float
    tokens: float
    loss: float
    parameters_interval: tuple[float, float]


@dataclass(frozen=True)
class ScalingLaw:
    E: float
    A: float
    B: float
    alpha: float
    beta: float
    intervals: dict[str, tuple[float, float]]  # 90%, by the bootstrap
    points: int
    reliable: bool
    caveats: list[str]
    best: Allocation | None
    plot: str | None = None


def fit_law(points: list[Point], budget: float | None = None) -> ScalingLaw:
    """Seeds of one size and length say nothing more of the law's shape, so they count and are resampled as one."""
    logs = np.log(np.array(list(dict.fromkeys(point[:3] for point in points)), np.float64).reshape(-1, 3))
    places, place_of = np.unique(logs[:, :2], axis=0, return_inverse=True)
    _check_support(places)
    centre = logs.mean(0)  # fitted about the data's middle, where the constants are least entangled
    data = logs - centre
    draw = np.random.default_rng(0)
    starts = product(np.log([0.1, 0.6]), np.log([0.05, 0.3]), np.log([0.05, 0.3]), (0.2, 0.7), (0.2, 0.7))
    best = min((_descend(np.array(start), data) for start in starts), key=lambda found: found.cost).x
    counts = draw.multinomial(len(places), np.full(len(places), 1 / len(places)), RESAMPLES)
    resampled = list[Array]()
    progress = Progress("resampling", RESAMPLES, quiet=True)
    for drawn in counts:
        resampled.append(_descend(best, data.repeat(drawn[place_of.ravel()], 0)).x)
        progress.update(len(resampled))
    laws = _constants(np.array([best, *resampled]), centre)
    intervals = {name: _interval(values[1:]) for name, values in laws.items()}
    caveats = [
        f"{name} is poorly pinned down ({low:.2g} to {high:.2g}): add runs over a wider range of {what}."
        for name, what in (("alpha", "sizes"), ("beta", "tokens"))
        for low, high in [intervals[name]]
        if high - low > 0.5 * laws[name][0] or low < 0.01
    ]
    if len(places) < 2 * MIN_POINTS:
        caveats.append(f"{len(places)} distinct points are few for five constants, and the intervals are optimistic.")
    reliable = not caveats
    if budget and math.log(budget / 6) > logs[:, :2].sum(1).max() + math.log(100):
        caveats.append("The budget is over 100 times the largest run's, so its best size is an extrapolation.")
    return ScalingLaw(
        **{name: float(values[0]) for name, values in laws.items()},  # type: ignore[arg-type]
        intervals=intervals,
        points=len(logs),
        reliable=reliable,
        caveats=caveats,
        best=_allocate(laws, budget) if budget else None,
    )


def _check_support(logs: Array) -> None:
    sizes, lengths = (len(set(np.round(column, 2))) for column in logs.T[:2])
    if len(logs) < MIN_POINTS or min(sizes, lengths) < 3:
        raise InputError(
            f"These points cannot support a fit: {len(logs)} are distinct, with {sizes} model size(s) and {lengths} "
            f"token count(s). The law has five constants, and needs at least {MIN_POINTS}, with 3 of each."
        )
    if abs(np.corrcoef(logs[:, 0], logs[:, 1])[0, 1]) > 0.995:
        raise InputError(
            "These points cannot support a fit: tokens move in step with size (one budget, or one ratio of tokens to "
            "parameters), so the two effects cannot be told apart. Train each size for several lengths."
        )


def _descend(start: Array, data: Array) -> Any:
    """The unknowns are log E, log A, log B, alpha and beta."""
    from scipy.optimize import least_squares

    size, length, loss = data.T

    def terms(x: Array) -> Array:
        return np.stack([np.full_like(size, x[0]), x[1] - x[3] * size, x[2] - x[4] * length])

    def residuals(x: Array) -> Array:
        return np.logaddexp.reduce(terms(x)) - loss

    def jacobian(x: Array) -> Array:
        shares = np.exp(terms(x) - np.logaddexp.reduce(terms(x)))
        return np.stack([*shares, -shares[1] * size, -shares[2] * length], 1)

    # Plain least squares first: far from the answer, so narrow a Huber loss gives no sense of direction.
    bounds = ([-20, -20, -20, 1e-3, 1e-3], [5, 5, 5, 4, 4])
    rough = least_squares(residuals, start, jacobian, bounds, max_nfev=50).x
    return least_squares(residuals, rough, jacobian, bounds, loss="huber", f_scale=HUBER, max_nfev=300)


def _constants(fits: Array, centre: Array) -> dict[str, Array]:
    log_e, log_a, log_b, alpha, beta = fits.T
    scales = np.exp(np.stack([log_e, log_a + alpha * centre[0], log_b + beta * centre[1]]) + centre[2])
    return {"E": scales[0], "A": scales[1], "B": scales[2], "alpha": alpha, "beta": beta}


def _interval(values: Array) -> tuple[float, float]:
    low, high = np.percentile(values, [5, 95])
    return float(low), float(high)


def _allocate(laws: dict[str, Array], flops: float) -> Allocation:
    e, a, b, alpha, beta = laws.values()
    with np.errstate(all="ignore"):  # a law that is hardly pinned down may put the best size at infinity
        sizes = np.exp((np.log(alpha * a / (beta * b)) + beta * math.log(flops / 6)) / (alpha + beta))
        tokens = flops / 6 / sizes
        loss = e + a / sizes**alpha + b / tokens**beta
        return Allocation(flops, float(sizes[0]), float(tokens[0]), float(loss[0]), _interval(sizes[1:]))
