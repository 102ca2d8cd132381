"""Shows the log on standard error: live bars on a terminal, and plain lines elsewhere."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ostro.progress import printable, warnings_as_logs


class _Plain(logging.Handler):
    """Prints log records as plain lines. Library warnings go to the run's log file only."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.name.startswith("ostro") or record.levelno >= logging.ERROR

    def handle(self, record: logging.LogRecord) -> bool:
        with suppress(OSError):  # the terminal has hung up, and the run must still be saved
            return super().handle(record)
        return False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            print(self.line(record), file=sys.stderr, flush=True)

    def line(self, record: logging.LogRecord) -> str:
        return printable(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage())

    def end(self) -> None:
        pass


class _Live(_Plain):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        super().__init__()
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[text]}", markup=False),
        )
        self.bars = Progress(
            *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
        )
        self.tasks: dict[str, Any] = {}
        self.pulse = self.bars.add_task("working", total=None, text="")  # shown while no task is
        self.timer = threading.Timer(2, self.bars.start)
        self.timer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if not (state := getattr(record, "progress", None)):
            if record.levelno >= logging.INFO:
                style = "yellow" if record.levelno > logging.INFO else None
                self.bars.console.print(
                    self.line(record), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
                )
            return
        if state["task"] not in self.tasks:
            self.bars.start()
            self.tasks[state["task"]] = self.bars.add_task(printable(state["task"]), text="")
        self.bars.update(self.tasks[state["task"]], completed=state["done"], total=state["total"], text=state["text"])
        if state["done"] >= state["total"]:
            self.bars.remove_task(self.tasks.pop(state["task"]))
        self.bars.update(self.pulse, visible=not self.tasks)

    def end(self) -> None:
        self.timer.cancel()
        self.timer.join()
        if self.bars.live.is_started:
            with suppress(OSError):  # the terminal has hung up
                self.bars.stop()


@contextmanager
def showing_log() -> Iterator[None]:
    handler = _Live() if sys.stderr.isatty() and is_main() else _Plain()
    ours = logging.getLogger("ostro")
    level = ours.level
    logging.getLogger().addHandler(handler)
    ours.setLevel(logging.DEBUG if is_main() else logging.CRITICAL)
    try:
        with warnings_as_logs():
            yield
    finally:
        handler.end()
        logging.getLogger().removeHandler(handler)
        ours.setLevel(level)


class TextStream:
    """Writes text to standard output as it comes. The bars end first, since they would draw over it."""

    def __init__(self, opening: str) -> None:
        self.unwritten = opening
        self._out = sys.stdout

    def __call__(self, piece: str) -> None:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, _Plain):
                handler.end()
        print(printable(self.unwritten + piece), end="", file=self._out, flush=True)
        self.unwritten = ""


def is_main() -> bool:
    """Return whether this process prints. Under torchrun, only rank 0 does."""
    from ostro.runtime.worker import under_torchrun  # imports psutil, which --help does without

    return not under_torchrun() or os.environ.get("RANK") == "0"
