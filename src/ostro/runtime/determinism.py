"""Makes a process's arithmetic bitwise reproducible: its matmul library, and torch's switches."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ostro.runtime import machine

# cuDNN's attention is left out, since its backward pass does not repeat.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
CUBLAS = {  # torch's own defaults
    "allow_bf16_reduced_precision_reduction": True,
    "allow_fp16_reduced_precision_reduction": True,
    "allow_fp16_accumulation": False,
}


@contextmanager
def repeatable(device: torch.device, threads: int, any_operator: bool = False) -> Iterator[None]:
    """Fix the threads and the kernels, and give the caller's settings and random state back afterwards.

    Ostro's own operators repeat on a CPU as they are. Others, such as the gradient of an index, may need telling.
    """
    with ExitStack() as stack:
        stack.enter_context(torch_defaults())
        stack.enter_context(_pinned(torch.get_num_threads, torch.set_num_threads, threads))
        stack.enter_context(_deterministic_algorithms(device.type == "cuda" or any_operator))
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.cuda.set_device(device)
            stack.enter_context(torch.random.fork_rng([device]))
        else:
            stack.enter_context(_keeping_freed_memory())
            stack.enter_context(torch.random.fork_rng([]))
            stack.enter_context(fastest_matmuls())
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Pin each of torch's switches that decides the bits to its default, with no TF32, and restore it afterwards."""
    backends = torch.backends
    with ExitStack() as stack:
        if torch.get_default_device().type != "cpu":  # only then, as it slows every call down
            stack.enter_context(torch.device("cpu"))
        settings: tuple[Any, ...] = (
            torch.inference_mode(False),
            torch.enable_grad(),
            _pinned(torch.is_anomaly_enabled, torch.set_anomaly_enabled, False),
            _pinned(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
            _pinned(_flushes_denormals, torch.set_flush_denormal, False),
            *(
                _pinned(partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind), False)
                for kind in ("cpu", "cuda")
            ),
            sdpa_kernel(ATTENTION_KERNELS),
            _pinned(
                backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
                backends.cuda.allow_fp16_bf16_reduction_math_sdp,
                False,
            ),
            _attribute(backends.mkldnn, "enabled", True),
            *(_attribute(backends.cuda.matmul, name, value) for name, value in CUBLAS.items()),
            # torch has two switches for TF32, and the older can be read only while the newer is off.
            _attribute(backends.cuda.matmul, "fp32_precision", "ieee"),
            _allowing("ieee"),
            _pinned(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        )
        for setting in settings:
            stack.enter_context(setting)
        yield


def fastest_matmuls() -> AbstractContextManager[None]:
    """Use the CPU's fastest library for matmuls, in full fp32, whatever the caller has allowed torch."""
    return _allowing("bf16" if onednn_is_faster() else "ieee")


@cache
def onednn_is_faster() -> bool:
    """Tell whether this CPU's fp32 matmuls should use oneDNN, since MKL is slow on AMD's CPUs with AVX-512.

    The kind of CPU decides, and never a timing, since the library decides the bits. The only public way to oneDNN is to
    allow it bf16. It takes that up only on a CPU with AMX, and otherwise computes in fp32, which is checked here.
    """
    info = machine.cpu_info()
    flags = info.get("flags", "").split()
    if info.get("vendor_id") != "AuthenticAMD" or "avx512f" not in flags or "amx_tile" in flags:
        return False
    with _allowing("bf16"):
        return keeps_every_bit()


def keeps_every_bit() -> bool:
    """Test whether a matmul with the identity gives back numbers that need all of fp32's digits."""
    numbers = 1 + torch.arange(512 * 512).view(512, 512) * 2.0**-23
    identity = torch.eye(512)
    return all(torch.equal(product.float(), numbers) for product in (numbers @ identity, identity @ numbers))


def _allowing(precision: str) -> AbstractContextManager[None]:
    return _attribute(torch.backends.mkldnn.matmul, "fp32_precision", precision)  # type: ignore[attr-defined]


@contextmanager
def _pinned(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> Iterator[None]:
    previous = read()
    write(value)
    try:
        yield
    finally:
        write(previous)


def _attribute(owner: object, name: str, value: Any) -> Any:
    return _pinned(partial(getattr, owner, name), partial(setattr, owner, name), value)


def _flushes_denormals() -> bool:
    return bool(torch.tensor(1e-38, dtype=torch.float32) / 4 == 0)


@contextmanager
def _deterministic_algorithms(wanted: bool) -> Iterator[None]:
    was = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    if not (wanted or was):  # setting it imports the compiler
        yield
        return
    torch.use_deterministic_algorithms(wanted)
    try:
        with _attribute(torch.utils.deterministic, "fill_uninitialized_memory", False):
            yield
    finally:
        torch.use_deterministic_algorithms(was, warn_only=warned)


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory, or it gives activations back after each pass and faults them in again."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 2**30)
    yield
    if libc:
        libc.malloc_trim(0)
