"""An optimizer whose state is not shaped like its weight: one second moment for each row, and a count.

ostro train quickstart 'plugins=[examples/row_rms.py]' optim.name=row_rms optim.lr=3e-3
"""

import torch

from ostro import extend

extend.optimizer("adafactor")(torch.optim.Adafactor)  # one of torch's own needs only this line


@extend.optimizer("row_rms")
class RowRMS(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.0, beta: float = 0.95, eps: float = 1e-6):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "beta": beta, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                beta = group["beta"]
                squares = weight.grad.square().mean(-1, keepdim=True)
                state["count"] = state.get("count", 0) + 1
                state["squares"] = beta * state.get("squares", 0) + (1 - beta) * squares
                size = (state["squares"] / (1 - beta ** state["count"])).sqrt() + group["eps"]
                weight -= group["lr"] * (weight.grad / size + group["weight_decay"] * weight)
