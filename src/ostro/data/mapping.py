"""Read-only memory maps that hold no file descriptor, so that thousands of shards can stay mapped.

Before Python 3.13, each `mmap.mmap` keeps a descriptor open, and a process often may have only 1,024.
"""

import ctypes
import errno
import mmap
import os
import weakref
from functools import lru_cache
from pathlib import Path

MAX_MAPS = 2**15  # half of Linux's usual vm.max_map_count

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


@lru_cache(maxsize=MAX_MAPS)
def mapped(path: Path, version: str) -> memoryview:
    """The file's bytes. `version` tells a replaced file from the one that may still be mapped."""
    try:
        return _map(path)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
    forget_maps()  # the process is out of maps or of address space
    return _map(path)


def forget_maps() -> None:
    """Each is unmapped once no array uses it, so other threads may go on reading."""
    mapped.cache_clear()


def _map(path: Path) -> memoryview:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return memoryview(b"")
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    _libc.madvise(address, size, mmap.MADV_RANDOM)  # reading ahead would fetch megabytes for each sequence
    memory = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit, when a prefetch thread may still be reading.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()
