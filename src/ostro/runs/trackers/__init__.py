"""Feeds a run's trackers. One that fails is dropped, and training goes on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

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
    alive: dict[str, Tracker] = {}

    @contextmanager
    def guarding(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            alive.pop(name, None)
            cause = describe_failure(error) if is_a_plugins(error) else f"{type(error).__name__}: {error}"
            log.warning("%s failed, and is left out from here on: %s", name, cause)

    def tell(action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(alive.items()):
            with guarding(name):
                action(tracker)

    def add(convert: Callable[[Record], Entry], record: Record) -> None:
        tell(lambda tracker: tracker.add(convert(record)))

    if run.recipe.trackers.tensorboard:
        with guarding("TensorBoard"):
            from ostro.runs.trackers.tensorboard import TensorBoard

            alive["TensorBoard"] = TensorBoard(run)
    if run.recipe.trackers.wandb:
        with guarding("W&B"):
            from ostro.runs.trackers.wandb import WandB

            alive["W&B"] = WandB(run)
    for choice in run.recipe.trackers.custom:
        make = bound("tracker", choice, "trackers.custom")
        with guarding(name_of(choice)):
            alive[name_of(choice)] = make(run.path)
    for journal, convert in zip(run.step_journals, (from_metrics, from_evaluation, from_probes)):
        journal.on_append = partial(add, convert)
    run.metrics.on_cut = lambda step: tell(lambda tracker: tracker.cut_after(step))
    try:
        yield
    finally:
        tell(lambda tracker: tracker.close())
        alive.clear()
