"""`doctor`: resolves what to test, and starts the ranks for it, or is one of them under torchrun."""

import os
import random
import tempfile
import textwrap
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.loader import Overrides, RecipeLike
from ostro.config.recipe import TRAINING_KINDS, Recipe, plugin_uses
from ostro.errors import InputError, OstroError
from ostro.files import to_json
from ostro.runs.folder import RunFolder
from ostro.runtime import machine
from ostro.runtime.launch import launch, on_stop_signals
from ostro.runtime.worker import call, run_under_torchrun, under_torchrun
from ostro.setup.opening import opened
from ostro.setup.ranks import check_gpus, check_ranks, processes_for
from ostro.setup.resolving import with_absolute_paths
from ostro.setup.trusting import load_trusted
from ostro.tools.doctor.checks import RANK_COUNT, Check, DoctorPlan, outside_promise
from ostro.tools.text import Lines, counted

if TYPE_CHECKING:
    from ostro.runtime.world import World

STEPS = 6


@dataclass(frozen=True)
class Diagnosis:
    passed: bool  # no check failed
    checks: list[Check]


def doctor(
    recipe: RecipeLike | None = None, overrides: Overrides = (), *, nproc: int | None = None, trust_code: bool = False
) -> Diagnosis:
    """Test that this machine, or the ranks that torchrun has started, keep the promise of the same bits.

    Trains a small model, or the first steps of `recipe`: twice, across a resume, and on another number of ranks. Also
    times a matmul and the collectives, and checks their results. The recipe's own run folder is left alone.
    """
    started = int(os.environ["WORLD_SIZE"]) if under_torchrun() else None
    if started and nproc not in (None, started):
        raise InputError(f"torchrun has started {started} processes. Leave --nproc out.")
    joining = (started or 1) > 1  # a lone rank of torchrun's has to start a second one itself
    with ExitStack() as cleanup, on_stop_signals(_interrupt):

        def prepare_on_main(world: "World") -> dict[str, Any]:
            values = None
            if world.is_main:
                values = asdict(_prepare(recipe, overrides, trust_code, world.size, world.local_size, cleanup))
            world.barrier()  # tokenizing may outlast the timeout of other collectives
            return world.broadcast_json(values)

        if joining:
            plan = DoctorPlan(**run_under_torchrun(prepare_on_main))
        else:
            plan = _prepare(recipe, overrides, trust_code, started or nproc, None, cleanup)
        checks = _checks_on(plan.ranks, plan, joining)
        checks += _checks_on_other_ranks(plan, joining)
    return Diagnosis(all(check.status != "failed" for check in checks), checks)


def _interrupt(number: int) -> None:
    """Turn a stop signal into KeyboardInterrupt, so that the scratch folder is removed on SIGTERM too."""
    raise KeyboardInterrupt


def _prepare(
    recipe: RecipeLike | None,
    overrides: Overrides,
    trust_code: bool,
    ranks: int | None,
    local_ranks: int | None,
    cleanup: ExitStack,
) -> DoctorPlan:
    """Resolve every `auto` and fill the token cache, as `train` would. Only torchrun gives `local_ranks`."""
    given = _builtin_recipe(ranks or machine.gpus(), shared=local_ranks is not None) if recipe is None else recipe
    loaded = with_absolute_paths(load_trusted(given, overrides, trust_code, may_be_a_run=False))
    if ranks is not None:
        check_ranks(loaded, ranks)
    folder = Path(cleanup.enter_context(_scratch_beside(Path(loaded.run_dir or ""))))
    if recipe is None and not loaded.data.train:
        loaded = loaded.with_values({"data.train": str(_write_corpus(folder))})
    draft = RunFolder(folder / "draft")
    with draft.claimed(), opened(draft, _for_test_run(loaded, draft.path)):
        resolved = draft.recipe.model_copy(update={"plugins": draft.plugins})
        first = draft.timeline.origin.step
    ranks = processes_for(resolved, ranks)
    check_gpus(resolved, local_ranks or ranks)
    return DoctorPlan(str(folder), resolved.plain(), first, min(first + STEPS, resolved.train.steps), ranks)


def _builtin_recipe(ranks: int, shared: bool) -> dict[str, Any]:
    """Return a small GPT-2 with dropout, and micro-batches for every rank. Its text comes from `_write_corpus`."""
    return {
        "run_dir": str(Path("runs" if shared else tempfile.gettempdir(), "doctor")),
        "tokenizer": {"train": {"vocab_size": 512}},
        "model": {"layers": 2, "width": 128, "heads": 2, "dropout": 0.1, "attention_dropout": 0},
        "data": {"seq_len": 128},
        "train": {"steps": 100, "batch_size": 2 * max(8, 2 * ranks), "micro_batch_size": 2},
        "optim": {"lr": 1e-3},
    }


def _write_corpus(folder: Path) -> Path:
    """Write documents of made-up words, the same every time, so that the token cache gains one small entry in all."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioubdgklmnprst", k=draw.randint(2, 8))) for _ in range(500)]
    texts = (" ".join(draw.choices(words, k=draw.randint(20, 200))) for _ in range(500))
    path = folder / "text.jsonl"
    path.write_text("".join(to_json({"text": text}) + "\n" for text in texts))
    return path


def _for_test_run(recipe: Recipe, run_dir: Path) -> Recipe:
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


def _scratch_beside(run_dir: Path) -> tempfile.TemporaryDirectory[str]:
    """Make a scratch folder on the run's file system, which has room for checkpoints and which all machines share."""
    parent = next((folder for folder in run_dir.resolve().parents if folder.exists()), run_dir)
    try:
        return tempfile.TemporaryDirectory(prefix=".ostro-doctor-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot make a scratch folder in {parent}: {error.strerror}. Set run_dir to a place that you can write."
        ) from None


def _checks_on(ranks: int, plan: DoctorPlan, joining: bool) -> list[Check]:
    job, arguments = "ostro.tools.doctor.examination:run_checks", asdict(plan)
    if joining:
        found = run_under_torchrun(lambda world: call(job, world, arguments), ranks)
    else:
        found = launch(job, arguments, ranks)
    return [Check(**check) for check in found]


def _checks_on_other_ranks(plan: DoctorPlan, joining: bool) -> list[Check]:
    if keys := outside_promise(Recipe.model_validate(plan.recipe).parallel):
        why = f"With {keys}, the order of sums depends on the number of ranks, so the same bits are not promised."
        advice = "Keep the number of ranks for the whole run, or do without that setting."
        return [Check(RANK_COUNT, "skipped", why, advice)]
    try:
        return _checks_on(plan.other_ranks, plan, joining)
    except OstroError as error:
        if joining:  # the other ranks have gone
            raise
        why = f"A run on {counted(plan.other_ranks, 'rank')} did not finish, so nothing was compared."
        return [Check(RANK_COUNT, "failed", why, str(error))]


def describe(result: Diagnosis) -> Lines:
    width = max(len(check.name) for check in result.checks)
    for check in result.checks:
        status = check.status.replace("failed", "FAILED")
        lead = f"  {status:7}  {check.name:{width}}  "
        for text in filter(None, (*check.measured.splitlines(), check.advice)):
            lines = textwrap.wrap(text, 120 - len(lead), break_long_words=False, break_on_hyphens=False)
            for line in lines:
                yield lead + line
                lead = " " * len(lead)
    verdict = "Passed." if result.passed else "FAILED."
    for status, label in (("failed", "To mend"), ("warning", "To look at"), ("skipped", "Not tested")):
        if names := [check.name for check in result.checks if check.status == status]:
            verdict += f" {label}: {', '.join(names)}."
    yield verdict
