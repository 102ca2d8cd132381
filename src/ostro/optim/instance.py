"""One instance of a plug-in's optimizer, on whole parameters."""

import inspect
from typing import Any

import torch
from torch import nn

from ostro.config.recipe import OptimSection
from ostro.errors import InputError
from ostro.model.arithmetic import arithmetic
from ostro.optim.groups import Settings
from ostro.plugins.options import bound


def takes_weight_decay(optim: OptimSection) -> bool:
    function = bound("optimizer", optim.optimizer, "optim.options").func
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == "weight_decay" or each.kind is each.VAR_KEYWORD for each in parameters)


class Instance:
    def __init__(self, optim: OptimSection, parameters: dict[nn.Parameter, Settings]) -> None:
        make, self.parameters = bound("optimizer", optim.optimizer, "optim.options"), parameters
        groups: list[dict[str, Any]] = [{"lr": optim.lr * each.lr_factor} for each in parameters.values()]
        for group, settings in zip(groups, parameters.values()) if takes_weight_decay(optim) else ():
            group["weight_decay"] = settings.weight_decay
        listed = [{"params": [parameter]} | group for parameter, group in zip(parameters, groups)]
        self.optimizer = make(listed if len(listed) > 1 else list(parameters), **groups[0])
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise InputError(f"The optimizer {optim.name} should be a torch.optim.Optimizer.")
        for group in self.optimizer.param_groups if arithmetic().is_portable else ():
            if group.get("foreach", False) is None:  # torch would choose by the device, between different formulas
                group["foreach"] = False
        self.first_settings = [
            {key: value for key, value in group.items() if isinstance(value, int | float | str | tuple | None)}
            for group in self.optimizer.param_groups
        ]

    def step(self, lr: float) -> None:
        if all(parameter.grad is None for parameter in self.parameters):
            return
        for group in self.optimizer.param_groups:
            if group["params"]:
                group["lr"] = lr * self.parameters[group["params"][0]].lr_factor
        self.optimizer.step()
