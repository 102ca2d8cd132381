"""What a sweep's runs came to, read from their folders."""

import csv
import io
import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from ostro.analysis.status import is_being_opened, status_of
from ostro.errors import InputError
from ostro.files import digest, write_text
from ostro.model import cost
from ostro.progress import printable
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.runs.sweep_folder import Settings, SweepFolder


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
    scored: dict[str, str] = field(default_factory=dict)  # for each set, a hash of its text and of the tokenizer
    active_parameters: int | None = None  # those that a token passes through


def read_run(sweep: SweepFolder, name: str, settings: Settings) -> SweptRun:
    run = sweep.run(name)
    failure = sweep.failure(name)
    if not run.exists():
        state = "running" if is_being_opened(run) else "failed" if failure else "waiting"
        return SweptRun(settings, str(run.path), state, None, error=failure)
    try:
        return _read_begun(run, settings, failure)
    except InputError as error:  # one damaged run must not hide the others
        return SweptRun(settings, str(run.path), "failed", None, error=str(error))


def _read_begun(run: RunFolder, settings: Settings, failure: str | None) -> SweptRun:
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
    if reason := lowered_rate(run):
        return replace(found, state="failed", error=reason)
    ends = [line for line in run.evals if line["task"] == "validation" and line["step"] == status.steps]
    losses = {line["name"]: line["loss"] for line in ends if line["loss"] is not None}
    scored = {line["name"]: scored_text_hash(run, line) for line in ends if line["name"] in losses}
    return replace(found, loss=ends[0]["loss"] if ends else None, validation=losses, scored=scored)


def lowered_rate(run: RunFolder) -> str | None:
    """Say so if the guard has lowered a run's learning rate, whose loss is then not that of its settings."""
    factors = {each["attempt"]: each["rollback"]["lr_factor"] for each in run.events if each["event"] == "rollback"}
    if (factor := math.prod(factors.values())) == 1:
        return None
    return f"It diverged, and finished only with its learning rate times {factor:.3g}."


def scored_text_hash(run: RunFolder, result: Record) -> str:
    """Hash what a validation has scored, to tell which compare. Held-out documents go with the training data."""
    if run.recipe.data.validation:
        text = run.metadata.get("scored_text", {}).get(f"validation ({result['name']})")
    else:
        text = [run.recipe.data.validation_fraction, *sorted(each["digest"] for each in run.metadata["data"])]
    is_packed = any(run.recipe.data.packs(each.chat) for each in run.recipe.data.validation or run.recipe.data.train)
    left_out = result["targets"] if is_packed else None  # the sequence length then decides what fits
    return digest([run.metadata["tokenizer"], text, run.recipe.eval.max_tokens, left_out])[:16]


def write_table(sweep: SweepFolder, runs: list[SweptRun]) -> None:
    """The finished runs, as `scaling` reads them."""
    sets = list(dict.fromkeys(name for run in runs for name in run.validation))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    header = [*runs[0].settings, "parameters", "tokens", "flops", "loss", "skips", "rollbacks"]
    writer.writerow(map(_as_text, [*header, *(f"validation ({name})" for name in sets), "active_parameters", "scored"]))
    for run in runs:
        if run.loss:
            figures = [run.parameters, run.tokens, run.flops, run.loss, run.skips, run.rollbacks]
            figures += [*map(run.validation.get, sets), run.active_parameters]
            writer.writerow([*map(_as_text, run.settings.values()), *figures, f"#{next(iter(run.scored.values()))}"])
    write_text(sweep.table, text.getvalue())


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless an apostrophe comes first."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]+(e[+-]?\d+)?", cell)
    return ("'" if is_formula else "") + printable(cell)
