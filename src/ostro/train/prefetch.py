"""Reads this rank's tokens of the next step in a thread, while the device works on the present one."""

import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from ostro.config.data import IGNORED
from ostro.data.batches import Batch, TrainingBatches
from ostro.data.order import Window
from ostro.runtime.world import World

CHECKSUMS = 2**32  # small enough for a sum over the ranks to be exact in fp64


class StepData(NamedTuple):
    windows: list[Window]  # of the whole step
    micro_batches: dict[tuple[Window, ...], Batch]  # this rank's
    checksum: int  # of this rank's tokens; the ranks' add up to the step's


class Prefetcher:
    """It remembers by what was asked for, so it has no state that a resume or a rollback could spoil."""

    def __init__(self, batches: TrainingBatches, micro_batch_size: int, world: World) -> None:
        self.batches = batches
        self.size = micro_batch_size
        self.world = world
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._ahead: dict[int, Future[StepData]] = {}
        self._current: StepData | None = None
        self._counted: tuple[list[Window], list[int]] = [], []

    def read_ahead(self, step: int) -> None:
        """A failure is kept for that step to raise."""
        self._ahead = {step: self._thread.submit(self._read, step)}

    def step(self, step: int) -> StepData:
        future = self._ahead.pop(step, None)
        self._current = future.result() if future else self._read(step)
        return self._current

    def micro_batch(self, windows: list[Window]) -> Batch:
        held = self._current.micro_batches.get(tuple(windows)) if self._current else None
        return held or self.batches.read(windows)

    def targets(self, windows: list[Window]) -> list[int]:
        """Each row's count of them, the same on every rank. Every rank must call it.

        Where the data masks some, each rank counts its own rows, so that none reads the whole step.
        """
        if not self.batches.masks_targets:
            return [window.targets for window in windows]
        if windows != self._counted[0]:
            counts = torch.zeros(len(windows), dtype=torch.int64)
            for index, real in self.world.accumulation_steps(len(windows) // self.size):
                if real:
                    rows = slice(index * self.size, (index + 1) * self.size)
                    counts[rows] = torch.from_numpy((self.micro_batch(windows[rows]).targets != IGNORED).sum(1))
            self._counted = list(windows), self.world.combine(counts).tolist()
        return self._counted[1]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read(self, step: int) -> StepData:
        windows = self.batches.windows(step)
        micro_batches = {}
        checksum = 0
        for index, real in self.world.accumulation_steps(len(windows) // self.size):
            own = tuple(windows[index * self.size : (index + 1) * self.size])
            micro_batches[own] = self.batches.read(own)
            if real:
                checksum += _checksum(micro_batches[own], first_row=index * self.size)
        return StepData(windows, micro_batches, checksum % CHECKSUMS)


def _checksum(batch: Batch, first_row: int) -> int:
    """The sum of the rows' CRCs, each begun with its place in the step. The micro-batch size does not matter."""
    arrays = [array for array in (batch.inputs, batch.targets, batch.starts) if array is not None]
    total = 0
    for row in range(len(batch.inputs)):
        crc = first_row + row
        for array in arrays:
            crc = zlib.crc32(array[row].data, crc)
        total += crc
    return total
