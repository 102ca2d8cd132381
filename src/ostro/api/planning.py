"""`plan`: the cost of a run before it starts."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ostro.config.loader import Overrides, RecipeLike, shipped_recipes
from ostro.config.plugin_uses import MODEL_KINDS
from ostro.config.presets import PRESETS
from ostro.config.recipe import Recipe
from ostro.config.timeline import Ledger
from ostro.ops.plan import Hardware
from ostro.plugins.loading import loaded
from ostro.runs.folder import RunFolder
from ostro.runtime.utilisation import gpu_figures
from ostro.setup.forking import fork_point
from ostro.setup.kernels import with_plan
from ostro.setup.models import Trained, open_model
from ostro.setup.new_tokens import starting_tokenizer
from ostro.setup.plugin_checks import check_names
from ostro.setup.ranks import check_ranks, min_ranks
from ostro.setup.resolving import find_tokenizer, resolve_model, resolve_rest
from ostro.setup.trusting import load_trusted
from ostro.setup.tuning import local_hardware

if TYPE_CHECKING:
    from ostro.analysis.planning import Plan


def plan(
    subject: RecipeLike,
    overrides: Overrides = (),
    *,
    nproc: int | None = None,
    gpu: str = "h100",
    utilisation: float = 0.4,
    gpus_per_node: int = 8,
    bandwidth: float = 400,
    node_bandwidth: float = 3600,
    trust_code: bool = False,
) -> "Plan":
    """The cost of a recipe, a model, a config.json or a preset, on `nproc` GPUs of one kind (default: the fewest).

    The bandwidths are what one GPU can send, in Gb/s, to other nodes and inside its own.
    """
    recipe = load_trusted(_as_recipe(subject), overrides, trust_code, trains=False, needs=MODEL_KINDS)
    nproc = min_ranks(recipe) if nproc is None else nproc
    check_ranks(recipe, nproc)
    with loaded(recipe.plugins):
        if recipe.plugins:
            check_names(recipe)
        recipe = resolve_model(recipe, _vocabulary(recipe))
    parent, checkpoint = fork_point(recipe) if recipe.fork else (None, None)
    origin = checkpoint.ledger if checkpoint else Ledger()
    from ostro.analysis.planning import Cluster, plan_run

    memory = gpu_figures(gpu)[1]
    hardware = local_hardware(recipe) if recipe.runtime.device == "cpu" else Hardware("cuda", memory, (9, 0))
    cluster = Cluster(nproc, gpu, utilisation, gpus_per_node, bandwidth, node_bandwidth)
    recipe = resolve_rest(recipe, hardware, origin, parent=parent.recipe if parent else None)
    return plan_run(with_plan(recipe, hardware), origin, cluster)


def _as_recipe(subject: RecipeLike) -> RecipeLike:
    if isinstance(subject, Mapping | Recipe):
        return subject
    name = os.fspath(subject)
    path = Path(subject).expanduser()
    is_yaml = path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and path.suffix.lower() != ".json")
    if is_yaml or name in shipped_recipes() or RunFolder(path).exists():
        return subject
    if name in PRESETS and not path.exists():
        return {"model": {"preset": name}}
    model = open_model(name)
    if isinstance(model, Trained):
        return model.run.recipe.model_copy(update={"plugins": model.run.plugins})
    return {"model": model.architecture.plain()}


def _vocabulary(recipe: Recipe) -> int | None:
    """Without training or downloading a tokenizer, unless nothing else tells."""
    if recipe.tokenizer.add_tokens and (recipe.fork or not recipe.tokenizer.train):
        recipe = recipe.with_values({"tokenizer.chat_template": None})
        return starting_tokenizer(recipe, fork_point(recipe)[0] if recipe.fork else None)[1].size
    if recipe.model.vocab_size or recipe.model.start_from:
        return None
    if recipe.tokenizer.train:
        return recipe.tokenizer.train.vocab_size + len(recipe.tokenizer.add_tokens)
    if recipe.tokenizer.path:
        return find_tokenizer(recipe).size
    if not recipe.data.train and (recipe.model.preset or not recipe.model.is_built_in):
        return None
    return PRESETS["gpt2-small"]["vocab_size"]
