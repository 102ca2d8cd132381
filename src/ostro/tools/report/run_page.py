"""Gathers what the report page shows."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ostro.config.differences import flatten, shown
from ostro.config.recipe import Recipe
from ostro.config.yaml_text import dump_yaml
from ostro.files import digest
from ostro.model import cost
from ostro.progress import clock
from ostro.runs.folder import STATUSES, RunFolder, describe_link
from ostro.runs.journal import Record
from ostro.runs.lineage import Ancestor, Lineage, lineage_of
from ostro.runs.sweep_folder import SEEDS
from ostro.runtime.machine import describe_utilisation
from ostro.tools.html import write_page
from ostro.tools.report.charts import BUCKETS, Axes, History, band, expert_maps, heat_maps_of, read_history
from ostro.tools.text import counted, listed

log = logging.getLogger("ostro")
MAX_EVENTS = 300
_DERIVED = ("run_dir", "pins.", "model.counts", "model.stock", "train.demands", "runtime.kernels")
_SOURCES = ("data.train.", "data.validation.")


def write_report(
    runs: list[RunFolder], out: Path, sweep: dict[str, Any] | None = None, bands: dict[Path, str] | None = None
) -> None:
    """Write the page of some runs. `sweep` is that section's data, and `bands` names the band of each of its runs."""
    paths = [run.path.resolve() for run in runs]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    names = {path: str(path.relative_to(root)) for path in paths}
    recipes = [flatten(run.recipe.plain()) for run in runs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "run_dir")
    differing = [key for key in keys if len({str(recipe.get(key)) for recipe in recipes}) > 1]
    members: dict[str, list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        members[(bands or {}).get(run.path) or _but_for_seeds(run)].append(index)
    described = {}
    drawn = []
    for indices in members.values():
        histories = []
        for index in indices:
            described[index], history = _describe(runs[index], names[paths[index]], names)
            histories.append(history)
        name = (bands or {}).get(runs[indices[0]].path) or _band_name([names[paths[index]] for index in indices])
        drawn.append({"name": name, "runs": indices} | (band(histories) if len(indices) > 1 else {}))
    data = {
        "runs": [described[index] for index in range(len(runs))],
        "bands": drawn,
        "differences": [[key, *(shown(key, recipe.get(key)) for recipe in recipes)] for key in differing],
        "sweep": sweep,
    }
    write_page(out, ["curves.js", "details.js", "sweep.js", "report.js"], data)


def write_own_report(run: RunFolder) -> None:
    """Write a run's report as a launch ends. A failure only warns: the exit status is about the run, which is safe."""
    try:
        if run.recipe.trackers.report:
            write_report([run], run.path / "report.html")
    except Exception as error:
        log.warning("The report was not written: %s: %s", type(error).__name__, error)


def _but_for_seeds(run: RunFolder) -> str:
    recipe = {key: value for key, value in flatten(run.recipe.plain()).items() if key not in ("run_dir", *SEEDS)}
    return digest([recipe, run.metadata.tokenizer, [source["digest"] for source in run.metadata.data]])


def _band_name(names: list[str]) -> str:
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} other seeds"


def _describe(run: RunFolder, name: str, on_page: dict[Path, str]) -> tuple[dict[str, Any], History]:
    lineage = lineage_of(run)
    inherited = []
    began = 0.0
    for ancestor in lineage.ancestors:
        past = _history_until_fork(ancestor, began)
        began = past.axes.time[-1]
        place = ancestor.run.path.resolve()
        about = {"name": on_page.get(place, place.name), "shown": place in on_page}
        inherited.append(about | {"fork": past.axes.at([ancestor.step])} | past.plotted())
    events = list(run.events)
    results = list(run.evals)
    history = read_history(run.timeline, run.metrics, [*results, *_noise_scales(run)], began)
    abandoned: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for line in run.abandoned:
        abandoned[line["attempt"]].append((line["step"], line["loss"]))
    launches = [event for event in events if event["event"] == "start"]
    steps = history.totals["step"]
    return {
        "name": name,
        "state": _state(run, events, int(steps[-1]) if len(steps) else run.timeline.origin.step, lineage),
        "experiment": _experiment(run),
        "figures": _figures(run, history, launches),
        **history.plotted(),
        "ancestors": inherited,
        "abandoned": [history.axes.series(*zip(*points)) for points in abandoned.values()],
        "marks": _marks(events, history.axes),
        "events": [[e["step"], e["time"], e["event"], _details(e)] for e in _most_telling(events)],
        "probes": heat_maps_of(run.probes),
        "experts": expert_maps(run.metrics, run.probes) if run.recipe.model.experts else [],
        "samples": [[line["step"], line["text"]] for line in results if line["task"] == "sample"][-5:],
        "rollouts": [_rollouts(line) for line in run.samples.tail(1)],
        "recipe": dump_yaml(run.recipe.plain()),
        "environment": dump_yaml({"last launch": launches[-1] if launches else None, "lineage": run.metadata.lineage}),
    }, history


