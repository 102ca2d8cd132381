"""Plain text: a document is a file, a paragraph or a line."""

from collections.abc import Iterator
from itertools import chain

from ostro.data.readers.records import PART, Document, Records
from ostro.data.streams import flaw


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
    """Checked in a first pass, so that a broken file is refused or skipped whole."""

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
