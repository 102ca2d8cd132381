"""`ostro trace`, in words."""

from __future__ import annotations

import json
import shlex
from typing import TYPE_CHECKING

from ostro.cli.render import Lines, place_in, short_path, table

if TYPE_CHECKING:
    from ostro.api import Match, Trace

MAX_ROWS = 200
MAX_CHARACTERS = 40  # of an item's text
MAX_EXCLUDED = 20  # documents that are worth spelling out in an override


def in_words(result: Trace) -> Lines:
    is_one_text = len(result.items) == 1 and not result.items[0].file
    yield from _of_one_text(result) if is_one_text else _of_items(result)
    yield from result.notes
    if 0 < len(result.documents) <= MAX_EXCLUDED and all(document.record for document in result.documents):
        listed = json.dumps(result.exclude, ensure_ascii=False)
        yield f"To make those the excluded documents of a fork: {shlex.quote(f'data.exclude={listed}')}"
        if any(match.run != result.run for match in result.matches):
            yield "Some are from a run that this one was forked from. Leave out the files that the fork does not read."


def _of_one_text(result: Trace) -> Lines:
    (item,) = result.items
    rows = [[match.step, match.sequence, place_in(match.file, match.record), _flags(match)] for match in result.matches]
    if any(match.run != result.run for match in result.matches):
        rows = [[*row[:3], short_path(match.run), row[3]] for row, match in zip(rows, result.matches)]
        yield from _rows(["step", "sequence", "document", "run", ""], rows)
    elif rows:
        yield from _rows(["step", "sequence", "document", ""], rows)
    if item.first_step:
        whole = f", and whole at step {item.first_whole_step:,}" if item.first_whole_step else ", and never whole"
        first = f"{item.first_step:,}{'' if item.first_whole_step == item.first_step else whole}"
        yield f"{item.matches:,} match(es) in {_searched(result)}. It was first trained on at step {first}."
    elif item.documents:
        yield f"It was not trained on in {_searched(result)}. It is in {item.documents:,} training document(s):"
        yield from (f"  {place_in(each.file, each.record)}" for each in result.documents[:MAX_EXCLUDED])
    else:
        yield f"It was not trained on in {_searched(result)}: no document there has exactly that text."


def _of_items(result: Trace) -> Lines:
    firsts = {match.item: match for match in reversed(result.matches) if match.trained}
    seen = sorted((item.first_step, number) for number, item in enumerate(result.items) if item.first_step)
    several_files = len({item.file for item in result.items}) > 1
    rows = []
    for step, number in seen:
        item = result.items[number]
        first = firsts.get(number)
        name = place_in(item.file, item.record) if item.file and several_files else str(item.record or number + 1)
        place = place_in(first.file, first.record) if first else "-"
        rows.append([name, step, item.first_whole_step or "-", item.matches, place, _beginning(item.text)])
    if rows:
        yield from _rows(["item", "first step", "first whole", "matches", "first document", "text"], rows)
    yield f"{len(seen):,} of {len(result.items):,} items were trained on in {_searched(result)}."
    if in_parts := sum(1 for item in result.items if item.first_step and not item.first_whole_step):
        yield f"{in_parts:,} of those crossed a sequence's edge, and no step had all of them."
    if others := sum(1 for item in result.items if item.documents and not item.first_step):
        yield f"{others:,} more are in training documents that were not reached, or were skipped or excluded."


def _beginning(text: str) -> str:
    line = " ".join(text.split())
    return f"{line[:MAX_CHARACTERS]}..." if len(line) > MAX_CHARACTERS else line


def _searched(result: Trace) -> str:
    return f"the {result.last_step:,} steps taken" if result.complete else "the steps that could be searched"


def _rows(header: list[str], rows: list[list[object]]) -> Lines:
    yield from table([header, *rows[:MAX_ROWS]])
    yield f"  and {len(rows) - MAX_ROWS:,} more, which --json lists\n" if len(rows) > MAX_ROWS else ""


def _flags(match: Match) -> str:
    flags = [] if match.whole else [f"{match.tokens:,} of its tokens, at an edge"]
    if match.excluded:
        flags.append("excluded")
    elif not match.targets:
        flags.append("only as context")
    if match.skipped:
        flags.append(f"skipped: {match.skipped}")
    return "; ".join(flags)
