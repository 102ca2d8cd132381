"""How tensor parallelism divides a model, read from what its modules declare."""

from torch import nn

from ostro.model.parameters import assign, declaration_of, specs_of
from ostro.parallel.estimate import share


def split_regions(model: nn.Module) -> dict[str, str]:
    """Map each module that ends in a row-parallel projection (split by its inputs) to that projection's name.

    Such a module gets its full input on every rank, and the sum of the ranks' outputs is its own.
    """
    projections = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and declaration_of(module, "weight").split == "inputs"
    ]
    return {name.rpartition(".")[0]: name.rpartition(".")[2] for name in projections}


def slice_parameters(model: nn.Module, ways: int, index: int) -> None:
    """Replace each split parameter by one tensor rank's slice of it."""
    slices = {}
    for name, spec in specs_of(model).items():
        if (dimension := spec.split_dimension) is not None:
            kept = share(spec.shape[dimension], ways, index)
            slices[name] = model.get_parameter(name).detach().narrow(dimension, kept.start, len(kept)).contiguous()
    assign(model, slices)
