"""Where torch's own kernels run, and what is said of an operator that has no portable form."""

from contextlib import AbstractContextManager

from ostro.errors import InputError
from ostro.torch_private import DispatchMode, without_mode


class Interception(DispatchMode):
    """The mode that imposes the arithmetic."""


def natively() -> AbstractContextManager[None]:
    """For the portable forms themselves, and for code that only watches."""
    return without_mode(Interception)


class NotPortable(InputError):
    """An operator, or a use of one, whose bits would depend on the machine."""


def refusal(what: str) -> NotPortable:
    return NotPortable(
        f"{what} has no portable form, so runtime.arithmetic=portable cannot run it. Write it with the operators that "
        "docs/portable.md lists, or use runtime.arithmetic=native."
    )
