"""AdamW on shards."""

from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ostro.config.recipe import OptimSection
from ostro.optim.groups import Settings
from ostro.optim.interface import Optimizer, Parameter
from ostro.parallel.stacks import Stack, stacks_of
from ostro.torch_private import each, fused_adamw_

LANES = 64  # a multiple of every device's vector length


class _Group(NamedTuple):
    """What one call of the kernel updates."""

    stack: Stack
    state: list[list[Tensor]]  # weights, first moments and second moments
    ragged: bool  # its tensors end in part of a vector
    lr_factor: float
    weight_decay: float


class AdamW(Optimizer):
    """torch's fused kernel rounds the tail of a tensor differently from its body, which would make the bits
    depend on where a shard ends. So it is only given whole vectors: tensors with a tail go through a copy."""

    def __init__(self, parameters: list[Parameter], optim: OptimSection) -> None:
        super().__init__(parameters)
        self.optim = optim
        self.state = {
            "first_moment": [torch.zeros_like(shard.weight) for shard, _ in parameters],
            "second_moment": [
                torch.zeros_like(shard.weight[: None if self.adapts(settings) else 0]) for shard, settings in parameters
            ],
        }

    def adapts(self, settings: Settings) -> bool:
        """Whether such a parameter is AdamW's to update."""
        return True

    def update(self, number: int, lr: float, gradient_factor: float) -> None:
        count = torch.full((), float(number), device=self.parameters[0].shard.weight.device)
        beta1, beta2 = self.optim.betas
        kernel = partial(fused_adamw_, beta1=beta1, beta2=beta2, eps=self.optim.eps, amsgrad=False, maximize=False)
        all_gradients = [shard.gradient for shard, _ in self.parameters]
        for group in self._groups:
            gradients = group.stack.parts(all_gradients)
            state = group.state
            if group.ragged:
                gradients, *state = ([_in_whole_vectors(tensors)] for tensors in (gradients, *state))
            weights, first, second = state
            scaled = each.mul(gradients, gradient_factor)
            own = {"lr": lr * group.lr_factor, "weight_decay": group.weight_decay}
            kernel(weights, scaled, first, second, [], [count] * len(weights), **own)
            if group.ragged:
                for tensors, (padded,) in zip(group.state, state):
                    sizes = [len(tensor) for tensor in tensors]
                    each.copy_(tensors, padded[: sum(sizes)].split(sizes))

    @cached_property
    def _groups(self) -> list[_Group]:
        weights = [shard.weight for shard, _ in self.parameters]
        kinds = [
            (settings.lr_factor, settings.weight_decay) if self.adapts(settings) and not settings.frozen else None
            for _, settings in self.parameters
        ]
        groups = []
        for kind in filter(None, dict.fromkeys(kinds)):
            rows = [range(len(weight) if its_kind == kind else 0) for weight, its_kind in zip(weights, kinds)]
            for stack, ragged in product(stacks_of(weights, rows), (False, True)):
                some = Stack([piece for piece in stack.pieces if bool(piece.of(weights).numel() % LANES) == ragged])
                if some.pieces:
                    state = [some.parts(tensors) for tensors in (weights, *self.state.values())]
                    if ragged:
                        state = [[tensor.view(-1) for tensor in tensors] for tensors in state]
                    groups.append(_Group(some, state, ragged, *kind))
        return groups


def _in_whole_vectors(tensors: list[Tensor]) -> Tensor:
    lacking = -sum(tensor.numel() for tensor in tensors) % LANES
    return torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_zeros(lacking)])
