"""One instance of a plug-in's optimizer, on whole parameters."""

import copy
import inspect
from typing import Any

import torch
from torch import nn

from ostro.config.recipe import OptimSection
from ostro.errors import InputError
from ostro.ops.arithmetic import arithmetic
from ostro.optim.groups import Settings
from ostro.plugins.options import bound


def takes_weight_decay(optim: OptimSection) -> bool:
    function = bound("optimizer", optim.optimizer, "optim.options").func
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == "weight_decay" or each.kind is each.VAR_KEYWORD for each in parameters)


class Instance:
    """It is made from a plain list of parameters. The groups that it forms are then divided by their settings."""

    def __init__(self, optim: OptimSection, parameters: dict[nn.Parameter, Settings]) -> None:
        self.parameters = parameters
        given = {"lr": optim.lr}
        if takes_weight_decay(optim):
            given["weight_decay"] = max(settings.weight_decay for settings in parameters.values())
        self.optimizer = bound("optimizer", optim.optimizer, "optim.options")(list(parameters), **given)
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise InputError(f"The optimizer {optim.name} should be a torch.optim.Optimizer.")
        if arithmetic().is_portable:
            for group in self.optimizer.param_groups:
                if group.get("foreach", False) is None:  # torch would choose by the device, between different formulas
                    group["foreach"] = False
        groups = list[dict[str, Any]]()
        self._lr_factors = list[float]()
        for group in self.optimizer.param_groups:
            own_factor = float(group.get("lr", optim.lr)) / optim.lr if optim.lr else 1.0
            kinds = [(parameters[each].lr_factor, parameters[each].weight_decay) for each in group["params"]]
            for lr_factor, decay in dict.fromkeys(kinds) or [(1.0, 0.0)]:
                members = [each for each, kind in zip(group["params"], kinds) if kind == (lr_factor, decay)]
                groups.append(group | {"params": members})
                if group.get("weight_decay") and decay != given.get("weight_decay", decay):
                    groups[-1]["weight_decay"] = decay * (group["weight_decay"] / given["weight_decay"])
                self._lr_factors.append(lr_factor * own_factor)
        self.optimizer.param_groups[:] = groups
        self.first_settings = [_plain_values(each) for each in (*groups, vars(self.optimizer))]

    def step(self, lr: float) -> None:
        if all(parameter.grad is None for parameter in self.parameters):
            return
        for group, factor in zip(self.optimizer.param_groups, self._lr_factors, strict=True):
            group["lr"] = lr * factor
        self.optimizer.step()


def _plain_values(values: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str | None)
    )
