"""Sets a process up to compute repeatably, and describes what it runs on."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ostro import __version__
from ostro.data.batches import Batch
from ostro.parallel import machine
from ostro.parallel.products import fastest_products

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def repeatable(device: torch.device, threads: int) -> Iterator[None]:
    """Fix the threads and the kernels, and give the caller's settings and random state back afterwards."""
    previous_threads, was_deterministic = (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
    on_gpu = device.type == "cuda"
    torch.set_num_threads(threads)
    if on_gpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    else:
        _keep_freed_memory()
    try:
        with torch.random.fork_rng([device] if on_gpu else []), nullcontext() if on_gpu else fastest_products():
            yield
    finally:
        torch.set_num_threads(previous_threads)
        if on_gpu:
            torch.use_deterministic_algorithms(was_deterministic)


def _keep_freed_memory() -> None:
    """Left alone, glibc returns activations to the kernel after each pass and faults them in again."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 2**30)


def on_device(batch: Batch, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    def moved(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    return moved(batch.inputs), moved(batch.targets), None if batch.starts is None else moved(batch.starts)


def environment(device: torch.device) -> dict[str, Any]:
    """The versions and the hardware that the bits depend on."""
    versions = {"ostro": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {package: version(package) for package in ("numpy", "tokenizers")}
    if device.type == "cuda":
        return {"versions": versions, "hardware": torch.cuda.get_device_name(device), "host": platform.node()}
    name = machine.cpu_facts().get("model name") or platform.processor() or platform.machine()
    hardware = f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    return {"versions": versions, "hardware": hardware, "host": platform.node()}
