"""run.json: the resolved recipe, and what it does not say. It hashes itself, and has a backup beside it."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ostro.data.record import DataRecord
from ostro.errors import InputError
from ostro.files import check_format, read_json, to_json
from ostro.runs.checkpoint import is_sealed, write_sealed
from ostro.urls import hide

log = logging.getLogger("ostro")
FORMAT = 3  # format 2 has no kernels in its recipe, and format 1 no recipe, no hash and no backup
NAME = "run.json"
BACKUP = "run.backup.json"
_FORMAT_1_KEYS = {"tokenizer", "data", "origin", "lineage", "inherited_rollbacks", "draw_offsets"}


@dataclass(frozen=True, kw_only=True)
class RunRecord(DataRecord):
    """A run's metadata beyond its recipe. A default is what an earlier release meant by leaving the key out."""

    format: int = FORMAT
    tokenizer: str  # its digest
    tokenizer_files: dict[str, str] | None = None  # the hash of each
    origin: dict[str, int]  # the step and the totals that the run begins from
    layouts: list[list[list[Any]]] | None = None  # where each file lies in each source's stream
    scored_text: dict[str, str] = field(default_factory=dict)  # a hash for each validation set and task
    new_tokens: dict[str, list[int]] | None = None  # by id, the pieces that spelled each, if the weights grew
    start_length: int | None = None  # that the weights of `model.from` were trained on, if they were a run's
    permanent: list[list[Any]] = field(default_factory=list)  # earlier cadences, each with its last step
    chosen: list[str] | None = None  # the keys that its author set
    # The rest is a fork's.
    lineage: list[dict[str, Any]] = field(default_factory=list)  # a link to each ancestor, the oldest first
    inherited_rollbacks: list[dict[str, Any]] = field(default_factory=list)
    draw_offsets: list[int] | None = None
    order: dict[str, Any] | None = None


class Unreadable(InputError):
    """A run.json that is missing or damaged, as opposed to one of a newer format."""


def write(path: Path, record: dict[str, Any]) -> None:
    write_sealed(path, json.loads(to_json(record | {"format": FORMAT})))


def read(folder: Path) -> dict[str, Any]:
    try:
        return _read(folder / NAME)
    except Unreadable as error:
        try:
            record = _read(folder / BACKUP)
        except Unreadable:
            raise Unreadable(
                f"{error}. Restore it to resume or fork this run. Its checkpoints can still be evaluated and "
                "exported, and model.from starts a new run from them."
            ) from None
        log.warning("%s. Using %s in its place.", error, BACKUP)
        return record


def is_whole(folder: Path) -> bool:
    """Tell whether run.json and its backup are intact, equal and of today's format."""
    try:
        return (record := _read(folder / NAME))["format"] == FORMAT and record == _read(folder / BACKUP)
    except Unreadable:
        return False


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise Unreadable(f"{path} is missing")
    try:
        record = read_json(path)
    except InputError as error:
        raise Unreadable(str(error).rstrip(".")) from None
    version = record.get("format")
    if record.get("sha256") is not None or version in (2, FORMAT):
        if not is_sealed(record):
            raise Unreadable(f"{path} has been edited or damaged: it does not match its hash")
    elif not isinstance(version, int) or (version == 1 and not record.keys() >= _FORMAT_1_KEYS):
        raise Unreadable(f"{path} has been edited or damaged: it lacks keys that every run has")
    record.pop("sha256", None)
    if version not in (1, 2):
        check_format(record, FORMAT, path)
    return record if version == FORMAT else hide(record)
