"""Gives every rank the same work, and records how fast it was done and what came out."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.doctor.checks import RankInfo
from ostro.runtime import machine
from ostro.runtime.devices import environment
from ostro.runtime.world import World

MATMUL_SIZE = {"cpu": 512, "cuda": 4096}
MATMUL_SECONDS = 0.5
MIN_REPEATS = 3
CHECKED_ROWS = 16  # of the matmul, against fp64 on the host


@dataclass(frozen=True)
class Measurement:
    flops: float  # a second, in the fastest of the matmuls
    error: float  # the matmul's, relative to fp64, in units of the precision's epsilon
    steady: bool  # every repeat gave the same bits
    digests: dict[str, str]  # of each kernel's results


def describe_ranks(world: World, device: torch.device, threads: int) -> list[RankInfo]:
    if device.type == "cuda":
        shares_device = world.local_size > torch.cuda.device_count()
    else:
        shares_device = world.local_size * threads > machine.cores()
    metadata = environment(device)
    mine = RankInfo(
        world.rank, metadata["host"], str(device), metadata["hardware"], metadata["versions"], shares_device
    )
    return [RankInfo(**each) for each in world.gather(asdict(mine))]


def measure_ranks(world: World, device: torch.device, dtype: torch.dtype) -> list[Measurement]:
    size = MATMUL_SIZE[device.type]
    left, right = _inputs(2, size, size).to(device, dtype)
    product = left @ right
    digests = {"matmul": _digest(product), **_kernel_digests(device, dtype)}
    steady = _kernel_digests(device, dtype).items() <= digests.items()

    world.barrier()  # all at once, as they train
    times: list[float] = []
    while len(times) < MIN_REPEATS or sum(times) < MATMUL_SECONDS:
        again = torch.empty_like(product)
        times.append(timed(partial(torch.mm, left, right, out=again), device))
        steady &= torch.equal(again, product)

    exact = left[:CHECKED_ROWS].cpu().double() @ right.cpu().double()
    error = float((product[:CHECKED_ROWS].cpu() - exact).norm() / exact.norm()) / torch.finfo(dtype).eps
    mine = Measurement(2 * size**3 / min(times), error, steady, digests)
    return [Measurement(**each) for each in world.gather(asdict(mine))]


def timed(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    began = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - began


def _inputs(*shape: int) -> Tensor:
    """Between -1 and 1, and exact, so that they are the same on any machine. torch's normal numbers are not."""
    return torch.randint(-(2**23), 2**23, shape, generator=torch.Generator().manual_seed(0)) * 2.0**-23


def _kernel_digests(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Of the outputs and the gradients of what a transformer computes beside matmuls."""
    kernels: dict[str, Callable[[Tensor], Tensor]] = {
        "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
        "GELU": F.gelu,
        "softmax": lambda x: x.log_softmax(-1),
    }
    digests = {}
    for name, kernel in kernels.items():
        x, upstream = _inputs(2, 2, 4, 128, 64).to(device, dtype)
        output = kernel(x.requires_grad_())
        digests[name] = _digest(torch.stack([output, *torch.autograd.grad(output, x, upstream)]))
    return digests


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
