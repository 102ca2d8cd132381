"""Times the collectives that training uses, on numbers whose result is known exactly."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ostro.doctor.checks import Check, RankInfo, listed
from ostro.doctor.devices import timed
from ostro.runtime.world import World

ELEMENTS = {"cpu": 2**20, "cuda": 2**25}  # of fp32, in a rank's buffer
REPEATS = 4  # the first also connects
MODULUS = 2**24 - 3  # whole numbers below this are exact in fp32

Exchange = tuple[Callable[[], object], Tensor, Tensor]  # what to call, the buffer that it fills, and with what


def _all_reduce(world: World, places: Tensor) -> Exchange:
    pattern = places.flatten() % 251
    values = (pattern + world.rank + 1).float()
    expected = world.size * pattern + world.size * (world.size + 1) // 2  # exact on up to 5,000 ranks
    return lambda: dist.all_reduce(values, group=world.group), values, expected.float()


def _all_to_all(world: World, places: Tensor) -> Exchange:
    senders = torch.arange(world.size, device=places.device)[:, None]
    outgoing = _message(world.rank, places)
    incoming = torch.full_like(outgoing, -1)
    expected = _message(senders, places[world.rank])
    return lambda: dist.all_to_all_single(incoming, outgoing, group=world.group), incoming, expected


def _all_gather(world: World, places: Tensor) -> Exchange:
    expected = _message(torch.arange(world.size, device=places.device)[:, None], places[0])
    mine = expected[world.rank].clone()
    everyone = torch.full_like(expected, -1)
    return lambda: dist.all_gather(list(everyone), mine, world.group), everyone, expected


def _message(sender: int | Tensor, places: Tensor) -> Tensor:
    """Differs by sender and by place, so that a misplaced piece shows."""
    return ((places * 31 + sender * 1_000_003) % MODULUS).float()


COLLECTIVES = {"all-reduce": _all_reduce, "all-to-all": _all_to_all, "all-gather": _all_gather}


def check_collective(name: str, world: World, device: torch.device, ranks: list[RankInfo]) -> Check:
    if world.size == 1:
        return Check(name, "skipped", "There is one rank.", "To test the network, use --nproc or torchrun.")
    places = torch.arange(ELEMENTS[device.type] // world.size * world.size, device=device).view(world.size, -1)
    times = []
    errors = 0
    for _ in range(REPEATS):
        exchange, result, expected = COLLECTIVES[name](world, places)
        world.barrier()
        times.append(timed(exchange, device))
        errors += int((result != expected).sum())
    all_times, all_errors = zip(*world.gather([times, errors]))
    seconds = min(map(max, zip(*all_times)))  # a collective is over when its last rank is done
    size = 4 * places.numel()
    figures = {"bytes": size, "seconds": seconds}
    speed = f"{size / 2**20:.0f} MiB in {1000 * seconds:.1f} ms ({size / seconds / 1e9:.2f} GB/s)"
    wrong = [rank for rank, count in enumerate(all_errors) if count]
    if not wrong:
        return Check(name, "passed", f"{speed}, with the right result on every rank.", figures=figures)
    measured = f"{speed}, with {listed(f'{all_errors[rank]:,} wrong number(s) on {ranks[rank]}' for rank in wrong)}."
    advice = (
        "Data is damaged on its way, or in a sender's or a receiver's memory. Do not train here. Run the doctor on "
        "halves of the machines to find the one at fault. On GPUs, NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 tell "
        "which link it is."
    )
    return Check(name, "failed", measured, advice, wrong, figures)
