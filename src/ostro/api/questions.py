"""`plan`, `compare` and `replay`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ostro.analysis.comparison import Comparison, compare_runs
from ostro.analysis.utilisation import gpu_figures
from ostro.api.forking import fork_point
from ostro.api.models import PathLike, Trained, open_model
from ostro.api.resolving import (
    Hardware,
    check_gpus,
    check_ranks,
    find_tokenizer,
    least_ranks,
    processes_for,
    resolve_model,
    resolve_rest,
)
from ostro.config.loader import Overrides, RecipeLike, load_recipe, shipped_recipes
from ostro.config.presets import PRESETS
from ostro.config.recipe import Recipe
from ostro.config.timeline import Ledger
from ostro.parallel.launch import launch_or_join
from ostro.parallel.worker import under_torchrun
from ostro.progress import if_slow
from ostro.runs.folder import RunFolder

if TYPE_CHECKING:
    from ostro.analysis.planning import Plan
    from ostro.analysis.replay import Replay


def plan(
    subject: RecipeLike,
    overrides: Overrides = (),
    *,
    nproc: int | None = None,
    gpu: str = "h100",
    utilisation: float = 0.4,
) -> "Plan":
    """The cost of a recipe, a model, a config.json or a preset, on `nproc` GPUs of one kind (default: the fewest)."""
    recipe = load_recipe(_as_recipe(subject), overrides)
    nproc = least_ranks(recipe) if nproc is None else nproc
    check_ranks(recipe, nproc)
    recipe = resolve_model(recipe, _vocabulary(recipe))
    origin = fork_point(recipe)[1].ledger if recipe.fork else Ledger()
    from ostro.analysis.planning import plan_run

    precision = "fp32" if recipe.runtime.device == "cpu" else "bf16"
    hardware = Hardware("cpu" if recipe.runtime.device == "cpu" else "cuda", precision, gpu_figures(gpu)[1])
    return plan_run(resolve_rest(recipe, hardware, origin), origin, nproc, gpu, utilisation)


def _as_recipe(subject: RecipeLike) -> RecipeLike:
    if isinstance(subject, Mapping | Recipe):
        return subject
    name, path = os.fspath(subject), Path(subject).expanduser()
    is_yaml = path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and path.suffix.lower() != ".json")
    if is_yaml or name in shipped_recipes() or RunFolder(path).exists():
        return subject
    if name in PRESETS and not path.exists():
        return {"model": {"preset": name}}
    model = open_model(name)
    return model.run.recipe if isinstance(model, Trained) else {"model": model.architecture.plain()}


def _vocabulary(recipe: Recipe) -> int | None:
    """Without training or downloading a tokenizer, unless nothing else tells."""
    if recipe.model.vocab_size or recipe.model.start_from:
        return None
    if recipe.tokenizer.train:
        return recipe.tokenizer.train.vocab_size
    if recipe.tokenizer.path:
        return find_tokenizer(recipe).size
    return None if recipe.model.preset and not recipe.data.train else PRESETS["gpt2-small"]["vocab_size"]


def compare(run: PathLike, other: PathLike) -> Comparison:
    """Whether two runs have the same bits, and if not, where they part and the likely cause."""
    return compare_runs(RunFolder.existing(os.fspath(run)), RunFolder.existing(os.fspath(other)))


def replay(run: PathLike, step: int, *, attempt: int | None = None, nproc: int | None = None) -> "Replay":
    """Rerun and explain one step, which may have been skipped, rolled back or fatal. The run is not changed."""
    folder = RunFolder.existing(os.fspath(run))
    order = {"folder": str(folder.path), "step": step, "attempt": attempt}
    processes = int(os.environ["WORLD_SIZE"]) if under_torchrun() else processes_for(folder.recipe, nproc)
    check_ranks(folder.recipe, processes)
    check_gpus(folder.recipe, int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else processes)
    with if_slow(f"Replaying step {step} from the last checkpoint before it."):
        result = launch_or_join("ostro.analysis.replay:replay_step", order, processes)
    from ostro.analysis.replay import Replay

    return Replay(**result)
