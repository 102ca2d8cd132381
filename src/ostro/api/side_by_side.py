"""Trains several runs at once, each in processes of its own. A thread of this one looks after each job."""

import logging
import queue
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ostro.api.grids import GridPoint
from ostro.api.training import Request, train_as_rank
from ostro.config.recipe import Recipe
from ostro.runtime.launch import launch_workers, on_stop_signals
from ostro.setup.sharing import Sharing
from ostro.train.result import TrainResult

if TYPE_CHECKING:
    from ostro.runtime.world import World

Attend = Callable[[int, Callable[[], TrainResult]], bool]  # a point's index and its training -> whether to go on


class SideBySide:
    def __init__(
        self, points: list[GridPoint], recipe_of: Callable[[GridPoint], Recipe], sharing: Sharing, began: float
    ) -> None:
        self.points = points
        self.recipe_of = recipe_of
        self.sharing = sharing
        self.began = began
        self._waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._workers: dict[int, list[subprocess.Popen[str]]] = {}  # by job
        self._current = threading.local()
        self._ending = False
        self._signals: list[int] = []

    def run(self, attend: Attend) -> None:
        """Runs begin in the grid's order. A signal reaches all that are under way, and no other begins."""
        for index in range(len(self.points)):
            self._waiting.put(index)
        with self._naming_messages(), on_stop_signals(self._on_signal), ThreadPoolExecutor(self.sharing.jobs) as pool:
            try:
                for job in [pool.submit(self._work, job, attend) for job in range(self.sharing.jobs)]:
                    job.result()
            finally:
                self._ending = True
                self._send(signal.SIGKILL if self._signals.count(signal.SIGINT) > 1 else signal.SIGTERM)

    def _work(self, job: int, attend: Attend) -> None:
        with suppress(queue.Empty, KeyboardInterrupt):  # a run that is stopped before it has anything to save
            while not self._ending:
                index = self._waiting.get_nowait()
                if not attend(index, partial(self._train, job, index)):
                    self._ending = True

    def _train(self, job: int, index: int) -> TrainResult:
        def started(workers: list[subprocess.Popen[str]]) -> None:
            self._workers[job] = workers
            if self._signals:
                self._send(signal.SIGTERM)

        point = self.points[index]
        recipe = self.recipe_of(point).model_dump(mode="json", by_alias=True, exclude_unset=True)
        self._current.name = point.name
        try:
            arguments = {"recipe": recipe, "began": self.began}
            ranks = self.sharing.local_ranks(job, index)
            return TrainResult(**launch_workers(_train_rank, arguments, ranks, started=started))
        finally:
            self._current.name = None

    def _on_signal(self, number: int) -> None:
        self._ending = True
        self._signals.append(number)
        if self._signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        self._send(signal.SIGTERM)

    def _send(self, number: int) -> None:
        for workers in list(self._workers.values()):
            for worker in workers:
                worker.send_signal(number)

    @contextmanager
    def _naming_messages(self) -> Iterator[None]:
        """The runs' messages and progress bars come mixed."""

        def name_it(record: logging.LogRecord) -> bool:
            if name := getattr(self._current, "name", None):
                record.msg = f"[{name}] {record.getMessage()}"
                record.args = ()
                if progress := getattr(record, "progress", None):
                    progress["task"] = f"[{name}] {progress['task']}"
            return True

        with ExitStack() as stack:
            for logger in map(logging.getLogger, ("ostro", "ostro.progress")):
                logger.addFilter(name_it)
                stack.callback(logger.removeFilter, name_it)
            yield


def _train_rank(world: "World", recipe: dict[str, Any], began: float) -> dict[str, Any]:
    return train_as_rank(world, recipe, request=Request(trust_code=True, began=began))
