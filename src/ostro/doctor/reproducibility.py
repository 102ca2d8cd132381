"""Judges the trial runs against the first: a repeat, a resume, and another number of ranks."""

from ostro.analysis.comparison import compare_runs
from ostro.config.recipe import ParallelSection, Recipe
from ostro.doctor.checks import Check, count_ranks
from ostro.doctor.trial import Trial
from ostro.errors import OstroError
from ostro.runs.folder import RunFolder
from ostro.runs.launches import launch_of, setup_differences

REFERENCE, REPEAT, RESUME, RANK_COUNT = "reference", "repeat", "resume", "rank count"  # runs, and their checks


def outside_promise(layout: ParallelSection) -> str | None:
    """The settings under which the bits depend on the number of ranks."""
    keys = [key for key in ("tensor", "pipeline", "replicas") if getattr(layout, key) > 1]
    if layout.reduce == "exact" and "replicas" in keys:
        keys.remove("replicas")
    if layout.reduce == "native":
        keys.append("reduce")
    return " and ".join(f"parallel.{key}={getattr(layout, key)}" for key in keys) or None


def skipped_rank_count(settings: str) -> Check:
    return Check(
        RANK_COUNT,
        "skipped",
        f"With {settings}, the order of sums depends on the number of ranks, so the same bits are not promised.",
        "Keep the number of ranks for the whole run, or do without that setting.",
    )


def unfinished_rank_count(trial: Trial, error: OstroError) -> Check:
    measured = f"A run on {count_ranks(trial.other_ranks)} did not finish, so nothing was compared."
    return Check(RANK_COUNT, "failed", measured, str(error))


def check_run(trial: Trial, name: str) -> Check:
    """Passes only if the run's own record shows that it was launched as intended, and learned in every launch."""
    reference, run = RunFolder(trial.run_dir(REFERENCE)), RunFolder(trial.run_dir(name))
    first, last = trial.first_step, trial.last_step
    ranks = trial.other_ranks if name == RANK_COUNT else trial.ranks
    starts = [first, trial.resume_step] if name == RESUME else [first]
    subject = {
        REPEAT: f"A second run on {count_ranks(ranks)}",
        RESUME: f"A run saved and resumed at step {trial.resume_step}",
        RANK_COUNT: f"A run on {count_ranks(ranks)} in place of {trial.ranks}",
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
        advice = f"The launches differed in {causes}." if causes else _advice(trial, name)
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


def _advice(trial: Trial, name: str) -> str:
    if name != REPEAT and not compare_runs(*(RunFolder(trial.run_dir(run)) for run in (REFERENCE, REPEAT))).identical:
        return "Even a plain repeat differs. Mend that first."
    recipe = Recipe.model_validate(trial.recipe)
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
