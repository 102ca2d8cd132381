"""YAML in and out, as plain values, within limits that keep a bad file from hanging the loader."""

import io
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.scalarbool import ScalarBoolean

from ostro.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MIN_VALUE_BYTES = 16  # that a value counts for, once aliases are expanded
EXPANSION = 4  # of the limit on a file, by its aliases

Lines = dict[str, int]


def read_yaml(path: Path, original: Path | None = None) -> tuple[Any, Lines]:
    """Read a recipe file. A run's may exceed the size limit by twice the size of the `original` that it copies."""
    limit = MAX_BYTES + (2 * original.stat().st_size if original and original.is_file() else 0)
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    if len(content) > limit:
        raise InputError(f"{path} is over the {limit // 1024} KiB that a recipe may have. Is it data?")
    return parse_yaml(content, str(path), limit)


def parse_yaml(content: bytes | str, origin: str, limit: int = MAX_BYTES) -> tuple[Any, Lines]:
    """Parse a document. Return its value, and the line of each dotted key in it."""
    try:
        depth = 0
        for event in YAML(pure=True).parse(content):
            if isinstance(event, CollectionStartEvent):
                depth += 1
            elif isinstance(event, CollectionEndEvent):
                depth -= 1
            if getattr(event, "tag", None):
                raise InputError(f"{origin}, line {event.start_mark.line + 1}: a recipe takes no `!` tags. Use quotes.")
            if depth > MAX_DEPTH:
                raise InputError(f"{origin} is nested deeper than the {MAX_DEPTH} levels that a recipe may be.")
        with warnings.catch_warnings(action="ignore"):
            document = YAML(pure=True).load(content)
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(_explain(error, origin)) from None
    return _plain(document, origin, EXPANSION * limit)


def _explain(error: Exception, origin: str) -> str:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
    if mark is None or problem is None:
        return f"{origin} is not YAML in UTF-8 or UTF-16: {str(error).splitlines()[0]}."
    where = f"{origin}, line {mark.line + 1}"
    if isinstance(error, DuplicateKeyError):
        return f"{where}: {problem.partition(' with value')[0]}. Keep one of the two."
    if "\\t" in problem:
        return f"{where}: YAML does not allow a tab here. Use spaces."
    return f"{where}: {problem}. Check the indentation, and quote text that has any of *:#{{}}[] in it."


def _plain(document: Any, origin: str, limit: int) -> tuple[Any, Lines]:
    lines: Lines = {}
    size = 0

    def convert(node: Any, path: tuple[str, ...], line: int) -> Any:
        nonlocal size
        lines[key := ".".join(path)] = line
        size += max(MIN_VALUE_BYTES, len(key) // EXPANSION + (len(node) if isinstance(node, str) else 0))
        if len(path) > MAX_DEPTH or size > limit:  # aliases can multiply a small file
            raise InputError(f"{origin} expands to over {limit // 1024:,} KiB or {MAX_DEPTH} levels.")
        if isinstance(node, dict | list):
            places = getattr(getattr(node, "lc", None), "data", None) or {}
            values = {
                str(name): convert(item, (*path, str(name)), places.get(name, [line - 1])[0] + 1)
                for name, item in (node.items() if isinstance(node, dict) else enumerate(node))
            }
            return values if isinstance(node, dict) else list(values.values())
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        for kind in (int, float):
            if isinstance(node, kind):
                return kind(node)
        return None if node is None else str(node)

    return convert(document, (), 1), lines


def dump_yaml(value: Any) -> str:
    writer = YAML(typ="safe", pure=True)
    text = io.StringIO()
    writer.default_flow_style = False
    writer.width = 4096
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(value, text)
    return text.getvalue()
