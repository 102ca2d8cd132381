"""The log of one launch."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ostro.progress import printable, warnings_as_logs
from ostro.urls import redacted


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record)))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the writes that matter."""


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    ours = logging.getLogger("ostro")
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler.setFormatter(formatter)
    handler.setLevel(logging.INFO)
    level = ours.level
    ours.setLevel(min(ours.getEffectiveLevel(), logging.INFO))
    logging.getLogger().addHandler(handler)
    try:
        with warnings_as_logs():
            yield
    except Exception as error:
        handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": f"{type(error).__name__}: {error}"}))
        raise
    finally:
        logging.getLogger().removeHandler(handler)
        ours.setLevel(level)
        with suppress(OSError):
            handler.close()
