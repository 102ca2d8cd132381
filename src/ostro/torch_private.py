"""The private torch APIs that Ostro relies on, all in one place. Each has a test."""

from types import SimpleNamespace

import torch

# Element-wise arithmetic over lists of tensors, in few kernel launches.
each = SimpleNamespace(
    add_=torch._foreach_add_,
    sub_=torch._foreach_sub_,
    mul_=torch._foreach_mul_,
    mul=torch._foreach_mul,
    div=torch._foreach_div,
    sqrt=torch._foreach_sqrt,
)
