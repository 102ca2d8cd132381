"""Peaks to measure MFU (model FLOPs utilisation) against: a run's FLOP/s over the peak. A run's FLOPs count neither
recomputation nor the masked half of attention."""

import time
from typing import TYPE_CHECKING, Any

from ostro.errors import InputError

if TYPE_CHECKING:
    import torch

# Dense bf16 FLOP/s and bytes, from the makers' data sheets; the data-centre cards in their SXM form.
GPUS = {
    "a100-40gb": (312e12, 40 * 2**30),
    "a100": (312e12, 80 * 2**30),
    "l40s": (362e12, 45 * 2**30),
    "h100": (989e12, 80 * 2**30),
    "h200": (989e12, 140 * 2**30),
    "b200": (2250e12, 180 * 2**30),
    "mi300x": (1307e12, 192 * 2**30),
}


def gpu_figures(gpu: str) -> tuple[float, int]:
    if gpu.lower() not in GPUS:
        raise InputError(f"There are no figures for the GPU {gpu}. Choose one of {', '.join(GPUS)}.")
    return GPUS[gpu.lower()]


def peak_of(hardware: str, device: "torch.device", dtype: "torch.dtype") -> dict[str, Any]:
    """One process's peak: the data sheet's where that applies, and otherwise a measured matmul's."""
    import torch

    from ostro.ops.portable.scope import natively

    words = hardware.lower().replace("-", " ").split()
    known = next((name for name in GPUS if name in words and not {"pcie", "nvl"} & set(words)), None)
    if known and dtype != torch.float32:
        return {"peak_flops": GPUS[known][0], "peak_source": f"the data sheet's dense bf16 peak of the {known}"}
    size = 128
    best = 0.0
    while True:  # double the size for as long as a matmul is quick
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        times = []
        for _ in range(3):
            with natively():
                began = time.perf_counter()
                float((matrix @ matrix)[0, 0])  # waits for a GPU
                times.append(time.perf_counter() - began)
        best = max(best, 2 * size**3 / min(times))
        size = 2 * size
        if min(times) > 0.003 or size > 8192:
            return {"peak_flops": best, "peak_source": f"a measured {str(dtype).removeprefix('torch.')} matrix product"}


def describe_utilisation(flops_per_second: float, launch: dict[str, Any]) -> str:
    peak = launch["peak_flops"] * launch["processes"]
    return f"{flops_per_second / peak:.0%} of {peak:.3g} FLOP/s ({launch['peak_source']})"
