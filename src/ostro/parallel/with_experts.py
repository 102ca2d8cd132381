"""A data-parallel layout, and what a mixture adds to it: divided experts, and biases that follow each update."""

from typing import TYPE_CHECKING

from ostro.ops.cross_entropy import Workspace
from ostro.parallel.balancing import move_biases
from ostro.parallel.buffers import Buffers
from ostro.parallel.layout import Layout

if TYPE_CHECKING:
    from ostro.parallel.expert import DividedExperts


class WithExperts(Layout):
    def __init__(self, inner: Layout, divided: list["DividedExperts"], buffers: Buffers, names: list[str]) -> None:
        """`names` are all the parameters, in the model's order."""
        super().__init__(inner.model, inner.world, inner.device)
        self._inner = inner
        self._divided = divided
        self.buffers = buffers
        shards = {shard.name: shard for part in (inner.shards, *(each.shards for each in divided)) for shard in part}
        self.shards = [shards[name] for name in names]

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        self._inner.begin_step(micro_batches, loss_scale)
        for experts in self._divided:
            experts.begin_step(micro_batches, loss_scale)

    def begin_backward(self) -> None:
        self._inner.begin_backward()

    def end_step(self) -> None:
        self._inner.end_step()
        for experts in self._divided:
            experts.end_step()

    def distribute(self) -> None:
        self._inner.distribute()
        for experts in self._divided:
            experts.distribute()
        if self.model.config.balance == "bias":
            move_biases(self.model, self.buffers)

    def close(self) -> None:
        self._inner.close()

    def workspace(self) -> Workspace:
        return self._inner.workspace()
