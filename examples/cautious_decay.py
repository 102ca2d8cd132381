"""Cautious weight decay (Chen et al. 2025): a weight decays only where its update points towards zero too.

ostro train quickstart 'plugins=[examples/cautious_decay.py]' optim.name=muon optim.update=cautious
"""

from ostro import extend


@extend.update("cautious")
def cautious(update):
    """The direction is Muon's for a block's matrices, and AdamW's for the rest, which decay as usual."""
    decayed = update.weight * (update.direction * update.weight >= 0) if update.role == "matrix" else update.weight
    return update.weight - update.lr * (update.direction + update.weight_decay * decayed)
