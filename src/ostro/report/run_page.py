"""Gathers what the report page shows. Long series are thinned to their extremes, so no spike is lost."""

import logging
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostro.config.differences import flatten
from ostro.config.timeline import Timeline
from ostro.config.yaml_text import dump_yaml
from ostro.model import cost
from ostro.progress import clock
from ostro.report.experts import expert_maps
from ostro.report.heat_maps import heat_maps_of
from ostro.report.html import write_page
from ostro.runs.folder import STATUSES, RunFolder, describe_link
from ostro.runs.journal import Record
from ostro.runtime.utilisation import describe_utilisation

log = logging.getLogger("ostro")
BUCKETS = 1000
MAX_EVENTS = 300
_COLUMNS = ("step", "tokens", "flops", "loss", "lr", "grad_norm", "tokens_per_second")


def write_report(runs: list[RunFolder], out: Path) -> None:
    paths = [run.path.resolve() for run in runs]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    recipes = [flatten(run.recipe.plain()) for run in runs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "run_dir")
    rows = [[key, *(str(recipe.get(key)) for recipe in recipes)] for key in keys]
    data = {
        "runs": [_describe(run, str(path.relative_to(root))) for run, path in zip(runs, paths)],
        "differences": [row for row in rows if len(set(row[1:])) > 1],
    }
    write_page(out, "report.js", data)


def write_own_report(run: RunFolder) -> None:
    """When a launch ends. The run is safe by then, and that is what the exit status is about."""
    try:
        if run.recipe.trackers.report:
            write_report([run], run.path / "report.html")
    except Exception as error:
        log.warning("The report was not written: %s: %s", type(error).__name__, error)


