"""Tries whether a block with plug-in parts computes the same when `parallel.context` gives it part of a sequence."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model.attention import WHOLE_SEQUENCE, Attend, Context, SequenceShard
from ostro.model.experts import Router
from ostro.ops.attention import AttentionMask
from ostro.specs.plugin_layers import Layer

MIXES = "its tokens meet, or find their places, other than through `extend.Attend` and `context.rotation`"


class _Half(SequenceShard):
    def __init__(self, index: int) -> None:
        self.index = index

    def local_chunk(self, values: Tensor) -> Tensor:
        return values.chunk(2, 1)[self.index]


class _Call(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor]
    has_mask: bool
    output: Tensor


class _Undividable(Exception):
    """Raised with the reason why context parallelism cannot divide a block."""


@torch.no_grad()
def check_context_parallel(block: nn.Module, recipe: Recipe, layer: Layer, length: int, parts: str) -> None:
    """Refuse a block that differs on two simulated ranks. Attention's results come from a full-sequence pass."""
    dry_run = _DryRun(block, recipe, layer, length - length % 2)
    try:
        dry_run.compare()
    except _Undividable as reason:
        raise InputError(
            f"parallel.context cannot divide a block with {parts}: {reason}. Mend that, or use "
            "parallel.activation_checkpointing or parallel.pipeline instead."
        ) from None
    finally:
        block.eval()


class _DryRun:
    def __init__(self, block: nn.Module, recipe: Recipe, layer: Layer, length: int) -> None:
        self.block = block
        self.layer = layer
        self.ways = recipe.parallel.context * recipe.parallel.tensor
        self.x = layer.draw(length).detach()
        self.calls: list[_Call] = []

    def compare(self) -> None:
        """Compare the halves with the full sequence, in training mode, which is where losses are added."""
        for module in self.block.train().modules():
            if isinstance(module, nn.Dropout | Attend | Router):
                module.training = False
        before = _generators()
        output, loss = self._full_sequence()
        if _generators() != before:  # ranks would disagree on a draw for a whole sequence, such as to skip a layer
            raise _Undividable("it draws random numbers other than in an `nn.Dropout`")
        outputs, losses = zip(self._half(_Half(0)), self._half(_Half(1)))
        unchanged = self.x if output.shape == self.x.shape else 0
        if not _close(torch.cat(outputs, 1) - unchanged, output - unchanged):
            raise _Undividable(MIXES)
        if not _close(torch.stack(losses).mean(), loss):
            raise _Undividable("it adds a loss that is no mean over the tokens")

    def _full_sequence(self) -> tuple[Tensor, Tensor]:
        context = self._context(WHOLE_SEQUENCE)
        self.calls = []

        def record(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
            if mask is not None and mask is not context.mask:
                raise _Undividable("it gives `extend.Attend` a mask of its own")
            if any(each.shape[:2] != self.x.shape[:2] for each in (q, k, v)):
                raise _Undividable(MIXES)
            if q.shape[2] % self.ways:
                raise _Undividable(f"{self.ways} ranks cannot share its {q.shape[2]} head(s)")
            output = Attend.forward(attend, q, k, v, mask)
            self.calls.append(_Call((q.clone(), k.clone(), v.clone()), mask is not None, output.clone()))
            return output

        with _attending(self.block, record):
            return self._run(self.x, context)

    def _half(self, half: _Half) -> tuple[Tensor, Tensor]:
        context = self._context(half)
        calls = iter(self.calls)

        def recall(_: Attend, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
            call = next(calls)
            if mask is not (context.mask if call.has_mask else None):
                raise _Undividable("it gives `extend.Attend` a mask of its own")
            if not all(_close(ours, half.local_chunk(whole)) for ours, whole in zip((q, k, v), call.inputs)):
                raise _Undividable(MIXES)
            return half.local_chunk(call.output).clone()

        try:
            with _attending(self.block, recall):
                return self._run(half.local_chunk(self.x), context)
        except (RuntimeError, ValueError, IndexError, AssertionError, StopIteration) as error:
            raise _Undividable(f"on part of a sequence it fails ({error})") from None

    def _context(self, sequence: SequenceShard) -> Context:
        return self.layer.context(self.x, sequence=sequence)

    def _run(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Return the block's output, and the sum of its auxiliary losses."""
        output, emitted = self.layer.run_with_emitted(self.block, x, context)
        return output, sum((each.value for each in emitted if each.is_loss), torch.zeros(()))


@contextmanager
def _attending(block: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Replace the `forward` of each `Attend`, which the ranks would run together. Subclasses are left alone."""
    modules = [module for module in block.modules() if type(module) is Attend]
    for module in modules:
        vars(module)["forward"] = partial(forward, module)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


def _generators() -> tuple[Any, ...]:
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())


def _close(ours: Tensor, whole: Tensor) -> bool:
    return ours.shape == whole.shape and bool((ours - whole).norm() <= 1e-4 * whole.norm())
