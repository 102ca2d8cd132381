"""Finds monkeypatches. One would change the mathematics without the recipe or an export knowing of it."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from ostro.errors import InputError

_OSTROS = (
    *(f"ostro.model.{name}" for name in ("attention", "embedding", "loss", "transformer", "weights")),
    *(f"ostro.ops.{name}" for name in ("activations", "attention", "cross_entropy", "kernels", "linear", "update")),
    *(f"ostro.optim.{name}" for name in ("adamw", "muon", "schedules")),
)
_TORCHS = ("torch.nn.functional", "torch.nn.modules.linear")
_LIBRARIES = {"ostro", "torch", "numpy", "pydantic", *sys.stdlib_module_names}


def _callables(modules: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """The modules' functions and classes, their own classes' methods, and the functions in their tables."""
    for module in map(importlib.import_module, modules):
        for name, value in vars(module).items():
            is_own_class = isinstance(value, type) and value.__module__ == module.__name__
            members = vars(value) if is_own_class else value if isinstance(value, dict) and name.isupper() else {}
            found = [(name, value), *((f"{name}.{key}", each) for key, each in members.items())]
            yield from ((f"{module.__name__}.{label}", each) for label, each in found if callable(each))


@contextmanager
def refusing_patches(plugin: str) -> Iterator[None]:
    """Enclose the import of a plug-in. What it has patched is put back."""
    before = dict(_callables(_OSTROS + _TORCHS))
    yield
    after = dict(_callables(_OSTROS + _TORCHS))
    if changed := [name for name in before if after.get(name) is not before[name]]:
        for name in changed:
            _put_back(name, before[name])
        raise InputError(
            f"The plug-in {plugin} replaces {changed[0]}, and an export or a count of FLOPs would not know of it. "
            "Register the new part instead, as with @extend.mlp, and name it in the recipe."
        )


def _put_back(name: str, value: Any) -> None:
    module = next(module for module in _OSTROS + _TORCHS if name.startswith(f"{module}."))
    *owners, last = name.removeprefix(f"{module}.").split(".", 1)
    owner: Any = getattr(sys.modules[module], owners[0]) if owners else sys.modules[module]
    if isinstance(owner, dict):
        owner[last] = value
    else:
        setattr(owner, last, value)


def patched_by_script() -> list[str]:
    """The names in Ostro's model and optimizers that stand for someone else's code in this process."""

    def is_foreign(value: Any) -> bool:
        home = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
        home = value.__module__ if isinstance(value, type) else home
        return bool(home) and not str(home).startswith("namedtuple_") and str(home).split(".")[0] not in _LIBRARIES

    imported = tuple(module for module in _OSTROS if module in sys.modules)
    return [name for name, value in _callables(imported) if is_foreign(value)]
