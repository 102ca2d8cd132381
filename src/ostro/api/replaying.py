"""`compare` and `replay`."""

import os
from typing import TYPE_CHECKING

from ostro.analysis.comparison import Comparison, compare_runs
from ostro.analysis.verdict import Verdict
from ostro.config.plugin_uses import TRAINING_KINDS
from ostro.progress import if_slow
from ostro.runs.folder import RunFolder
from ostro.runtime.launch import launch_or_join
from ostro.runtime.worker import rank_counts
from ostro.setup.models import PathLike
from ostro.setup.portable_checks import for_this_machine
from ostro.setup.ranks import check_gpus, check_ranks, fitted, processes_for
from ostro.setup.trusting import trusted_recipe

if TYPE_CHECKING:
    from ostro.analysis.replay import Replay


def compare(run: PathLike, other: PathLike) -> Comparison:
    """Whether two runs have the same bits, and if not, where they part and the likely cause."""
    return compare_runs(RunFolder.existing(os.fspath(run)), RunFolder.existing(os.fspath(other)))


def replay(
    run: PathLike,
    step: int,
    *,
    attempt: int | None = None,
    nproc: int | None = None,
    trust_code: bool = False,
    quick: bool = False,
) -> "Replay":
    """Rerun and explain one step, which may have been skipped, rolled back or fatal. The run is not changed.

    `quick` starts from the nearest checkpoint, and leaves out the reruns that the verdict rests on.
    """
    folder = RunFolder.existing(os.fspath(run))
    recipe = trusted_recipe(folder, trust_code, TRAINING_KINDS)
    here = for_this_machine(folder.recipe)
    order = {"folder": str(folder.path), "step": step, "attempt": attempt, "trusted": recipe.plain(), "quick": quick}
    processes, local_processes = rank_counts(processes_for(here, nproc))
    check_ranks(fitted(folder.recipe, processes), processes)
    check_gpus(here, local_processes)
    with if_slow(f"Replaying step {step} from a checkpoint before it."):
        result = launch_or_join("ostro.analysis.replay:replay_step", order, processes)
    from ostro.analysis.replay import Replay

    return Replay(**result | {"verdict": Verdict(**result["verdict"])})
