"""Brings micro-batches to the device, through pinned memory, while it works on earlier ones.

Within a step the host runs ahead of a GPU anyway. Only a step's first micro-batch has to be asked for early.
"""

from contextlib import suppress
from functools import lru_cache

import torch
from torch import Tensor

from ostro.data.batches import Batch, TrainingBatches
from ostro.data.order import Window
from ostro.errors import InputError
from ostro.parallel.runtime import on_device


class Feed:
    """It remembers by what was asked for, so it has no state that a resume or a rollback could spoil."""

    def __init__(self, batches: TrainingBatches, micro_batch_size: int, device: torch.device) -> None:
        self.batches, self.size, self.device = batches, micro_batch_size, device
        self.windows = lru_cache(1)(batches.windows)
        self._read = lru_cache(1)(self._read_now)

    def micro_batch(self, windows: list[Window], real: bool) -> tuple[Batch, tuple[Tensor, Tensor, Tensor | None]]:
        return self._read(tuple(windows), real)

    def read_ahead(self, step: int, index: int) -> None:
        with suppress(InputError):  # which is for that step to raise
            if windows := self.windows(step)[index * self.size : (index + 1) * self.size]:
                self.micro_batch(windows, True)

    def _read_now(self, windows: tuple[Window, ...], real: bool) -> tuple[Batch, tuple[Tensor, Tensor, Tensor | None]]:
        batch = self.batches.read(windows)
        batch = batch if real else batch.as_filler()
        return batch, on_device(batch, self.device)
