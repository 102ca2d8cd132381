"""The doctor's checks, and its judgement of its test runs. Imports no torch.

It trains a built-in model or the start of a recipe in a scratch folder, and compares that reference run with a repeat,
a resume, and a run on another number of ranks.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ostro.config.recipe import ParallelSection, Recipe
from ostro.runs.events import launch_of, setup_differences
from ostro.runs.folder import RunFolder
from ostro.setup.ranks import min_ranks
from ostro.tools.compare import compare_runs
from ostro.tools.text import counted

REFERENCE, REPEAT, RESUME, RANK_COUNT = "reference", "repeat", "resume", "rank count"  # runs, and their checks


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "warning", "failed", "skipped"]
    measured: str  # or why nothing was
    advice: str | None = None  # what to do, unless it passed
    ranks: list[int] = field(default_factory=list)  # those under suspicion
    figures: dict[str, Any] = field(default_factory=dict)  # the numbers behind `measured`


@dataclass(frozen=True)
class RankInfo:
    rank: int
    host: str
    device: str
    hardware: str
    versions: dict[str, str]
    shares_device: bool  # its GPU or its cores, with other ranks

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, {self.device})"


@dataclass(frozen=True)
class DoctorPlan:
    """All that the ranks need to know, as JSON values."""

    folder: str
    recipe: dict[str, Any]  # resolved
    first_step: int  # 0, or where a fork starts
    last_step: int
    ranks: int

    @property
    def other_ranks(self) -> int:
        """The rank count to compare with. One fewer needs hardly more memory, and redivides rows and micro-batches."""
        step = min_ranks(Recipe.model_validate(self.recipe))
        return self.ranks - step or 2 * step

    @property
    def resume_step(self) -> int:
        return (self.first_step + self.last_step) // 2

    def run_dir(self, name: str) -> Path:
        return Path(self.folder, name)


def outside_promise(layout: ParallelSection) -> str | None:
    """Name the settings under which the bits depend on the number of ranks, if there are any."""
    keys = [key for key in ("tensor", "pipeline", "replicas") if getattr(layout, key) > 1]
    if layout.reduce == "exact" and "replicas" in keys:
        keys.remove("replicas")
    if layout.reduce == "native":
        keys.append("reduce")
    return " and ".join(f"parallel.{key}={getattr(layout, key)}" for key in keys) or None


def check_run(plan: DoctorPlan, name: str) -> Check:
    """Compare a test run with the reference. Its record must also show the planned launches, and learning in each."""
    reference, run = RunFolder(plan.run_dir(REFERENCE)), RunFolder(plan.run_dir(name))
    first, last = plan.first_step, plan.last_step
    ranks = plan.other_ranks if name == RANK_COUNT else plan.ranks
    starts = [first, plan.resume_step] if name == RESUME else [first]
    subject = {
        REPEAT: f"A second run on {counted(ranks, 'rank')}",
        RESUME: f"A run saved and resumed at step {plan.resume_step}",
        RANK_COUNT: f"A run on {counted(ranks, 'rank')} in place of {plan.ranks}",
    }[name]

    launches = [event for event in run.events if event["event"] == "start"]
    as_planned = [(each["step"], each["processes"]) for each in launches] == [(step, ranks) for step in starts]
    steps = list(range(first + 1, last + 1))
    if not as_planned or any([line["step"] for line in each.metrics] != steps for each in (reference, run)):
        advice = f"See that the file system of {run.path.parents[1]} keeps what is written to it, and try again."
        return Check(name, "failed", f"{subject} left no whole record of steps {first + 1} to {last}.", advice)

    comparison = compare_runs(reference, run)
    figures = {"steps_compared": comparison.steps_compared, "first_differing_step": comparison.first_differing_step}
    if not comparison.identical:
        step = comparison.first_differing_step or last
        values = "; ".join(f"{key} {ours} against {theirs}" for key, (theirs, ours) in comparison.differing.items())
        causes = "; ".join(setup_differences(launch_of(reference, step), launch_of(run, step)))
        advice = f"The launches differed in {causes}." if causes else _advice(plan, name)
        return Check(name, "failed", f"{subject} parts from the first at step {step}: {values}.", advice, [], figures)

    weights = {first: launches[0]["fingerprint"]} | {line["step"]: line["fingerprint"] for line in run.metrics}
    for start, end in zip(starts, [*starts[1:], last]):
        if weights[start] == weights[end]:
            measured = f"{subject} proves nothing: steps {start + 1} to {end} left the weights as they were."
            advice = (
                "The steps were skipped, or their learning rate is 0. Look at optim.lr and guard.skip_steps, and in "
                "fp16 try a lower train.loss_scale."
            )
            return Check(name, "failed", measured, advice, [], figures)
    measured = f"{subject} has the same bits at steps {first + 1} to {last}, and ends on {weights[last]}."
    return Check(name, "passed", measured, figures=figures | {"fingerprint": weights[last]})


def _advice(plan: DoctorPlan, name: str) -> str:
    if name != REPEAT and not compare_runs(*(RunFolder(plan.run_dir(run)) for run in (REFERENCE, REPEAT))).identical:
        return "Even a plain repeat differs. Mend that first."
    recipe = Recipe.model_validate(plan.recipe)
    advice = []
    if recipe.plugins:
        advice.append(
            f"Look at {', '.join(each.path for each in recipe.plugins)} first: it must keep no counter or other state "
            "outside its parameters and its optimizer's state, and draw random numbers from torch's own generator only."
        )
    if recipe.probes.plugins:
        advice.append(
            f"Try probes.plugins=[] first: {', '.join(recipe.probes.plugins)} must change no tensor and no setting "
            "of torch's."
        )
    if recipe.runtime.compile:
        advice.append("Try runtime.compile=false, in case it is a compiled kernel.")
    advice.append(
        {
            REPEAT: "A kernel is not deterministic here, or a device is faulty: try other devices, or one at a time.",
            RESUME: "Something was not restored as it was saved: try a run_dir on another file system.",
            RANK_COUNT: "A rank computes differently from the others, or a kernel's bits depend on the size of a "
            "shard: try other devices, and parallel.shard=none.",
        }[name]
    )
    advice.append("If nothing helps, it is a bug in Ostro: report it with the output of --json.")
    return " ".join(advice)
