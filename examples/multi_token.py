"""Multi-token prediction (Gloeckle et al. 2024): the head also predicts tokens further ahead, through projections.

ostro train quickstart 'plugins=[examples/multi_token.py]' train.objective=multi_token train.objective.ahead=2
"""

from torch import nn

from ostro import extend


@extend.objective("multi_token")
class MultiToken(extend.Objective):
    """The projections train and are saved with the run. Evaluation, sampling and exports use the model alone."""

    def __init__(self, config, ahead: int = 2, weight: float = 0.3):
        super().__init__()
        self.weight = weight
        self.projections = nn.ModuleList(nn.Linear(config.width, config.width) for _ in range(ahead - 1))

    def forward(self, model, batch):
        hidden = model.hidden(batch)
        total = model.cross_entropy(hidden, batch.targets)
        for shift, project in enumerate(self.projections, 1):
            targets = batch.targets[:, shift:]
            if batch.starts is not None:  # a packed document does not predict the next one
                documents = batch.starts.cumsum(1)
                targets = targets.where(documents[:, shift:] == documents[:, :-shift], extend.IGNORED)
            total = total + self.weight * model.cross_entropy(project(hidden[:, :-shift]), targets)
        return total
