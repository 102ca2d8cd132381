"""AdamW on shards."""

import torch
from torch import Tensor

from ostro.config.recipe import OptimSection
from ostro.ops.update import AdamStep, Fused, Slot, Update
from ostro.optim.base import Optimizer, Parameter, Settings


class AdamW(Optimizer):
    def __init__(self, parameters: list[Parameter], optim: OptimSection, kernel: type[Update] = Fused) -> None:
        super().__init__(parameters)
        self.optim = optim
        self.state = {
            "first_moment": [torch.zeros_like(shard.weight) for shard, _ in parameters],
            "second_moment": [
                torch.zeros_like(shard.weight[: None if self.adapts(settings) else 0]) for shard, settings in parameters
            ],
        }
        self._shards, slots = [], []
        for (shard, settings), first, second in zip(parameters, *self.state.values()):
            if self.adapts(settings) and not settings.frozen and shard.weight.numel():
                self._shards.append(shard)
                slots.append(Slot(shard.weight, first, second, shard.copy, (settings.lr_factor, settings.weight_decay)))
        self.kernel = kernel(slots)

    def adapts(self, settings: Settings) -> bool:
        """Return whether AdamW updates a parameter with these settings. Muon takes the matrices from it."""
        return True

    def update(self, number: int, lr: float, gradient_factor: float) -> dict[str, Tensor]:
        step = AdamStep(number, lr, gradient_factor, self.optim.betas, self.optim.eps)
        row_sums = self.kernel.adamw([shard.gradient for shard in self._shards], step)
        return {shard.name: sums for shard, sums in zip(self._shards, row_sums or ())}
