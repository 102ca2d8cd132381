"""Reads a sweep's results, ranks its settings by paired differences over seeds, and makes its tables and plots."""

import csv
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.evals.statistics import PairedDifference, is_lower_better, paired_difference
from ostro.files import digest, write_text
from ostro.model import cost
from ostro.progress import printable
from ostro.runs.events import suspicion
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.sweep_folder import SEEDS, Settings, SweepFolder
from ostro.tools.status import is_being_opened, status_of
from ostro.tools.text import counted, listed

_EMA = ":ema"  # ends the name of a result of the averaged weights
_BY_TOKEN = ("loss", "perplexity")
Table = list[list[str]]  # the header first


@dataclass(frozen=True)
class SweptRun:
    settings: Settings
    run_dir: str
    state: str  # finished, stopped or failed; while the sweep goes on, also waiting, running or stalled
    parameters: int | None  # unknown if it could not begin
    tokens: int | None = None
    flops: int | None = None
    loss: float | None = None  # on the first validation set, at the end
    validation: dict[str, float] = field(default_factory=dict)  # on each
    skips: int = 0  # steps that the weights did not learn from, but for overflows of fp16's loss scale
    rollbacks: int = 0
    error: str | None = None
    scored: dict[str, str] = field(default_factory=dict)  # for each score, a hash of what must be the same to compare
    active_parameters: int | None = None  # those that a token passes through
    metrics: dict[str, float] = field(default_factory=dict)  # `task:metric`, and `set:bits_per_byte`

    @property
    def scores(self) -> dict[str, float]:
        return self.validation | self.metrics


@dataclass(frozen=True)
class SeedGroup:
    settings: Settings
    seeds: int  # that finished
    mean: float  # on the validation set that the sweep is ranked by
    deviation: float | None  # the sample standard deviation
    validation: dict[str, float] = field(default_factory=dict)  # the mean on each set
    deviations: dict[str, float] = field(default_factory=dict)
    differences: dict[str, PairedDifference] = field(default_factory=dict)  # from the best, on each set
    skips: int = 0  # in all of its runs, as are the next two
    rollbacks: int = 0
    failures: int = 0


@dataclass(frozen=True)
class Sweep:
    folder: str
    runs: list[SweptRun]
    groups: list[SeedGroup]  # over seeds, best first, if the seed was swept
    finished: bool
    ranked_by: str | None = None  # as asked, or else the first score that is on the same text for every run
    best: Settings | None = None
    edges: dict[str, str] = field(default_factory=dict)  # keys whose best value is the grid's "lowest" or "highest"
    notes: list[str] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)  # the scores in its tables
    steps_trained: int = field(default=0, compare=False)  # by the call that returned this


def read_sweep(folder: SweepFolder, rank_by: str | None = None) -> Sweep:
    """Read a sweep's results so far, with its unfinished runs."""
    runs = [read_run(folder, name, settings) for name, settings in folder.grid().items()]
    return ranked(str(folder.path), runs, all(run.state in ("finished", "failed") for run in runs), rank_by)


def read_run(sweep: SweepFolder, name: str, settings: Settings) -> SweptRun:
    run = sweep.run(name)
    failure = sweep.failure(name)
    if not run.exists():
        state = "running" if is_being_opened(run) else "failed" if failure else "waiting"
        return SweptRun(settings, str(run.path), state, None, error=failure)
    try:
        return read_begun(run, settings, failure)
    except InputError as error:  # one damaged run must not hide the others
        return SweptRun(settings, str(run.path), "failed", None, error=str(error))


def read_begun(run: RunFolder, settings: Settings, failure: str | None = None) -> SweptRun:
    """Read a run's results. It has a loss only if it has finished as its recipe asks, with sound weights."""
    status = status_of(run)
    reasons = Counter(line.get("skipped") for line in run.metrics.undamaged())
    found = SweptRun(
        settings,
        str(run.path),
        status.state,
        cost.parameters(run.recipe.model),
        skips=reasons.total() - reasons[None] - reasons["loss scale overflow"],
        rollbacks=status.interventions.get("rollback", 0),
        active_parameters=cost.active_parameters(run.recipe.model),
    )
    if status.state == "failed" or (failure and status.state in ("finished", "stopped")):
        return replace(found, state="failed", error=failure or status.detail)
    totals = run.timeline.after(status.step)
    found = replace(found, tokens=totals.tokens, flops=totals.flops)
    if status.state != "finished":
        return found
    if reason := _lowered_rate(run) or suspicion(run, status.step):
        return replace(found, state="failed", error=reason)
    results = [line for line in run.evals if line["step"] == status.steps]
    ends = [line for line in results if line["task"] == "validation"]
    losses = {line["name"]: line["loss"] for line in ends if line["loss"] is not None}
    scored = {line["name"]: _scored_text_hash(run, line) for line in ends if line["name"] in losses}
    found = replace(found, loss=ends[0]["loss"] if ends else None, validation=losses, scored=scored)
    return with_results(found, results)


