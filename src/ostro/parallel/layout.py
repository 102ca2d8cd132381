"""What the trainer sees of any way of dividing a model: this rank's rows of each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from ostro.model.parameters import ParameterSpec
from ostro.model.transformer import Transformer
from ostro.model.weights import WeightSource
from ostro.ops.cross_entropy import Workspace
from ostro.parallel.buffers import Buffers
from ostro.runtime.world import World
from ostro.torch_private import each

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
    copy: Tensor | None = None  # of the weight, which the passes use, if the layout keeps one in a lower precision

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
    """A step is `begin_step`, then `begin_backward` before each of this rank's backward passes, then `end_step`."""

    shards: list[Shard]
    # These three are of the whole model, and `parallelize` sets them.
    specs: dict[str, ParameterSpec]
    buffers: Buffers
    modules: list[str]

    def __init__(self, model: Transformer, world: World, device: torch.device) -> None:
        self.model = model
        self.world = world
        self.device = device
        self.data = world  # the ranks that share out the micro-batches

    def run(self, micro_batches: int, forward: Forward, watched: bool = False, loss_scale: float = 1.0) -> None:
        """A step's passes. If they are `watched` by hooks, each ends before the next begins."""
        self.begin_step(micro_batches, loss_scale)
        for micro_batch, real in self.data.accumulation_steps(micro_batches):
            self.begin_backward()
            forward(micro_batch, real).backward()
        self.end_step()

    @abstractmethod
    def begin_step(self, micro_batches: int, loss_scale: float) -> None: ...

    @abstractmethod
    def begin_backward(self) -> None: ...

    @abstractmethod
    def end_step(self) -> None:
        """Afterwards every shard has its summed gradient."""

    def publish(self, copied: Container[str] = ()) -> None:
        """Make the model compute with the shards' weights, after they have changed. Some may be `copied` already."""
        stale = [shard for shard in self.shards if shard.copy is not None and shard.name not in copied]
        if stale:
            each.copy_([shard.copy for shard in stale], [shard.weight for shard in stale])
        self.distribute()

    def distribute(self) -> None:  # noqa: B027
        """Bring the shards' new weights to the other ranks that compute with them."""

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

    def whole(self, shard: Shard, tensor: Tensor) -> Tensor:
        """All of a tensor that lies in shards, on the host of every rank."""
        whole = torch.zeros(shard.shape)
        rows = self.whole_rows(shard, tensor)
        if len(rows):
            whole[shard.counted.start : shard.counted.stop] = rows.cpu()
        return self.world.reduce(whole)

    def load(self, source: WeightSource) -> None:
        for shard in self.shards:
            if shard.rows:
                shard.weight.copy_(shard.part_of(source))
        self.buffers.load(source, self.model)
        self.publish()
