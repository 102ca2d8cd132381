"""An exponential moving average (EMA) of the weights, which lies in shards as they do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ostro.ops.update import stacks_of
from ostro.optim.base import Saved
from ostro.parallel.layout import Layout
from ostro.runs.checkpoint import EMA
from ostro.torch_private import each
from ostro.train.state import State


class MovingAverage:
    """The EMA, in which the weights of k updates ago count `decay` to the k, and the first weights not at all.

    Every operation is element-wise and rounds once, so the bits do not depend on where a shard ends.
    """

    def __init__(self, layout: Layout, decay: float) -> None:
        self.layout = layout
        self.decay = decay
        self._weights = [shard.weight for shard in layout.shards]
        self.tensors = [torch.zeros_like(weight) for weight in self._weights]
        stacks = stacks_of(self._weights, [range(len(weight)) for weight in self._weights])
        self._parts = [(stack.parts(self._weights), stack.parts(self.tensors)) for stack in stacks]

    def restore(self, state: State, saved: Saved | None) -> None:
        if saved is None:
            state.ema_total = 0.0
        elif state.ema_total:
            source = saved.source(EMA)
            for shard, tensor in zip(self.layout.shards, self.tensors):
                if shard.rows:
                    tensor.copy_(shard.part_of(source))

    def update(self, state: State) -> None:
        state.ema_total = self.decay * state.ema_total + 1
        for weights, averages in self._parts:
            if state.ema_total == 1:
                each.copy_(averages, weights)
            else:
                each.add_(averages, each.mul(each.sub(weights, averages), 1 / state.ema_total))

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Swap the average into the model within the block.

        Every rank must enter it. After a failure inside, the weights are fit to be saved, and not to compute with: the
        other ranks may be gone, so nothing is sent to them.
        """
        self.layout.model.auxiliary.clear()  # the loads of a skipped step must move no router's bias
        self._swap()
        try:
            self.layout.sync_compute_weights()
            yield
        finally:
            self._swap()
        self.layout.model.auxiliary.clear()
        self.layout.sync_compute_weights()

    def _swap(self) -> None:
        for weights, averages in self._parts:
            held = [weight.clone() for weight in weights]
            each.copy_(weights, averages)
            each.copy_(averages, held)
