"""The steps that led to a run's weights: its own, and those of the runs that it was forked from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ostro.errors import InputError
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record


@dataclass(frozen=True)
class Ancestor:
    run: RunFolder
    step: int  # that it was forked at
    attempt: int  # its rollbacks by then; a later one may have given up steps that the fork descends from

    def metrics(self) -> Iterator[Record]:
        """Yield the metrics up to the fork, as they were then. A step since rolled back is marked `abandoned`."""
        given_up = dict(self._given_up)
        for line in self.run.metrics:
            if line["step"] > self.step or line.get("attempt", 0) > self.attempt:
                break
            given_up.pop(line["step"], None)
            yield line
        yield from (given_up[step] for step in sorted(given_up))

    def metrics_at(self, step: int) -> Record | None:
        """Return one step's line of `metrics`, without reading the others."""
        line = self.run.metrics.at(step)
        return line if line and line.get("attempt", 0) <= self.attempt else self._given_up.get(step)

    @cached_property
    def _given_up(self) -> dict[int, Record]:
        return {
            line["step"]: line | {"abandoned": True}
            for line in sorted(self.run.abandoned, key=lambda line: line["attempt"])
            if line["attempt"] <= self.attempt and line["step"] <= self.step
        }

    def fingerprint(self) -> str | None:
        """Return the fingerprint of the weights at the fork."""
        if self.step == self.run.timeline.origin.step:
            starts = (event for event in self.run.events if event["event"] == "start" and event["step"] == self.step)
            return next((event.get("fingerprint") for event in starts), None)
        return (self.metrics_at(self.step) or {}).get("fingerprint")


@dataclass(frozen=True)
class Lineage:
    ancestors: list[Ancestor]  # the oldest first
    lost: dict[str, Any] | None  # the link to the nearest one that cannot be found, behind which nothing is known


def lineage_of(run: RunFolder) -> Lineage:
    ancestors: list[Ancestor] = []
    for link in reversed(run.metadata.lineage):
        if not link["step"]:
            break
        if (parent := _parent(run, link)) is None:
            return Lineage(ancestors, link)
        ancestors.insert(0, parent)
        run = parent.run
    return Lineage(ancestors, None)


def _parent(child: RunFolder, link: dict[str, Any]) -> Ancestor | None:
    """Find a fork's parent by its fingerprint: where it was, or where it would be had both been moved together."""
    was = Path(link["run"])
    attempt = len(child.metadata.inherited_rollbacks)
    nearby = [folder / was.name for folder in child.path.absolute().parents[:2]]
    for run in map(RunFolder, [was, *nearby]):
        try:
            if not run.exists() or run.metadata.lineage != child.metadata.lineage[:-1]:
                continue
            parent = Ancestor(run, link["step"], attempt)
            if parent.fingerprint() == link["fingerprint"]:
                return parent
        except (InputError, OSError):
            continue
    return None
