"""`optim.update`: a plug-in's rule for applying the direction that AdamW or Muon has found."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ostro.errors import InputError
from ostro.model.parameters import ParameterSpec
from ostro.model.weights import WeightSource
from ostro.optim.base import Optimizer, Parameter, Saved


class Update(NamedTuple):
    """One parameter's update. The usual rule gives `weight - lr * (direction + weight_decay * weight)`."""

    name: str
    role: str  # matrix, table or other
    weight: Tensor
    gradient: Tensor  # after clipping
    direction: Tensor
    lr: float
    weight_decay: float


Rule = Callable[[Update], Tensor]  # to the new weight


class WithRule(Optimizer):
    """The built-in optimizer takes a step of size 1 from zero, with no decay, which leaves minus its direction."""

    def __init__(
        self,
        parameters: list[Parameter],
        specs: dict[str, ParameterSpec],
        build: Callable[[list[Parameter]], Optimizer],
        rule: Rule,
    ) -> None:
        super().__init__(parameters)
        self._specs, self._rule = specs, rule
        self._inner = build(
            [
                Parameter(
                    replace(shard, weight=torch.zeros_like(shard.weight), copy=None),
                    settings._replace(weight_decay=0.0, lr_factor=1.0),
                )
                for shard, settings in parameters
            ]
        )
        self.state = self._inner.state

    def update(self, number: int, lr: float, gradient_factor: float) -> dict[str, Tensor]:
        pairs = [(*own, inner.shard) for own, inner in zip(self.parameters, self._inner.parameters)]
        for shard, _, scratch in pairs:
            scratch.gradient = shard.gradient
            scratch.weight.zero_()
        self._inner.update(number, 1.0, gradient_factor)
        for shard, settings, scratch in pairs:
            if shard.weight.numel() and not settings.frozen:
                tensors = shard.weight, shard.gradient * gradient_factor, scratch.weight.neg_()
                role = self._specs[shard.name].role
                shard.weight.copy_(
                    self._rule(Update(shard.name, role, *tensors, lr * settings.lr_factor, settings.weight_decay))
                )
        return {}

    def restore(self, weights: WeightSource, saved: Saved | None) -> None:
        self._inner.restore(weights, saved)


def check_rule(rule: Rule, specs: dict[str, ParameterSpec], splits_columns: bool) -> None:
    """Refuse a rule that gives another result on a shard of a parameter than on all of it, or on a second call."""
    generator = torch.Generator().manual_seed(0)
    for name, spec in specs.items():
        shape = [6, *(min(size, 6) for size in spec.shape[1:])]
        tensors = torch.randn(3, *shape, generator=generator) * torch.logspace(-3, 1, 6).view(6, *[1] * len(shape[1:]))

        def applied(values: Tensor) -> Tensor:
            weight, gradient, direction = values.clone()
            new = rule(Update(name, spec.role, weight, gradient, direction, 0.5, 0.1))  # noqa: B023
            if not isinstance(new, Tensor) or new.shape != weight.shape:
                raise InputError("optim.update should return the new weight, a tensor shaped like `update.weight`.")
            return new

        for dimension in (0, 1) if splits_columns and spec.split_dimension == 1 else (0,):
            parts = torch.cat([applied(part) for part in tensors.chunk(3, dimension + 1)], dimension)
            if not torch.allclose(parts, applied(tensors), 1e-5, 1e-9, equal_nan=True):
                raise InputError(
                    f"optim.update gives another result on a shard of {name} than on all of it, so the run would "
                    "depend on the ranks. Keep it element-wise and without state, or write an `extend.optimizer`."
                )
