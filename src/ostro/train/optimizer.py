"""AdamW on shards."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.config.recipe import OptimSection
from ostro.parallel.layout import PIECE, Shard, pieces
from ostro.torch_private import each, fused_adamw_

LANES = 64  # a multiple of every device's vector length


class AdamW:
    """torch's fused kernel rounds the tail of a tensor differently from its body, which would make the bits
    depend on where a shard ends. So it is only given whole vectors: a piece with a tail goes through a copy."""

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
        for decays in (True, False):
            for group in self._groups(decays):
                whole = [_in_whole_vectors(tensors) for tensors in group]
                weights, gradients, first, second = (list(column) for column in zip(*whole))
                scaled, decay = each.mul(gradients, gradient_factor), self.settings.weight_decay * decays
                kernel(weights, scaled, first, second, [], [count] * len(group), weight_decay=decay)
                for tensors, padded in zip(group, whole):
                    if padded is not tensors:
                        each.copy_(tensors, [copy[: len(tensors[0])] for copy in padded])

    def _groups(self, decays: bool) -> Iterator[list[tuple[Tensor, ...]]]:
        """Flat weights, each with its gradient and moments, of about one piece's size in all."""
        group: list[tuple[Tensor, ...]] = []
        size = 0
        for shard, first, second in zip(self.shards, *self.slots.values()):
            if (len(shard.shape) > 1) != decays or not self.adapts(shard):
                continue
            for aligned in zip(*map(pieces, (shard.weight, shard.gradient, first, second))):
                group.append(aligned)
                size += len(aligned[0])
                if size >= PIECE[shard.weight.device.type]:
                    yield group
                    group, size = [], 0
        if group:
            yield group


def _in_whole_vectors(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    lacking = -len(tensors[0]) % LANES
    return tuple(F.pad(tensor, (0, lacking)) for tensor in tensors) if lacking else tensors
