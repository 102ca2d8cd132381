"""What this machine offers. Imports torch only where there may be a GPU to ask about."""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.errors import InputError

if TYPE_CHECKING:
    import torch

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # the file, by controller
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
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


def cores() -> int:
    """Count the cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = (CGROUPS / "cpu.max").read_text().split()
        return max(1, min(count, int(quota) // int(period)))
    except (OSError, ValueError):
        return count


def schedule_for(local_ranks: int) -> None:
    """Switch to Linux's batch scheduling if there are more ranks than cores. Call it before any thread starts.

    Threads inherit the policy. Without it gloo's thread wakes, preempts the holder of a lock, and spins on that lock.
    Under it a thread that wakes preempts none.
    """
    if sys.platform == "linux" and local_ranks > cores():
        with suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def cpu_info() -> dict[str, str]:
    """Return the first core's entries in /proc/cpuinfo, or nothing outside Linux."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def gpus() -> int:
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return 0
    import torch

    return torch.cuda.device_count()


def allow_open_files() -> None:
    """Raise the soft limit on open files to the hard one. A rank may need a socket for each other rank."""
    with suppress(ValueError, OSError):  # macOS refuses an unlimited one
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def gpu_uuid(local_rank: int) -> str | None:
    """Identify the GPU that a local rank takes, if there is any."""
    if not (count := gpus()):
        return None
    import torch

    return str(torch.cuda.get_device_properties(local_rank % count).uuid)


def memory(device: str) -> int:
    """Return the bytes in one GPU, or in the host within the limit of a container or a job."""
    if device == "cuda":
        import torch

        return torch.cuda.get_device_properties(0).total_memory
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_memory_limits()])


def _memory_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup, of version 2 or 1, and of all above it."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _MEMORY_LIMITS:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # none is set: the file is absent, or says "max"
                yield int((CGROUPS / controllers / group / _MEMORY_LIMITS[controllers]).read_text())


def capability() -> tuple[int, int] | None:
    """Return the compute capability of the first GPU, unless it is AMD's."""
    import torch

    return None if torch.version.hip else torch.cuda.get_device_capability(0)


def gpu_figures(gpu: str) -> tuple[float, int]:
    if gpu.lower() not in GPUS:
        raise InputError(f"There are no figures for the GPU {gpu}. Choose one of {', '.join(GPUS)}.")
    return GPUS[gpu.lower()]


def peak_of(hardware: str, device: "torch.device", dtype: "torch.dtype") -> dict[str, Any]:
    """Return one process's peak FLOP/s: the data sheet's where that applies, and otherwise a measured matmul's."""
    import torch

    from ostro.ops.portable.functions import natively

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
    """Describe a run's MFU (model FLOPs utilisation): its FLOP/s over the peak.

    A run's FLOPs count neither recomputation nor the masked half of attention.
    """
    peak = launch["peak_flops"] * launch["processes"]
    return f"{flops_per_second / peak:.0%} of {peak:.3g} FLOP/s ({launch['peak_source']})"
