"""The carry: named tensors [B, T, ...] that a layer leaves for later ones, beside the residual stream.

Pipeline stages and dry runs pack both into one tensor. Their shapes are measured before a run, without B and T.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ostro.errors import InputError
from ostro.model.attention import Context

STREAM = ""  # the residual stream's name among the shapes
Carry = dict[str, Tensor]
Shapes = dict[str, list[int]]


def carrying(forward: Callable[[Tensor, Context], Tensor], x: Tensor, context: Context) -> tuple[Tensor, Carry]:
    """Run a block as a pure function of the stream and the carry, which can be recomputed and sharded.

    Every block takes and gives views of its own, so that each layout adds a tensor's gradients in one order.
    """
    carry = {name: each.view_as(each) for name, each in context.carry.items()}
    x = forward(x, context._replace(carry=carry))
    return x, {name: each.float().view_as(each) for name, each in carry.items()}


def shapes_of(x: Tensor, carry: Carry) -> Shapes:
    for name, each in carry.items():
        is_per_token = isinstance(each, Tensor) and each.is_floating_point() and each.shape[:2] == x.shape[:2]
        if not (isinstance(name, str) and name and is_per_token):
            raise InputError(
                f"context.carry[{name!r}] should be a floating-point tensor [B, T, ...], under a name. "
                "Put each tensor under a name of its own, and expand one that lacks those two dimensions."
            )
    return {name: list(each.shape[2:]) for name, each in sorted(({STREAM: x} | carry).items())}


def packed_width(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def packed(x: Tensor, carry: Carry) -> Tensor:
    """Join the stream and the carry into [B, T, packed width], in the order of their names."""
    parts = [each.reshape(*x.shape[:2], -1) for _, each in sorted(({STREAM: x} | carry).items())]
    return torch.cat([each.float() for each in parts], 2) if carry else parts[0]


def unpacked(values: Tensor, shapes: Shapes) -> tuple[Tensor, Carry]:
    if list(shapes.values()) == [[values.shape[2]]]:
        return values, {}
    names = sorted(shapes)
    parts = values.split([math.prod(shapes[name]) for name in names], 2)
    carry = {name: part.reshape(*values.shape[:2], *shapes[name]).clone() for name, part in zip(names, parts)}
    return carry.pop(STREAM), carry
