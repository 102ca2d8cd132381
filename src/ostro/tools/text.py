"""Tables and numbers, as the commands print them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

Lines = Iterator[str]


def table(rows: Sequence[Sequence[Any]]) -> Lines:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 0.01 <= abs(value) < 1e5 else f"{value:.3g}"
    if isinstance(value, int):
        return f"{value:,}" if value < 10**12 else f"{value:.4g}"
    return "unknown" if value is None else str(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """Join the first few items, and count the rest."""
    words = list(map(str, items))
    return separator.join(words[:limit]) + (f" and {len(words) - limit:,} more" if len(words) > limit else "")


def short_path(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def place_in(file: str, record: int | None) -> str:
    return short_path(file) + ("" if record is None else f", record {record}")


def duration(hours: float) -> str:
    if hours >= 72:
        return f"{hours / 24:,.1f} days"
    if hours >= 1:
        return f"{hours:.1f} hours"
    return f"{60 * hours:.0f} minutes" if hours >= 2 / 60 else "under 2 minutes"
