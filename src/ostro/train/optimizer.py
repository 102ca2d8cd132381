"""AdamW on shards."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ostro.config.recipe import OptimSection
from ostro.parallel.layout import PIECE, Shard, pieces
from ostro.torch_private import each


class AdamW:
    """Every operation rounds once. Fused kernels round a vector's tail differently from its body, which
    would make the bits depend on where a shard begins."""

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
        beta1, beta2 = self.settings.betas
        # The bias corrections are folded into the step size and epsilon.
        correction = math.sqrt(1 - beta2**number)
        step_size, eps = lr * correction / (1 - beta1**number), self.settings.eps * correction
        for decays in (True, False):
            for weights, gradients, first, second in self._groups(decays):
                gradients = list(each.mul(gradients, gradient_factor))
                each.mul_(first, beta1)
                each.add_(first, each.mul(gradients, 1 - beta1))
                each.mul_(gradients, gradients)
                each.mul_(gradients, 1 - beta2)
                each.mul_(second, beta2)
                each.add_(second, gradients)
                roots = each.sqrt(second)
                each.add_(roots, eps)
                steps = each.div(first, roots)
                each.mul_(steps, step_size)
                if decays:
                    each.mul_(weights, 1 - lr * self.settings.weight_decay)
                each.sub_(weights, steps)

    def _groups(self, decays: bool) -> Iterator[list[list[Tensor]]]:
        """Lists of weights, gradients and moments, of about one piece's size in all."""
        group: list[tuple[Tensor, ...]] = []
        size = 0
        for shard, first, second in zip(self.shards, *self.slots.values()):
            if (len(shard.shape) > 1) != decays or not self.adapts(shard):
                continue
            for aligned in zip(*map(pieces, (shard.weight, shard.gradient, first, second))):
                group.append(aligned)
                size += aligned[0].numel()
                if size >= PIECE[shard.weight.device.type]:
                    yield [list(column) for column in zip(*group)]
                    group, size = [], 0
        if group:
            yield [list(column) for column in zip(*group)]
