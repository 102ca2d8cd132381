"""The kinds of value that a recipe holds."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from enum import Enum, auto
from itertools import pairwise
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from ostro.errors import InputError
from ostro.urls import hide

T = TypeVar("T")


class UnusedKey(InputError, ValueError):
    """A key that has been changed, and has no effect."""

    def __init__(self, message: str, key: str = "", default: Any = None) -> None:
        super().__init__(message)
        self.key = key
        self.default = default


# A key's properties stand in its field's annotation, as in `threads: Annotated[Count, Trait.FREE_UNTIL_A_STEP]`. A key
# with none decides the bits, so a resume may not change it. What a section has, all of its keys have.


class Trait(Enum):
    NO_BITS = auto()  # It never reaches the weights. Paths have this too: the files' contents are compared instead.
    NO_PORTABLE_BITS = auto()  # It decides the bits only under `runtime.arithmetic: native`.
    NO_SHAPES = auto()  # The same weights fit whatever its value, so a fork or `model.from` may change it.
    ONLY_ROUNDING = auto()  # A resume may change it, and then agrees with an unbroken run only to rounding.
    FREE_UNTIL_A_STEP = auto()  # A resume may change it as long as no step has been kept.
    DECIDES_KERNELS = auto()  # An override of it discards the kernels that a resolved recipe names.
    ANEW_IN_A_FORK = auto()  # A fork's loader leaves the parent's value out. `setup.forking` takes it if it fits.
    REPLACED_WHOLE = auto()  # A later mapping replaces an earlier one, and is not merged with it.
    EVERYDAY = auto()  # The reference lists it first. Unlike the others, this does not pass from a section to its keys.
    WRITTEN_BY_OSTRO = auto()  # Only a resolved recipe has it, so the reference lists it last.


@dataclass(frozen=True)
class OneOf:
    """Setting a key of this group discards the others that earlier layers of the recipe set, if they `yield`."""

    group: str
    yields: bool = True


@dataclass(frozen=True)
class Needs:
    """The key has an effect only if the value of its sibling `key` passes a test.

    Otherwise it is refused, or discarded if it came in an earlier layer of the recipe than that value.
    """

    key: str
    test: Callable[[Any], bool]
    words: str


class ReplacedBy:
    """The key is discarded when a later layer of the recipe sets one of these."""

    def __init__(self, *keys: str) -> None:
        self.keys = keys


@dataclass(frozen=True)
class Shorthand:
    """Plain text stands for a mapping that has it under `key`."""

    key: str

    def expand(self, value: Any) -> Any:
        return {self.key: value} if isinstance(value, str) else value


def shorthand(key: str, accepted: Any) -> tuple[Any, ...]:
    return Shorthand(key), BeforeValidator(Shorthand(key).expand, json_schema_input_type=accepted)


class Section(BaseModel):
    """A group of keys. Unknown keys and non-finite numbers are refused; docstrings describe the keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        populate_by_name=True,
        defer_build=True,
    )

    @model_validator(mode="after")
    def _needs_are_met(self) -> Self:
        for key in self.model_fields_set:
            for need in type(self).model_fields[key].metadata:
                if isinstance(need, Needs):
                    self.refuse_unused(key, not need.test(getattr(self, need.key)), need.words)
        return self

    def refuse_unused(self, key: str, unused: bool, needs: str) -> None:
        """Raise `UnusedKey` if a key is `unused` and differs from its default."""
        if unused and getattr(self, key) != (default := type(self).model_fields[key].default):
            raise UnusedKey(f"has `{key}`, which has no effect without {needs}", key, default)

    def plain(self) -> dict[str, Any]:
        """Return the section as it is written in YAML."""
        return self.model_dump(mode="json", by_alias=True)


