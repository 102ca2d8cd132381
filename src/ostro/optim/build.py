"""The recipe's optimizer, for a layout."""

from ostro.config.fields import is_plugin
from ostro.config.recipe import Recipe
from ostro.optim.adamw import AdamW
from ostro.optim.base import Optimizer, Parameter, for_width, settings_of
from ostro.optim.muon import Muon
from ostro.optim.torch_adapter import TorchOptimizer
from ostro.optim.update_rule import WithRule
from ostro.parallel.layout import Layout
from ostro.plugins.registry import bound


def build_optimizer(recipe: Recipe, layout: Layout) -> Optimizer:
    optim = recipe.optim
    settings = settings_of(layout.specs, recipe.optim)
    if recipe.model.base_width:
        settings = {
            name: for_width(each, layout.specs[name], recipe.model, optim.name) for name, each in settings.items()
        }
    parameters = [Parameter(shard, settings[shard.name]) for shard in layout.shards]
    kernel = layout.model.planned.update

    def built_in(own: list[Parameter]) -> Optimizer:
        if optim.name == "adamw":
            return AdamW(own, optim, kernel)
        return Muon(own, optim, layout.world, kernel, layout.model.precision)

    if optim.update:
        return WithRule(parameters, layout.specs, built_in, bound("update", optim.update, "optim.update"))
    if not is_plugin("optimizer", optim.name):
        return built_in(parameters)
    return TorchOptimizer(parameters, optim, layout.world, recipe.seed)
