"""Which of a sweep's settings is best, by how much, and how far to believe it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean, stdev

from ostro.analysis.sweep_results import SweptRun, read_run
from ostro.runs.sweep_folder import SEEDS, Settings, SweepFolder

CONFIDENCE = 0.95


@dataclass(frozen=True)
class PairedDifference:
    """The mean of one setting's loss less the best's, seed by seed."""

    mean: float
    interval: tuple[float, float] | None  # 95%, by Student's t; one pair has none
    pairs: int

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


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
    ranked_by: str | None = None  # the first validation set that is the same for every run
    best: Settings | None = None
    edges: dict[str, str] = field(default_factory=dict)  # keys whose best value is the grid's "lowest" or "highest"
    notes: list[str] = field(default_factory=list)


def read_sweep(folder: SweepFolder) -> Sweep:
    """As it stands."""
    runs = [read_run(folder, name, settings) for name, settings in folder.grid().items()]
    return ranked(str(folder.path), runs, all(run.state in ("finished", "failed") for run in runs))


def ranked(folder: str, runs: list[SweptRun], finished: bool) -> Sweep:
    scored = [run for run in runs if run.validation]
    sets = list(dict.fromkeys(name for run in scored for name in run.validation))
    shared = [name for name in sets if len({run.scored.get(name) for run in scored}) == 1]
    by_settings: dict[str, list[SweptRun]] = defaultdict(list)
    for run in runs:
        by_settings[repr(without_seeds(run.settings))].append(run)
    members = [each for each in by_settings.values() if any(run.validation for run in each)]
    ranked_by = next(iter(shared), None)
    if ranked_by:  # a mean that lacks some seeds, such as those that diverged, cannot come first
        members.sort(key=lambda each: (-len(_losses(each, ranked_by)), mean(_losses(each, ranked_by))))
    groups = [_group(each, members[0], shared) for each in members]

    notes = [
        f"Losses on {name} are not compared: the runs differ in the text scored or in the tokenizer, or some lack it."
        for name in sets
        if name not in shared
    ]
    best = groups[0].settings if ranked_by and len(by_settings) > 1 else None
    edges = dict(_edges(best, runs)) if best and finished else {}
    if best and ranked_by:
        notes += _verdict(groups, ranked_by, finished)
        notes += [f"{key}={best[key]} is at the grid's edge: the {side} value tried." for key, side in edges.items()]
    has_seeds = any(key in SEEDS for run in runs for key in run.settings)
    return Sweep(folder, runs, groups if has_seeds else [], finished, ranked_by, best, edges, notes)


def without_seeds(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in SEEDS}


def label_of(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def paired_difference(losses: list[float], others: list[float]) -> PairedDifference:
    from scipy.special import stdtrit

    gaps = [one - other for one, other in zip(losses, others, strict=True)]
    if len(gaps) == 1:
        return PairedDifference(gaps[0], None, 1)
    reach = float(stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2)) * stdev(gaps) / math.sqrt(len(gaps))
    return PairedDifference(mean(gaps), (mean(gaps) - reach, mean(gaps) + reach), len(gaps))


def _losses(runs: list[SweptRun], name: str) -> list[float]:
    return [run.validation[name] for run in runs if name in run.validation]


def _by_seed(runs: list[SweptRun], name: str) -> dict[tuple[str | None, ...], float]:
    return {tuple(map(run.settings.get, SEEDS)): run.validation[name] for run in runs if name in run.validation}


def _group(runs: list[SweptRun], best: list[SweptRun], shared: list[str]) -> SeedGroup:
    sets = list(dict.fromkeys(name for run in runs for name in run.validation))
    losses = _losses(runs, (shared or sets)[0])
    differences = {}
    if runs is not best:
        for name in shared:
            ours, theirs = _by_seed(runs, name), _by_seed(best, name)
            if seeds := [seed for seed in ours if seed in theirs]:
                differences[name] = paired_difference([ours[seed] for seed in seeds], [theirs[seed] for seed in seeds])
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


def _verdict(groups: list[SeedGroup], name: str, finished: bool) -> Iterator[str]:
    best, *rest = groups
    yield f"Best {'' if finished else 'so far '}on {name}: {label_of(best.settings)}."
    if best.rollbacks or best.failures:
        yield f"It is not stable: its runs had {best.rollbacks} rollback(s), and {best.failures} failed."
    if best.seeds == 1 and rest:
        yield "One seed cannot tell a difference from chance. Sweep over several, as with seed=0,1,2."
    elif close := [each for each in rest if each.failures <= best.failures and not _is_clear(each, name)]:
        yield f"These seeds do not tell it from: {_some_of(close)}."
    if lower := [each for each in rest if each.mean < best.mean]:
        yield f"Lower, but with fewer seeds that finished: {_some_of(lower)}."
    for other in best.validation:
        rivals = [each for each in rest if other in each.differences and each.seeds == best.seeds]
        if lower := [each for each in rivals if each.differences[other].mean < 0]:
            yield f"On {other}, the best is {label_of(min(lower, key=lambda each: each.validation[other]).settings)}."


def _is_clear(group: SeedGroup, name: str) -> bool:
    return name in group.differences and group.differences[name].is_clear


def _some_of(groups: list[SeedGroup]) -> str:
    more = f"; and {len(groups) - 4} more" if len(groups) > 4 else ""
    return "; ".join(label_of(each.settings) for each in groups[:4]) + more


def as_numbers(values: list[str]) -> list[float] | None:
    """If every one is a number."""
    try:
        numbers = list(map(float, values))
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def _edges(best: Settings, runs: list[SweptRun]) -> Iterator[tuple[str, str]]:
    """A value whose runs failed has been tried too. Below 0 there is nothing to try."""
    for key, value in best.items():
        numbers = as_numbers([run.settings[key] for run in runs]) or []
        if len(set(numbers)) > 1 and float(value) == max(numbers):
            yield key, "highest"
        elif len(set(numbers)) > 1 and float(value) == min(numbers) != 0:
            yield key, "lowest"
