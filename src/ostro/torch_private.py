"""The private torch APIs that Ostro relies on, all in one place. Each has a test."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

# Element-wise arithmetic over lists of tensors, in few kernel launches.
each = SimpleNamespace(mul=torch._foreach_mul, norm=torch._foreach_norm, copy_=torch._foreach_copy_)

# What `torch.optim.AdamW(fused=True)` calls. The public way to it imports the compiler, which takes seconds.
fused_adamw_: Callable[..., None] = torch._fused_adamw_


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
