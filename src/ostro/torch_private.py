"""The private torch APIs that Ostro relies on, all in one place. Each has a test."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _python_dispatch

# Element-wise arithmetic over lists of tensors, in few kernel launches.
each = SimpleNamespace(
    mul=torch._foreach_mul,
    sub=torch._foreach_sub,
    norm=torch._foreach_norm,
    add_=torch._foreach_add_,
    copy_=torch._foreach_copy_,
)

# What `torch.optim.AdamW(fused=True)` calls. The public way to it imports the compiler, which takes seconds.
fused_adamw_: Callable[..., None] = torch._fused_adamw_

# The FP8 matmul.
scaled_mm: Callable[..., torch.Tensor] = torch._scaled_mm


def mark_unbacked(tensor: torch.Tensor, dimension: int, shape_id: str, hint: int) -> None:
    """Hide a size from the compiler, but for its equality to others of this `shape_id`. It tunes for the hint."""
    torch._dynamo.decorators.mark_unbacked(tensor, dimension, shape_id=shape_id, hint_override=hint)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode that sees every operator below autograd, in this thread and in its backward passes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import the compiler


@contextmanager
def without_mode(kind: type[DispatchMode]) -> Iterator[None]:
    """Suspend the dispatch modes of one kind, and keep the others."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    others = [mode for mode in stack if not isinstance(mode, kind)]
    _replace_modes(stack, others)
    try:
        yield
    finally:
        _replace_modes(others, stack)


def _replace_modes(old: list[Any], new: list[Any]) -> None:
    if len(old) != len(new):
        for _ in old:
            _python_dispatch._pop_mode()
        for mode in new:
            _python_dispatch._push_mode(mode)


@contextmanager
def replacing_composites(kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace aten's operators that are made of others, above autograd and before torch takes them apart."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(name, kernel, key)
        yield


def outputs_of(operator: Any) -> list[str]:
    """Return the names of an operator's `out=` arguments."""
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def pending_collectives() -> list[str]:
    """Return the state of each unfinished collective in the flight recorders of gloo and NCCL."""
    dumps = (
        getattr(torch._C._distributed_c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    )
    entries = (entry for dump in dumps if dump for entry in json.loads(dump(True, True)).get("entries", ()))
    return [entry["state"] for entry in entries if not entry["retired"] and entry["state"] != "completed"]
