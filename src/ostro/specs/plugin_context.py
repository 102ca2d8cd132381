"""Tries whether a block with plug-in parts computes the same when `parallel.context` gives it part of a sequence."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model.attention import WHOLE_SEQUENCE, Attend, SequenceShard
from ostro.model.experts import Router
from ostro.ops.attention import AttentionMask
from ostro.specs.plugin_layers import Layer

MIXES = "its tokens meet, or find their places, other than through `extend.Attend` and `context.rotation`"


class _Half(SequenceShard):
    def __init__(self, index: int) -> None:
        self.index = index

    def local_chunk(self, values: Tensor) -> Tensor:
        return values.chunk(2, 1)[self.index]


class _Undividable(Exception):
    """Raised with the reason why context parallelism cannot divide a block."""


@torch.no_grad()
def check_context_parallel(block: nn.Module, recipe: Recipe, layer: Layer, length: int, parts: str) -> None:
    """Refuse a block that differs on two simulated ranks. Attention's results come from a full-sequence pass."""
    for module in block.train().modules():  # the mode in which losses are added
        if isinstance(module, nn.Dropout | Attend | Router):
            module.training = False
    x = layer.draw(length - length % 2).detach()
    try:
        _compare_halves(block, layer, x, recipe.parallel.context * recipe.parallel.tensor)
    except _Undividable as reason:
        raise InputError(
            f"parallel.context cannot divide a block with {parts}: {reason}. Mend that, or use "
            "parallel.activation_checkpointing or parallel.pipeline instead."
        ) from None
    finally:
        block.eval()


def _compare_halves(block: nn.Module, layer: Layer, x: Tensor, ways: int) -> None:
    calls: list[tuple[list[Tensor], bool, Tensor]] = []  # attention's inputs, whether it had no mask, and its output

    def record(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
        if any(each.shape[:2] != x.shape[:2] for each in (q, k, v)):
            raise _Undividable(MIXES)
        if q.shape[2] % ways:
            raise _Undividable(f"{ways} ranks cannot share its {q.shape[2]} head(s)")
        output = Attend.forward(attend, q, k, v, mask)
        calls.append(([q.clone(), k.clone(), v.clone()], mask is None, output.clone()))
        return output

    def run_half(half: _Half) -> tuple[Tensor, Tensor]:
        recorded = iter(calls)

        def recall(_: Attend, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
            inputs, had_no_mask, output = next(recorded)
            is_same = all(_close(ours, half.local_chunk(whole)) for ours, whole in zip((q, k, v), inputs))
            if not is_same or had_no_mask != (mask is None):
                raise _Undividable(MIXES)
            return half.local_chunk(output).clone()

        try:
            return _run(block, layer, x, half, recall)
        except (RuntimeError, ValueError, IndexError, AssertionError, StopIteration) as error:
            raise _Undividable(f"on part of a sequence it fails ({error})") from None

    before = _generators()
    output, loss = _run(block, layer, x, WHOLE_SEQUENCE, record)
    if _generators() != before:  # ranks would disagree on a draw for a whole sequence, such as to skip a layer
        raise _Undividable("it draws random numbers other than in an `nn.Dropout`")
    outputs, losses = zip(run_half(_Half(0)), run_half(_Half(1)))
    unchanged = x if output.shape == x.shape else 0
    if not _close(torch.cat(outputs, 1) - unchanged, output - unchanged):
        raise _Undividable(MIXES)
    if not _close(torch.stack(losses).mean(), loss):
        raise _Undividable("it adds a loss that is no mean over the tokens")


def _run(
    block: nn.Module, layer: Layer, x: Tensor, sequence: SequenceShard, attention: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the block's output on a shard of `x`, and the sum of its auxiliary losses.

    `attention` stands in for each `Attend`, which the ranks would run together. Subclasses are left alone.
    """
    context = layer.context(x, sequence=sequence)

    def forward(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
        if mask is not None and mask is not context.mask:
            raise _Undividable("it gives `extend.Attend` a mask of its own")
        return attention(attend, q, k, v, mask)

    with ExitStack() as patches:
        for attend in (module for module in block.modules() if type(module) is Attend):
            patches.enter_context(patch.object(attend, "forward", partial(forward, attend)))
        output, emitted = layer.run_with_emitted(block, sequence.local_chunk(x), context)
    return output, sum((each.value for each in emitted if each.is_loss), torch.zeros(()))


def _generators() -> tuple[Any, ...]:
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())


def _close(ours: Tensor, whole: Tensor) -> bool:
    return ours.shape == whole.shape and bool((ours - whole).norm() <= 1e-4 * whole.norm())
