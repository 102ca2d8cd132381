"""What the plug-ins of the recipe at hand have registered, and their options."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ostro.config.fields import BUILT_IN, REPLACEABLE, Choice, name_of, options_of
from ostro.config.yaml_text import parse_yaml
from ostro.errors import InputError, nearest
from ostro.urls import redacted, reveal

T = TypeVar("T")

_CONFIG_NAMES = ("config", "cfg", "conf", "c", "args")
# For each kind, how many leading parameters Ostro fills, and which others it fills by name.
_SUPPLIED: dict[str, tuple[int, tuple[str, ...]]] = {
    "mlp": (1, ("layer",)),
    "attention": (1, ("layer",)),
    "norm": (1, ("layer",)),
    "block": (1, ("layer",)),
    "embedding": (1, ()),
    "head": (1, ()),
    "objective": (1, ()),
    "reward": (2, ()),
    "update": (1, ()),
    "optimizer": (1, ("lr", "weight_decay")),
    "schedule": (2, ()),
    "loss": (2, ()),
    "callback": (0, ()),
    "task": (1, ("data", "limit")),
    "reader": (1, ()),
    "tracker": (1, ()),
}
_RULES = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)
_Parameter = inspect.Parameter


class Registered(NamedTuple):
    value: Any
    sha256: str  # of the plug-in's code


@dataclass
class Registry:
    entries: dict[tuple[str, str], Registered] = field(default_factory=dict)
    loading: str | None = None  # the hash of the plug-in that is being imported


_registries = [Registry()]
_built_in: dict[tuple[str, str], Registered] = {}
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
    if name in BUILT_IN[kind] and kind not in REPLACEABLE:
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


def built_in(kind: str, name: str) -> Callable[[T], T]:
    """Register one of Ostro's own parts, of a kind that is `REPLACEABLE`."""
    return lambda value: _built_in.setdefault((kind, name), Registered(value, "")).value


def find(kind: str, name: str) -> Registered:
    entries = _built_in | _registries[-1].entries
    if (kind, name) in entries:
        return entries[kind, name]
    if (kind, name) in _unlisted:
        raise InputError(
            f"The {kind} {name} was registered outside the recipe's plug-ins, where other ranks and a resume would not "
            "find it. Put it in a file, and list that under `plugins`."
        )
    known = list(dict.fromkeys([*BUILT_IN[kind], *(other for its_kind, other in entries if its_kind == kind)]))
    advice = f"Did you mean {nearest(name, known)}?" if known else f'Register it with @extend.{kind}("{name}").'
    raise InputError(f"No plug-in of the recipe registers the {kind} {name}. {advice}")


def bound(kind: str, choice: Choice, key: str = "") -> partial[Any]:
    """Return a registered part with its validated options bound. `key` is where the recipe has them.

    The options are the parameters of its function or its class.
    """
    name = name_of(choice)
    function = find(kind, name).value
    return partial(function, **_validated(kind, name, function, reveal(options_of(choice)), key or name))


def typed_options(kind: str, choice: Choice) -> dict[str, Any]:
    """Return a choice's options, typed as a recipe can hold them. Paths and other objects stay as they were written."""

    def plain(written: Any, typed: Any) -> Any:
        if isinstance(written, dict) and isinstance(typed, dict):
            return {name: plain(value, typed.get(name)) for name, value in written.items()}
        return typed if isinstance(written, str) and type(typed) in (bool, int, float) else written

    return plain(options_of(choice), bound(kind, choice).keywords)


def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def size_parameter(norm: Callable[..., Any]) -> str | None:
    """Name a norm's size parameter: the one after `config` unless that is an option, or else the first, as in torch."""
    parameters = [each for each in inspect.signature(norm).parameters.values() if each.name != "layer"]
    if parameters and parameters[0].name not in _CONFIG_NAMES:
        return parameters[0].name
    second = next(iter(parameters[1:]), None)
    is_size = (
        second and second.kind is not second.VAR_KEYWORD and (second.default is second.empty or second.name == "size")
    )
    return second.name if second and is_size else None


def _validated(kind: str, name: str, function: Callable[..., Any], given: dict[str, Any], key: str) -> dict[str, Any]:
    leading, by_name = _SUPPLIED[kind]
    parameters = list(inspect.signature(function).parameters.values())
    takes_any = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters) and not _is_bare(function)
    fixed = [each for each in parameters if each.kind not in (_Parameter.VAR_KEYWORD, _Parameter.VAR_POSITIONAL)]
    if kind == "norm":
        by_name = (*by_name, size_parameter(function) or "")
    own = {each.name: each for each in fixed[leading:] if each.name not in by_name}
    for option in given:
        if option in by_name:
            setting = {"lr": "optim.lr", "weight_decay": "optim.weight_decay"}.get(option)
            raise InputError(
                f"{key}.{option} is given by Ostro. " + (f"Set {setting}." if setting else "Leave it out.")
            )
        if option not in own and not takes_any:
            advice = f"Did you mean {nearest(option, own)}?" if own else "It takes none."
            raise InputError(f"{key}.{option} is no option of the {kind} {name}. {advice}")
    for option, parameter in own.items():
        if parameter.default is _Parameter.empty and option not in given:
            raise InputError(f"{key}.{option} is missing: the {kind} {name} has no default for it.")
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # an annotation that only a type checker can resolve
        hints = get_type_hints(function.__init__ if isinstance(function, type) else function, include_extras=True)  # type: ignore[misc]
    return {
        option: _value(f"{key}.{option}", value, hints.get(option) or _type_of_default(own.get(option)))
        for option, value in given.items()
    }


def _is_bare(function: Callable[..., Any]) -> bool:
    """Return whether a module inherits `nn.Module`'s constructor, whose **kwargs refuse everything."""
    return isinstance(function, type) and function.__init__.__qualname__ == "Module.__init__"  # type: ignore[misc]


def _type_of_default(parameter: _Parameter | None) -> Any:
    default = parameter.default if parameter else None
    if type(default) is int:
        return int | float
    return type(default) if type(default) in (bool, float, str, tuple, list) else Any


def _value(key: str, value: Any, wanted: Any) -> Any:
    if wanted in (Any, dict) and isinstance(value, dict):
        return {name: _value(f"{key}.{name}", item, Any) for name, item in value.items()}
    if wanted is Any and isinstance(value, str):  # an override's value is text until its type is known
        with suppress(InputError):
            if isinstance(parsed := parse_yaml(value, key)[0], bool | int | float):
                return parsed
    try:
        return TypeAdapter(tuple[wanted], config=_RULES).validate_python([value])[0]
    except ValidationError as error:
        wish = error.errors()[0]["msg"].removeprefix("Input ")
        raise InputError(redacted(f"{key}: {value!r} {wish}.")) from None
