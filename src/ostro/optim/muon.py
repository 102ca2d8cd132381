"""Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ostro.config.recipe import OptimSection
from ostro.ops.update import Fused, Update
from ostro.optim.adamw import AdamW
from ostro.optim.base import Parameter, Settings
from ostro.optim.whole_parameters import GatheredParameters
from ostro.runtime.world import World


class Muon(AdamW):
    """Muon, with AdamW for what is not a matrix. A matrix's momentum is its first moment, and it has no second.

    Its update is scaled to a fixed root mean square (Liu et al. 2025), so one learning rate and one weight decay
    serve both optimizers at any width.
    """

    def __init__(
        self,
        parameters: list[Parameter],
        optim: OptimSection,
        world: World,
        kernel: type[Update] = Fused,
        precision: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(parameters, optim, kernel)
        self._precision = precision
        batches = _batches(parameters, kernel.batch_elements)
        self._own = [index for batch in batches for index in batch]
        shards = [parameters[index].shard for index in self._own]
        self._matrices = GatheredParameters(shards, world, batch_sizes=list(map(len, batches)))

    def adapts(self, settings: Settings) -> bool:
        return not settings.is_matrix

    def update(self, number: int, lr: float, gradient_factor: float) -> dict[str, Tensor]:
        row_sums = super().update(number, lr, gradient_factor)
        beta = self.optim.muon_momentum

        def direction(matrix: int) -> Tensor:
            """Return Nesterov's momentum. Every operation rounds once, so a shard's tail is rounded like its body."""
            index = self._own[matrix]
            gradient = self.parameters[index].shard.gradient * (gradient_factor * (1 - beta))
            return (self.state["first_moment"][index].mul_(beta).add_(gradient) * beta).add_(gradient)

        def orthogonalised(first: int, wholes: list[Tensor]) -> Sequence[Tensor]:
            stacked = self.parameters[self._own[first]].settings.stacked
            rows, columns = wholes[0].shape
            batch = (torch.stack(wholes) if wholes[1:] else wholes[0]).view(-1, rows // stacked, columns)
            return self.kernel.orthogonalise(batch, self._precision).reshape(-1, rows, columns).unbind()

        for matrix, step in self._matrices.apply(direction, orthogonalised):
            shard, settings = self.parameters[self._own[matrix]]
            own_lr = lr * settings.lr_factor
            size = own_lr * self.optim.muon_rms * math.sqrt(max(shard.shape[0] // settings.stacked, shard.shape[1]))
            shard.weight.mul_(1 - own_lr * settings.weight_decay).sub_(step.mul_(size))
        return row_sums


def _batches(parameters: list[Parameter], elements: int) -> list[list[int]]:
    """Group Muon's matrices by shape. A batch's size may decide its bits, so it follows from the model alone."""
    by_shape = defaultdict(list)
    for index, (shard, settings) in enumerate(parameters):
        if settings.is_matrix and not settings.frozen:
            by_shape[shard.shape, settings.stacked].append(index)
    batches = []
    for (shape, _), alike in by_shape.items():
        size = max(1, elements // math.prod(shape))
        batches += [alike[start : start + size] for start in range(0, len(alike), size)]
    return batches