def with_results(found: SweptRun, results: list[Record]) -> SweptRun:
    """Add the metrics of some evaluations. One that goes by tokens compares only under the same tokenizer."""
    run, metrics, scored = RunFolder(found.run_dir), dict(found.metrics), dict(found.scored)
    for line in results:
        name, is_a_set = line["name"], line["task"] == "validation"
        for key, value in line.items():
            if not isinstance(value, float) or key.endswith("_stderr") or (is_a_set and key in _BY_TOKEN):
                continue
            if is_a_set:
                text = line.get("text_hash") or _scored_text_hash(run, line, key)
            else:
                text = [line.get("items"), run.metadata.scored_text.get(name.removesuffix(_EMA))]
            metrics[f"{name}:{key}"] = value
            scored[f"{name}:{key}"] = digest([text, run.metadata.tokenizer if key in _BY_TOKEN else None])[:16]
    return replace(found, metrics=metrics, scored=scored)


def _lowered_rate(run: RunFolder) -> str | None:
    """Return a reason if the guard lowered the run's learning rate, since its loss is then not that of its settings."""
    factors = {each["attempt"]: each["rollback"]["lr_factor"] for each in run.events if each["event"] == "rollback"}
    if (factor := math.prod(factors.values())) == 1:
        return None
    return f"It diverged, and finished only with its learning rate times {factor:.3g}."


def _scored_text_hash(run: RunFolder, result: Record, metric: str = "loss") -> str:
    """Hash what a validation has scored, to tell which compare. Held-out documents go with the training data."""
    if run.recipe.data.validation:
        text: object = run.metadata.scored_text.get(f"validation ({result['name'].removesuffix(_EMA)})")
    else:
        text = [run.recipe.data.validation_fraction, *sorted(each["digest"] for each in run.metadata.data)]
    is_packed = any(run.recipe.data.packs(each.chat) for each in run.recipe.data.validation or run.recipe.data.train)
    left_out = result["targets"] if is_packed else None  # the sequence length then decides what fits
    length, most = run.recipe.data.seq_len, run.recipe.eval.max_tokens
    sample = length if result["targets"] > most - length else None  # and which of a large set's tokens are taken
    return digest([run.metadata.tokenizer, text, most, left_out, sample, _yardstick(run.recipe, metric)])[:16]


def _yardstick(recipe: Recipe, metric: str) -> object:
    """Return the settings that an objective's own validation measures by: DPO's beta, say, or GRPO's reward."""
    objective = recipe.train.objective if isinstance(recipe.train.objective, dict) else {}
    if recipe.train.demands.reads == "prompts":
        return objective.get("reward")
    return recipe.train.demands.reads == "pairs" and [recipe.pins.frozen, None if metric == "accuracy" else objective]


def write_table(sweep: SweepFolder, runs: list[SweptRun]) -> None:
    """Write the finished runs to the sweep's CSV file, which `scaling` reads."""
    sets = _validation_sets(runs)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    header = [*runs[0].settings, "parameters", "tokens", "flops", "loss", "skips", "rollbacks"]
    writer.writerow(map(_as_text, [*header, *(f"validation ({name})" for name in sets), "active_parameters", "scored"]))
    for run in runs:
        if run.loss is not None:
            figures = [run.parameters, run.tokens, run.flops, run.loss, run.skips, run.rollbacks]
            figures += [*map(run.validation.get, sets), run.active_parameters]
            writer.writerow([*map(_as_text, run.settings.values()), *figures, f"#{next(iter(run.scored.values()))}"])
    write_text(sweep.table, text.getvalue())


