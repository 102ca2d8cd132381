"""Other people's models may not run in bf16 on a CPU, or may not compile. Then `auto` does without, and says so."""

import logging
import os
from collections.abc import Callable

from ostro.config.recipe import Recipe
from ostro.config.timeline import Ledger
from ostro.errors import InputError, first_line
from ostro.model.implementations import implementation_of
from ostro.progress import if_slow
from ostro.setup.kernels import with_plan
from ostro.setup.ranks import check_memory, min_ranks
from ostro.setup.resolving import resolve_rest
from ostro.setup.tuning import local_hardware

log = logging.getLogger("ostro")
MAX_KINDS_OF_BLOCK = 4  # each of which is compiled apart


def resolve_with_trials(recipe: Recipe, origin: Ledger, parent: Recipe | None = None) -> Recipe:
    """Resolve a new run's `auto` settings, and try its model with them."""
    hardware = local_hardware(recipe)
    resolved = resolve_rest(recipe, hardware, origin, parent=parent)
    ranks = [int(os.environ.get(name, min_ranks(recipe))) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    check_memory(with_plan(resolved, hardware), ranks[0], ranks[1])  # before a trial runs out of it
    is_lowered = recipe.train.precision == "auto" and resolved.train.precision == "bf16"
    try:
        resolved = _tried(resolved, recipe, is_lowered and resolved.runtime.device == "cpu")
    except _Obstacle as obstacle:
        key, value, reason = obstacle.args
        log.info("%s is %s, since %s", key, str(value).lower(), reason)
        return resolve_with_trials(recipe.with_values({key: value}), origin, parent)
    return resolved


class _Obstacle(Exception):
    """A key, the value that it takes in place of the tuned one, and the reason."""


def _tried(resolved: Recipe, given: Recipe, may_widen: bool) -> Recipe:
    model, other = resolved.model, implementation_of(resolved.model)
    may_stay_eager = given.runtime.compile == "auto" and resolved.runtime.compile
    if other:
        try:
            tried = other.for_training(resolved.with_values({"runtime.compile": given.runtime.compile is True}))
        except InputError as error:
            if may_widen:
                raise _Obstacle("train.precision", "fp32", f"the model's trial failed in bf16: {error}") from None
            raise
        resolved = resolved.with_values({"model.counts": tried.plain()["counts"]})
    elif model.plugin_parts and may_widen:
        from ostro.setup.block_trial import run_each_kind

        _attempt("train.precision", "fp32", "a plug-in's block fails in bf16", lambda: run_each_kind(resolved))
    if may_stay_eager:
        with if_slow("Trying the compiler."):
            _try_compiler(resolved)
    return resolved


def _try_compiler(recipe: Recipe) -> None:
    from ostro.ops.compiling import build_something, start_afresh, traced
    from ostro.setup.block_trial import layer_kinds, run_each_kind

    start_afresh()
    if recipe.runtime.device == "cpu":
        _attempt("runtime.compile", False, "torch.compile does not work here", build_something)
    reason = "the blocks do not compile as whole graphs"
    if other := implementation_of(recipe.model):
        _attempt("runtime.compile", False, reason, lambda: other.run_compiled(recipe, traced))
    elif recipe.model.plugin_parts and recipe.runtime.device == "cpu":  # a GPU gains even by parts of graphs
        if len(set(layer_kinds(recipe.model))) > MAX_KINDS_OF_BLOCK:
            raise _Obstacle("runtime.compile", False, "each layer would be compiled apart.")
        _attempt("runtime.compile", False, reason, lambda: run_each_kind(recipe, traced))


def _attempt(key: str, value: object, reason: str, trial: Callable[[], object]) -> None:
    try:
        trial()
    except Exception as error:  # of other people's code, or of the compiler's
        raise _Obstacle(key, value, f"{reason}: {first_line(error)}") from None
