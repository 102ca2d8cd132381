"""A plain `nn.Module`, with a learned scalar and a fixed random buffer of its own.

ostro train quickstart 'plugins=[examples/sine_mlp.py]' model.mlp=sine model.mlp.frequency=2
"""

import math

import torch
from torch import nn

from ostro import extend


@extend.mlp("sine")
class Sine(nn.Module):
    def __init__(self, config, frequency: float = 1.0):
        super().__init__()
        self.frequency = frequency
        self.up = nn.Linear(config.width, config.mlp_width)
        self.down = nn.Linear(config.mlp_width, config.width)
        self.gain = nn.Parameter(torch.tensor(0.1))
        self.register_buffer("phases", 2 * math.pi * torch.rand(config.mlp_width))

    def forward(self, x):
        return self.gain * self.down(torch.sin(self.frequency * self.up(x) + self.phases))
