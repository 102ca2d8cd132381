"""The ordered sum: each rank adds up its own slice of every micro-batch's gradient, in micro-batch order."""

from collections import defaultdict, deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

IN_FLIGHT_BYTES = 2**27  # small gradients travel during the next pass, so ranks need not keep in lockstep


class _Transfer(NamedTuple):
    work: dist.Work
    outgoing: Tensor
    incoming: Tensor  # [ranks, slice]
    total: Tensor
    real: int
    first: bool


class OrderedExchange:
    def __init__(self) -> None:
        self.first, self._real = True, 1
        self._in_flight: deque[_Transfer] = deque()
        self._spare: dict[int, list[Tensor]] = defaultdict(list)

    def begin_round(self, number: int, micro_batches: int, ranks: int) -> None:
        """In a step's last round, the ranks past the last micro-batch run fillers, which are left out."""
        self.first, self._real = number == 0, micro_batches - number * ranks

    def buffer(self, size: int, device: torch.device) -> Tensor:
        spare = self._spare[size]
        return spare.pop() if spare else torch.empty(size, device=device)

    def send(self, outgoing: Tensor, total: Tensor, group: dist.ProcessGroup | None = None) -> None:
        """Start adding this round's gradients to `total`. `outgoing` is flat, with one slice for each rank."""
        while self._in_flight and (
            self._in_flight[0].work.is_completed()
            or outgoing.nbytes + sum(transfer.outgoing.nbytes for transfer in self._in_flight) > IN_FLIGHT_BYTES
        ):
            self._add_oldest()
        incoming = self.buffer(len(outgoing), outgoing.device)
        work = dist.all_to_all_single(incoming, outgoing, group=group, async_op=True)
        self._in_flight.append(_Transfer(work, outgoing, incoming.view(-1, len(total)), total, self._real, self.first))

    def finish(self) -> None:
        while self._in_flight:
            self._add_oldest()

    def _add_oldest(self) -> None:
        work, outgoing, incoming, total, real, first = self._in_flight.popleft()
        work.wait()
        for index, part in enumerate(incoming[:real]):
            total.copy_(part) if first and index == 0 else total.add_(part)
        if total.is_cpu:  # a GPU's allocator keeps freed buffers by itself
            self._spare[len(outgoing)] += [outgoing, incoming.view(-1)]
