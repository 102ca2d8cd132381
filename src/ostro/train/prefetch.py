"""Reads this rank's tokens of the next step in a thread, while the device works on the present one."""

import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from ostro.config.data import IGNORED
from ostro.data.batches import Batch, TrainingBatches
from ostro.data.fields import RecordFields
from ostro.data.order import SequenceRef
from ostro.data.tokens import TokenStream
from ostro.model import objective as objectives
from ostro.runtime.world import World, moved, on_device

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
    counts: list[float] | None = None  # what an objective counts in each micro-batch
    samples: list[dict[str, Any]] = field(default_factory=list)  # of each prompt, if they were drawn from the model
    logged: dict[str, float] = field(default_factory=dict)

    @property
    def micro_batches(self) -> int:
        return len(self.windows) // self.micro_batch_size

    def rows(self, micro_batch: int) -> slice:
        return slice(micro_batch * self.micro_batch_size, (micro_batch + 1) * self.micro_batch_size)


class Prefetcher:
    """Reads batches ahead. A batch is a function of its step, so no resume or rollback can spoil this one's state."""

    def __init__(
        self,
        batches: TrainingBatches,
        micro_batch_size: int,
        world: World,
        objective: objectives.Objective | None = None,
        trims: bool = False,
    ) -> None:
        """If it `trims`, a micro-batch is only as long as its rows need."""
        self.objective = objective
        self.trims = trims
        self._fields = RecordFields(batches.corpus, objective.fields) if objective and objective.fields else None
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
            batch = replace(batch, targets=self._count_targets(batch)) if self.batches.masks_targets else batch
            self._last = replace(batch, counts=self._count(batch, self.objective)) if self.objective else batch
        return self._last

    def forget(self) -> None:
        """Drop the last batch, which may have been drawn from other weights."""
        self._last = None

    def finished(self, batch: Batch, windows: list[SequenceRef], stream: TokenStream | None = None) -> Batch:
        """Add the objective's fields to some sequences' rows, and trim them. A validation set gives its `stream`."""
        if self._fields:
            rows = [(stream or self.batches.stream_of(each), each) for each in windows]
            numbers = self._fields.numbers(rows * (len(batch.inputs) // len(rows)), batch.inputs.shape[1])
            batch = replace(batch, fields=batch.fields | numbers)
        return batch.trimmed() if self.trims else batch

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _count_targets(self, batch: StepBatch) -> list[int]:
        """Count the unmasked targets of each sequence. Each rank counts its own, so that none reads the whole step."""
        counts = torch.zeros(len(batch.windows), dtype=torch.int64)
        for index, real in self.world.accumulation_steps(batch.micro_batches):
            if real:
                counts[batch.rows(index)] = torch.from_numpy(
                    (batch.micro_batch(index).targets[: self.size] != IGNORED).sum(1)
                )
        return self.world.combine(counts).tolist()

    def _count(self, batch: StepBatch, objective: objectives.Objective) -> list[float]:
        counts = torch.zeros(batch.micro_batches, dtype=torch.float64)
        for index, real in self.world.accumulation_steps(batch.micro_batches):
            if real:
                counts[index] = float(objective.count(as_tensors(batch.micro_batch(index), torch.device("cpu"))))
        return self.world.combine(counts).tolist()

    def _read(self, step: int) -> StepBatch:
        windows = self.batches.sequences(step)
        return self._step_batch(step, windows, lambda rows: self.batches.read(windows[rows]))

    def _step_batch(self, step: int, windows: list[SequenceRef], read_rows: Callable[[slice], Batch]) -> StepBatch:
        @cache
        def read(index: int) -> Batch:
            rows = slice(index * self.size, (index + 1) * self.size)
            return self.finished(read_rows(rows), windows[rows])

        own = [(index, read(index), real) for index, real in self.world.accumulation_steps(len(windows) // self.size)]
        checksum = sum(_checksum(batch, first_row=index * self.size) for index, batch, real in own if real)
        return StepBatch(step, windows, [window.targets for window in windows], checksum % CHECKSUMS, self.size, read)


def as_tensors(batch: Batch, device: torch.device) -> objectives.Batch:
    fields = {name: moved(values, device) for name, values in batch.fields.items()}
    return objectives.Batch(*on_device(batch, device), fields)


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
