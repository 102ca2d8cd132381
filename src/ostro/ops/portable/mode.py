"""Imposes the portable arithmetic on whatever runs: each operator is exact as it is, replaced, or refused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ostro.config.recipe import Recipe
from ostro.ops.arithmetic import Arithmetic, arithmetic, using
from ostro.ops.portable import VERSION, layers, scalars
from ostro.ops.portable.attention import scaled_dot_product_attention
from ostro.ops.portable.functions import Interception, refusal
from ostro.ops.portable.operators import FORMS, MOVES, ON_INTEGERS, SINGLE_OPERATIONS
from ostro.torch_private import outputs_of, replacing_composites

COMPOSITES: dict[str, Callable[..., Tensor]] = {
    "linear": layers.linear,
    "layer_norm": layers.layer_norm,
    "rms_norm": layers.rms_norm,
    "dropout": layers.dropout,
    "dropout_": layers.dropout_,
    "conv1d": layers.conv1d,
    "scaled_dot_product_attention": scaled_dot_product_attention,
}
# Collectives, whose sums Ostro keeps exact itself, and bookkeeping.
OTHER_LIBRARIES = frozenset({"c10d", "_c10d_functional", "_dtensor", "fsdp", "prim", "profiler"})
WIDE = frozenset({torch.float32, torch.float64})


class Portable(Arithmetic):
    version = VERSION

    def cos(self, x: float) -> float:
        return scalars.cos(x)

    def log(self, x: float) -> float:
        return scalars.log(x)

    def norm(self, values: Sequence[float]) -> float:
        return scalars.norm(values)

    def interpolate(self, x: float, points: Sequence[tuple[float, float]]) -> float:
        return scalars.interpolate(x, points)


@contextmanager
def portable() -> Iterator[None]:
    """Run the enclosed code in the portable arithmetic.

    Attention and the head are not operators, so a model needs the portable kernels too.
    """
    if arithmetic().is_portable:
        with _Mode():
            yield
        return
    with using(Portable()), replacing_composites(COMPOSITES), _Mode():
        yield


def arithmetic_of(recipe: Recipe) -> AbstractContextManager[None]:
    return portable() if recipe.runtime.arithmetic == "portable" else nullcontext()


class _Mode(Interception):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _handler(func)(*args, **kwargs or {})


@cache
def _handler(operator: Any) -> Callable[..., Any]:
    library, _, name = operator.name().partition(".")[0].partition("::")
    in_place = name.endswith("_") and not name.endswith("__")
    base = name.removesuffix("_") if in_place else name
    if library in OTHER_LIBRARIES or (library == "aten" and (operator.is_view or base in MOVES)):
        return operator
    if library != "aten":
        return partial(_refuse, f"The operator {library}::{name}")
    if name.startswith("_foreach_"):
        return partial(_one_by_one, name.removeprefix("_foreach_"))
    return partial(_compute, operator, name, base, outputs_of(operator))


def _refuse(what: str, *_: Any, **__: Any) -> None:
    raise refusal(what)


def _compute(operator: Any, name: str, base: str, outputs: list[str], /, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    device = tensors[0].device if tensors else kwargs.get("device")
    if device is not None and device.type == "meta":
        return operator(*args, **kwargs)
    asked = kwargs.get("dtype")
    floats = {each for each in (asked, *(tensor.dtype for tensor in tensors)) if each and not _is_integer(each)}
    if base in ON_INTEGERS:
        are_integers = not floats and not any(isinstance(each, float) for each in args)
        if are_integers or (base in ("sum", "cumsum") and asked and _is_integer(asked)):
            return operator(*args, **kwargs)
    if odd := floats - WIDE:
        raise refusal(f"The operator {base} in {odd.pop()}")
    if base in SINGLE_OPERATIONS or (base in ("add", "sub") and len(args) == 2 and kwargs.get("alpha", 1) == 1):
        return operator(*args, **kwargs)
    if base not in FORMS and name not in FORMS:
        raise refusal(f"The operator {base}")

    destinations = [kwargs.pop(output) for output in outputs]
    result = FORMS.get(name, FORMS.get(base, operator))(*args, **kwargs)
    if name not in FORMS:
        return args[0].copy_(result)
    if not destinations:
        return result
    results = [result] if len(destinations) == 1 else result
    filled = tuple(map(_fill, destinations, results))
    return filled[0] if len(filled) == 1 else filled


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _fill(destination: Tensor, values: Tensor) -> Tensor:
    return (destination if destination.shape == values.shape else destination.resize_(values.shape)).copy_(values)


def _one_by_one(name: str, /, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    """Run a `_foreach_` operator on its tensors one at a time."""
    count = len(next(each for each in args if isinstance(each, list | tuple)))
    results = []
    with _Mode():
        for own in zip(*(each if isinstance(each, list | tuple) else [each] * count for each in args)):
            if name.startswith("addc") and len(own) == 4:
                results.append(getattr(own[0], name)(*own[1:3], value=own[3]))
            elif name == "norm":
                results.append(torch.linalg.vector_norm(*own, **kwargs))
            elif name in ("maximum_", "minimum_"):
                results.append(own[0].copy_(getattr(torch, name[:-1])(*own)))
            else:
                results.append(getattr(torch.ops.aten, name)(*own, **kwargs))
    return None if name.endswith("_") else results
