"""Token files that other tools wrote, mapped where they lie: Megatron, llm.c, NumPy, and bare arrays."""

import struct
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ostro.data.sources import File
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import Column, FileSpan, WatchedFile
from ostro.errors import InputError

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_MEGATRON_DTYPES = {4: "<i4", 8: "<u2"}
_LLMC_HEADER_BYTES = 256 * 4
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}


def map_tokens(file: File, dtype: str | None, tokenizer: Tokenizer) -> FileSpan:
    """Memory-map a token file of any supported format."""
    with file.path.open("rb") as stream:
        head = stream.read(12).ljust(12)
    magic, version, count = struct.unpack("<iiI", head)
    if file.path.with_suffix(".idx").exists():
        part = _megatron(file)
    elif (magic, version) in _LLMC_DTYPES:
        tokens = _whole_file(file, _LLMC_DTYPES[magic, version], _LLMC_HEADER_BYTES, count)
        part = FileSpan(file.name, tokens, range(count), delimiter=tokenizer.start_id)
    else:
        tokens = _npy(file) if head.startswith(np.lib.format.MAGIC_PREFIX) else _bare(file, dtype)
        part = FileSpan(file.name, tokens, range(tokens.count), delimiter=tokenizer.eos_id, delimiter_ends=True)
    if dtype and (stored := np.dtype(part.tokens.dtype).name) != dtype:
        raise InputError(f"{file.name} says that it holds {stored}, and the source's `dtype` is {dtype}. Leave it out.")
    return part


def _megatron(file: File) -> FileSpan:
    """Map a Megatron .bin and .idx pair. Each of the index's sequences counts as a document."""
    index = file.path.with_suffix(".idx")
    with index.open("rb") as stream:
        header = stream.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
    magic, version, code, sequences, edges = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise InputError(f"{index} is not a Megatron index of version 1 with uint16 or int32 tokens.")
    if index.stat().st_size < len(header) + 12 * sequences + 8 * edges:
        raise InputError(f"{index} is cut off: it is too short for its {sequences:,} sequences.")
    width = np.dtype(_MEGATRON_DTYPES[code]).itemsize
    lengths = _column(index, "<i4", len(header), sequences)
    offsets = _column(index, "<i8", len(header) + 4 * sequences, sequences)
    count = int(offsets.array()[-1]) // width + int(lengths.array()[-1]) if sequences else 0
    tokens = _whole_file(file, _MEGATRON_DTYPES[code], 0, count)
    return FileSpan(file.name, tokens, range(count), starts=offsets, start_unit=width)


def _npy(file: File) -> Column:
    try:
        array = np.lib.format.open_memmap(file.path, "r")  # which refuses pickled objects
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"{file.name} is cut off, or is no NumPy array of token ids: {error}") from None
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise InputError(
            f"{file.name} holds {array.dtype} in the shape {array.shape}. Token ids are integers in one dimension: "
            "if these are, save array.ravel(), without any padding."
        )
    return _whole_file(file, array.dtype.str, array.offset, array.size)


def _bare(file: File, dtype: str | None) -> Column:
    """Map a headerless array, as `ndarray.tofile` and `np.memmap` write it. Only `dtype` tells a token's width."""
    if dtype is None:
        raise InputError(
            f"{file.name} has no header, and no Megatron index beside it ({file.path.with_suffix('.idx').name}). "
            "If it is a bare array of token ids, set the source's `dtype`: uint16 for nanoGPT's, and uint16 or "
            "uint32 for OLMo's. If it is text, set its `format`."
        )
    stored = np.dtype(dtype).newbyteorder("<")
    if file.size % stored.itemsize:
        raise InputError(f"{file.name} has {file.size:,} bytes, which is no whole number of {dtype}. Check `dtype`.")
    tokens = _whole_file(file, stored.str, 0, file.size // stored.itemsize)
    # Wide ids that are read as narrow ones are all in the vocabulary, so nothing later would notice.
    if tokens.count >= 128 and (sample := tokens.read(0, min(tokens.count, 2**16)))[::2].any():
        upper_halves = sample[1::2]
        if upper_halves.max() <= 3 < sample[::2].max():
            raise InputError(f"Every other token in {file.name} is 0 or nearly so: `dtype` is wider than {dtype}.")
    return tokens


def _whole_file(file: File, dtype: str, offset: int, count: int) -> Column:
    if file.size != (expected := offset + count * np.dtype(dtype).itemsize):
        raise InputError(f"{file.name} has {file.size:,} bytes, but should have {expected:,}. Copy it again.")
    return _column(file.path, dtype, offset, count)


def _column(path: Path, dtype: str, offset: int, count: int) -> Column:
    watched = WatchedFile(path)
    return Column(path, dtype, offset, count, watched.version, watched)
