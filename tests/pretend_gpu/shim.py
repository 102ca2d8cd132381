"""Builds `shim.cpp` against the installed torch, and loads it. Nothing here imports torch."""

import ctypes
import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("shim.cpp")
CACHE = Path(__file__).parents[2] / ".pretend_gpu_cache"
TORCH = Path(str(distribution("torch").locate_file("torch")))


def obstacle() -> str | None:
    """Why there can be no pretend GPU here, if so."""
    if sys.platform != "linux":
        return "the pretend GPU needs Linux"
    if any((TORCH / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        return "the pretend GPU needs a CPU-only build of torch"
    if not shutil.which("g++"):
        return "the pretend GPU needs g++"
    return None


def build() -> Path:
    key = hashlib.sha256(f"{TORCH} {distribution('torch').version} {SOURCE.read_text()}".encode()).hexdigest()
    library = CACHE / f"shim-{key[:16]}.so"
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include"]
            linking = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"]
            subprocess.run(["g++", *compiling, SOURCE, *linking, "-o", unfinished], check=True)
            unfinished.rename(library)
    return library


def load() -> None:
    if reason := obstacle():
        raise RuntimeError(f"Cannot go on: {reason}.")
    if "torch" in sys.modules:
        raise RuntimeError("The pretend GPU must be loaded before torch is imported.")
    ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
