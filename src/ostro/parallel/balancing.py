"""Load balancing with no auxiliary loss (Wang et al. 2024): a bias steers tokens away from busy experts."""

import torch

from ostro.model.transformer import Transformer
from ostro.parallel.buffers import Buffers


def move_biases(model: Transformer, buffers: Buffers) -> None:
    """By the last step's loads, which are integers, and so the same on any ranks. Every rank must call it."""
    config = model.config
    own = model.auxiliary.take_loads()
    none = torch.zeros(config.experts, dtype=torch.long, device=buffers.device)  # for another stage's layer
    loads = buffers.world.reduce(torch.stack([own.get(layer, none) for layer in config.expert_layers]))
    moves = (loads.sum(1, keepdim=True) - config.experts * loads).sign().float() * config.balance_rate
    names = [f"blocks.{layer}.mlp.router.bias" for layer in config.expert_layers]
    buffers.replace({name: buffers.on_host[name] + move for name, move in zip(names, moves)}, model)
