"""What `runtime.arithmetic: portable` cannot keep the same, and where it can run. Imports no torch."""

from collections.abc import Iterator

from ostro.config.choices import name_of
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.runtime import machine


def for_this_machine(recipe: Recipe) -> Recipe:
    """A GPU's portable run can be recomputed where there is no GPU."""
    if recipe.runtime.arithmetic == "portable" and recipe.runtime.device == "cuda" and not machine.gpus():
        return recipe.with_values({"runtime.device": "cpu"})
    return recipe


def check_portable(recipe: Recipe) -> None:
    """For a recipe as written, whose `auto` settings pass, or for a resolved one."""
    if recipe.runtime.arithmetic != "portable":
        return
    parallel = recipe.parallel
    problems = []
    if recipe.runtime.compile is True:
        problems.append("The compiler chooses kernels for the machine. Set runtime.compile=false.")
    if recipe.train.precision not in ("auto", "fp32"):
        problems.append(f"It has no {recipe.train.precision}. Set train.precision=fp32.")
    if parallel.reduce == "native":
        problems.append("parallel.reduce=native adds in an order that depends on the ranks. Leave that key out.")
    if parallel.reduce == "ordered" and parallel.replicas > 1:
        problems.append("parallel.replicas adds in an order that depends on the ranks. Set parallel.reduce=exact.")
    if parallel.context > 1:
        problems.append("parallel.context rounds each rank's gradient apart. Use parallel.tensor or pipeline.")
    if parallel.tensor > 1:
        for part in _rounded_when_divided(recipe):
            problems.append(f"parallel.tensor cannot divide {part} exactly. Use parallel.shard or parallel.pipeline.")
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"runtime.arithmetic=portable cannot keep the same bits with this recipe:{listed}")


def _rounded_when_divided(recipe: Recipe) -> Iterator[str]:
    model = recipe.model
    for kind, choice in model.plugin_parts.items():
        if kind != "norm" or model.qk_norm:
            yield f"the {kind} {name_of(choice)}"
    if model.experts:
        yield "the experts"
    if model.qk_norm == "all_heads":
        yield "a norm over all heads"
