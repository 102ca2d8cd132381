"""Which code a user has trained with, by its hash. Only that is run without being asked for."""

import logging
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_state_path

log = logging.getLogger("ostro")


def _marker(sha256: str) -> Path:
    """In the user's own folder, and not in the token cache, which a team may share."""
    return user_state_path("ostro") / "trusted" / sha256


def is_trusted(sha256: str) -> bool:
    return _marker(sha256).exists()


def trust(hashes: Iterable[str]) -> None:
    try:
        for marker in map(_marker, hashes):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    except OSError as error:
        log.warning("Cannot write %s: %s. Other commands will ask for --trust-code.", error.filename, error.strerror)
