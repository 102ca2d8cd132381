"""Label smoothing. The function sees a chunk of tokens at a time, so all the logits never exist at once.

ostro train quickstart 'plugins=[examples/label_smoothing.py]' train.loss=smoothed train.loss.amount=0.2
"""

import torch.nn.functional as F

from ostro import extend


@extend.loss("smoothed")
def smoothed(logits, targets, amount: float = 0.1):
    return F.cross_entropy(logits, targets, label_smoothing=amount, reduction="none")
