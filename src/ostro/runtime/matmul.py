"""Chooses the library for a CPU's fp32 matmuls.

torch's default, MKL, is slow on AMD's CPUs with AVX-512. The only public way to oneDNN is to allow it bf16. It
takes that up only on a CPU with AMX, and otherwise computes in fp32, which is checked before it is chosen.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch

from ostro.runtime import machine


@contextmanager
def _allowing(precision: str) -> Iterator[None]:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = settings.fp32_precision
    settings.fp32_precision = precision
    try:
        yield
    finally:
        settings.fp32_precision = previous


def keeps_every_bit() -> bool:
    """Whether a matmul with the identity gives back numbers that need all of fp32's digits."""
    numbers = 1 + torch.arange(512 * 512).view(512, 512) * 2.0**-23
    identity = torch.eye(512)
    return all(torch.equal(product.float(), numbers) for product in (numbers @ identity, identity @ numbers))


@cache
def onednn_is_faster() -> bool:
    """Decided by the kind of CPU and never by timing, since the library decides the bits."""
    info = machine.cpu_info()
    flags = info.get("flags", "").split()
    if info.get("vendor_id") != "AuthenticAMD" or "avx512f" not in flags or "amx_tile" in flags:
        return False
    with _allowing("bf16"):
        return keeps_every_bit()


def fastest_matmuls() -> AbstractContextManager[None]:
    """In whole fp32, whatever the caller has allowed torch."""
    return _allowing("bf16" if onednn_is_faster() else "ieee")
