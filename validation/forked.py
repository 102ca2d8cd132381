"""Has the launcher fork its ranks, so that a launch does not wait for each to import torch. All else is as usual."""

import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runtime import worker
from ostro.runtime.watchdog import STOP_SIGNALS

PRELOAD = [
    "ostro.tools.train",
    "ostro.train.loop",
    "ostro.tools.report.run_page",
    "ostro.parallel.fsdp",
    "torch._dynamo",
]
PRELOAD += ["fsspec.implementations.local"]  # no thread may be in the middle of an import at a fork


def forked_ranks(prepare: Callable[[int], object] | None = None) -> Any:
    """A context manager. `prepare` is called in each rank with its local rank."""
    return patch("ostro.runtime.launch.start_worker", partial(_ForkedWorker, prepare))


class _ForkedWorker:
    """As much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, prepare: Callable[[int], object] | None, environment: dict[str, str]) -> None:
        (their_input, own_output), (own_input, their_output) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            _be_a_worker(their_input, their_output, prepare, environment)
        os.close(their_input)
        os.close(their_output)
        self.stdin, self.stdout = os.fdopen(own_output, "w"), os.fdopen(own_input)
        self._status = 0
        self._ended = threading.Event()
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self) -> None:
        self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._ended.set()

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired("rank", timeout or 0)
        return self._status

    def send_signal(self, number: int) -> None:
        if not self._ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def __enter__(self) -> "_ForkedWorker":
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
        self.stdout.close()


def _be_a_worker(
    orders: int, reports: int, prepare: Callable[[int], object] | None, environment: dict[str, str]
) -> None:
    try:
        os.setsid()
        os.dup2(orders, 0)
        os.dup2(reports, 1)
        os.closerange(3, 1024)  # the run's lock, and the pipes to the other ranks
        sys.stdin = os.fdopen(0, closefd=False)
        os.environ.update(environment)
        logging.getLogger().handlers.clear()
        for each in (*vars(RunFolder).values(), *vars(Checkpoint).values()):
            if isinstance(
                each, cached_property
            ):  # Python 3.11 gives it a lock, which the mirror's thread may have held
                vars(each)["lock"] = threading.RLock()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        if prepare:
            prepare(int(environment["LOCAL_RANK"]))
        worker.main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
