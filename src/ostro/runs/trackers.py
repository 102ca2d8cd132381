"""Trackers follow a run's journals, which are the record. One that fails is dropped, and training goes on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from ostro.bins import bin_edge
from ostro.config.differences import flatten
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record

log = logging.getLogger("ostro")
TOTALS = ("tokens", "flops", "flops_non_embedding")
Histogram = tuple[list[float], list[int]]  # edges in rising order, and the counts between them


@dataclass
class Entry:
    """One journal line, as trackers want it."""

    step: int
    totals: dict[str, int] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    attempt: int | None = None  # known for a step's metrics


class Tracker(Protocol):
    def add(self, entry: Entry) -> None: ...

    def cut_after(self, step: int) -> None:
        """The run has gone back to this step."""

    def close(self) -> None: ...


def _numbers(record: Record, prefix: str) -> dict[str, float]:
    left_out = ("step", "attempt", "window", "items", "targets", "words", "bytes", "count", *TOTALS)
    values = {key: value for key, value in flatten(record).items() if key.rpartition(".")[2] not in left_out}
    return {f"{prefix}/{key}": value for key, value in values.items() if isinstance(value, int | float)}


def _from_metrics(line: Record) -> Entry:
    totals = {key: line[key] for key in TOTALS}
    return Entry(line["step"], totals, _numbers(line, "train"), attempt=line.get("attempt", 0))


def _from_evaluation(line: Record) -> Entry:
    prefix = f"validation/{line['name']}" if line["task"] == "validation" else f"eval/{line['name']}"
    texts = {"sample": line["text"]} if line["task"] == "sample" else {}
    return Entry(line["step"], {key: line[key] for key in TOTALS}, _numbers(line, prefix), texts=texts)


def _from_probes(line: Record) -> Entry:
    """Of each tensor's moments only the telling ones, or a large model would have thousands of charts."""
    entry, phase = Entry(line["step"]), "" if line["phase"] == "train" else f"validation_{line['name']}_"
    for kind, tensors in line.items():
        for name, statistics in tensors.items() if isinstance(tensors, dict) else ():
            tag, shown = f"{phase}{kind}/{name}", dict(statistics)
            if histogram := shown.pop("histogram", None):
                entry.histograms[tag] = _in_rising_order(histogram["bins"], histogram["counts"])
            if moments := shown.pop("moments", None):
                telling = ("rms", "max") if kind == "activation" else ("ratio",) if kind == "update" else ("rms",)
                shown |= {key: moments[key] for key in telling}
            entry.scalars |= _numbers(shown, tag)
    return entry


def _in_rising_order(bins: list[int], counts: list[int]) -> Histogram:
    """Bins of infinities and NaNs are left out, and gaps become empty bins."""
    edges, filled = list[float](), list[int]()
    finite = [(sorted((bin_edge(n), bin_edge(n + 1))), count) for n, count in zip(bins, counts) if n % 1024 < 1019]
    for (low, high), count in sorted(finite):
        if not edges or edges[-1] < low:
            filled += [0] * bool(edges)
            edges.append(low)
        edges.append(high)
        filled.append(count)
    return edges, filled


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
            log.warning("%s failed, and is left out from here on: %s: %s", name, type(error).__name__, error)


@contextmanager
def tracking(run: RunFolder) -> Iterator[None]:
    """Feed the recipe's trackers with whatever is appended to, or cut from, the run's journals."""
    trackers, settings = _Trackers(), run.recipe.trackers

    def tensorboard() -> Any:
        from ostro.runs.tensorboard_files import TensorBoard

        return TensorBoard(run)

    def wandb() -> Any:
        from ostro.runs.wandb_runs import WandB

        return WandB(run)

    for name, wanted, make in (("TensorBoard", settings.tensorboard, tensorboard), ("W&B", settings.wandb, wandb)):
        if wanted:
            trackers.open(name, make)
    for journal, convert in zip(run.step_journals, (_from_metrics, _from_evaluation, _from_probes)):
        journal.on_append = partial(trackers.add, convert)
    run.metrics.on_cut = lambda step: trackers.tell(lambda tracker: tracker.cut_after(step))
    try:
        yield
    finally:
        trackers.tell(lambda tracker: tracker.close())
        trackers.alive.clear()