def _experiment(run: RunFolder) -> dict[str, str]:
    """Describe the model, the data, and the keys that the run's author set to other than their defaults."""
    recipe, model = run.recipe, run.recipe.model
    shape = f"{model.layers} layers of width {model.width}, {model.heads} heads, a vocabulary of {model.vocab_size:,}"
    origin = f", from {model.start_from}" if model.start_from else ""
    sizes = (f"{source.label} ({it['tokens']:,} tokens)" for source, it in zip(recipe.data.train, run.metadata.data))
    values, defaults = flatten(recipe.plain()), flatten(Recipe().plain())
    keys = [key for key in run.metadata.chosen or values if key in values and values[key] != defaults.get(key)]
    choices = [key for key in keys if not key.startswith(_DERIVED + _SOURCES) and not key.endswith("sha256")]
    return {
        "Model": f"{cost.describe_parameters(model)}: {shape}{origin}",
        "Data": f"{listed(sizes)}; {recipe.train.batch_size} x {recipe.data.seq_len} tokens a step",
        "Choices": "  ".join(f"{key}={shown(key, values[key])}" for key in choices),
    }


def _rollouts(line: Record) -> dict[str, Any]:
    """Show a step's first prompts, each with its best and its worst sample."""
    ranked = [(group, sorted(group["samples"], key=lambda each: -each["reward"])) for group in line["groups"][:8]]
    rows = [
        [group["prompt"][-400:], each["text"][:800], each["reward"]]
        for group, own in ranked
        for each in (own[0], own[-1])
    ]
    return {"step": line["step"], "rows": rows}


def _noise_scales(run: RunFolder) -> Iterator[Record]:
    """Yield the gradient noise scales in the form of evaluations, so that they get a chart as those do."""
    for line in run.probes if run.recipe.probes.noise_scale else ():
        if "gradient_noise" in line:
            tokens = line["gradient_noise"]["model"]["noise_scale"]["smoothed"]
            yield {"task": "probe", "name": "Gradient noise scale", "step": line["step"], "tokens, smoothed": tokens}


def _history_until_fork(ancestor: Ancestor, began: float) -> History:
    given_up = [line for line in ancestor.metrics() if line.get("abandoned")]  # these carry their own evaluations
    end = given_up[0]["step"] if given_up else ancestor.step + 1
    evals = [line for line in ancestor.run.evals if line["step"] < end]
    evals += [result for line in given_up for result in line.get("evals", [])]
    return read_history(ancestor.run.timeline, ancestor.metrics(), evals, began)


