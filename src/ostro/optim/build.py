"""The recipe's optimizer, for a layout."""

from ostro.config.recipe import Recipe
from ostro.optim.adamw import AdamW
from ostro.optim.base import Optimizer, Parameter, for_width, settings_of
from ostro.optim.muon import Muon
from ostro.optim.torch_adapter import TorchOptimizer
from ostro.parallel.layout import Layout


def build_optimizer(recipe: Recipe, layout: Layout) -> Optimizer:
    optim = recipe.optim
    settings = settings_of(layout.specs, recipe.optim)
    if recipe.model.base_width:
        settings = {
            name: for_width(each, layout.specs[name], recipe.model, optim.name) for name, each in settings.items()
        }
    parameters = [Parameter(shard, settings[shard.name]) for shard in layout.shards]
    kernel = layout.model.planned.update
    if optim.name == "adamw":
        return AdamW(parameters, optim, kernel)
    if optim.name == "muon":
        return Muon(parameters, optim, layout.world, kernel, layout.model.precision)
    return TorchOptimizer(parameters, optim, layout.world, recipe.seed)
