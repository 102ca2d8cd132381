"""AdamW on shards."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ostro.config.recipe import OptimSection
from ostro.parallel.layout import Shard
from ostro.parallel.stacks import Stack, stacks_of
from ostro.torch_private import each, fused_adamw_

LANES = 64  # a multiple of every device's vector length


class _Group(NamedTuple):
    """What one call of the kernel updates."""

    stack: Stack
    state: list[list[Tensor]]  # weights, first moments and second moments
    decays: bool
    ragged: bool  # its tensors end in part of a vector


class AdamW:
    """torch's fused kernel rounds the tail of a tensor differently from its body, which would make the bits
    depend on where a shard ends. So it is only given whole vectors: tensors with a tail go through a copy."""

    def __init__(self, shards: list[Shard], settings: OptimSection) -> None:
        self.shards, self.settings = shards, settings
        self.slots = {  # a tensor for each shard, empty where it has none
            "first_moment": [torch.zeros_like(shard.weight) for shard in shards],
            "second_moment": [torch.zeros_like(shard.weight[: None if self.adapts(shard) else 0]) for shard in shards],
        }

    def adapts(self, shard: Shard) -> bool:
        """Whether the shard is AdamW's to update."""
        return True

    def update(self, number: int, lr: float, gradient_factor: float) -> None:
        """Apply update `number`, counted from 1, to the shards' gradients times a factor."""
        count, (beta1, beta2) = torch.full((), float(number), device=self.shards[0].weight.device), self.settings.betas
        kernel = partial(
            fused_adamw_, lr=lr, beta1=beta1, beta2=beta2, eps=self.settings.eps, amsgrad=False, maximize=False
        )
        all_gradients = [shard.gradient for shard in self.shards]
        for group in self._groups:
            gradients, state = group.stack.parts(all_gradients), group.state
            if group.ragged:
                gradients, *state = ([_in_whole_vectors(tensors)] for tensors in (gradients, *state))
            weights, first, second = state
            decay = self.settings.weight_decay if group.decays else 0.0
            scaled = each.mul(gradients, gradient_factor)
            kernel(weights, scaled, first, second, [], [count] * len(weights), weight_decay=decay)
            if group.ragged:
                for tensors, (padded,) in zip(group.state, state):
                    sizes = [len(tensor) for tensor in tensors]
                    each.copy_(tensors, padded[: sum(sizes)].split(sizes))

    @cached_property
    def _groups(self) -> list[_Group]:
        weights = [shard.weight for shard in self.shards]
        rows = [range(len(shard.weight) if self.adapts(shard) else 0) for shard in self.shards]
        groups = []
        for stack in stacks_of(weights, rows):
            for ragged in (False, True):
                some = Stack([piece for piece in stack.pieces if bool(piece.of(weights).numel() % LANES) == ragged])
                if some.pieces:
                    state = [some.parts(tensors) for tensors in (weights, *self.slots.values())]
                    decays = state[0][0].dim() > 1
                    if ragged:
                        state = [[tensor.view(-1) for tensor in tensors] for tensors in state]
                    groups.append(_Group(some, state, decays, ragged))
        return groups


def _in_whole_vectors(tensors: list[Tensor]) -> Tensor:
    lacking = -sum(tensor.numel() for tensor in tensors) % LANES
    return torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_zeros(lacking)])
