"""Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for the rest."""

import math

import torch
from torch import Tensor

from ostro.config.recipe import OptimSection
from ostro.model.arithmetic import arithmetic
from ostro.optim.adamw import AdamW
from ostro.optim.groups import Settings
from ostro.optim.interface import Parameter
from ostro.optim.whole_parameters import WholeParameters
from ostro.runtime.world import World

# A quintic that is steep at zero. It leaves singular values between about 0.7 and 1.2, which is as good as 1.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Nearly U V' of the matrix's singular value decomposition. A GPU works in bf16, where it has that."""
    a, b, c = NEWTON_SCHULZ
    tall = matrix.shape[0] > matrix.shape[1]
    peak = matrix.abs().amax().clamp(min=1e-37)
    matrix = matrix / (peak / peak.frexp().mantissa)  # by a power of two, exactly; else tiny squares would vanish
    x = (matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-30)
    if x.is_cuda and not arithmetic().is_portable and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).float()


class Muon(AdamW):
    """A matrix's momentum is its first moment, and it has no second.

    Its update is scaled to a fixed root mean square (Liu et al. 2025), so one learning rate and one weight decay
    serve both optimizers at any width.
    """

    def __init__(self, parameters: list[Parameter], optim: OptimSection, world: World) -> None:
        super().__init__(parameters, optim)
        self._own = [index for index, (_, each) in enumerate(parameters) if each.is_matrix and not each.frozen]
        self._matrices = WholeParameters([parameters[index].shard for index in self._own], world)

    def adapts(self, settings: Settings) -> bool:
        return not settings.is_matrix

    def update(self, number: int, lr: float, gradient_factor: float) -> None:
        super().update(number, lr, gradient_factor)
        beta = self.optim.muon_momentum

        def direction(matrix: int) -> Tensor:
            """Nesterov's. Every operation rounds once, so a shard's tail is rounded like its body."""
            index = self._own[matrix]
            gradient = self.parameters[index].shard.gradient * (gradient_factor * (1 - beta))
            return (self.state["first_moment"][index].mul_(beta).add_(gradient) * beta).add_(gradient)

        def each_apart(matrix: int, whole: Tensor) -> Tensor:
            stacked = self.parameters[self._own[matrix]].settings.stacked
            return orthogonalise(whole) if stacked == 1 else torch.cat(list(map(orthogonalise, whole.chunk(stacked))))

        for matrix, step in self._matrices.apply(direction, each_apart):
            shard, settings = self.parameters[self._own[matrix]]
            own_lr = lr * settings.lr_factor
            size = own_lr * self.optim.muon_rms * math.sqrt(max(shard.shape[0] // settings.stacked, shard.shape[1]))
            shard.weight.mul_(1 - own_lr * settings.weight_decay).sub_(step.mul_(size))
