"""Attention whose heads' outputs pass through a sigmoid gate that depends on the token.

ostro train quickstart 'plugins=[examples/gated_attention.py]' model.attention=gated
"""

from ostro import extend


@extend.attention("gated")
class GatedAttention(extend.Attention):
    """The subclass keeps RoPE, GQA, sliding windows and document masks."""

    def __init__(self, config):
        super().__init__(config)
        # Declaring the split lets it run under tensor parallelism too.
        self.gate = extend.linear(config.width, config.heads * config.head_size, std=config.matrix_std, split="outputs")

    def forward(self, x, context):
        return self.out(self.heads(x, context).flatten(2) * self.gate(x).sigmoid())
