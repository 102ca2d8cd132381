"""Runs any `torch.optim.Optimizer` on shards. Each parameter is gathered whole on one rank, and updated there."""

import torch
from torch import Tensor, nn

from ostro.config.recipe import OptimSection
from ostro.model.plugin_modules import seeded
from ostro.model.weights import WeightSource
from ostro.optim.foreign_state import load_state, state_as_bytes
from ostro.optim.foreign_trial import couples_parameters
from ostro.optim.instance import Instance
from ostro.optim.interface import Optimizer, Parameter, Saved
from ostro.optim.whole_parameters import WholeParameters
from ostro.runtime.world import World
from ostro.seeds import derive_seed

SLOT, TOGETHER = "optimizer", "all parameters"


class ForeignOptimizer(Optimizer):
    """Each parameter has an instance to itself, so it cannot matter which others share its rank.

    An optimizer that couples its parameters, as by a global norm, has one instance, on one rank.
    """

    def __init__(self, parameters: list[Parameter], optim: OptimSection, world: World, seed: int) -> None:
        super().__init__(parameters)
        self.optim = optim
        self.seed = seed
        self._device = parameters[0].shard.weight.device
        together = couples_parameters(optim, {len(shard.shape) for shard, _ in parameters})
        self._wholes = WholeParameters([shard for shard, _ in parameters], world, on_one_rank=together)
        owned = self._wholes.owned
        self._members = {parameters[index].shard.name: [index] for index in owned}
        if together and owned:
            self._members = {TOGETHER: owned}
        self._weights: dict[int, nn.Parameter] = {}
        self._instances: dict[str, Instance] = {}

    def restore(self, weights: WeightSource, saved: Saved | None) -> None:
        self._weights, self._instances = {}, {}
        for name, members in self._members.items():
            for index in members:
                shard = self.parameters[index].shard
                whole = weights(shard.name, range(shard.shape[0])).to(self._device, torch.float32, copy=True)
                self._weights[index] = nn.Parameter(whole.contiguous())
            own = {self._weights[index]: self.parameters[index].settings for index in members}
            with seeded(derive_seed(self.seed, "optimizer", name), self._device):
                self._instances[name] = Instance(self.optim, own)
            if saved:
                load_state(self._instances[name], saved.whole(SLOT, name), self._device)

    def update(self, number: int, lr: float, gradient_factor: float) -> dict[str, Tensor]:
        def gradient(index: int) -> Tensor:
            return self.parameters[index].shard.gradient * gradient_factor

        for index, whole in self._wholes.gather(gradient):
            self._weights[index].grad = None if self.parameters[index].settings.frozen else whole
        for name, instance in self._instances.items():
            with seeded(derive_seed(self.seed, "optimizer", name, number), self._device):
                instance.step(lr)
        for weight in self._weights.values():
            weight.grad = None
        self._wholes.scatter(
            {index: weight.detach() for index, weight in self._weights.items()},
            [shard.weight for shard, _ in self.parameters],
        )
        return {}

    def other_state(self) -> dict[str, Tensor]:
        return {name: state_as_bytes(instance) for name, instance in self._instances.items()}
