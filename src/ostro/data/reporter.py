"""Progress and notes from data preparation."""

from collections.abc import Callable
from typing import Protocol


class Reporter(Protocol):
    """Whoever wants to know how preparation is going."""

    def note(self, text: str) -> None: ...

    def task(self, name: str, total: int) -> Callable[[int], None]: ...


class Silent:
    def note(self, text: str) -> None:
        pass

    def task(self, name: str, total: int) -> Callable[[int], None]:
        return lambda done: None
