"""Fresh weights by the class's own scheme, one block at a time, as a function of the seed and the modules' names."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from ostro.automodel.stock import Stock, Values, build_stock, explaining, refusal
from ostro.model.plugin_modules import seeded
from ostro.seeds import derive_seed


def draw(stock: Stock, values: Values, names: Collection[str], seed: int) -> dict[str, Tensor]:
    """Some tensors of a model that is on the meta device, and stays there.

    As in transformers, the scheme visits their modules and then those that hold them, which may draw again.
    """
    places = {name: (stock.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names}
    held = {name: getattr(*place) for name, place in places.items()}
    try:
        for name, place in places.items():
            setattr(*place, _blank(held[name]))
        with explaining(f"{type(stock).__name__} cannot initialise its modules one by one"), torch.no_grad():
            for path, module, scheme in _visits(stock, "", stock, list(names)):
                first = next(name for name in names if name.startswith(path))  # so that no two blocks get one draw
                with seeded(derive_seed(seed, "module", path, first)):
                    scheme(module)
        drawn = {name: getattr(*place).detach() for name, place in places.items()}
    finally:
        for name, place in places.items():
            setattr(*place, held[name])
    if unset := [name for name, tensor in drawn.items() if tensor.is_meta or tensor.isnan().any()]:
        drawn |= _as_constructed(values, unset, derive_seed(seed, "constructor", unset[0]))
    return drawn


def _as_constructed(values: Values, names: list[str], seed: int) -> dict[str, Tensor]:
    """What the scheme leaves to the constructors. They run on the host, and other parameters go to meta at once.

    A parameter has no name yet when it is made, so it is known by its turn.
    """
    made: list[tuple[nn.Module, str]] = []
    with register_module_parameter_registration_hook(lambda module, leaf, _: made.append((module, leaf))):
        paths = {module: path for path, module in build_stock(values).named_modules()}
    turns = iter([f"{paths.get(module)}.{leaf}" in names for module, leaf in made])

    def keep_if_wanted(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if next(turns, False) or parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(keep_if_wanted), seeded(seed):
        stock = build_stock(values, "cpu")
    state = dict(stock.named_parameters(remove_duplicate=False)) | dict(stock.named_buffers(remove_duplicate=False))
    if unset := [name for name in names if state[name].is_meta or not state[name].isfinite().all()]:
        raise refusal(type(stock).__name__, f"it does not initialise {unset[0]}")
    return {name: state[name].detach() for name in names}


def _blank(like: Tensor) -> Tensor:
    blank = torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device="cpu")
    return nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank


def _visits(
    module: nn.Module, path: str, model: Stock, names: list[str]
) -> Iterator[tuple[str, nn.Module, Callable[[nn.Module], None]]]:
    """Children first, each with the scheme of the nearest model that holds it."""
    model = module if isinstance(module, PreTrainedModel) else model
    for name, child in module.named_children():
        if within := [each for each in names if each.startswith(f"{path}{name}.")]:
            yield from _visits(child, f"{path}{name}.", model, within)
    yield path, module, model._init_weights  # which every class of transformers defines
