"""What the trainer asks of an optimizer."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from torch import Tensor

from ostro.model.weights import WeightSource
from ostro.optim.groups import Settings
from ostro.parallel.layout import Shard


class Parameter(NamedTuple):
    shard: Shard
    settings: Settings


class Saved(Protocol):
    """A checkpoint."""

    def source(self, slot: str) -> WeightSource: ...

    def whole(self, slot: str, name: str) -> Tensor: ...


class Optimizer(ABC):
    def __init__(self, parameters: list[Parameter]) -> None:
        self.parameters = parameters
        # State that is divided as the weights are: by name, a tensor for each shard, empty where it has none.
        self.state: dict[str, list[Tensor]] = {}

    @abstractmethod
    def update(self, number: int, lr: float, gradient_factor: float) -> dict[str, Tensor]:
        """Apply update `number`, counted from 1, to the shards' gradients times a factor.

        Returns the fingerprint's row sums of the shards whose copies it has written in the same pass, if any.
        """

    def other_state(self) -> dict[str, Tensor]:
        """State of any other shape, each tensor from the one rank that holds it."""
        return {}

    def restore(self, weights: WeightSource, saved: Saved | None) -> None:
        """With nothing saved, the state is that before the first update."""
        for name, tensors in self.state.items():
            source = saved.source(name) if saved else None
            for (shard, _), tensor in zip(self.parameters, tensors):
                if source and len(tensor):
                    tensor.copy_(shard.part_of(source))
                else:
                    tensor.zero_()
