"""Lion, which steps by the sign of a momentum, as an ordinary `torch.optim.Optimizer`.

ostro train quickstart 'plugins=[examples/lion.py]' optim.name=lion optim.lr=1e-3 'optim.options.betas=[0.95, 0.98]'
"""

import torch

from ostro import extend


@extend.optimizer("lion")
class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.0, betas: tuple[float, float] = (0.9, 0.99)):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            fast, slow = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                direction = (fast * momentum + (1 - fast) * weight.grad).sign()
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)
                momentum.lerp_(weight.grad, 1 - slow)