def thinned(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The places of the ends, and of each bucket's lowest and highest value. What is not finite is highest."""
    if len(values) <= 2 * BUCKETS:
        return np.arange(len(values))
    size = -(-len(values) // BUCKETS)
    rows = np.pad(values, (0, -len(values) % size), mode="edge").reshape(-1, size)
    lowest, highest = np.nan_to_num(rows, nan=np.inf).argmin(1), np.nan_to_num(rows, nan=-np.inf).argmax(1)
    picks = np.stack([lowest, highest, np.isnan(rows).argmax(1)]) + np.arange(len(rows)) * size
    return np.unique(np.append(picks, [0, len(values) - 1]).clip(max=len(values) - 1))


@dataclass(frozen=True)
class _Axes:
    """Where a step lies by each of the page's four measures."""

    timeline: Timeline
    tokens: NDArray[np.float64]  # and the time, at the run's origin and after each step on record
    time: NDArray[np.float64]

    def at(self, steps: Any) -> dict[str, list[float]]:
        """A step that was abandoned may lie beyond the record, where time goes on at its mean pace."""
        ledgers = [self.timeline.after(int(step)) for step in steps]
        tokens = np.array([ledger.tokens for ledger in ledgers], np.float64)
        beyond = (tokens - self.tokens[-1]).clip(0) * self.time[-1] / (self.tokens[-1] - self.tokens[0] or 1)
        return {
            "step": [ledger.step for ledger in ledgers],
            "tokens": tokens.tolist(),
            "flops": [float(ledger.flops) for ledger in ledgers],
            "time": (np.interp(tokens, self.tokens, self.time) + beyond).tolist(),
        }

    def series(self, steps: Any, values: Any) -> dict[str, Any]:
        values = np.asarray(values, np.float64)
        kept = thinned(values)
        return self.at(np.asarray(steps)[kept]) | {"y": values[kept].tolist()}


def _describe(run: RunFolder, name: str) -> dict[str, Any]:
    table = np.array([[line[key] for key in _COLUMNS] for line in run.metrics], np.float64).reshape(-1, len(_COLUMNS))
    columns = dict(zip(_COLUMNS, table.T))
    columns["time"] = np.cumsum(np.diff(columns["tokens"], prepend=run.timeline.origin.tokens) / table[:, -1])
    axes = _Axes(run.timeline, np.append(run.timeline.origin.tokens, columns["tokens"]), np.append(0, columns["time"]))
    events, results = list(run.events), list(run.evals)
    measured: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for line in results:
        for key, value in line.items():
            plain = line["task"] == "validation" and key == "perplexity"
            value = np.nan if value is None and key == "loss" else value
            if isinstance(value, float) and not plain:
                label = f"validation ({line['name']})" if line["task"] == "validation" else f"{line['name']}: {key}"
                measured[label].append((line["step"], value))
    abandoned: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for line in run.abandoned:
        abandoned[line["attempt"]].append((line["step"], line["loss"]))
    launches = [event for event in events if event["event"] == "start"]
    return {
        "name": name,
        "state": _state(run, events, int(columns["step"][-1]) if len(table) else run.timeline.origin.step),
        "figures": _figures(run, columns, measured, launches),
        "curves": {key: axes.series(columns["step"], columns[key]) for key in _COLUMNS[3:]},
        "abandoned": [axes.series(*zip(*points)) for points in abandoned.values()],
        "evaluations": {label: axes.series(*zip(*points)) for label, points in measured.items()},
        "marks": _marks(events, axes),
        "events": [[e["step"], e["time"], e["event"], _details(e)] for e in _most_telling(events)],
        "inside": heat_maps_of(run.probes),
        "experts": expert_maps(run.metrics, run.probes) if run.recipe.model.experts else [],
        "samples": [[line["step"], line["text"]] for line in results if line["task"] == "sample"][-5:],
        "recipe": dump_yaml(run.recipe.plain()),
        "environment": dump_yaml(
            {"last launch": launches[-1] if launches else None, "lineage": run.metadata["lineage"]}
        ),
    }


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def _state(run: RunFolder, events: list[Record], step: int) -> dict[str, Any]:
    ends = [event for event in events if event["event"] in STATUSES]
    last, place = ends[-1] if ends else {"event": "none"}, f"step {step:,} of {run.recipe.train.steps:,}"
    if last["event"] == "start":
        quiet = time.time() - (run.metrics if run.metrics.path.exists() else run.events).path.stat().st_mtime
        mood = "Training" if quiet < 600 else "Silent"
        words = f"At {place}; the last step was written {clock(quiet)} before this page."
        words += "" if quiet < 600 else " The run may have been killed."
    elif last["event"] == "failure":
        mood, words = "Failed", f"Failed at {place}. {last['error']}"
    elif last["event"] == "finish":
        mood, words = "Finished", f"Finished all {step:,} steps."
    else:
        mood, words = "Stopped", f"Saved and stopped at {place} ({last.get('reason', 'not begun')}). It can be resumed."
    skips = len({event["step"] for event in events if event["event"] == "skip"})
    lost = [event["flops_lost"] for event in events if event["event"] == "rollback"]
    overflows = len({event["step"] for event in events if event["event"] == "loss scale" and event["skipped"]})
    story = [f"It skipped {_count(skips, 'step')}."] * bool(skips)
    story += [f"The fp16 loss scale overflowed in {_count(overflows, 'step')}, with no update."] * bool(overflows)
    story = story or ["No step was skipped."]
    if lost:
        story.append(f"{_count(len(lost), 'rollback')} cost {sum(lost):.3g} FLOPs, which the totals leave out.")
    if (restarts := sum(event["event"] == "start" for event in ends) - 1) > 0:
        story.append(f"It was resumed {restarts:,} times." if restarts > 1 else "It was resumed once.")
    if run.metadata["lineage"]:
        story.append(f"It is a fork of {describe_link(run.metadata['lineage'][-1])}. It inherits the totals.")
    for event in events:
        if event["event"] == "evaluation data changed":
            story.append(f"The text of {event['name']} changed after step {event['step']:,}.")
        elif event["event"] == "missing metrics":
            story.append(f"The metrics of {_count(event['steps'], 'step')} up to step {event['last']:,} were lost.")
    if run.recipe.model.start_from:
        story.append("Its weights were imported, and the compute before that is unknown.")
    return {"mood": mood, "words": " ".join([words, *story])}


def _figures(
    run: RunFolder, columns: dict[str, Any], measured: dict[str, list[tuple[int, float]]], launches: list[Record]
) -> list[list[str]]:
    """Label, value and a note."""
    model = run.recipe.model
    active = f"{cost.active_parameters(model):,} active" if model.experts else ""
    figures = [["parameters", f"{cost.parameters(model):,}", active]]
    if not len(columns["step"]):
        return figures
    recent = columns["loss"][-max(1, len(columns["loss"]) // 50) :]
    recent = recent[np.isfinite(recent)] if np.isfinite(recent).any() else recent
    speed = float(np.median(columns["tokens_per_second"][-100:]))
    per_token = run.timeline.per_sequence.flops / run.timeline.per_sequence.tokens
    validation = [(label, points[-1]) for label, points in measured.items() if label.startswith("validation (")]
    return [
        ["training loss", f"{recent.mean():.3f}", f"mean of the last {len(recent):,} steps" * (len(recent) > 1)],
        *([label, f"{loss:.3f}", f"at step {step:,}"] for label, (step, loss) in validation[:2]),
        *figures,
        ["tokens", f"{columns['tokens'][-1]:,.0f}", f"{columns['flops'][-1]:.3g} FLOPs"],
        ["time in steps", clock(columns["time"][-1]), ""],
        ["tokens/s", f"{speed:,.0f}", describe_utilisation(speed * per_token, launches[-1]) if launches else ""],
    ]


def _marks(events: list[Record], axes: _Axes) -> dict[str, Any]:
    marks = {}
    for label, kind in (("restart", "start"), ("skip", "skip"), ("rollback", "rollback")):
        found = [event["step"] for event in events if event["event"] == kind]
        steps = np.unique(found[1:] if label == "restart" else found)
        if len(steps):  # of marks too close to tell apart, one stands for all
            marks[label] = axes.at(steps[np.unique(steps * BUCKETS // (steps[-1] + 1), return_index=True)[1]])
    return marks


def _most_telling(events: list[Record]) -> list[Record]:
    """If there are too many to list, the routine ones go first."""
    routine = {"loss scale": 2, "epoch": 2, "skip": 1}
    ranked = sorted(range(len(events)), key=lambda index: (routine.get(events[index]["event"], 0), -index))
    return [events[index] for index in sorted(ranked[:MAX_EVENTS])]


def _details(event: Record) -> str:
    if event["event"] == "start":
        return f"{event['processes']} process(es) on {event['hardware']}, shard: {event['shard']}"
    shown = {key: value for key, value in flatten(event).items() if key not in ("event", "step", "time") and value}
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in shown.items()
    )
