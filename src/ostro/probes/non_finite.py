"""Finds the first module whose output, or whose input's gradient, is not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ostro.model.transformer import Transformer, working_modules
from ostro.runtime.world import World


def _finite(values: Any) -> bool:
    values = values if isinstance(values, tuple) else (values,)
    return all(bool(value.isfinite().all()) for value in values if isinstance(value, Tensor))


class NonFiniteTracer:
    def __init__(self, model: Transformer) -> None:
        self._modules = working_modules(model)
        self._depth = list(model.blocks).index(model.layers[0])  # of this rank's stage in a pipeline
        self._calls = 0  # within the micro-batch; every micro-batch makes the same calls in the same order
        self._given_bad: set[str] = set()  # the modules whose outputs' gradients are not finite
        self._first: tuple[int, str, str] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._modules.items():
                hooks.enter_context(module.register_forward_hook(partial(self._forward, name)))
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
            yield

    def next_micro_batch(self) -> None:
        self._calls = 0
        self._given_bad = set()

    def first(self, world: World) -> tuple[str, str] | None:
        """The module and the direction, over all ranks."""
        backward = self._first is not None and self._first[2] == "backward"
        stage_order = backward, -self._depth if backward else self._depth  # all forward passes, then back again
        found = [(order, *first) for order, first in world.gather([stage_order, self._first]) if first]
        if not found:
            return None
        *_, name, direction = min(found)
        return name, direction

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """A view has the module's own part of an input's gradient. Under a module's backward hook, torch would not
        let an output be changed in place."""

        def watched(value: Any) -> Any:
            if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
                value = value.view_as(value)
                value.register_hook(partial(self._backward, name))
            return value

        return tuple(map(watched, args)), {key: watched(value) for key, value in kwargs.items()}

    def _forward(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        # A bad input that no module put out was made by the enclosing module, as a gate's product is.
        self._note(_finite(output), name if _finite(inputs) else name.rpartition(".")[0] or name, "forward")
        for each in output if isinstance(output, tuple) else (output,):
            if isinstance(each, Tensor) and each.requires_grad:
                each.register_hook(partial(self._given, name))

    def _given(self, name: str, d_output: Tensor) -> None:
        if not _finite(d_output):
            self._given_bad.add(name)

    def _backward(self, name: str, d_input: Tensor) -> None:
        at_fault = name.rpartition(".")[0] or "head" if name in self._given_bad else name
        self._note(_finite(d_input), at_fault, "backward")

    def _note(self, finite: bool, name: str, direction: str) -> None:
        self._calls += 1
        if not finite and (self._first is None or self._calls < self._first[0]):
            self._first = self._calls, name, direction
