"""Exchanges slices of gradients in the background, and hands each over when it has arrived, in the order of sending."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

IN_FLIGHT_BYTES = 2**27  # small gradients travel during the next pass, so ranks need not keep in lockstep


class _Transfer(NamedTuple):
    work: dist.Work
    outgoing: Tensor
    incoming: Tensor
    on_arrival: Callable[[Tensor], None]


class AllToAll:
    def __init__(self) -> None:
        self._in_flight: deque[_Transfer] = deque()
        self._spare: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def buffer(self, size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        spare = self._spare[size, dtype]
        return spare.pop() if spare else torch.empty(size, dtype=dtype, device=device)

    def send(self, outgoing: Tensor, group: dist.ProcessGroup | None, on_arrival: Callable[[Tensor], None]) -> None:
        """`outgoing` is flat, with one slice for each rank, and so is what arrives."""
        while self._in_flight and (
            self._in_flight[0].work.is_completed()
            or outgoing.nbytes + sum(transfer.outgoing.nbytes for transfer in self._in_flight) > IN_FLIGHT_BYTES
        ):
            self._finish_oldest()
        incoming = self.buffer(len(outgoing), outgoing.device, outgoing.dtype)
        work = dist.all_to_all_single(incoming, outgoing, group=group, async_op=True)
        self._in_flight.append(_Transfer(work, outgoing, incoming, on_arrival))

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        work, outgoing, incoming, on_arrival = self._in_flight.popleft()
        work.wait()
        on_arrival(incoming)
        if incoming.is_cpu:  # a GPU's allocator keeps freed buffers by itself
            self._spare[len(outgoing), outgoing.dtype] += [outgoing, incoming]
