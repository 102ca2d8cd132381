"""Value residuals (Zhou et al. 2024): each layer's values are mixed with the first layer's.

ostro train quickstart 'plugins=[examples/value_residual.py]' model.attention=value_residual
"""

import torch
from torch import nn

from ostro import extend


@extend.attention("value_residual")
class ValueResidual(extend.Attention):
    def __init__(self, config, layer):
        super().__init__(config)
        self.mix = nn.Parameter(torch.tensor(0.5)) if layer else None

    def qkv(self, x, context):
        q, k, v = super().qkv(x, context)
        first = context.carry.setdefault("values", v)  # later layers see what earlier ones put in the carry
        return q, k, v if self.mix is None else v + self.mix * (first - v)