def _as_text(cell: str) -> str:
    """Escape a CSV cell. A spreadsheet runs one that looks like a formula, unless an apostrophe comes first."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]+(e[+-]?\d+)?", cell)
    return ("'" if is_formula else "") + printable(cell)


def ranked(folder: str, runs: list[SweptRun], finished: bool, rank_by: str | None = None) -> Sweep:
    scored = [run for run in runs if run.scores]
    names = _names_of(scored)
    comparable = [name for name in names if len({run.scored.get(name) for run in scored}) == 1]
    asked, sign = _chosen_score(rank_by, names) if rank_by else (None, 0)
    sets = [name for name in names if name == asked or not _repeats_a_loss(name, comparable)]
    shared = sorted((name for name in sets if name in comparable), key=lambda name: name != asked)
    by_settings: dict[str, list[SweptRun]] = defaultdict(list)
    for run in runs:
        by_settings[repr(without_seeds(run.settings))].append(run)
    members = [each for each in by_settings.values() if any(run.scores for run in each)]
    ranked_by = next(iter(shared), None) if not rank_by or asked in shared else None
    sign = sign or _sign(ranked_by or "")
    if ranked_by:  # a mean that lacks some seeds, such as those that diverged, cannot come first
        members.sort(key=lambda each: (-len(_losses(each, ranked_by)), sign * mean(_losses(each, ranked_by))))
    groups = [_group(each, members[0], shared if ranked_by else []) for each in members]

    notes = [
        f"Scores on {name} are not compared: the runs differ in the text scored or in the tokenizer, or some lack it."
        for name in sets
        if name not in shared
    ]
    if rank_by and not asked and scored:
        notes.append(f"{rank_by} names no one score, so nothing is ranked. There are: {', '.join(names)}.")
    best = groups[0].settings if ranked_by and len(by_settings) > 1 else None
    edges = dict(_edges(best, runs)) if best and finished else {}
    if best and ranked_by:
        notes += _verdict(groups, ranked_by, sign, finished)
        notes += [f"{key}={best[key]} is at the grid's edge: the {side} value tried." for key, side in edges.items()]
    has_seeds = any(key in SEEDS for run in runs for key in run.settings)
    return Sweep(folder, runs, groups if has_seeds else [], finished, ranked_by, best, edges, notes, sets)


def _chosen_score(asked: str, names: list[str]) -> tuple[str | None, int]:
    """Find a score by its name, its task's or its metric's. After it, `:min` or `:max` says which end is best."""
    asked, sign = (asked[:-4], 1 if asked.endswith("n") else -1) if asked.endswith((":min", ":max")) else (asked, 0)
    by_task = [name for name in names if name.rpartition(":")[0] == asked]
    by_metric = [name for name in names if name.rpartition(":")[2] == asked]
    return next(iter([asked] if asked in names else by_task or (by_metric if not by_metric[1:] else [])), None), sign


def _sign(name: str) -> int:
    """Return 1 if lower is better, as for a validation set's loss, and else -1."""
    return 1 if ":" not in name.removesuffix(_EMA) or is_lower_better(name.rpartition(":")[2]) else -1


def _repeats_a_loss(name: str, comparable: list[str]) -> bool:
    task, _, metric = name.rpartition(":")
    has_loss = task in comparable or f"{task}:loss" in comparable
    return metric.endswith("perplexity") if metric != "bits_per_byte" else has_loss or name not in comparable


def without_seeds(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in SEEDS}


