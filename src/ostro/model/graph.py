"""What a backward pass will reach."""

from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node


def leaves_of(output: Tensor) -> Iterator[tuple[Node, Tensor]]:
    """Each leaf tensor of its autograd graph, with the node that accumulates that tensor's gradient."""
    waiting: list[Node | None] = [output.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node, node.variable
