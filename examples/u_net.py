"""U-shaped skips and value embeddings, as in modded-nanogpt.

ostro train quickstart 'plugins=[examples/u_net.py]' model.block=u_net model.attention=value_embeddings
"""

import torch
from torch import nn

from ostro import extend


@extend.block("u_net")
class UNet(extend.Block):
    """Each layer of the later half adds the output of its mirror image in the first half."""

    def __init__(self, config, layer):
        super().__init__(config)
        mirror = config.layers - 1 - layer
        self.leaves = f"skip {layer}" if layer < mirror else None
        self.takes = f"skip {mirror}" if layer > mirror else None
        self.gain = nn.Parameter(torch.tensor(0.5)) if self.takes else None

    def forward(self, x, context):
        x = super().forward(x + self.gain * context.carry.pop(self.takes) if self.takes else x, context)
        if self.leaves:
            context.carry[self.leaves] = x
        return x


@extend.attention("value_embeddings")
class ValueEmbeddings(extend.Attention):
    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(config.vocab_size, config.kv_heads * config.head_size)
        extend.declare(self.table, "weight", std=config.init_std)

    def qkv(self, x, context):
        q, k, v = super().qkv(x, context)
        return q, k, v + self.table(context.ids).view_as(v)