def label_of(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _losses(runs: list[SweptRun], name: str) -> list[float]:
    return [run.scores[name] for run in runs if name in run.scores]


def _by_seed(runs: list[SweptRun], name: str) -> dict[tuple[str | None, ...], float]:
    return {tuple(map(run.settings.get, SEEDS)): run.scores[name] for run in runs if name in run.scores}


def _group(runs: list[SweptRun], best: list[SweptRun], shared: list[str]) -> SeedGroup:
    sets = _names_of(runs)
    losses = _losses(runs, (shared or sets)[0])
    differences = {}
    if runs is not best:
        for name in shared:
            ours, theirs = _by_seed(runs, name), _by_seed(best, name)
            if seeds := [seed for seed in ours if seed in theirs]:
                items = ([{"score": each[seed]} for seed in seeds] for each in (ours, theirs))
                differences[name] = paired_difference(next(items), next(items), "score")
    return SeedGroup(
        settings=without_seeds(runs[0].settings),
        seeds=len(losses),
        mean=mean(losses),
        deviation=stdev(losses) if len(losses) > 1 else None,
        validation={name: mean(_losses(runs, name)) for name in sets},
        deviations={name: stdev(each) for name in sets if len(each := _losses(runs, name)) > 1},
        differences=differences,
        skips=sum(run.skips for run in runs),
        rollbacks=sum(run.rollbacks for run in runs),
        failures=sum(run.state == "failed" for run in runs),
    )


def _verdict(groups: list[SeedGroup], name: str, sign: int, finished: bool) -> Iterator[str]:
    best, *rest = groups
    yield f"Best {'' if finished else 'so far '}on {name}: {label_of(best.settings)}."
    if best.rollbacks or best.failures:
        yield f"It is not stable: its runs had {best.rollbacks} rollback(s), and {best.failures} failed."
    if best.seeds == 1 and rest:
        yield "One seed cannot tell a difference from chance. Sweep over several, as with seed=0,1,2."
    elif close := [each for each in rest if each.failures <= best.failures and not _is_clear(each, name)]:
        yield f"These seeds do not tell it from: {_some_of(close)}."
    if lower := [each for each in rest if sign * each.mean < sign * best.mean]:
        yield f"Better, but with fewer seeds that finished: {_some_of(lower)}."
    for other in (each for each in best.validation if each != name):
        rivals = [each for each in rest if other in each.differences and each.seeds == best.seeds]
        if lower := [each for each in rivals if _sign(other) * each.differences[other].mean < 0]:
            winner = min(lower, key=lambda each: _sign(other) * each.validation[other])
            yield f"On {other}, the best is {label_of(winner.settings)}."


def _is_clear(group: SeedGroup, name: str) -> bool:
    return name in group.differences and group.differences[name].is_clear


def _some_of(groups: list[SeedGroup]) -> str:
    return listed((label_of(each.settings) for each in groups), 4, "; ")


def as_numbers(values: list[str]) -> list[float] | None:
    """Parse the values as floats, or return None unless all are finite numbers."""
    try:
        numbers = list(map(float, values))
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def _edges(best: Settings, runs: list[SweptRun]) -> Iterator[tuple[str, str]]:
    """Yield the keys whose best value is at an edge of the grid. Failed runs count as tried, and 0 is no lower edge."""
    for key, value in best.items():
        numbers = as_numbers([run.settings[key] for run in runs]) or []
        if len(set(numbers)) > 1 and float(value) == max(numbers):
            yield key, "highest"
        elif len(set(numbers)) > 1 and float(value) == min(numbers) != 0:
            yield key, "lowest"


def section_of(sweep: Sweep) -> dict[str, Any]:
    """Gather the data of the report's section on a sweep."""
    keys = list(without_seeds(sweep.runs[0].settings)) or list(sweep.runs[0].settings)
    return {
        "name": Path(sweep.folder).resolve().name,
        "notes": sweep.notes,
        "errors": [[Path(run.run_dir).name, run.error] for run in sweep.runs if run.error],
        "runs": run_table(sweep),
        "groups": group_table(sweep) if sweep.groups else None,
        "sets": sweep.shown,
        "plots": [_plot(sweep, key) for key in keys],
    }


def _plot(sweep: Sweep, key: str) -> dict[str, Any]:
    """Gather a plot of the loss against one key, with a line for each combination of the others."""
    values = list(dict.fromkeys(run.settings[key] for run in sweep.runs))
    points = [
        {
            "line": label_of({other: value for other, value in without_seeds(run.settings).items() if other != key}),
            "value": values.index(run.settings[key]),
            "label": label_of(run.settings),
            "losses": run.scores,
            "flags": _flags(run),
            "failed": run.state == "failed",
        }
        for run in sweep.runs
    ]
    return {"key": key, "values": values, "numbers": as_numbers(values), "points": points}


def run_table(sweep: Sweep) -> Table:
    sets, losses = sweep.shown, _validation_sets(sweep.runs)
    titles = (f"loss ({name})" if name in losses else name for name in sets)
    header = [*sweep.runs[0].settings, "parameters", "tokens", "FLOPs", *titles, "flags"]
    rows = [
        [
            *run.settings.values(),
            *(_number(count, ",") for count in (run.parameters, run.tokens)),
            _number(run.flops, ".4g"),
            *(_number(run.scores.get(name), ".4f") for name in sets),
            _flags(run),
        ]
        for run in sweep.runs
    ]
    return [header, *rows]


def group_table(sweep: Sweep) -> Table:
    """Tabulate the means over seeds, with one block of rows for each score."""
    header = ["score", *sweep.groups[0].settings, "seeds", "mean", "standard deviation"]
    rows = [[*header, "difference from the best", "95% interval", "flags"]]
    for name in sweep.shown:
        for group in (group for group in sweep.groups if name in group.validation):
            gap = group.differences.get(name)
            figures = [
                str(group.seeds),
                f"{group.validation[name]:.4f}",
                _number(group.deviations.get(name), ".4f"),
                f"{gap.mean:+.4f}" if gap else "-",
                "{:+.4f} to {:+.4f}".format(*gap.interval) if gap and gap.interval else "-",
            ]
            rows.append([name, *group.settings.values(), *figures, _flags(group)])
    return rows


def _flags(of: SweptRun | SeedGroup) -> str:
    if isinstance(of, SweptRun):
        flags = [] if of.state == "finished" else [of.state]
    else:
        flags = [f"{of.failures} failed"] if of.failures else []
    counts = {"rollback": of.rollbacks, "skipped step": of.skips}
    return ", ".join(flags + [counted(count, noun) for noun, count in counts.items() if count])


def _validation_sets(runs: list[SweptRun]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.validation))


def _names_of(runs: list[SweptRun]) -> list[str]:
    return list(dict.fromkeys([*_validation_sets(runs), *(name for run in runs for name in run.metrics)]))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
