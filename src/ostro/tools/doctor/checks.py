"""The doctor's results, its test runs, and its judgement of them. Imports no torch.

It trains a built-in model or the start of a recipe in a scratch folder, and compares that reference run with a repeat,
a resume, and a run on another number of ranks.
"""

import random
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ostro.config.recipe import TRAINING_KINDS, ParallelSection, Recipe, plugin_uses
from ostro.errors import InputError, OstroError
from ostro.files import to_json
from ostro.runs.events import launch_of, setup_differences
from ostro.runs.folder import RunFolder
from ostro.setup.ranks import min_ranks
from ostro.tools.compare import compare_runs

MAX_NAMED = 8  # ranks named in a sentence
STEPS = 6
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
class Diagnosis:
    passed: bool  # no check failed
    checks: list[Check]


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


def listed(items: Iterable[object]) -> str:
    words = list(map(str, items))
    rest = f" and {len(words) - MAX_NAMED} more" if len(words) > MAX_NAMED else ""
    return ", ".join(words[:MAX_NAMED]) + rest


def count_ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def builtin_recipe(ranks: int, shared: bool) -> dict[str, Any]:
    """Return a small GPT-2 with dropout, and micro-batches for every rank. Its text comes from `write_corpus`."""
    return {
        "run_dir": str(Path("runs" if shared else tempfile.gettempdir(), "doctor")),
        "tokenizer": {"train": {"vocab_size": 512}},
        "model": {"layers": 2, "width": 128, "heads": 2, "dropout": 0.1, "attention_dropout": 0},
        "data": {"seq_len": 128},
        "train": {"steps": 100, "batch_size": 2 * max(8, 2 * ranks), "micro_batch_size": 2},
        "optim": {"lr": 1e-3},
    }


def write_corpus(folder: Path) -> Path:
    """Write documents of made-up words, the same every time, so that the token cache gains one small entry in all."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioubdgklmnprst", k=draw.randint(2, 8))) for _ in range(500)]
    texts = (" ".join(draw.choices(words, k=draw.randint(20, 200))) for _ in range(500))
    path = folder / "text.jsonl"
    path.write_text("".join(to_json({"text": text}) + "\n" for text in texts))
    return path


def for_test_run(recipe: Recipe, run_dir: Path) -> Recipe:
    """Strip from a recipe what is slow or is seen from outside. None of this reaches the weights."""
    values = {
        "run_dir": str(run_dir),
        "trackers": {"tensorboard": False, "wandb": None, "report": False, "custom": []},
        "callbacks": recipe.callbacks if any(use.kind in TRAINING_KINDS for use in plugin_uses(recipe)) else [],
        "eval": {"every": 0, "max_tokens": 4096, "tasks": [], "sample_tokens": 0},  # the last step is always validated
        "checkpoint.every": 0,
        "checkpoint.every_minutes": None,
        "checkpoint.mirror": None,
        "guard.crosscheck_every": 0,  # the test runs compare the bits themselves, and say more of why they differ
        "checkpoint.permanent": 0,
        "checkpoint.permanent_weights_only": False,
        "probes.every": STEPS // 3 if recipe.probes.every else 0,  # soon, so that they too are tried
        "probes.validation_every": 0,
        "runtime.time_limit_minutes": None,
    }
    return recipe.with_values(values)


@contextmanager
def scratch_beside(run_dir: Path) -> Iterator[Path]:
    """Make a scratch folder on the run's file system, which has room for checkpoints and which all machines share."""
    parent = next((folder for folder in run_dir.resolve().parents if folder.exists()), run_dir)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".ostro-doctor-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot make a scratch folder in {parent}: {error.strerror}. Set run_dir to a place that you can write."
        ) from None
    with scratch as folder:
        yield Path(folder)


def outside_promise(layout: ParallelSection) -> str | None:
    """Name the settings under which the bits depend on the number of ranks, if there are any."""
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


def unfinished_rank_count(plan: DoctorPlan, error: OstroError) -> Check:
    measured = f"A run on {count_ranks(plan.other_ranks)} did not finish, so nothing was compared."
    return Check(RANK_COUNT, "failed", measured, str(error))


def check_run(plan: DoctorPlan, name: str) -> Check:
    """Compare a test run with the reference. Its record must also show the planned launches, and learning in each."""
    reference, run = RunFolder(plan.run_dir(REFERENCE)), RunFolder(plan.run_dir(name))
    first, last = plan.first_step, plan.last_step
    ranks = plan.other_ranks if name == RANK_COUNT else plan.ranks
    starts = [first, plan.resume_step] if name == RESUME else [first]
    subject = {
        REPEAT: f"A second run on {count_ranks(ranks)}",
        RESUME: f"A run saved and resumed at step {plan.resume_step}",
        RANK_COUNT: f"A run on {count_ranks(ranks)} in place of {plan.ranks}",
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
