"""What `runtime.arithmetic: portable` cannot keep the same. Imports no torch."""

from ostro.config.choices import name_of
from ostro.config.recipe import Recipe
from ostro.errors import InputError


def check_portable(recipe: Recipe) -> None:
    """For a recipe as written, whose `auto` settings pass, or for a resolved one."""
    if recipe.runtime.arithmetic != "portable":
        return
    parallel, problems = recipe.parallel, []
    if recipe.runtime.compile is True:
        problems.append("The compiler chooses kernels for the machine. Set runtime.compile=false.")
    if recipe.train.precision not in ("auto", "fp32"):
        problems.append(f"It has no {recipe.train.precision}. Set train.precision=fp32.")
    if parallel.reduce == "native":
        problems.append("parallel.reduce=native adds in an order that depends on the ranks. Leave that key out.")
    if parallel.reduce == "ordered" and parallel.replicas > 1:
        problems.append("parallel.replicas adds in an order that depends on the ranks. Set parallel.reduce=exact.")
    for kind, choice in recipe.model.plugin_parts.items() if parallel.tensor > 1 else ():
        if kind != "norm" or recipe.model.qk_norm:
            problems.append(
                f"parallel.tensor cannot divide the {kind} {name_of(choice)} exactly. Use parallel.shard or "
                "parallel.pipeline."
            )
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"runtime.arithmetic=portable cannot keep the same bits with this recipe:{listed}")
