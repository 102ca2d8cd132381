"""What the tests of the data package share."""

from ostro.config.data import DataSection, Source
from ostro.data.corpus import open_corpus
from ostro.data.readers import Reader
from ostro.data.reporter import Silent
from ostro.data.sources import locate


class Notes(Silent):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += text + "\n"


def read_source(path, use="train", **options):
    """The documents, and what was said of them."""
    source, notes = Source(path=str(path), **options), Notes()
    files = locate(source, notes, use)
    return ["".join(parts) for file in files for _, parts in Reader(file, source)], notes.text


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
