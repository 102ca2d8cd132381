"""Tries a plug-in's optimizer on a few small tensors, to learn how it must be run and whether it can resume."""

import logging

import torch
from torch import Tensor, nn

from ostro.config.recipe import OptimSection
from ostro.errors import InputError
from ostro.model.plugin_modules import seeded
from ostro.optim.foreign_state import load_state, state_as_bytes
from ostro.optim.groups import Settings
from ostro.optim.instance import Instance
from ostro.plugins.loading import is_a_plugins
from ostro.plugins.options import bound

log = logging.getLogger("ostro")
STEPS, LR = 12, 0.01


def couples_parameters(optim: OptimSection, dimensions: set[int]) -> bool:
    """Whether one parameter's update depends on another."""
    if getattr(bound("optimizer", optim.optimizer, "optim.options").func, "couples_parameters", False):
        return True
    return not torch.equal(_trained(optim, dimensions, together=True), _trained(optim, dimensions, together=False))


def check_optimizer(optim: OptimSection, dimensions: set[int]) -> None:
    try:
        unbroken = _trained(optim, dimensions, together=True)
        resumed = _trained(optim, dimensions, together=True, resume_at=STEPS // 2 - 1)
        decayed = _trained(optim, dimensions, together=True, decay=0.5)
    except Exception as error:
        if isinstance(error, InputError) or is_a_plugins(error):
            raise
        raise InputError(
            f"The optimizer {optim.name} cannot train this model: {type(error).__name__}: {error}. It is given `lr`, "
            "`weight_decay` and optim.options, and parameters of every shape, and steps without a closure."
        ) from error
    if not unbroken.isfinite().all():
        raise InputError(f"The optimizer {optim.name} gives weights that are not finite, from gradients that are.")
    if not torch.equal(unbroken, resumed):
        raise InputError(
            f"The optimizer {optim.name} does not go on after a resume as it would have without one. Keep all that it "
            "remembers in `self.state`, or add it to `state_dict`."
        )
    if torch.equal(unbroken, decayed) and (optim.schedule != "constant" or optim.warmup_steps):
        raise InputError(
            f"The optimizer {optim.name} does not read its groups' `lr` at each step, so the schedule has no effect. "
            "Have it do so, or set optim.schedule=constant and optim.warmup_steps=0."
        )


def _trained(
    optim: OptimSection, dimensions: set[int], together: bool, resume_at: int | None = None, decay: float = 1
) -> Tensor:
    draw = torch.Generator().manual_seed(0)
    settings = Settings(optim.weight_decay)
    shapes = [(rows, *(4, 3, 2, 2, 2, 2, 2)[: each - 1]) for each in sorted(dimensions) for rows in (6, 3)]
    weights = [nn.Parameter(torch.randn(shape, generator=draw)) for shape in shapes]
    slopes = [10.0 ** (1 - index % 4) * torch.randn(shape, generator=draw) for index, shape in enumerate(shapes)]

    def instances() -> list[Instance]:
        sets = [weights] if together else [[weight] for weight in weights]
        with seeded(0):
            return [Instance(optim, dict.fromkeys(each, settings)) for each in sets]

    running = instances()
    for step in range(STEPS):
        if step == resume_at:
            stored = list(map(state_as_bytes, running))
            running = instances()
            for instance, state in zip(running, stored):
                load_state(instance, state, torch.device("cpu"))
        for weight, slope in zip(weights, slopes):
            weight.grad = slope * (1 + torch.randn(slope.shape, generator=draw))
        for instance in running:
            with seeded(step):
                instance.step(LR * decay**step)
    return torch.cat([weight.detach().flatten() for weight in weights])
