"""muP's learning rates (Yang et al. 2022): an update changes a layer's output by as much at any width."""

import math

from ostro.config.architecture import Architecture
from ostro.model.parameters import ParameterSpec
from ostro.optim.groups import Settings


def for_width(settings: Settings, spec: ParameterSpec, model: Architecture, optimizer: str) -> Settings:
    """The weight decay rises as the learning rate falls, so that a step takes the same share off a weight."""
    if spec.role == "matrix" and optimizer == "muon":
        divisor = math.sqrt(model.width_ratio)  # Muon's own factor makes the singular values grow by this
    elif spec.role == "matrix" or (spec.role == "other" and spec.shape[1:] == (model.width,)):  # such as a router
        divisor = model.width_ratio
    else:
        return settings
    return settings._replace(lr_factor=settings.lr_factor / divisor, weight_decay=settings.weight_decay * divisor)
