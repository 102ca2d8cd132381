"""The failures that Ostro explains in words. Any other exception is a bug and keeps its traceback."""

import importlib
from types import ModuleType


class OstroError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class InputError(OstroError):
    """A mistake in a recipe, an argument or a file."""

    exit_status = 2


class RunError(OstroError):
    """A run that could not go on."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}. In Ostro's folder, run: pip install '.[{extra}]'"
        ) from None
