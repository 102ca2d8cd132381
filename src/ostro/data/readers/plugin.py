"""A plug-in's reader: a function from a file's path to its documents."""

from collections.abc import Iterator

from ostro.data.readers.records import Document, Records
from ostro.data.streams import UNPACKING_ERRORS
from ostro.errors import InputError
from ostro.plugins.options import bound


def read_with_plugin(reader: Records) -> Iterator[Document]:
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
