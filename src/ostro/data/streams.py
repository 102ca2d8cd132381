"""Opens a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKING_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _decompressed(raw: io.BufferedReader) -> Any:
    """By the first bytes, not the name: downloads are often unpacked on the way."""
    head = raw.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.open(raw)
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(raw)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        longest = zstd.DecompressionParameter.window_log_max  # `zstd --long` goes beyond the default
        return zstd.ZstdFile(raw, options={longest: longest.bounds()[1]})
    return raw


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
    """The decompressed bytes, and the file itself, whose position tells the progress."""
    with path.open("rb") as raw, _decompressed(raw) as stream:
        yield stream, raw


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[tuple[IO[str], io.BufferedReader]]:
    """Line ends become \\n. Bytes that cannot be decoded become lone surrogates, for `flaw` to find."""
    with ExitStack() as stack:
        stream, raw = stack.enter_context(open_bytes(path))
        marked = next((name for mark, name in _BYTE_ORDER_MARKS if stream.peek(4).startswith(mark)), None)
        chosen = marked or encoding or "utf-8"
        wide = codecs.lookup(chosen).name.startswith(("utf-16", "utf-32"))
        text = io.TextIOWrapper(stream, chosen, errors="surrogatepass" if wide else "surrogateescape")
        yield stack.enter_context(text), raw


def flaw(text: str, raw: bool = True) -> tuple[int, str] | None:
    """The position and nature of the first thing in `text` that is not text.

    A NUL in `raw` text betrays a wrong encoding; one that was escaped or stored on purpose does not.
    """
    if raw and (position := text.find("\0")) >= 0:
        return position, "a NUL byte: this is binary, or UTF-16 with no mark (then set `encoding: utf-16-le`)"
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if not 0xDC80 <= (code := ord(text[error.start])) <= 0xDCFF:
                return error.start, f"half of a surrogate pair (\\u{code:x}), which is no character"
            return error.start, (
                f"the byte 0x{code - 0xDC00:x} is not valid in the file's encoding "
                "(UTF-8, unless the source sets `encoding`, to cp1252 for instance)"
            )
    return None
