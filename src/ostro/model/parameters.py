"""A module declares each of its parameters once: its role, its initial values, its decay and its split."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ostro.errors import InputError
from ostro.ops.kernels import Linear

Role = Literal["matrix", "table", "other"]
Split = Literal["outputs", "inputs", "shared"]
_DECLARED = "_ostro_declared"


@dataclass(frozen=True)
class Declaration:
    """What a module has declared about one parameter. None leaves a field to its default."""

    std: float | None = None
    value: float | None = None
    role: Role | None = None
    decays: bool | None = None
    split: Split | None = None
    stacked: int | None = None
    filled_with: Tensor | None = field(default=None, compare=False)  # so that a constructor's later change shows


@dataclass(frozen=True)
class ParameterSpec:
    """A declaration with its defaults filled in."""

    shape: tuple[int, ...]
    role: Role
    decays: bool
    split: Split | None
    frozen: bool
    stacked: int = 1  # matrices that lie one above another, as a layer's experts do

    @property
    def split_dimension(self) -> int | None:
        return {"outputs": 0, "inputs": 1}.get(self.split or "")


def declare(
    module: nn.Module,
    name: str,
    *,
    std: float | None = None,
    value: float | None = None,
    role: Role | None = None,
    decays: bool | None = None,
    split: Split | None = None,
    stacked: int | None = None,
) -> None:
    """Say how one of a module's parameters is treated.

    It starts normal with deviation `std`, or at a constant `value`; by default, as its constructor leaves it. Muon
    takes those whose `role` is "matrix": by default those of two dimensions. Tensor parallelism divides a parameter by
    its "outputs" (rows) or its "inputs" (columns); a "shared" one is whole on every rank, and applied to each's part.
    A matrix whose rows are those of so many `stacked` ones is taken apart by Muon.
    """
    if role not in (None, "matrix", "table", "other") or split not in (None, "outputs", "inputs", "shared"):
        raise ValueError("a role is matrix, table or other, and a split is outputs, inputs or shared")
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    parameter = module.get_parameter(name)
    given: dict[str, Any] = {"role": role, "decays": decays, "split": split, "stacked": stacked}
    changes = {key: each for key, each in given.items() if each is not None}
    if std is not None or value is not None:
        changes |= {"std": std, "value": value}
        if not parameter.is_meta:
            with torch.no_grad():
                filled = parameter.fill_(value or 0.0) if std is None else parameter.normal_(0, std)
            changes["filled_with"] = filled.detach().clone()
    declared = vars(owner).setdefault(_DECLARED, {})
    declared[leaf] = replace(declared.get(leaf, Declaration()), **changes)


def declaration_of(model: nn.Module, name: str) -> Declaration:
    path, _, leaf = name.rpartition(".")
    return vars(model.get_submodule(path)).get(_DECLARED, {}).get(leaf, Declaration())


def forget_values(module: nn.Module) -> None:
    for owner in module.modules():
        declared = vars(owner).get(_DECLARED, {})
        declared.update({leaf: replace(each, filled_with=None) for leaf, each in declared.items()})


def linear(inputs: int, outputs: int, *, bias: bool = False, std: float, split: Split | None = None) -> nn.Linear:
    """Make a declared `nn.Linear` that computes with the run's kernels. Its bias starts at zero."""
    layer = Linear(inputs, outputs, bias=bias)
    declare(layer, "weight", std=std, split=split)
    if bias:
        declare(layer, "bias", value=0.0, split=None if split == "inputs" else split)
    return layer


def specs_of(model: nn.Module) -> dict[str, ParameterSpec]:
    """Return each parameter's declaration with its defaults filled in, by name."""
    specs = {}
    for name, parameter in model.named_parameters():
        declared = declaration_of(model, name)
        shape = tuple(parameter.shape)
        role: Role = "matrix" if len(shape) == 2 and min(shape) > 1 and name.startswith("blocks.") else "other"
        if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding):
            role = "table"
        if declared.role == "matrix" and len(shape) != 2:
            raise InputError(f"{name} is declared a matrix, and has the shape {shape}.")
        decays = len(shape) > 1 if declared.decays is None else declared.decays
        frozen = not parameter.requires_grad
        stacked = declared.stacked or 1
        if declared.stacked and (len(shape) != 2 or stacked < 1 or shape[0] % stacked):
            raise InputError(f"{name} is declared a stack of {stacked} matrices, and has the shape {shape}.")
        specs[name] = ParameterSpec(shape, declared.role or role, decays, declared.split, frozen, stacked)
    return specs


def assign(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Put tensors in the place of the parameters and buffers of those names, and of any that are tied to them."""
    named = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    new = {
        id(old): nn.Parameter(tensors[name], old.requires_grad) if isinstance(old, nn.Parameter) else tensors[name]
        for name, old in named.items()
        if name in tensors
    }
    for name, old in named.items():
        if id(old) in new:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, new[id(old)])
