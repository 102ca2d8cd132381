"""The optimizer interface, parameter groups and muP's learning rates."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.config.recipe import OptimSection
from ostro.errors import InputError, nearest
from ostro.model.parameters import ParameterSpec
from ostro.model.weights import WeightSource
from ostro.parallel.layout import Shard


class Settings(NamedTuple):
    weight_decay: float
    lr_factor: float = 1.0
    frozen: bool = False
    is_matrix: bool = False  # of a block, as opposed to a table, a gain or a bias
    stacked: int = 1  # matrices that lie one above another, as a layer's experts do


def settings_of(specs: dict[str, ParameterSpec], optim: OptimSection) -> dict[str, Settings]:
    """Return each parameter's optimizer settings, from its declaration and `optim.groups`."""
    settings = {
        name: Settings(
            optim.weight_decay if spec.decays else 0.0, 1.0, spec.frozen, spec.role == "matrix", spec.stacked
        )
        for name, spec in specs.items()
    }
    for group in optim.groups:
        for name in matching(group.match, specs):
            settings[name] = settings[name]._replace(**group.model_dump(exclude={"match"}, exclude_none=True))
    if all(each.frozen for each in settings.values()):
        raise InputError("optim.groups freezes every parameter, so there is nothing to train.")
    return settings


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    if found := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]:
        return found
    raise InputError(
        f"optim.groups: the pattern {pattern} matches no parameter. Did you mean {nearest(pattern, in_general(names))}?"
    )


def in_general(names: Iterable[str]) -> list[str]:
    """Replace the layer numbers in parameter names by `*`, and drop the duplicates."""
    return list(dict.fromkeys(re.sub(r"^blocks\.\d+", "blocks.*", name) for name in names))


def for_width(settings: Settings, spec: ParameterSpec, model: Architecture, optimizer: str) -> Settings:
    """Scale a learning rate by muP (Yang et al. 2022), so an update changes a layer's output as much at any width.

    The weight decay rises as the learning rate falls, so that a step takes the same share off a weight.
    """
    if spec.role == "matrix" and optimizer == "muon":
        divisor = math.sqrt(model.width_ratio)  # Muon's own factor makes the singular values grow by this
    elif spec.role == "matrix" or (spec.role == "other" and spec.shape[1:] == (model.width,)):  # such as a router
        divisor = model.width_ratio
    else:
        return settings
    return settings._replace(lr_factor=settings.lr_factor / divisor, weight_decay=settings.weight_decay * divisor)


class Parameter(NamedTuple):
    shard: Shard
    settings: Settings


class Saved(Protocol):
    """The part of a checkpoint's interface that an optimizer restores from."""

    def source(self, slot: str) -> WeightSource: ...

    def whole(self, slot: str, name: str) -> Tensor: ...


class Optimizer(ABC):
    """What the trainer asks of an optimizer, which works on this rank's shards."""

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
        """Return the state that is not sharded like the weights, each tensor from the one rank that holds it."""
        return {}

    def restore(self, weights: WeightSource, saved: Saved | None) -> None:
        """Load the state from a checkpoint, or with nothing saved reset it to that before the first update."""
        for name, tensors in self.state.items():
            source = saved.source(name) if saved else None
            for (shard, _), tensor in zip(self.parameters, tensors):
                if source and len(tensor):
                    tensor.copy_(shard.part_of(source))
                else:
                    tensor.zero_()
