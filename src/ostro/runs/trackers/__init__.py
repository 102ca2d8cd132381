"""Feeds a run's trackers. One that fails is dropped, and training goes on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ostro.config.fields import name_of
from ostro.plugins.loading import describe_failure, is_a_plugins
from ostro.plugins.registry import bound
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.trackers.base import Entry, Tracker, from_evaluation, from_metrics, from_probes

log = logging.getLogger("ostro")


@contextmanager
def tracking(run: RunFolder) -> Iterator[None]:
    """Feed the recipe's trackers with whatever is appended to, or cut from, the run's journals."""
    trackers = _Trackers()
    settings = run.recipe.trackers

    def tensorboard() -> Any:
        from ostro.runs.trackers.tensorboard import TensorBoard

        return TensorBoard(run)

    def wandb() -> Any:
        from ostro.runs.trackers.wandb import WandB

        return WandB(run)

    for name, wanted, make in (("TensorBoard", settings.tensorboard, tensorboard), ("W&B", settings.wandb, wandb)):
        if wanted:
            trackers.open(name, make)
    for choice in settings.custom:
        trackers.open(name_of(choice), partial(bound("tracker", choice, "trackers.custom"), run.path))
    for journal, convert in zip(run.step_journals, (from_metrics, from_evaluation, from_probes)):
        journal.on_append = partial(trackers.add, convert)
    run.metrics.on_cut = lambda step: trackers.tell(lambda tracker: tracker.cut_after(step))
    try:
        yield
    finally:
        trackers.tell(lambda tracker: tracker.close())
        trackers.alive.clear()


class _Trackers:
    def __init__(self) -> None:
        self.alive: dict[str, Tracker] = {}

    def open(self, name: str, make: Callable[[], Tracker]) -> None:
        with self._guarding(name):
            self.alive[name] = make()

    def tell(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self.alive.items()):
            with self._guarding(name):
                action(tracker)

    def add(self, convert: Callable[[Record], Entry], record: Record) -> None:
        self.tell(lambda tracker: tracker.add(convert(record)))

    @contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.alive.pop(name, None)
            cause = describe_failure(error) if is_a_plugins(error) else f"{type(error).__name__}: {error}"
            log.warning("%s failed, and is left out from here on: %s", name, cause)
