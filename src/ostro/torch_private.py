"""The private torch APIs that Ostro relies on, all in one place. Each has a test."""

import torch


class Each:
    """Element-wise arithmetic over lists of tensors, in few kernel launches."""

    add_ = staticmethod(torch._foreach_add_)
    sub_ = staticmethod(torch._foreach_sub_)
    mul = staticmethod(torch._foreach_mul)
    mul_ = staticmethod(torch._foreach_mul_)
    div = staticmethod(torch._foreach_div)
    sqrt = staticmethod(torch._foreach_sqrt)
