"""Progress of long jobs, sent as log records so that it crosses processes and needs no terminal."""

import logging
import math
import re
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

log = logging.getLogger("ostro.progress")
START, SAVE = "its start", "a save"
_MUTED = ContextVar("muted", default=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that text from data or from a model cannot steer a terminal, now or later."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class Activity:
    """Counts this process's progress, which its heartbeat reports."""

    def __init__(self) -> None:
        self.marks = 0
        self.begin_launch()

    def begin_launch(self) -> None:
        self.passes = self._steps = 0
        self.slowest_step = 0.0  # seconds, without the launch's first, which compiles
        self.waiting_for: str | None = START

    def mark(self) -> None:
        self.marks += 1

    def mark_pass(self, *_: object) -> None:
        self.passes += 1
        self.mark()

    def mark_step(self, seconds: float) -> None:
        if self._steps:
            self.slowest_step = max(self.slowest_step, seconds)
        self._steps += 1
        self.mark()

    def wait_for(self, what: str | None) -> None:
        """Declare a wait that may rightly take long with no sign of progress, or with None end it."""
        self.mark()
        self.waiting_for = what

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        earlier = self.waiting_for
        self.wait_for(what)
        try:
            yield
        finally:
            self.wait_for(earlier)


activity = Activity()


class Progress:
    """Reports how far one task has come: a few times a second at DEBUG, and now and then at INFO."""

    def __init__(self, task: str, total: int, done: int = 0, quiet: bool = False) -> None:
        """A quiet task says nothing unless it takes a while."""
        self.task = task
        self.total = total
        self._quiet = quiet
        self._first = done
        self._began = time.monotonic()
        self._told = -math.inf
        self._announced = self._began if quiet else -math.inf

    def update(self, done: int, detail: str = "") -> None:
        activity.mark()
        now = time.monotonic()
        over = done >= self.total
        if (now - self._told < 0.2 and not over) or (self._quiet and now - self._began < 1):
            return
        level = logging.INFO if (over and not self._quiet) or now - self._announced >= 10 else logging.DEBUG
        self._told = now
        if level == logging.INFO:
            self._announced = now
        text = detail or f"{done / max(self.total, 1):.0%}"
        if self._first < done < self.total:
            text += f"  {clock((now - self._began) * (self.total - done) / (done - self._first))} left"
        state = {"task": self.task, "done": done, "total": self.total, "text": text}
        log.log(level, "%s: %s", self.task, text, extra={"progress": state})


def note(text: str) -> None:
    """Tell the user something about their data, unless notes are `muted`."""
    if not _MUTED.get():
        logging.getLogger("ostro").info("%s", text)


@contextmanager
def muted() -> Iterator[None]:
    """Silence `note` within a block, for a pass over data that another pass reports on."""
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


@contextmanager
def if_slow(message: str, seconds: float = 2) -> Iterator[None]:
    """Say what is being waited for, unless it is over soon."""
    timer = threading.Timer(seconds, log.info, ["%s", message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def warnings_as_logs() -> Iterator[None]:
    """Send warnings to the log, like `logging.captureWarnings`, but only within the block."""

    def show(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
        logging.getLogger("py.warnings").warning("%s:%d: %s: %s", filename, lineno, category.__name__, message)

    previous = warnings.showwarning
    warnings.showwarning = cast(Any, show)
    try:
        yield
    finally:
        warnings.showwarning = previous


def clock(seconds: float) -> str:
    """Format a duration as 0:03:07."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
