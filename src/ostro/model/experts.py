"""A mixture of experts (MoE) in an MLP's place. Shapes have E experts of F hidden units, and k for each token."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.model.attention import WHOLE_SEQUENCE, SequenceShard
from ostro.model.auxiliary import add_loss, log_routing, real_tokens
from ostro.model.parameters import declare, linear
from ostro.ops.grouped_matmul import mix
from ostro.ops.kernels import Computing


class Scores(nn.Module):
    """The router's softmax or sigmoid. Like `TopK`, it is a module so that hooks can watch it."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.kind == "softmax" else logits.sigmoid()


class TopK(nn.Module):
    """The k best experts, in rising order. Of equal scores the lower expert wins, where `topk` would take any."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, scores: Tensor) -> Tensor:
        return scores.argsort(dim=-1, descending=True, stable=True)[..., : self.k].sort(-1).values


class Router(nn.Module):
    """Top-k routing in fp32. No token is dropped, and its experts depend on no other token."""

    bias: Tensor | None
    sequence: SequenceShard = WHOLE_SEQUENCE

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.experts, config.width))
        declare(self, "weight", std=config.matrix_std, role="other")
        # It steers the choice and not the weights. `ostro.parallel.expert` moves it after each update.
        self.register_buffer("bias", torch.zeros(config.experts) if config.balance == "bias" else None)
        self.scores = Scores(config.router)
        self.top_k = TopK(config.experts_per_token)
        self.renormalise = config.router_renormalise
        self.may_autocast = bool(config.plugin_parts)
        layers = len(config.expert_layers)
        self.balance_weight = config.balance_weight / layers if config.balance == "loss" else 0.0
        self.z_weight = config.router_z_loss / layers

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each expert's weight [B, T, E], which is zero unless it is chosen, and the chosen [B, T, k]."""
        with torch.autocast(x.device.type, enabled=False) if self.may_autocast and not x.is_meta else nullcontext():
            logits = F.linear(x.float(), self.weight.float())
        scores = self.scores(logits)
        chosen = self.top_k(scores.detach() if self.bias is None else scores.detach() + self.bias)
        is_chosen = (chosen[..., None] == torch.arange(len(self.weight), device=x.device)).any(-2)
        gates = scores.where(is_chosen, 0)
        if self.training:
            self._report(logits, scores, is_chosen)
        if self.renormalise and self.top_k.k == 1:  # the weight is 1, with the gradient of the score's logarithm
            return gates / (gates.detach().sum(-1, keepdim=True) + 1e-20), chosen
        return _shares(gates) if self.renormalise else gates, chosen

    def _report(self, logits: Tensor, scores: Tensor, is_chosen: Tensor) -> None:
        """Emit the load-balancing loss and the z-loss. They cover one micro-batch, so do not depend on the ranks."""
        shares, is_chosen, normalisers = _shares(scores).flatten(0, -2), is_chosen.flatten(0, -2), logits.logsumexp(-1)
        tokens: Tensor | int = len(shares)
        load, weights = is_chosen.sum(0), None
        if (real := real_tokens(logits)) is not None and (
            real := self.sequence.local_chunk(real).flatten()
        ).numel() == len(shares):
            load, tokens = (is_chosen & real[:, None]).sum(0), self.sequence.averaged(real.sum()[None].float())
            weights = real * len(real) / tokens

        def mean(values: Tensor) -> Tensor:
            return (values if weights is None else values * weights.view(-1, *[1] * (values.dim() - 1))).mean(0)

        if self.balance_weight:
            relative_load = self.sequence.averaged(load.float()) * (len(load) / (tokens * self.top_k.k))
            add_loss(self.balance_weight * (relative_load * mean(shares)).sum(), "balance_loss")
        if self.z_weight:
            add_loss(self.z_weight * mean(normalisers.square().flatten()), "router_z_loss")
        log_routing(load, mean(entropy(shares.detach())))


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)  # sigmoids may all underflow


def entropy(shares: Tensor) -> Tensor:
    """Return the entropy of each row, in nats."""
    return -(shares * shares.clamp(min=1e-30).log()).sum(-1)


class Experts(Computing):
    """A layer's routed experts. Their matrices are stacked by rows, so that any shard of them is a range of rows."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.activation = config.activation
        self.held = range(config.experts)  # under tensor parallelism, this rank's
        self.dispatcher: Callable[..., Tensor] | None = None  # under expert parallelism, sends tokens to their ranks
        self.names = ("gate", "up", "down") if config.gated else ("up", "down")
        for name in self.names:
            rows, columns = (
                (config.width, config.expert_width) if name == "down" else (config.expert_width, config.width)
            )
            std = config.residual_std if name == "down" else config.matrix_std
            self.register_parameter(name, nn.Parameter(torch.empty(config.experts * rows, columns)))
            declare(self, name, std=std, split="outputs", stacked=config.experts)

    def forward(self, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts."""
        weights = gates.gather(-1, chosen).flatten(0, -2)
        chosen = chosen.flatten(0, -2) - self.held.start
        chosen = chosen.where((chosen >= 0) & (chosen < len(self.held)), len(self.held))
        device, run = x.device.type, self.dispatcher or self.mix
        if not torch.is_autocast_enabled(device):
            return run(x.flatten(0, -2), weights, chosen).view(x.shape)
        with torch.autocast(device, enabled=False):  # in a block with a plug-in's parts
            return run(x.flatten(0, -2).to(torch.get_autocast_dtype(device)), weights, chosen).view(x.shape)

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        matrices = [getattr(self, name).to(x.dtype).unflatten(0, (len(self.held), -1)) for name in self.names]
        return mix(self.kernels.grouped_matmul, x, weights, chosen, matrices, self.activation)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: Architecture, shared: nn.Module | None) -> None:
        super().__init__()
        self.router = Router(config)
        self.experts = Experts(config)
        self.shared = shared
        self.shared_gate = linear(config.width, 1, std=config.matrix_std) if config.shared_expert_gate else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.router(x))
        if self.shared is None:
            return routed
        if self.shared_gate is None:
            return routed + self.shared(x)
        return routed + self.shared_gate(x).sigmoid() * self.shared(x)
