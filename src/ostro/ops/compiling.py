"""How kernels meet `torch.compile`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ostro.torch_private import mark_unbacked

MIN_GRAPHS = 64
# Inductor times a GPU's element-wise kernels even in its deterministic mode. But their tiles decide which product of
# a * b + c * d is fused with the sum, and so the bits.
UNTIMED: dict[str, Any] = {"deterministic": True, "triton.autotune_pointwise": False}


def start_afresh(graphs: int = 0) -> None:
    """Forget earlier models, and allow a function so many graphs. Past its limit torch would run it uncompiled."""
    torch.compiler.reset()
    _allow(max(graphs, MIN_GRAPHS))


def _allow(graphs: int) -> None:
    if torch.compiler.config.recompile_limit < graphs:
        torch.compiler.config.recompile_limit = graphs


def compile_untimed(function: Callable[..., Any], dynamic: bool = False, fullgraph: bool = True, **options: Any) -> Any:
    """Compile a function so that no timing chooses its kernels."""
    return torch.compile(function, dynamic=dynamic, fullgraph=fullgraph, options=UNTIMED | options)


compiled = cache(compile_untimed)  # on first use, since importing the compiler takes seconds


def build_something() -> None:
    """Raise whatever keeps the compiler from working on this host."""
    compiled(_doubled)(torch.ones(64))


def _doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it raises unless it is one graph, forward and backward. No code is built."""
    return torch.compile(function, backend="aot_eager", dynamic=False, fullgraph=True)


def call_for_any_rows(function: Callable[..., Any], *arguments: Any, widths_differ: bool = False) -> Any:
    """Call a function of matrices with equally many rows, compiled once for all numbers of rows.

    The compiler is not shown that number. So it cannot choose tiles by it, and a row's bits do not depend on how many
    rows this rank has, or on which matrix came first. A CPU's one kernel also serves all widths, unless the matrices'
    `widths_differ`. A GPU has a kernel for each width, without which the compiler cannot fuse a sum over the rows.
    It also rounds each product, or a row's bits might depend on its place in a tile.
    """
    _allow(MIN_GRAPHS)  # each thread has its own limit, and a GPU's backward pass has a thread of its own

    def hidden(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dim() != 2:
            return value
        alias = value.view_as(value) if value.requires_grad else value.detach()  # the marks stay on a tensor
        mark_unbacked(alias, 0, shape_id="rows", hint=4096)
        if value.is_cpu and not widths_differ:
            mark_unbacked(alias, 1, shape_id="columns", hint=1024)
        return alias

    on_cpu = next(value for value in arguments if isinstance(value, torch.Tensor)).is_cpu
    return compiled(function, emulate_precision_casts=not on_cpu)(*map(hidden, arguments))


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as a matrix with the same rows."""
    return tensor if tensor.dim() == 2 else tensor.view(len(tensor), -1)
