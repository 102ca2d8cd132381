"""What the tests of the data package share."""

import io
import logging
from contextlib import contextmanager

from ostro.config.data import DataSection, Source
from ostro.data.corpus import open_corpus
from ostro.data.readers import Reader
from ostro.data.sources import locate


@contextmanager
def noting():
    """Gather what is said, as the text of the stream that this yields."""
    log, handler = logging.getLogger("ostro"), logging.StreamHandler(io.StringIO())
    level = log.level
    log.setLevel("INFO")
    log.addHandler(handler)
    try:
        yield handler.stream
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def read_source(path, use="train", **options):
    """The documents, and what was said of them."""
    source = Source(path=str(path), **options)
    with noting() as notes:
        files = locate(source, use)
    return ["".join(parts) for file in files for _, parts in Reader(file, source)], notes.getvalue()


def stream_of(source, tokenizer):
    source = source if isinstance(source, dict) else str(source)
    return open_corpus(DataSection(train=source, validation_fraction=0), tokenizer).train[0].stream


def everything_in(corpus):
    """Each stream's tokens, its documents' beginnings and their record numbers."""
    found = []
    for stream in [*(each.stream for each in corpus.train), *corpus.validation.values()]:
        beginnings = [place for start in range(0, stream.size, 500) for place in stream.beginnings(start, 500)]
        records = [part.record_at(start) for part in stream.parts for start in part.beginnings(part.span)]
        found.append([stream.read(0, stream.size).tolist(), beginnings, records])
    return found
