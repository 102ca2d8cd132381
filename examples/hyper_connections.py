"""Static hyper-connections (Zhu et al. 2024): several residual streams, which each branch reads, writes and mixes.

ostro train quickstart 'plugins=[examples/hyper_connections.py]' model.embedding=copies model.block=hyper model.head=sum
"""

import torch
from torch import nn

from ostro import extend

STREAMS = 4


@extend.embedding("copies")
class Copies(nn.Module):
    def forward(self, x):  # [B, T, width] to [B, T, streams, width]
        return x[:, :, None].repeat(1, 1, STREAMS, 1)


@extend.head("sum")
class Sum(nn.Module):
    def forward(self, x):
        return x.sum(2)


@extend.block("hyper")
class Hyper(extend.Block):
    def __init__(self, config, layer):
        super().__init__(config)
        self.read = nn.Parameter(torch.eye(STREAMS)[[2 * layer % STREAMS, (2 * layer + 1) % STREAMS]])
        self.write = nn.Parameter(torch.ones(2, STREAMS))
        self.mix = nn.Parameter(torch.eye(STREAMS).repeat(2, 1, 1))
        for name in ("read", "write", "mix"):
            extend.declare(self, name, role="other", decays=False)

    def forward(self, x, context):
        branches = (
            lambda h: self.attention_post_norm(self.attention(self.attention_norm(h), context)),
            lambda h: self.mlp_post_norm(self.mlp(self.mlp_norm(h))),
        )
        for read, write, mix, branch in zip(self.read, self.write, self.mix, branches):
            output = branch((read[:, None] * x).sum(2))
            x = (mix[:, :, None] * x[:, :, None]).sum(3) + write[:, None] * output[:, :, None]
        return x
