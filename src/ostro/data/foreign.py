"""Token files that Megatron and llm.c wrote, mapped where they lie."""

import struct

import numpy as np

from ostro.data.locate import File
from ostro.data.tokens import Column, Part
from ostro.errors import InputError

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_MEGATRON_DTYPES = {4: "<i4", 8: "<u2"}
_LLMC_HEADER_BYTES = 256 * 4
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}


def map_tokens(file: File, delimiter: int) -> Part:
    return _megatron(file) if file.path.with_suffix(".idx").exists() else _llmc(file, delimiter)


def _megatron(file: File) -> Part:
    """Each of the index's sequences counts as a document."""
    index = file.path.with_suffix(".idx")
    with index.open("rb") as stream:
        header = stream.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
    magic, version, code, sequences, edges = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise InputError(f"{index} is not a Megatron index of version 1 with uint16 or int32 tokens.")
    if index.stat().st_size < len(header) + 12 * sequences + 8 * edges:
        raise InputError(f"{index} is cut off: it is too short for its {sequences:,} sequences.")
    width = np.dtype(_MEGATRON_DTYPES[code]).itemsize
    lengths = Column(index, "<i4", len(header), sequences, file.digest)
    offsets = Column(index, "<i8", len(header) + 4 * sequences, sequences, file.digest)
    count = int(offsets.array()[-1]) // width + int(lengths.array()[-1]) if sequences else 0
    _check_size(file, count * width)
    tokens = Column(file.path, _MEGATRON_DTYPES[code], 0, count, file.digest)
    return Part(file.name, tokens, range(count), starts=offsets, start_unit=width)


def _llmc(file: File, delimiter: int) -> Part:
    with file.path.open("rb") as stream:
        magic, version, count = struct.unpack("<iiI", stream.read(12).ljust(12))
    if (dtype := _LLMC_DTYPES.get((magic, version))) is None:
        raise InputError(
            f"{file.name} has neither llm.c's header nor a Megatron index beside it "
            f"({file.path.with_suffix('.idx').name}). If it is text, set the source's `format`."
        )
    _check_size(file, _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize)
    tokens = Column(file.path, dtype, _LLMC_HEADER_BYTES, count, file.digest)
    return Part(file.name, tokens, range(count), delimiter=delimiter)


def _check_size(file: File, expected: int) -> None:
    if file.size != expected:
        raise InputError(f"{file.name} has {file.size:,} bytes, but should have {expected:,}. Copy it again.")
