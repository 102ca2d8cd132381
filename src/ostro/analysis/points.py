"""The points of a scaling law, from runs or from a CSV file."""

import csv
import logging
import math
import re
from contextlib import suppress
from pathlib import Path

from ostro.analysis.scaling import Point
from ostro.analysis.sweep_results import lowered_rate, scored_text_hash
from ostro.data.streams import open_text
from ostro.errors import InputError
from ostro.model import cost
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record

log = logging.getLogger("ostro")
COLUMNS = ("parameters", "tokens", "loss")


def final_loss(run: RunFolder) -> float | None:
    """On the first validation set, if the run has finished."""
    return _final_validation(run).get("loss")


def _final_validation(run: RunFolder) -> Record:
    ends = (line for line in run.evals if line["task"] == "validation" and line["step"] == run.recipe.train.steps)
    return next(ends, {}) if run.status() == "finish" else {}


def points_of_runs(runs: list[RunFolder], non_embedding: bool) -> list[Point]:
    """Only a run's end counts: before it, the schedule has not done its work. Only active parameters count."""
    points = []
    count = cost.active_non_embedding_parameters if non_embedding else cost.active_parameters
    if len({run.metadata["tokenizer"] for run in runs}) > 1:
        raise InputError("These runs have different tokenizers, so their losses cannot be compared.")
    texts = set()
    for run in runs:
        final = _final_validation(run)
        if final.get("loss") is None:
            log.warning("Leaving out %s, which has not finished with a validation loss.", run.path)
        elif reason := lowered_rate(run):
            log.warning("Leaving out %s. %s", run.path, reason)
        else:
            tokens = run.timeline.after(run.recipe.train.steps or 0).tokens
            points.append(Point(count(run.recipe.model), tokens, final["loss"], run.path.name))
            texts.add(scored_text_hash(run, final))
    _refuse_other_texts(texts)
    return points


def _refuse_other_texts(texts: set[str]) -> None:
    if len(texts) > 1:
        raise InputError(f"These runs were scored on {len(texts)} different validation texts. Fit those of one.")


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
                _refuse_other_texts({dict(zip(names, row)).get("scored", "") for row in rows} - {""})
                return points
    raise InputError(f"{path} needs a header with the columns {', '.join(COLUMNS)}.")


def _refuse_total(points: list[Point], path: Path) -> None:
    """A spreadsheet's row of sums would pass for the largest run."""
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
    return Point(numbers[0], numbers[1], numbers[2], f"line {line}")
