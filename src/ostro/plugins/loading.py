"""Imports plug-ins from their hashed sources, for as long as a recipe needs them, and refuses their monkeypatches."""

import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from ostro.config.recipe import Plugin
from ostro.errors import InputError, OstroError, is_out_of_memory
from ostro.plugins.code import Code, read_code
from ostro.plugins.registry import Registry, in_force
from ostro.urls import redacted

_OSTROS = (
    *(f"ostro.model.{name}" for name in ("attention", "loss", "transformer", "weights")),
    *(f"ostro.ops.{name}" for name in ("activations", "attention", "cross_entropy", "kernels", "linear", "update")),
    *(f"ostro.optim.{name}" for name in ("adamw", "muon", "schedules")),
)
_TORCHS = ("torch.nn.functional", "torch.nn.modules.linear")
_LIBRARIES = {"ostro", "torch", "numpy", "pydantic", *sys.stdlib_module_names}


def loaded(plugins: Sequence[Plugin], failure: type[OstroError] = InputError) -> AbstractContextManager[None]:
    """Run the plug-ins, with what they register in force. An error in their code becomes a `failure`."""
    return running(list(map(read_code, plugins)), failure)


@contextmanager
def running(codes: list[Code], failure: type[OstroError] = InputError) -> Iterator[None]:
    sources = _Sources(codes)
    with ExitStack() as stack:
        if list(sources.codes) != list(_loaded[-1].codes):
            stack.enter_context(sources.importable())
            stack.enter_context(in_force(registry := Registry()))
            _loaded.append(sources)
            stack.callback(_loaded.pop)
            for code in codes:
                registry.loading = code.sha256
                with _blaming(InputError), refusing_patches(code.module):
                    sources.import_plugin(code)
            registry.loading = None
        stack.enter_context(_blaming(failure))
        yield


def codes_in_force() -> dict[str, Code]:
    return _loaded[-1].codes


def shared_values() -> dict[str, Any]:
    """Return the numbers and the texts in the plug-ins' modules, in their classes and in their dictionaries."""
    values: dict[str, Any] = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _loaded[-1].names:
            continue
        owners = {name: vars(module)}
        for key, value in vars(module).items():
            if isinstance(value, type) and value.__module__ == name and not hasattr(value, "on_step"):
                owners[f"{name}.{key}"] = dict(vars(value))
            elif isinstance(value, dict) and not key.startswith("__"):
                owners[f"{name}.{key}"] = value
        for owner, members in owners.items():
            values |= {
                f"{owner}.{key}": repr(each) for key, each in members.items() if isinstance(each, int | float | str)
            }
    return values


def is_a_plugins(error: Exception) -> bool:
    """Return whether an error was raised in a plug-in's code, or in something that this called."""
    return bool(_own_frames(error)) or (isinstance(error, SyntaxError) and error.filename in _loaded[-1].paths)


def describe_failure(error: Exception) -> str:
    """Format an error with only the user's own lines of its traceback."""
    lines = [*traceback.format_exception_only(error), *traceback.format_list(_own_frames(error)[-5:])]
    return redacted("".join(lines).rstrip())


def _own_frames(error: Exception) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _loaded[-1].paths]


@contextmanager
def _blaming(failure: type[OstroError]) -> Iterator[None]:
    try:
        yield
    except OstroError:
        raise
    except Exception as error:
        if not is_a_plugins(error) or is_out_of_memory(error):
            raise
        raise failure(f"A plug-in failed: {describe_failure(error)}") from error


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self.text = text

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


class _Sources:
    """An import hook for the plug-ins' modules, which it serves from memory."""

    def __init__(self, codes: list[Code]) -> None:
        self._modules: dict[str, tuple[Path, bytes]] = {}
        for code in codes:
            for file, text in code.files.items():
                name = _own_name(code, file.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
                path = code.folder / file
                if self._modules.setdefault(name, (path, text))[1] != text:
                    raise InputError(f"Two plug-ins have different files named {file}. Rename one of the two.")
        self.codes = {code.sha256: code for code in codes}
        self.names = {name.partition(".")[0] for name in self._modules}  # of top-level modules
        self.paths = {str(path) for path, _ in self._modules.values()}

    def import_plugin(self, code: Code) -> None:
        name = _own_name(code, code.module)
        if name not in self._modules:
            raise InputError(f"There is no plug-in {code.module} in {code.folder}: it has no source file.")
        importlib.import_module(name)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name in self._modules:
            path, text = self._modules[name]
            return spec_from_file_location(name, path, loader=_Loader(name, str(path), text))
        if any(module.startswith(f"{name}.") for module in self._modules):  # a folder with no __init__.py
            return ModuleSpec(name, None, is_package=True)
        return None

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Install the hook for a block, and put aside a script's own imports of the same modules meanwhile."""

        def take_out() -> dict[str, Any]:
            return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self.names}

        theirs = take_out()
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            take_out()
            sys.modules.update(theirs)


_loaded = [_Sources([])]  # innermost last


def _own_name(code: Code, module: str) -> str:
    """Choose a module's import name, so that a lone statistics.py or datasets.py does not hide that library."""
    if f"{module}.py" not in code.files:
        return module
    library = PathFinder.find_spec(module, [sysconfig.get_path("purelib")])
    is_taken = module in sys.stdlib_module_names or (library and library.submodule_search_locations)
    return f"_plugin_{module}" if is_taken or module == "ostro" else module


def _callables(modules: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the modules' functions and classes, their own classes' methods, and the functions in their tables."""
    for module in map(importlib.import_module, modules):
        for name, value in vars(module).items():
            is_own_class = isinstance(value, type) and value.__module__ == module.__name__
            members = vars(value) if is_own_class else value if isinstance(value, dict) and name.isupper() else {}
            found = [(name, value), *((f"{name}.{key}", each) for key, each in members.items())]
            yield from ((f"{module.__name__}.{label}", each) for label, each in found if callable(each))


@contextmanager
def refusing_patches(plugin: str) -> Iterator[None]:
    """Enclose the import of a plug-in, and undo and refuse any monkeypatch that it makes."""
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
    """List the names in Ostro's model and optimizers that other code has monkeypatched in this process."""

    def is_foreign(value: Any) -> bool:
        home = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
        home = value.__module__ if isinstance(value, type) else home
        return bool(home) and not str(home).startswith("namedtuple_") and str(home).split(".")[0] not in _LIBRARIES

    imported = tuple(module for module in _OSTROS if module in sys.modules)
    return [name for name, value in _callables(imported) if is_foreign(value)]
