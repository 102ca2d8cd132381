"""What the trainer sees of any way of dividing a model: this rank's rows of each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ostro.model.loss import Workspace
from ostro.model.transformer import Transformer
from ostro.model.weights import WeightSource
from ostro.runtime.world import World

Forward = Callable[[int, bool], Tensor]  # (micro-batch, whether it is real) -> what to differentiate


@dataclass
class Shard:
    """Some rows of one parameter, as plain fp32 tensors. Every rank has a shard of each, if only an empty one."""

    name: str
    shape: tuple[int, ...]  # of the whole parameter
    rows: range
    weight: Tensor
    gradient: Tensor  # the last step's sum
    counted: range  # of its rows; of the ranks that hold an element, exactly one counts, probes and saves it
    columns: range | None = None  # None is all

    def part_of(self, source: WeightSource) -> Tensor:
        rows = source(self.name, self.rows)
        return rows if self.columns is None else rows[:, self.columns.start : self.columns.stop]

    @property
    def counted_places(self) -> range:
        """Where the counted rows lie in the shard's own tensors."""
        return range(self.counted.start - self.rows.start, self.counted.stop - self.rows.start)

    def counted_part(self, tensor: Tensor) -> Tensor:
        """Of a tensor that is shaped like the shard, or empty."""
        return tensor if self.counted == self.rows else tensor[self.counted_places.start :][: len(self.counted)]


class Layout(ABC):
    shards: list[Shard]

    def __init__(self, model: Transformer, world: World, device: torch.device) -> None:
        self.model, self.world, self.device = model, world, device
        self.data = world  # the ranks that share out the micro-batches

    @abstractmethod
    def rounds(self, micro_batches: int) -> Iterator[tuple[int, bool]]:
        """Yield this rank's `World.turns`. The caller runs one forward and one backward pass for each.

        A filler must have no targets. When the iteration ends, every shard has its summed gradient.
        """

    def run(self, micro_batches: int, forward: Forward, watched: bool = False) -> None:
        """A step's passes. If they are `watched` by hooks, each ends before the next begins."""
        for turn in self.rounds(micro_batches):
            forward(*turn).backward()

    @abstractmethod
    def publish(self) -> None:
        """Make the model compute with the shards' weights, after they have changed."""

    def close(self) -> None:  # noqa: B027
        """No more passes will be run."""

    def workspace(self) -> Workspace:
        return Workspace()

    def whole_rows(self, shard: Shard, tensor: Tensor) -> Tensor:
        """A tensor's counted rows, with all their columns. Of ranks that split the columns, one gets them."""
        return shard.counted_part(tensor)

    def whole_output(self, module: str, rows: Tensor) -> Tensor:
        """All the columns of a module's output [tokens, features], likewise."""
        return rows

    def load(self, source: WeightSource) -> None:
        for shard in self.shards:
            if shard.rows:
                shard.weight.copy_(shard.part_of(source))
        self.publish()
