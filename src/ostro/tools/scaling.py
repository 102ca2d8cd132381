"""`scaling`: fits L = E + A / N^alpha + B / D^beta to finished runs, or to the rows of a CSV file."""

import csv
import logging
import math
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ostro.data.formats import open_text
from ostro.errors import InputError
from ostro.model import cost
from ostro.progress import Progress
from ostro.runs.folder import RunFolder
from ostro.setup.models import PathLike
from ostro.tools.html import named_paths, page_path, runs_in, write_page
from ostro.tools.ranking import read_begun
from ostro.tools.text import Lines, table

HUBER = 1e-3
RESAMPLES = 200
MIN_POINTS = 6  # one more than the law's constants
Array = NDArray[np.float64]
log = logging.getLogger("ostro")
COLUMNS = ("parameters", "tokens", "loss")


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float
    label: str
    scored: str  # a hash of the validation text and the tokenizer, or nothing if they are unknown


@dataclass(frozen=True)
class Allocation:
    """The compute-optimal size and tokens for a budget, taking FLOPs = 6 x parameters x tokens."""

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


def scaling(
    *sources: PathLike, flops: float | None = None, non_embedding: bool = False, out: PathLike | None = None
) -> ScalingLaw:
    """Fit a scaling law to finished runs, or to CSV files of parameters, tokens and loss.

    `flops` asks for the best size at that budget, and `out` for a plot.
    """
    if flops is not None and not 0 < flops < math.inf:
        raise InputError(f"The budget is a positive number of FLOPs, such as 1e21, not {flops}.")
    paths = named_paths(sources)
    folders = [path for path in paths if path.is_dir()]
    if non_embedding and not folders:
        raise InputError("A CSV file's parameters are taken as they are; only runs can leave embeddings out.")
    points = points_of_runs(runs_in(folders), non_embedding) if folders else []
    points += [point for path in paths if path not in folders for point in points_of_table(path)]
    if len(texts := {point.scored for point in points} - {""}) > 1:
        raise InputError(
            f"These runs were scored on {len(texts)} different validation texts, or with different tokenizers, so "
            "their losses cannot be compared. Fit those of one."
        )
    law = fit_law(points, flops)
    if out is None:
        return law
    out = page_path(out, "scaling.html")
    write_page(out, ["scaling.js"], {"law": asdict(law), "points": [point._asdict() for point in points]})
    return replace(law, plot=os.fspath(out))


def fit_law(points: list[Point], budget: float | None = None) -> ScalingLaw:
    """Fit the law, and bootstrap its intervals.

    Seeds of one size and length say nothing more of the law's shape, so they count and are resampled as one.
    """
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
    """Minimize the Huber loss over log E, log A, log B, alpha and beta."""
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


def final_loss(run: RunFolder) -> float | None:
    """Return the last loss on the first validation set, or None if the run has not finished."""
    return read_begun(run, {}).loss


def points_of_runs(runs: list[RunFolder], non_embedding: bool) -> list[Point]:
    """Return a point for each finished run, counting active parameters. Before its end, a schedule is not done."""
    points = []
    count = cost.active_non_embedding_parameters if non_embedding else cost.active_parameters
    for run in runs:
        found = read_begun(run, {})
        if found.loss is None or found.tokens is None:
            log.warning("Leaving out %s. %s", run.path, found.error or "It has not finished with a validation loss.")
        else:
            scored = next(iter(found.scored.values()))
            points.append(Point(count(run.recipe.model), found.tokens, found.loss, run.path.name, scored))
    return points


def points_of_table(path: Path) -> list[Point]:
    try:
        with open_text(path, None) as (stream, _):
            lines = list(stream)
    except (OSError, EOFError, UnicodeError) as error:
        raise InputError(f"{path} is neither a run folder nor a readable CSV file: {error}") from None
    headers = (above for above, line in enumerate(lines) if set(COLUMNS) <= set(re.findall(r"\w+", line.lower())))
    for above in headers:
        with suppress(csv.Error):  # a title may have the three words too
            delimiter = csv.Sniffer().sniff(lines[above], ",;\t|").delimiter
            header, *rows = csv.reader(lines[above:], delimiter=delimiter)
            names = [name.strip().lower() for name in header]
            if set(COLUMNS) <= set(names):
                filled = ((number, row) for number, row in enumerate(rows, above + 2) if "".join(row).strip())
                points = [_point(names, row, path, number) for number, row in filled]
                _refuse_total(points, path)
                return points
    raise InputError(f"{path} needs a header with the columns {', '.join(COLUMNS)}.")


def _refuse_total(points: list[Point], path: Path) -> None:
    """Refuse a spreadsheet's row of sums, which would pass for the largest run."""
    parameters, tokens = sum(point.parameters for point in points), sum(point.tokens for point in points)
    if len(points) > 2:
        for point in points:
            if math.isclose(2 * point.parameters, parameters) and math.isclose(2 * point.tokens, tokens):
                raise InputError(f"{path}, {point.label}: this row is the total of the others, and no run. Remove it.")


def _point(names: list[str], row: list[str], path: Path, line: int) -> Point:
    if any(row[len(names) :]):
        raise InputError(f"{path}, line {line}: {len(row)} cells where the header has {len(names)}.")
    cells = dict(zip(names, row))
    cells["parameters"] = cells.get("active_parameters") or cells.get("parameters", "")
    numbers = []
    for name in COLUMNS:
        try:
            numbers.append(float(cells.get(name, "")))
        except ValueError:
            numbers.append(math.nan)
        if not 0 < numbers[-1] < math.inf:
            raise InputError(
                f"{path}, line {line}: {name} is {cells.get(name, '')!r}. Write a positive number with a decimal "
                "point and no separators, such as 3.25 or 1.2e9."
            )
    return Point(numbers[0], numbers[1], numbers[2], f"line {line}", cells.get("scored", "").removeprefix("#"))


def describe(law: ScalingLaw) -> Lines:
    yield f"L = E + A / N^alpha + B / D^beta, fitted to {law.points} points:"
    rows = [[name, getattr(law, name), *interval] for name, interval in law.intervals.items()]
    yield from table([["", "fit", "5%", "95%"], *rows])
    if best := law.best:
        low, high = best.parameters_interval
        yield f"Best for {best.flops:.3g} FLOPs: {best.parameters:.3g} parameters ({low:.2g} to {high:.2g})"
        yield f"on {best.tokens:.3g} tokens, for a loss of {best.loss:.4f}."
    if not law.reliable:
        yield "These points cannot support a firm fit."
    yield from law.caveats
    yield f"Plot: {law.plot}"
