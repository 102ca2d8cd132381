"""JSON files that carry their own checksum, so that damage is not taken for content."""

from pathlib import Path
from typing import Any

from ostro.errors import InputError
from ostro.files import digest, read_json, write_json


def write_sealed(path: Path, value: dict[str, Any], durable: bool = False) -> None:
    write_json(path, value | {"checksum": digest([path.name, value])}, durable)


def read_sealed(path: Path, accept_unsealed: bool = False) -> dict[str, Any] | None:
    """None if the file is missing or damaged. Ostro 0.1 wrote its files without a checksum."""
    try:
        value = read_json(path)
    except InputError:
        return None
    if "checksum" not in value:
        return value if accept_unsealed else None
    checksum = value.pop("checksum")
    return value if checksum == digest([path.name, value]) else None