def _state(run: RunFolder, events: list[Record], step: int, lineage: Lineage) -> dict[str, Any]:
    ends = [event for event in events if event["event"] in STATUSES]
    last = ends[-1] if ends else {"event": "none"}
    place = f"step {step:,} of {run.recipe.train.steps:,}"
    if last["event"] == "start":
        quiet = time.time() - (run.metrics if run.metrics.path.exists() else run.events).path.stat().st_mtime
        mood = "Training" if quiet < 600 else "Silent"
        words = f"At {place}; the last step was written {clock(quiet)} before this page."
        words += "" if quiet < 600 else " The run may have been killed."
    elif last["event"] == "failure":
        mood = "Failed"
        words = f"Failed at {place}. {last['error']}"
    elif last["event"] == "finish":
        mood = "Finished"
        words = f"Finished all {step:,} steps."
    else:
        mood = "Stopped"
        words = f"Saved and stopped at {place} ({last.get('reason', 'not begun')}). It can be resumed."
    skips = len({event["step"] for event in events if event["event"] == "skip"})
    lost = [event["flops_lost"] for event in events if event["event"] == "rollback"]
    overflows = len({event["step"] for event in events if event["event"] == "loss scale" and event["skipped"]})
    story = []
    if skips:
        story.append(f"It skipped {counted(skips, 'step')}.")
    if overflows:
        story.append(f"The fp16 loss scale overflowed in {counted(overflows, 'step')}, with no update.")
    if not story:
        story.append("No step was skipped.")
    if lost:
        story.append(f"{counted(len(lost), 'rollback')} cost {sum(lost):.3g} FLOPs, which the totals leave out.")
    shared = [index for index, event in enumerate(events) if event["event"] == "shared"]
    if shared:
        story.append("Its steps up to {step:,} were trained once, by {peer}.".format(**events[shared[-1]]))
    if (restarts := sum(event["event"] == "start" for event in events[max(shared, default=0) :]) - 1) > 0:
        story.append(f"It was resumed {restarts:,} times." if restarts > 1 else "It was resumed once.")
    if run.metadata.lineage:
        story.append(f"It is a fork of {describe_link(run.metadata.lineage[-1])}. It inherits the totals.")
    if lineage.lost:
        story.append(f"{lineage.lost['run']} has been moved, removed or replaced, so its curves are not shown.")
    for event in events:
        if event["event"] == "evaluation data changed":
            story.append(f"The text of {event['name']} changed after step {event['step']:,}.")
        elif event["event"] == "missing metrics":
            story.append(f"The metrics of {counted(event['steps'], 'step')} up to step {event['last']:,} were lost.")
    if run.recipe.model.start_from:
        story.append("Its weights were imported, and the compute before that is unknown.")
    return {"mood": mood, "words": " ".join([words, *story])}


def _figures(run: RunFolder, history: History, launches: list[Record]) -> list[list[str]]:
    """Return the headline figures, each as a label, a value and a note."""
    model = run.recipe.model
    columns = history.totals | {key: curve.values for key, curve in history.measures["curves"].items()}
    active = f"{cost.active_parameters(model):,} active" if model.experts else ""
    figures = [["parameters", f"{cost.parameters(model):,}", active]]
    if not len(columns["step"]):
        return figures
    recent = columns["loss"][-max(1, len(columns["loss"]) // 50) :]
    recent = recent[np.isfinite(recent)] if np.isfinite(recent).any() else recent
    speed = float(np.median(columns["tokens_per_second"][-100:]))
    per_token = run.timeline.per_sequence.flops / run.timeline.per_sequence.tokens
    validation = [pair for pair in history.measures["evaluations"].items() if pair[0].startswith("validation (")]
    return [
        ["training loss", f"{recent.mean():.3f}", f"mean of the last {len(recent):,} steps" if len(recent) > 1 else ""],
        *([label, f"{losses[-1]:.3f}", f"at step {steps[-1]:,.0f}"] for label, (steps, losses) in validation),
        *figures,
        ["tokens", f"{columns['tokens'][-1]:,.0f}", f"{columns['flops'][-1]:.3g} FLOPs"],
        ["time in steps", clock(history.axes.time[-1] - history.axes.time[0]), ""],
        ["tokens/s", f"{speed:,.0f}", describe_utilisation(speed * per_token, launches[-1]) if launches else ""],
    ]


def _marks(events: list[Record], axes: Axes) -> dict[str, Any]:
    marks = {}
    for label, kind in (("restart", "start"), ("skip", "skip"), ("rollback", "rollback")):
        found = [event["step"] for event in events if event["event"] == kind]
        steps = np.unique(found[1:] if label == "restart" else found)
        if len(steps):  # of marks too close to tell apart, one stands for all
            marks[label] = axes.at(steps[np.unique(steps * BUCKETS // (steps[-1] + 1), return_index=True)[1]])
    return marks


def _most_telling(events: list[Record]) -> list[Record]:
    """Choose the events to list. If there are too many, the routine ones are dropped first."""
    routine = {"loss scale": 2, "epoch": 2, "skip": 1}
    ranked = sorted(range(len(events)), key=lambda index: (routine.get(events[index]["event"], 0), -index))
    return [events[index] for index in sorted(ranked[:MAX_EVENTS])]


def _details(event: Record) -> str:
    if event["event"] == "start":
        return f"{event['processes']} process(es) on {event['hardware']}, shard: {event['shard']}"
    told = {key: value for key, value in flatten(event).items() if key not in ("event", "step", "time") and value}
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in told.items()
    )