def _whole(value: Any) -> int:
    """Read 2e9 as an integer, exactly, and refuse 1.5 and `true`."""
    try:
        number = Decimal(str(value))
        if number.is_finite() and number.adjusted() < 40 and number == number.to_integral_value():
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError("should be a whole number")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def rising(column: int, form: str) -> AfterValidator:
    """Return a validator of a list of pairs, each of which has a step in this column."""

    def check(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        if not pairs or any(earlier[column] >= later[column] for earlier, later in pairwise(pairs)):
            raise ValueError(f"should be [{form}, ...] with the steps in rising order")
        return pairs

    return AfterValidator(check)


Natural = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]

Place = Annotated[str, AfterValidator(hide)]  # may be a URL, whose secrets a recipe never holds
Options = Annotated[dict[str, Any], AfterValidator(hide)]
Stages = Annotated[list[tuple[T, Count]], rising(1, "[value, until_step]")]
Cadence = Natural | Stages[Natural]


def value_at(setting: T | list[tuple[T, int]], step: int) -> T:
    """Return the value of a constant or of `[[value, until], ...]` at a step. The last stage never ends."""
    if not isinstance(setting, list):
        return setting
    return next((value for value, until in setting if step <= until), setting[-1][0])


def is_due(cadence: int | list[tuple[int, int]], step: int) -> bool:
    """Return whether something that happens `every` so many steps happens at this one. 0 means never."""
    every = value_at(cadence, step)
    return every > 0 and step % every == 0


# Keys that name a built-in part or a plug-in's: `sine`, or `{name: sine, frequency: 2}` with its options.
Choice = str | dict[str, Any]
BUILT_IN: dict[str, tuple[str, ...]] = {
    "mlp": (),
    "attention": (),
    "norm": ("layer", "rms", "rms_offset"),
    "block": (),
    "embedding": (),
    "head": (),
    "objective": ("distill", "dpo", "grpo"),
    "reward": ("exact",),
    "update": (),
    "optimizer": ("adamw", "muon"),
    "schedule": ("cosine", "linear", "constant", "wsd", "1-sqrt"),
    "loss": (),
    "callback": (),
    "task": ("perplexity", "wikitext", "wikitext-2", "wikitext-103", "lambada"),
    "reader": ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"),
    "tracker": (),
    "statistic": ("moments", "histogram", "units", "range", "expert_load", "router_entropy"),
}
REPLACEABLE = ("objective", "reward")  # whose built-in parts take options, and give way to a plug-in's of their name
WITHOUT_PLUGINS = {"plugins": False}  # a context of validation, in which any other name is a mistake


def name_of(choice: Choice) -> str:
    return choice if isinstance(choice, str) else choice["name"]


def options_of(choice: Choice) -> dict[str, Any]:
    return {} if isinstance(choice, str) else {key: value for key, value in choice.items() if key != "name"}


def is_plugin(kind: str, choice: object) -> bool:
    return isinstance(choice, str | dict) and name_of(choice) not in BUILT_IN[kind]


def check_name(kind: str, choice: Choice, info: ValidationInfo) -> Choice:
    """Validate a choice's name. A plug-in's name and options are checked once its code has been loaded."""
    if isinstance(choice, dict) and not isinstance(choice.get("name"), str):
        raise ValueError("should have a `name` beside its options")
    name = name_of(choice)
    options = options_of(choice)
    if name in BUILT_IN[kind] and options and kind not in REPLACEABLE:
        raise ValueError(f"gives options to {name}, which takes none")
    if name not in BUILT_IN[kind] and info.context == WITHOUT_PLUGINS:
        built_in = "".join(f"{each!r}, " for each in BUILT_IN[kind])
        raise ValueError(f"should be {built_in and f'{built_in}or '}a name that a file in `plugins` registers")
    return hide(choice) if options else name


def named(kind: str) -> tuple[Any, ...]:
    """Return the annotations of a key that takes a choice of this kind."""
    examples = Field(examples=list(BUILT_IN[kind]) or None)
    return AfterValidator(lambda choice, info: check_name(kind, choice, info)), examples, Shorthand("name")
