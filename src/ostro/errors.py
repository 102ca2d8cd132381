"""The failures that Ostro explains in words. Any other exception is a bug and keeps its traceback."""

import difflib
import importlib
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class OstroError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class InputError(OstroError):
    """A mistake in a recipe, an argument or a file."""

    exit_status = 2


class RunError(OstroError):
    """A run that could not go on."""

    after_signal = False  # its launch had been asked to stop


class Unavailable(InputError, RunError):
    """An input or a device that may be there on another try, so that a job is requeued and not ended."""

    exit_status = 1


class RankFailure(RunError):
    """A rank died, hung or raised an error that the others did not."""

    def __init__(self, message: str, rank: int | None = None, cause: str = "crash") -> None:
        super().__init__(message)
        self.rank = rank
        self.cause = cause


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, passed on once the run is saved, so that a script does not go on with half a model."""

    def __init__(self, result: object) -> None:
        super().__init__("The run is saved, and the same call resumes it.")
        self.result = result


LESS_MEMORY = (
    "Set parallel.activation_checkpointing=all, probes.every=0, or parallel.shard=full with more processes: none "
    "changes the bits. Lower train.micro_batch_size if no step has been saved, or data.seq_len in a new run."
)


def is_out_of_memory(error: Exception) -> bool:
    says_so = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and says_so)


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory. {advice}") from error


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs the package {error.name}. To install it: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """Return the command that installs an extra, by its packages' names, which works wherever Ostro came from."""
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        ostro = distribution("ostro")
    except PackageNotFoundError:  # run from its source folder
        return f"pip install '.[{extra}]'"
    requirements = [line.replace('"', "'").partition(";") for line in ostro.requires or ()]
    packages = [package.strip() for package, _, marker in requirements if f"'{extra}'" in marker]
    installer = ["uv", "pip"] if (ostro.read_text("INSTALLER") or "").strip() == "uv" else ["pip"]
    return shlex.join([*installer, "install", *packages])


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
