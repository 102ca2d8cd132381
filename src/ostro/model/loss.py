"""The training objective: the cross-entropy, by the run's kernel, or a plug-in's loss in its place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ostro.errors import InputError
from ostro.model.auxiliary import Auxiliary, collecting
from ostro.ops.cross_entropy import Chunks, CrossEntropy, Head, Workspace, capped_logits


@dataclass(frozen=True)
class LossSettings:
    """The training loss: scale x the sum over targets of (cross-entropy + z_loss x log-normaliser squared).

    A `function` from logits [tokens, V] and targets [tokens] to losses [tokens] takes the cross-entropy's place.
    """

    scale: float
    z_loss: float = 0.0
    workspace: Workspace = field(default_factory=Workspace)
    function: Callable[[Tensor, Tensor], Tensor] | None = None
    auxiliary: Auxiliary = field(default_factory=Auxiliary)
    count: float = 1.0  # what the objective counts in this micro-batch
    is_real: bool = True  # a dummy pass of an objective adds no gradient


def head_loss(
    kernel: CrossEntropy, x: Tensor, weight: Tensor, targets: Tensor, head: Head, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Return the scalar to differentiate, and each target's cross-entropy [B, T], from hidden states [B, T, D]."""
    head = replace(head, scale=settings.scale, z_loss=settings.z_loss, workspace=settings.workspace)
    if settings.function is None:
        total, each = kernel.loss(x.flatten(0, -2), weight, targets.flatten(), head)
        return total, each.view(targets.shape)
    own = _PluginLoss(settings.function, settings.auxiliary)
    total, each = own.loss(x.flatten(0, 1), weight, targets.flatten(), head)
    return total, kernel.rounded(each).view(targets.shape)


@dataclass
class _PluginLoss(CrossEntropy):
    function: Callable[[Tensor, Tensor], Tensor]
    auxiliary: Auxiliary

    def differentiate(
        self, chunks: Chunks, raw: Tensor, targets: Tensor, scale: Tensor, z_loss: float
    ) -> tuple[Tensor, Tensor, None]:
        """Differentiate the plug-in's loss by autograd. A row with no target is given 0, and does not count."""
        wanted, scored = chunks.vocab.find(targets)
        with torch.enable_grad():
            leaf = raw[:, : chunks.vocabulary].detach().requires_grad_()
            logits = capped_logits(leaf, chunks.cap)
            normaliser = logits.logsumexp(1, keepdim=True)
            chosen = logits.detach().gather(1, wanted)
            losses, emitted = collecting(self.function, logits, wanted[:, 0])
            is_sound = isinstance(losses, Tensor) and losses.shape == (len(raw),) and losses.requires_grad
            if any(each.is_loss for each in emitted):
                raise InputError("extend.add_loss is for modules. In train.loss, add the term to what it returns.")
            if not is_sound:
                raise InputError(
                    "train.loss should return its whole loss for each token, as a tensor [tokens] that depends on the "
                    "logits. With torch's own losses, pass reduction='none'."
                )
            if any(each is not leaf for _, each in leaves_of(losses)):
                raise InputError(
                    "train.loss uses a tensor that needs a gradient and is not the logits, and would give it none. "
                    "Detach it, or add that term in its module with extend.add_loss."
                )
            losses = losses[:, None].where(scored, 0)
            (gradient,) = torch.autograd.grad(((losses + z_loss * normaliser.square()) * scale).sum(), leaf)
        self.auxiliary.keep_total("objective", losses.sum())
        for name, value, _ in emitted:
            self.auxiliary.keep(name, value, summed=False)
        raw[:, : chunks.vocabulary] = gradient.where(scored, 0)
        raw[:, chunks.vocabulary :] = 0
        return normaliser.detach(), chosen, None


def leaves_of(output: Tensor) -> Iterator[tuple[Node, Tensor]]:
    """Yield each leaf tensor of the output's autograd graph, with the node that accumulates its gradient."""
    waiting: list[Node | None] = [output.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node, node.variable
