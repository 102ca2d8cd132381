"""Opens files of any compression and encoding, and tells their formats."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ostro.config.data import Source
from ostro.config.fields import is_plugin, name_of
from ostro.errors import InputError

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

COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_FORMATS: dict[str, str] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".raw": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
    ".npy": "tokens",
}
_ZIP = "a zip archive. Unpack it, and name the folder"
_TAR = "a tar archive. Unpack it, and name the folder"
_PICKLE = "a pickle, which Ostro never opens. Save its text as JSON Lines, or its token ids as .npy"
MDS = "a MosaicML Streaming (MDS) data set, which Ostro does not read. Save it as Parquet or JSON Lines"
_UNREAD = {
    ".zip": _ZIP,
    ".tar": _TAR,
    ".tgz": _TAR,
    ".7z": "a 7-Zip archive. Unpack it, and name the folder",
    ".rar": "a RAR archive. Unpack it, and name the folder",
    ".lz4": "compressed with LZ4. Unpack it, or compress it with zstd or gzip",
    ".mds": f"part of {MDS}",
    ".npz": "an archive of NumPy arrays. Save the token ids alone, as .npy",
    ".xlsx": "an Excel workbook. Save it as CSV",
    ".xls": "an Excel workbook. Save it as CSV",
    ".docx": "a Word document. Save it as plain text",
    ".pdf": "a PDF. Extract its text first",
    ".pkl": _PICKLE,
    ".pt": _PICKLE,
}
_POINTERS = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer, not the data. Run `git lfs pull` in its folder",
    b"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get` in its folder",
}
_MAX_FIRST_LINE = 2**24  # characters


def _decompressed(raw: io.BufferedReader) -> Any:
    """Decompress a file by its first bytes, and not by its name: downloads are often unpacked on the way."""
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
    """Open a file. Yield the decompressed bytes, and the raw file, whose position tells the progress."""
    with path.open("rb") as raw, _decompressed(raw) as stream:
        yield stream, raw


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[tuple[IO[str], io.BufferedReader]]:
    """Open a file as text. Line ends become \\n, and undecodable bytes lone surrogates, for `flaw` to find."""
    with open_bytes(path) as (stream, raw):
        marked = next((name for mark, name in _BYTE_ORDER_MARKS if stream.peek(4).startswith(mark)), None)
        chosen = marked or encoding or "utf-8"
        wide = codecs.lookup(chosen).name.startswith(("utf-16", "utf-32"))
        with io.TextIOWrapper(stream, chosen, errors="surrogatepass" if wide else "surrogateescape") as text:
            yield text, raw


def flaw(text: str, raw: bool = True) -> tuple[int, str] | None:
    """Return the position and nature of the first thing in `text` that is not text.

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


def parsed(value: Any) -> Any:
    """Parse a list or an object that is held as JSON text, as in a table's cell. Return anything else unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def extension(name: str) -> str:
    """Return a file's extension in lower case, without that of any compression."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(extension(name))


def what_is_unread(name: str) -> str | None:
    """Describe a file of a known kind that Ostro does not read, and what to do with it."""
    return _UNREAD.get(extension(name))


def format_of(path: Path, name: str, source: Source) -> str:
    """Detect a file's format, by its extension or else its first bytes. Refuse one that would be misread."""
    if path.stat().st_size < 1024:  # as a pointer always is
        content = path.read_bytes()
        if pointer := next((what for start, what in _POINTERS.items() if content.startswith(start)), None):
            raise InputError(f"{name} is {pointer}.")
    named = format_by_name(path.name)
    chosen = source.format and name_of(source.format)
    kind = chosen or ("tokens" if source.dtype else named)
    if kind and is_plugin("reader", kind):
        return kind
    if kind == "tokens":
        if path.suffix.lower() in COMPRESSED:
            raise InputError(f"{name} is compressed, and token files are mapped as they lie. Unpack it.")
        return kind
    if kind and named and (source.format or kind != "text"):
        return kind
    head = head_of(path)
    if what := (None if kind else what_is_unread(path.name)) or _archive(head):
        raise InputError(f"{name} is {what}.")
    if kind is None:
        return _format_by_content(path, name, head, source.encoding)
    first = None if source.format else parsed(_first_line(path, source.encoding))
    if isinstance(first, dict) and any(key.lower() in ("text", "content") for key in first):
        raise InputError(
            f"{name} is named as plain text, and begins like JSON Lines. Set the source's `format` to jsonl or text."
        )
    return kind


def head_of(path: Path) -> bytes:
    """Return a file's first decompressed bytes, or none if it cannot be unpacked, which the reader will report."""
    with suppress(*UNPACKING_ERRORS), open_bytes(path) as (stream, _):
        return stream.read(512)
    return b""


def _archive(head: bytes) -> str | None:
    if head.startswith(b"PK\x03\x04"):
        return _ZIP
    return _TAR if head[257:265] in (b"ustar\x0000", b"ustar  \x00") else None


def _format_by_content(path: Path, name: str, head: bytes, encoding: str | None) -> str:
    """Detect the format of a file whose name does not tell it, such as part-00000.gz."""
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    line = _first_line(path, encoding)
    value = parsed(line)
    is_array = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    # A first line that is broken, or is only the start of a value, is for the JSON reader to judge.
    if isinstance(value, dict) or is_array or line.startswith(('{"', '[{"')) or line.strip() in ("[", "{"):
        return "jsonl"
    if head.partition(b"\n")[2].startswith(b'{"'):
        raise InputError(f"{name} has JSON from its second line on. Set the source's `format` to jsonl or text.")
    return "text"


def _first_line(path: Path, encoding: str | None) -> str:
    """Return the first line, but only if it may be JSON: a text may be one line of any length."""
    with suppress(*UNPACKING_ERRORS, UnicodeError), open_text(path, encoding) as (stream, _):
        line, ended, _rest = stream.read(4096).lstrip().partition("\n")
        if line.startswith(("{", "[")):
            return line if ended else line + stream.readline(_MAX_FIRST_LINE)
    return ""
