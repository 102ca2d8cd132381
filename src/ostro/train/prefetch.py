"""Reads this rank's tokens of the next step in a thread, while the device works on the present one."""

import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import torch

from ostro.config.data import IGNORED
from ostro.data.batches import Batch, TrainingBatches
from ostro.data.order import SequenceRef
from ostro.runtime.world import World

CHECKSUMS = 2**32  # small enough for a sum over the ranks to be exact in fp64


@dataclass(frozen=True)
class StepBatch:
    """A step's global batch, of which this rank has read its own micro-batches."""

    step: int
    windows: list[SequenceRef]
    targets: list[int]  # how many each sequence has
    checksum: int  # of this rank's tokens; the ranks' add up to the step's
    micro_batch_size: int
    micro_batch: Callable[[int], Batch]

    @property
    def micro_batches(self) -> int:
        return len(self.windows) // self.micro_batch_size

    def rows(self, micro_batch: int) -> slice:
        return slice(micro_batch * self.micro_batch_size, (micro_batch + 1) * self.micro_batch_size)


class Prefetcher:
    """Reads batches ahead. A batch is a function of its step, so no resume or rollback can spoil this one's state."""

    def __init__(self, batches: TrainingBatches, micro_batch_size: int, world: World) -> None:
        self.batches = batches
        self.size = micro_batch_size
        self.world = world
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._ahead: dict[int, Future[StepBatch]] = {}
        self._last: StepBatch | None = None

    def read_ahead(self, step: int) -> None:
        """Start to read a step's batch. A failure is kept for that step to raise."""
        self._ahead = {step: self._thread.submit(self._read, step)}

    def batch(self, step: int) -> StepBatch:
        """Return a step's batch. Every rank must call it."""
        if self._last is None or self._last.step != step:
            future = self._ahead.pop(step, None)
            batch = future.result() if future else self._read(step)
            self._last = replace(batch, targets=self._count_targets(batch)) if self.batches.masks_targets else batch
        return self._last

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _count_targets(self, batch: StepBatch) -> list[int]:
        """Count the unmasked targets of each sequence. Each rank counts its own, so that none reads the whole step."""
        counts = torch.zeros(len(batch.windows), dtype=torch.int64)
        for index, real in self.world.accumulation_steps(batch.micro_batches):
            if real:
                counts[batch.rows(index)] = torch.from_numpy((batch.micro_batch(index).targets != IGNORED).sum(1))
        return self.world.combine(counts).tolist()

    def _read(self, step: int) -> StepBatch:
        windows = self.batches.sequences(step)
        read = cache(lambda index: self.batches.read(windows[index * self.size : (index + 1) * self.size]))
        own = [(index, read(index), real) for index, real in self.world.accumulation_steps(len(windows) // self.size)]
        checksum = sum(_checksum(batch, first_row=index * self.size) for index, batch, real in own if real)
        return StepBatch(step, windows, [window.targets for window in windows], checksum % CHECKSUMS, self.size, read)


def _checksum(batch: Batch, first_row: int) -> int:
    """Sum the rows' CRCs, each begun with its place in the step, so that the micro-batch size does not matter."""
    arrays = [array for array in (batch.inputs, batch.targets, batch.starts) if array is not None]
    total = 0
    for row in range(len(batch.inputs)):
        crc = first_row + row
        for array in arrays:
            crc = zlib.crc32(array[row].data, crc)
        total += crc
    return total
