"""Parameter groups: each parameter's learning rate factor and weight decay, and whether it is frozen."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from ostro.config.recipe import OptimSection
from ostro.errors import InputError, nearest
from ostro.model.parameters import ParameterSpec


class Settings(NamedTuple):
    weight_decay: float
    lr_factor: float = 1.0
    frozen: bool = False
    is_matrix: bool = False  # of a block, as opposed to a table, a gain or a bias
    stacked: int = 1  # matrices that lie one above another, as a layer's experts do


def settings_of(specs: dict[str, ParameterSpec], optim: OptimSection) -> dict[str, Settings]:
    settings = {
        name: Settings(
            optim.weight_decay if spec.decays else 0.0, 1.0, spec.frozen, spec.role == "matrix", spec.stacked
        )
        for name, spec in specs.items()
    }
    for group in optim.groups:
        for name in matching(group.match, specs):
            settings[name] = settings[name]._replace(**group.model_dump(exclude={"match"}, exclude_none=True))
    if all(each.frozen for each in settings.values()):
        raise InputError("optim.groups freezes every parameter, so there is nothing to train.")
    return settings


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    if found := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]:
        return found
    raise InputError(
        f"optim.groups: the pattern {pattern} matches no parameter. Did you mean {nearest(pattern, in_general(names))}?"
    )


def in_general(names: Iterable[str]) -> list[str]:
    """With `*` for the layers' numbers."""
    return list(dict.fromkeys(re.sub(r"^blocks\.\d+", "blocks.*", name) for name in names))
