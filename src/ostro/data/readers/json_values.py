"""JSON Lines, arrays, and objects that follow one another."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import ijson

from ostro.data.chat.conversations import is_messages, parsed
from ostro.data.readers.records import MAX_RECORD, Document, Records
from ostro.data.streams import flaw
from ostro.errors import InputError

PART = 2**16  # characters that the parser is given at once
_MAX_CHAT_LINE = 2**22  # characters of a first line, beyond which it is taken for an array of records
_PARSER = ijson.get_backend("python")  # the one in C silently turns half a surrogate pair into "?"


def read_json(reader: Records) -> Iterator[Document]:
    """By content: many a `.json` is JSON Lines, and some `.jsonl` are arrays or spread over lines."""
    with reader.text() as stream:
        head = stream.read(4096).lstrip()
        spread = re.match(r"\[\s*([{\"\]]|$)|\{\s*\n", head) is not None
    if not spread or (reader.takes_records and _has_a_chat_on_each_line(reader)):
        yield from _read_json_lines(reader)
        return
    with reader.text() as stream:
        lax = reader.file.as_in_v1 and reader.file.size <= MAX_RECORD
        values = _values_as_in_v1(reader, stream) if lax else _json_values(reader, stream, head.startswith("["))
        for number, record in enumerate(values, 1):
            yield from reader.accept_object(number, record, "item")


def _has_a_chat_on_each_line(reader: Records) -> bool:
    """A list of messages is one record, and not an array of them."""
    with reader.text() as stream:
        first = parsed(stream.read(_MAX_CHAT_LINE).lstrip().partition("\n")[0])
    return is_messages(first) and not first[0].keys().isdisjoint(["content", "value"])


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
    values = ijson.sendable_list()
    line = 1
    pending = 0
    parser = _PARSER.items_coro(values, "item" if in_array else "", multiple_values=True, use_float=True)
    try:
        for part in iter(lambda: stream.readline(PART), ""):
            if problem := flaw(part):
                raise InputError(f"{reader.file.name}, line {line}: {problem[1]}.")
            parser.send(part.encode())
            pending = 0 if values else pending + len(part)
            reader.limit(line, pending)
            yield from values
            values.clear()
            line += part.count("\n")
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise InputError(
            f"{reader.file.name}, line {line}: not JSON, or cut off ({error}). "
            "JSON has no NaN, no comments, and no comma after a last item."
        ) from None
    finally:
        with suppress(ijson.JSONError):  # a parser that is left midway would complain when it is collected
            parser.close()
    yield from values


def _values_as_in_v1(reader: Records, stream: IO[str]) -> Iterator[Any]:
    """Ostro 0.1 let NaN and stray commas pass, and the runs that it began must still get their documents."""
    text = stream.read()
    decoder = json.JSONDecoder()
    value = re.compile(r"[^\s,\[\]]")
    end = 0
    while found := value.search(text, end):
        try:
            record, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{reader.file.name}: not JSON, or cut off ({error}).") from None
        yield record
