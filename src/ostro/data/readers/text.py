"""Readers of plain text and of JSON, and the adapter for a plug-in's."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any

import ijson

from ostro.data.chat.conversations import is_messages
from ostro.data.formats import UNPACKING_ERRORS, flaw, parsed
from ostro.data.readers.records import MAX_RECORD, PART, Document, Records
from ostro.errors import InputError
from ostro.plugins.registry import bound

JSON_PART = 2**16  # characters that the parser is given at once
_MAX_CHAT_LINE = 2**22  # characters of a first line, beyond which it is taken for an array of records
_PARSER = ijson.get_backend("python")  # the one in C silently turns half a surrogate pair into "?"


def read_text(reader: Records) -> Iterator[Document]:
    if reader.source.split_by == "file":
        yield from _read_whole(reader)
        return
    held: list[str] = []
    first = length = 0
    for number, line in chain(reader.lines(), [(0, "\n")]):
        if not line.isspace():
            if not held:
                first = number
                length = 0
            length += len(line)
            reader.limit(first, length)
            held.append(line)
        if held and (line.isspace() or reader.source.split_by == "line"):
            yield from reader.accept(first, "".join(held).removesuffix("\n"), raw=True)
            held = []


def _read_whole(reader: Records) -> Iterator[Document]:
    """Read a file as one document. A first pass checks it, so that none of a broken file is used."""

    def parts() -> Iterator[str]:
        with reader.text() as stream:
            yield from iter(lambda: stream.read(PART), "")

    line = 1
    blank = True
    for part in parts():
        if problem := flaw(part):
            reader.reject(f"line {line + part.count(chr(10), 0, problem[0])}", problem[1])
            return
        line += part.count("\n")
        blank = blank and part.isspace()
    if not blank:
        yield Document(1, parts())


def read_json(reader: Records) -> Iterator[Document]:
    """Read JSON Lines, an array or concatenated values, told apart by content, since extensions often mislead."""
    with reader.text() as stream:
        head = stream.read(4096).lstrip()
        spread = re.match(r"\[\s*([{\"\]]|$)|\{\s*\n", head) is not None
    spread |= reader.takes_records and re.match(r"\[\s*\[", head) is not None  # lists of messages
    if not spread or (reader.takes_records and _has_a_chat_on_each_line(reader)):
        yield from _read_json_lines(reader)
        return
    with reader.text() as stream:
        lax = reader.file.lenient and reader.file.size <= MAX_RECORD
        values = _lax_values(reader, stream) if lax else _json_values(reader, stream, head.startswith("["))
        for number, record in enumerate(values, 1):
            yield from reader.accept_object(number, record, "item")


def _has_a_chat_on_each_line(reader: Records) -> bool:
    """Return whether the first line is a list of messages, which is one record and not an array of them."""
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
    """Stream the items of an array, or values that follow one another, with only one in memory."""
    values = ijson.sendable_list()
    line, pending, last = 1, 0, ""
    parser = _PARSER.items_coro(values, "item" if in_array else "", multiple_values=True, use_float=True)
    try:
        for part in iter(lambda: stream.readline(JSON_PART), ""):
            if problem := flaw(part):
                raise InputError(f"{reader.file.name}, line {line}: {problem[1]}.")
            parser.send(part.encode())
            pending = 0 if values else pending + len(part)
            reader.limit(line, pending)
            yield from values
            values.clear()
            line += part.count("\n")
            last = part.rstrip() or last
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise InputError(
            f"{reader.file.name}, line {line}: not JSON, or cut off ({error}). "
            "JSON has no NaN, no comments, and no comma after a last item."
        ) from None
    finally:
        with suppress(ijson.JSONError):  # a parser that is left midway would complain when it is collected
            parser.close()
    if in_array and reader.file.is_strict and not last.endswith("]"):  # the parser passes over what is no item
        raise InputError(f"{reader.file.name} has records after its array. Put them in it, or in a file of their own.")
    yield from values


def _lax_values(reader: Records, stream: IO[str]) -> Iterator[Any]:
    """Parse the JSON of a `lenient` file, which may have NaN and stray commas."""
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


def read_with_plugin(reader: Records) -> Iterator[Document]:
    """Read a file with a plug-in's reader: a function from its path to its documents."""
    name = reader.file.format
    if reader.source.field or reader.source.encoding or reader.source.quoted is not None:
        raise InputError(
            f"The reader {name} is not given `field`, `encoding` or `quoted`. Make them options of its own."
        )
    texts = bound("reader", reader.source.format or name, "format")(reader.file.path)
    if isinstance(texts, str):
        raise InputError(f"The reader {name} returned one string. It should yield a string for each document.")
    try:
        for number, text in enumerate(texts, 1):
            if reader.takes_records:
                yield from reader.accept_object(number, text, "document")
            elif isinstance(text, str):
                yield from reader.accept(number, text, "document")
            else:
                reader.reject(f"document {number}", f"the reader {name} gave a {type(text).__name__}, not text")
    except (*UNPACKING_ERRORS, UnicodeError) as error:  # which would pass for a damaged file, without the user's line
        raise RuntimeError(f"{reader.file.name}: {error!r}").with_traceback(error.__traceback__) from None
