"""A block that penalises the size of what it adds to the residual stream, and logs that size.

ostro train quickstart 'plugins=[examples/auxiliary_loss.py]' model.block=quiet model.block.weight=0.1
"""

from ostro import extend


@extend.block("quiet")
class QuietBlock(extend.Block):
    def __init__(self, config, weight: float = 0.01):
        super().__init__(config)
        self.weight = weight

    def forward(self, x, context):
        y = super().forward(x, context)
        size = (y - x).square().mean()
        extend.add_loss(self.weight * size)
        extend.log(update_rms=size.sqrt())
        return y
