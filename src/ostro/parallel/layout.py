"""What the trainer sees of any way of dividing a model: this rank's rows of each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ostro.model.head import Workspace
from ostro.model.transformer import Transformer
from ostro.model.weights import WeightSource
from ostro.parallel.world import World

# Element-wise work goes piece by piece: within a CPU's cache, and with small temporaries on a GPU.
PIECE = {"cpu": 2**17, "cuda": 2**25}

Forward = Callable[[int, bool], Tensor]  # (micro-batch, whether it is real) -> what to differentiate


@dataclass
class Shard:
    """Some rows of one parameter, as plain fp32 tensors. Every rank has a shard of each, if only an empty one."""

    name: str
    shape: tuple[int, ...]  # of the whole parameter
    rows: range
    weight: Tensor
    gradient: Tensor  # the last step's sum
    counted: bool  # of the ranks that hold these elements, exactly one counts and saves them
    columns: range | None = None  # None is all

    def part_of(self, source: WeightSource) -> Tensor:
        rows = source(self.name, self.rows)
        return rows if self.columns is None else rows[:, self.columns.start : self.columns.stop]


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(PIECE[tensor.device.type]) if tensor.numel() else ()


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
        """A tensor shaped like a counted shard, with all its columns. Of ranks that share rows, one gets them."""
        return tensor

    def whole_output(self, module: str, rows: Tensor) -> Tensor:
        """The same for a module's output [tokens, features]."""
        return rows

    def load(self, source: WeightSource) -> None:
        for shard in self.shards:
            if shard.rows:
                shard.weight.copy_(shard.part_of(source))
        self.publish()
