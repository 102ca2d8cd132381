"""Makes transformers' layers look like Ostro's blocks, which take the residual stream and one other argument."""

from functools import cache
from typing import Any

from torch import Tensor, nn


class Arguments:
    """All that a layer is given beside the stream. It is no tuple, so that FSDP neither copies nor hooks its items."""

    def __init__(self, stream: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.stream, self.args, self.kwargs = stream, args, kwargs  # `stream` is its keyword, if it was passed by one


@cache
def as_block(kind: type[nn.Module]) -> type[nn.Module]:
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stream = None if args else next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        x = args[0] if stream is None else kwargs.pop(stream)
        # FSDP adds up a block's gradients for `x` before any others join them. With a view, every layout does.
        return kind.__call__(self, x.view_as(x), Arguments(stream, args[1:], kwargs))

    def forward(self: nn.Module, x: Tensor, rest: Arguments) -> Any:
        if rest.stream is None:
            output = kind.forward(self, x, *rest.args, **rest.kwargs)
        else:
            output = kind.forward(self, **{rest.stream: x}, **rest.kwargs)
        # A view that was then changed in place would lose FSDP's hook.
        return output.clone() if isinstance(output, Tensor) else output

    return type(kind.__name__, (kind,), {"__call__": call, "forward": forward, "__module__": kind.__module__})
