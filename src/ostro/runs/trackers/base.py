"""The interface of a tracker, and the entries that it is given."""

from dataclasses import dataclass, field
from pathlib import Path

from ostro.bins import bin_edge
from ostro.config.differences import flatten
from ostro.runs.journal import Record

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


class Tracker:
    """The base class of experiment trackers. One is made on the main rank when a launch begins."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir

    def add(self, entry: Entry) -> None:
        """Log a line that has been written to metrics.jsonl, evals.jsonl or probes.jsonl."""

    def cut_after(self, step: int) -> None:
        """Drop what was logged after this step, to which the run has gone back."""

    def close(self) -> None:
        pass


def _numbers(record: Record, prefix: str) -> dict[str, float]:
    left_out = ("step", "attempt", "window", "items", "targets", "words", "bytes", "count", *TOTALS)
    flat = flatten(record | {"per_item": None})
    values = {key: value for key, value in flat.items() if key.rpartition(".")[2] not in left_out}
    return {f"{prefix}/{key}": value for key, value in values.items() if isinstance(value, int | float)}


def from_metrics(line: Record) -> Entry:
    totals = {key: line[key] for key in TOTALS}
    return Entry(line["step"], totals, _numbers(line, "train"), attempt=line.get("attempt", 0))


def from_evaluation(line: Record) -> Entry:
    prefix = f"validation/{line['name']}" if line["task"] == "validation" else f"eval/{line['name']}"
    texts = {"sample": line["text"]} if line["task"] == "sample" else {}
    return Entry(line["step"], {key: line[key] for key in TOTALS}, _numbers(line, prefix), texts=texts)


def from_probes(line: Record) -> Entry:
    """Convert a line of probes, with only the telling moments: a large model would have thousands of charts."""
    entry = Entry(line["step"])
    phase = "" if line["phase"] == "train" else f"validation_{line['name']}_"
    for kind, tensors in line.items():
        if isinstance(tensors, dict):
            for name, statistics in tensors.items():
                tag = f"{phase}{kind}/{name}"
                shown = dict(statistics)
                if histogram := shown.pop("histogram", None):
                    entry.histograms[tag] = _in_rising_order(histogram["bins"], histogram["counts"])
                if moments := shown.pop("moments", None):
                    telling = ("rms", "max") if kind == "activation" else ("ratio",) if kind == "update" else ("rms",)
                    shown |= {key: moments[key] for key in telling}
                entry.scalars |= _numbers(shown, tag)
    return entry


def _in_rising_order(bins: list[int], counts: list[int]) -> Histogram:
    """Convert a probe's bins to a histogram. Infinities and NaNs are left out, and gaps become empty bins."""
    edges = list[float]()
    filled = list[int]()
    finite = [(sorted((bin_edge(n), bin_edge(n + 1))), count) for n, count in zip(bins, counts) if n % 1024 < 1019]
    for (low, high), count in sorted(finite):
        if not edges:
            edges.append(low)
        elif edges[-1] < low:
            edges.append(low)
            filled.append(0)
        edges.append(high)
        filled.append(count)
    return edges, filled
