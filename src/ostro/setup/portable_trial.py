"""Runs a recipe's plug-ins once under the portable arithmetic, so that an operator without a portable form is refused
before the launch. One that only a later step reaches is refused there."""

from functools import partial

import torch
from torch import Tensor

from ostro.config.choices import is_plugin
from ostro.config.recipe import Recipe
from ostro.model.attention import contexts, positions_of
from ostro.model.auxiliary import collecting
from ostro.model.parameters import specs_of
from ostro.model.plugin_modules import construct_seeded, seeded
from ostro.model.transformer import make_block
from ostro.model.weights import skeleton
from ostro.ops.kernels import portable_kernels, use_kernels
from ostro.ops.portable.mode import portable
from ostro.ops.portable.scope import NotPortable
from ostro.optim.foreign_trial import couples_parameters
from ostro.plugins.options import bound
from ostro.runtime.determinism import torch_defaults

MAX_LENGTH = 32


def try_portably(recipe: Recipe) -> None:
    with torch_defaults(), seeded(0), portable():
        for trial in (_try_block, _try_loss, _try_optimizer):
            try:
                trial(recipe)
            except NotPortable:
                raise
            except Exception:  # the ordinary checks, and the first step, explain other mistakes better
                continue


def _try_block(recipe: Recipe) -> None:
    config = recipe.model.architecture
    if config.plugin_parts:
        block = construct_seeded(partial(make_block, config, 0), 0)
        use_kernels(block, portable_kernels())
        x = torch.randn(2, min(MAX_LENGTH, recipe.data.seq_len), config.width, requires_grad=True)
        context = contexts(config, positions_of(x[..., 0], None, None), None, None, portable_kernels())[0]
        output, emitted = collecting(block, x.clone(), context)
        _differentiate([output, *(each.value for each in emitted)])


def _try_loss(recipe: Recipe) -> None:
    if recipe.train.loss:
        logits = torch.randn(2, recipe.model.architecture.vocab_size, requires_grad=True)
        _differentiate([collecting(bound("loss", recipe.train.loss, "train.loss"), logits, torch.arange(2))[0]])


def _try_optimizer(recipe: Recipe) -> None:
    if is_plugin("optimizer", recipe.optim.name):
        specs = specs_of(skeleton(recipe.model.architecture))
        couples_parameters(recipe.optim, {len(spec.shape) for spec in specs.values()})


def _differentiate(outputs: list[Tensor]) -> None:
    torch.stack([output.sum() for output in outputs]).sum().backward()
