"""A plug-in's source files, read once so that what runs is what was hashed, and which hashes a user trusts."""

import ast
import hashlib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_state_path

from ostro.config.recipe import Plugin, Recipe
from ostro.errors import InputError
from ostro.files import digest, replacing

_NEVER_COPIED = {"ostro", "torch", *sys.stdlib_module_names}
log = logging.getLogger("ostro")


@dataclass(frozen=True)
class Code:
    module: str  # the one to import
    folder: Path  # in which the files lie
    files: dict[str, bytes]  # by relative path

    @cached_property
    def sha256(self) -> str:
        return digest([self.module, {name: hashlib.sha256(text).hexdigest() for name, text in self.files.items()}])

    def only_defines(self, others: set[str]) -> bool:
        """Tell whether importing it leaves some `others` files' modules alone: its own statements only bind names.

        If it imports one of those, it must not call anything to do so.
        """
        may_call = others.isdisjoint(self.files)

        def is_harmless(node: ast.AST) -> bool:
            if isinstance(node, ast.FunctionDef) or (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
                return True
            if isinstance(node, ast.ClassDef):
                return all(map(is_harmless, node.body))
            stores = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
            calls = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
            changes = stores or calls or (not may_call and isinstance(node, ast.Call | ast.AugAssign))
            return not changes and all(map(is_harmless, ast.iter_child_nodes(node)))

        return all(is_harmless(ast.parse(text)) for name, text in self.files.items() if name not in others)

    def copy_to(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as scratch:
                scratch.write_bytes(text)


def read_code(plugin: Plugin) -> Code:
    """Read a plug-in's source. With a hash on record, take the original or a run's copy, whichever matches first."""
    original = _folder_of(plugin)
    if plugin.sha256 is None:
        if original is None:
            raise InputError(f"plugins names {plugin.path}, which is neither a .py file nor an installed module.")
        return _read(plugin, original)
    for folder in (original, plugin.copies and Path(plugin.copies)):
        with suppress(InputError):
            if folder and (code := _read(plugin, folder)).sha256 == plugin.sha256:
                return code
    if plugin.copies:
        raise InputError(
            f"The copy of the plug-in {plugin.path} in {plugin.copies} has been edited, damaged or removed. Restore it."
        )
    raise InputError(f"The plug-in {plugin.path} does not have the recipe's sha256. Remove that to take it as it is.")


def with_copies_in(folder: Path, recipe: Recipe) -> Recipe:
    """Copy a recipe's pinned plug-ins, so that a run that has yet to begin is safe from edits to them."""
    plugins = []
    for plugin in recipe.plugins:
        copies = folder.absolute() / f"plugins-{str(plugin.sha256)[:12]}"
        read_code(plugin).copy_to(copies)
        plugins.append(plugin.plain() | {"copies": str(copies)})
    return recipe.with_values({"plugins": plugins})


def _folder_of(plugin: Plugin) -> Path | None:
    """Find the folder that holds a plug-in, without importing anything."""
    if plugin.is_path:
        return Path(plugin.path).expanduser().absolute().parent
    top = plugin.path.partition(".")[0]
    spec = PathFinder.find_spec(top, [*sys.path, str(Path.cwd())]) or find_spec(top)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).parent
    return Path(spec.origin).parent if spec and spec.origin and spec.origin.endswith(".py") else None


def _read(plugin: Plugin, folder: Path) -> Code:
    """Read a plug-in's files. A module brings its whole package, and a file the modules beside it that it imports."""
    module = Path(plugin.path).name.removesuffix(".py") if plugin.is_path else plugin.path
    files = dict[str, bytes]()
    if plugin.is_path and "." in module:
        raise InputError(f"Python cannot import the plug-in {plugin.path}. Leave the dots out of its name.")
    tops = [module.partition(".")[0]]
    for top in tops:  # which grows as helpers are found
        for path in _source_files(folder, top):
            try:
                text = files[path.relative_to(folder).as_posix()] = path.read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read the plug-in {path}: {error.strerror}.") from None
            for name, line in _imports(text) if plugin.is_path else ():
                if name in _NEVER_COPIED or not _is_helper(folder, name):
                    continue
                if line:
                    raise InputError(f"{path}, line {line}: import {name} at the top, so that a loaded model keeps it.")
                if name not in tops:
                    tops.append(name)
    return Code(module, folder, dict(sorted(files.items())))


def _is_helper(folder: Path, name: str) -> bool:
    """Return whether an imported name is a module or a package beside the plug-in.

    As in Python, a folder with no __init__.py gives way to a library of its name.
    """
    if (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file():
        return True
    library = PathFinder.find_spec(name) if (folder / name).is_dir() else None
    return (folder / name).is_dir() and not (library and library.origin) and any((folder / name).rglob("*.py"))


def _source_files(folder: Path, name: str) -> list[Path]:
    module = folder / f"{name}.py"
    is_package = (folder / name).is_dir() and not module.is_file()
    return sorted((folder / name).rglob("*.py")) if is_package else [module]


def _imports(text: bytes) -> Iterator[tuple[str, int | None]]:
    """Yield the top-level names that a file imports, with the line if the import is inside a function."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # which importing it will name
        return
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    late = {id(node) for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        line = getattr(node, "lineno", None) if id(node) in late else None
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], line) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0], line


def _marker(sha256: str) -> Path:
    """Return the file that marks code as trusted. It is the user's own, unlike the token cache, which may be shared."""
    return user_state_path("ostro") / "trusted" / sha256


def is_trusted(sha256: str) -> bool:
    """Return whether the user has trained with this code. Only such code is run without being asked for."""
    return _marker(sha256).exists()


def trust(hashes: Iterable[str]) -> None:
    try:
        for marker in map(_marker, hashes):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    except OSError as error:
        log.warning("Cannot write %s: %s. Other commands will ask for --trust-code.", error.filename, error.strerror)
