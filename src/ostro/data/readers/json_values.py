"""JSON Lines, arrays, and objects that follow one another."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from ostro.data.readers.records import PART, Document, Records
from ostro.data.streams import flaw
from ostro.errors import InputError


def read_json(reader: Records) -> Iterator[Document]:
    """By content: many a `.json` is JSON Lines, and some `.jsonl` are arrays or spread over lines."""
    with reader.text() as stream:
        head = stream.read(4096).lstrip()
        spread = re.match(r"\[\s*([{\"\]]|$)|\{\s*\n", head) is not None
    if not spread:
        yield from _read_json_lines(reader)
        return
    with reader.text() as stream:
        for number, record in enumerate(_json_values(reader, stream, head.startswith("[")), 1):
            yield from reader.accept_object(number, record, "item")


def _read_json_lines(reader: Records) -> Iterator[Document]:
    for number, line in reader.lines():
        if line.isspace():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))  # files joined with `cat` keep their marks
        except (ValueError, RecursionError) as error:
            cause = f"not JSON ({getattr(error, 'msg', error)}, column {getattr(error, 'colno', 1)})"
            reader.reject(f"line {number}", problem[1] if (problem := flaw(line)) else cause)
        else:
            yield from reader.accept_object(number, record, "line")


def _json_values(reader: Records, stream: IO[str], in_array: bool) -> Iterator[Any]:
    """The items of an array, or values that follow one another, with only one in memory."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    text, at, line = stream.read(PART), 0, 1
    at = text.index("[") + 1 if in_array else 0
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        if in_array and text.startswith("]", at):
            at, in_array = at + 1, False
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            stuck_at, cause = getattr(error, "pos", at), getattr(error, "msg", str(error))
            may_go_on = stuck_at > len(text) - 16 or cause.startswith("Unterminated")
            more = stream.read(max(PART, len(text) - at)) if may_go_on else ""
            if not more and at == len(text) and not in_array:
                return
            if not more:
                where = line + text.count("\n", 0, stuck_at)
                raise InputError(f"{reader.file.name}, line {where}: not JSON, or cut off ({cause}).") from None
            line += text.count("\n", 0, at)
            reader.limit(line, len(text) - at)
            text, at = text[at:] + more, 0
        else:
            yield value
