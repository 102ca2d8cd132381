"""What the plug-ins of the recipe at hand have registered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ostro.config.choices import BUILT_IN
from ostro.errors import InputError, nearest

T = TypeVar("T")


class Registered(NamedTuple):
    value: Any
    sha256: str  # of the plug-in's code


@dataclass
class Registry:
    entries: dict[tuple[str, str], Registered] = field(default_factory=dict)
    loading: str | None = None  # the hash of the plug-in that is being imported


_registries = [Registry()]
_unlisted: set[tuple[str, str]] = set()  # registered by a script, or by a file that a script imported


@contextmanager
def in_force(registry: Registry) -> Iterator[None]:
    _registries.append(registry)
    try:
        yield
    finally:
        _registries.pop()


def register(kind: str, name: str) -> Callable[[T], T]:
    if not isinstance(name, str):
        raise TypeError(f'extend.{kind} takes a name, as in @extend.{kind}("mine")')
    if name in BUILT_IN[kind]:
        raise ValueError(f"{name} is a built-in {kind}. Choose another name")

    def add(value: T) -> T:
        registry = _registries[-1]
        if registry.loading is None:
            _unlisted.add((kind, name))
        elif (kind, name) in registry.entries:
            raise ValueError(f"the {kind} {name} is registered twice. Rename one of the two")
        else:
            registry.entries[kind, name] = Registered(value, registry.loading)
        return value

    return add


def find(kind: str, name: str) -> Registered:
    entries = _registries[-1].entries
    if (kind, name) in entries:
        return entries[kind, name]
    if (kind, name) in _unlisted:
        raise InputError(
            f"The {kind} {name} was registered outside the recipe's plug-ins, where other ranks and a resume would not "
            "find it. Put it in a file, and list that under `plugins`."
        )
    known = [*BUILT_IN[kind], *(other for its_kind, other in entries if its_kind == kind)]
    advice = f"Did you mean {nearest(name, known)}?" if known else f'Register it with @extend.{kind}("{name}").'
    raise InputError(f"No plug-in of the recipe registers the {kind} {name}. {advice}")
