"""A checksum of each pass that this rank makes: of its losses, and of every gradient before any sum."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ostro.model.graph import leaves_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of its elements' bits."""
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    return dense.view(_INTEGERS[dense.element_size()]).sum(dtype=torch.int64)


class PassChecksums:
    """It hooks the leaves of each pass's autograd graph, so it needs to know nothing of the model or the layout."""

    def __init__(self) -> None:
        self._passes: list[list[Tensor]] = []
        self._in_backward: list[Tensor] = []
        self._hooks: dict[Node, Any] = {}

    def observe(self, output: Tensor, losses: Tensor) -> None:
        """Between a pass's forward and its backward."""
        terms = [checksum(output), checksum(losses).to(output.device)]
        self._passes.append(terms)
        output.register_hook(partial(self._begin_backward, terms))  # a pipeline has several passes under way
        for leaf, _ in leaves_of(output):
            if leaf not in self._hooks:
                self._hooks[leaf] = leaf.register_prehook(self._take)

    def collect(self) -> list[int]:
        """Once all the passes have ended."""
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        return torch.stack([torch.stack(terms).sum() for terms in self._passes]).tolist()

    def _begin_backward(self, terms: list[Tensor], _: Tensor) -> None:
        self._in_backward = terms

    def _take(self, gradients: tuple[Tensor | None, ...]) -> None:
        terms = self._in_backward
        terms.extend([checksum(each).to(terms[0].device) for each in gradients if each is not None])
