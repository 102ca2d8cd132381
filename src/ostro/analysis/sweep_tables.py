"""A sweep's tables, as cells of text for the terminal and the report alike, and the points of its plots."""

from pathlib import Path
from typing import Any

from ostro.analysis.ranking import PairedDifference, SeedGroup, Sweep, as_numbers, label_of, without_seeds
from ostro.analysis.sweep_results import SweptRun

Table = list[list[str]]  # the header first


def section_of(sweep: Sweep) -> dict[str, Any]:
    """For the report."""
    keys = list(without_seeds(sweep.runs[0].settings)) or list(sweep.runs[0].settings)
    return {
        "name": Path(sweep.folder).resolve().name,
        "notes": sweep.notes,
        "errors": [[Path(run.run_dir).name, run.error] for run in sweep.runs if run.error],
        "runs": run_table(sweep),
        "groups": group_table(sweep) if sweep.groups else None,
        "sets": _sets(sweep),
        "plots": [_plot(sweep, key) for key in keys],
    }


def _plot(sweep: Sweep, key: str) -> dict[str, Any]:
    """Loss against one key, with a line for each combination of the others."""
    values = list(dict.fromkeys(run.settings[key] for run in sweep.runs))
    points = [
        {
            "line": label_of({other: value for other, value in without_seeds(run.settings).items() if other != key}),
            "value": values.index(run.settings[key]),
            "label": label_of(run.settings),
            "losses": run.validation,
            "flags": run_flags(run),
            "failed": run.state == "failed",
        }
        for run in sweep.runs
    ]
    return {"key": key, "values": values, "numbers": as_numbers(values), "points": points}


def run_table(sweep: Sweep) -> Table:
    sets = _sets(sweep)
    header = [*sweep.runs[0].settings, "parameters", "tokens", "FLOPs", *(f"loss ({name})" for name in sets), "flags"]
    rows = [
        [
            *run.settings.values(),
            *(_number(count, ",") for count in (run.parameters, run.tokens)),
            _number(run.flops, ".4g"),
            *(_number(run.validation.get(name), ".4f") for name in sets),
            run_flags(run),
        ]
        for run in sweep.runs
    ]
    return [header, *rows]


def group_table(sweep: Sweep) -> Table:
    """One block of rows for each validation set."""
    header = ["validation", *sweep.groups[0].settings, "seeds", "mean", "standard deviation"]
    rows = [[*header, "less the best", "95% interval", "flags"]]
    for name in _sets(sweep):
        for group in (group for group in sweep.groups if name in group.validation):
            spread = _number(group.deviations.get(name), ".4f")
            figures = [str(group.seeds), f"{group.validation[name]:.4f}", spread, *_gap(group.differences.get(name))]
            rows.append([name, *group.settings.values(), *figures, _group_flags(group)])
    return rows


def run_flags(run: SweptRun) -> str:
    state = [] if run.state == "finished" else [run.state]
    return ", ".join([*state, *_interventions(run.rollbacks, run.skips)])


def _group_flags(group: SeedGroup) -> str:
    failures = [f"{group.failures} failed"] if group.failures else []
    return ", ".join([*failures, *_interventions(group.rollbacks, group.skips)])


def _interventions(rollbacks: int, skips: int) -> list[str]:
    counts = {"rollback": rollbacks, "skipped step": skips}
    return [f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items() if count]


def _gap(difference: PairedDifference | None) -> list[str]:
    if difference is None:
        return ["-", "-"]
    return [
        f"{difference.mean:+.4f}",
        "{:+.4f} to {:+.4f}".format(*difference.interval) if difference.interval else "-",
    ]


def _sets(sweep: Sweep) -> list[str]:
    return list(dict.fromkeys(name for run in sweep.runs for name in run.validation))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
