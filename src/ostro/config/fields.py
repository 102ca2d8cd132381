"""The kinds of value that a recipe holds."""

from decimal import Decimal, InvalidOperation
from itertools import pairwise
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ostro.errors import InputError
from ostro.urls import hide

T = TypeVar("T")


class IdleKey(InputError, ValueError):
    """A key that has been changed, and has no effect."""

    def __init__(self, message: str, key: str = "", default: Any = None) -> None:
        super().__init__(message)
        self.key = key
        self.default = default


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

    def refuse_idle(self, key: str, idle: bool, needs: str) -> None:
        """A key that has been changed must have an effect."""
        if idle and getattr(self, key) != (default := type(self).model_fields[key].default):
            raise IdleKey(f"has `{key}`, which has no effect without {needs}", key, default)

    def plain(self) -> dict[str, Any]:
        """The section as it is written in YAML."""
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


def _ascending(stages: list[tuple[T, int]]) -> list[tuple[T, int]]:
    if not stages or any(earlier[1] >= later[1] for earlier, later in pairwise(stages)):
        raise ValueError("should be [[value, until_step], ...] with the steps in rising order")
    return stages


Natural = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]

Place = Annotated[str, AfterValidator(hide)]  # may be a URL, whose secrets a recipe never holds
Options = Annotated[dict[str, Any], AfterValidator(hide)]
Stages = Annotated[list[tuple[T, Count]], AfterValidator(_ascending)]
Cadence = Natural | Stages[Natural]


def value_at(setting: T | list[tuple[T, int]], step: int) -> T:
    """The value of a constant or of `[[value, until], ...]` at a step. The last stage never ends."""
    if not isinstance(setting, list):
        return setting
    return next((value for value, until in setting if step <= until), setting[-1][0])


def is_due(cadence: int | list[tuple[int, int]], step: int) -> bool:
    """Whether something that happens `every` so many steps happens at this one. 0 means never."""
    every = value_at(cadence, step)
    return every > 0 and step % every == 0
