"""The objective on a model's own logits, and a gradient for the parameters that it does not depend on."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ostro.config.data import IGNORED
from ostro.errors import InputError
from ostro.model.auxiliary import collecting
from ostro.model.graph import leaves_of
from ostro.model.loss import Objective


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    flat = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return flat.view(targets.shape)


def logits_loss(logits: Tensor, targets: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """As `chunked_loss`, from logits [B, T, V]."""
    logits = logits.float()
    scored = targets != IGNORED
    losses = each = cross_entropies(logits, targets)
    if objective.function:
        losses = _plugins_losses(logits, targets, objective).where(scored, 0)
        objective.auxiliary.keep_total("objective", losses.sum())
    if objective.z_loss:
        losses = losses + objective.z_loss * logits.logsumexp(2).square().where(scored, 0)
    return losses.sum() * objective.scale, each.detach()


def _plugins_losses(logits: Tensor, targets: Tensor, objective: Objective) -> Tensor:
    assert objective.function is not None
    losses, emitted = collecting(objective.function, logits.flatten(0, 1), targets.flatten().clamp(min=0))
    is_sound = isinstance(losses, Tensor) and losses.shape == (targets.numel(),) and losses.requires_grad
    if not is_sound or any(each.is_loss for each in emitted):
        raise InputError(
            "train.loss should return its whole loss for each token, as a tensor [tokens] that depends on the logits."
        )
    for name, value, _ in emitted:
        objective.auxiliary.keep(name, value, summed=False)
    return losses.view(targets.shape)


def unused_by(total: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Those that the backward pass would not reach."""
    reached = {id(leaf) for _, leaf in leaves_of(total)}
    return [parameter for parameter in parameters if id(parameter) not in reached]


def with_zero_gradients(total: Tensor, parameters: list[Tensor]) -> Tensor:
    """Without one a parameter would keep the last step's gradient, or the ranks' collectives would disagree."""
    return _ZeroGradients.apply(total, *parameters) if parameters else total


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes = [parameter.shape for parameter in parameters]
        return total.clone()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, ...]:
        return outer[0], *map(outer[0].new_zeros, ctx.shapes)
