"""How tensor and pipeline parallelism divide a model, on paper. Imports no torch."""

from functools import cache, lru_cache
from itertools import pairwise

from ostro.config.architecture import Architecture
from ostro.config.recipe import ParallelSection
from ostro.errors import InputError
from ostro.model import cost


def split_sizes(model: Architecture) -> dict[str, int]:
    """What tensor parallelism divides. It gives each rank whole experts."""
    keys = ["heads", "kv_heads", "experts", "shared_expert_width"]
    if len(model.expert_layers) < model.layers:
        keys.append("mlp_width")
    return {key: getattr(model, key) for key in keys}


def share(size: int, ways: int, index: int) -> range:
    """One of `ways` nearly equal stretches. The last is never the shorter."""
    return range(size * index // ways, size * (index + 1) // ways)


def stages_of(model: Architecture, length: int, count: int) -> list[range]:
    """Each stage's layers, at least one, such that the busiest stage has the fewest FLOPs. The last has the head."""
    flops = [cost.block_flops(model, layer, length) for layer in range(model.layers)]
    flops[-1] += cost.head_flops(model, length)
    return list(_balanced(tuple(flops), count))


@lru_cache
def _balanced(flops: tuple[int, ...], count: int) -> list[range]:
    @cache
    def best(start: int, stages: int) -> tuple[list[int], list[int]]:
        """The stages' FLOPs, largest first, and their first layers."""
        if stages == 1:
            return [sum(flops[start:])], [start]
        rests = {stop: best(stop, stages - 1) for stop in range(start + 1, len(flops) - stages + 2)}
        return min(
            (sorted([sum(flops[start:stop]), *loads], reverse=True), [start, *starts])
            for stop, (loads, starts) in rests.items()
        )

    return [range(*pair) for pair in pairwise([*best(0, count)[1], len(flops)])]


def _check_expert_ranks(model: Architecture, settings: ParallelSection) -> None:
    if settings.expert > 1 and not model.experts:
        raise InputError("parallel.expert has no effect on a dense model. Set model.experts, or leave it out.")
    held = model.experts // settings.tensor
    if held % settings.expert:
        whose = f"the {held} experts of a tensor rank" if settings.tensor > 1 else f"model.experts ({held})"
        fitting = ", ".join(str(ways) for ways in range(1, held + 1) if held % ways == 0)
        raise InputError(f"parallel.expert ({settings.expert}) does not divide {whose}. It may be {fitting}.")


def check_division(model: Architecture, settings: ParallelSection) -> None:
    for key in ("tensor", "pipeline", "expert", "context"):
        if getattr(settings, key) > 1 and not model.is_built_in:
            raise InputError(f"parallel.{key} cannot divide a model of transformers. Use parallel.shard instead.")
    sizes = split_sizes(model)
    uneven = [f"model.{key} ({size})" for key, size in sizes.items() if size % settings.tensor]
    problems = [f"parallel.tensor ({settings.tensor}) does not divide {' or '.join(uneven)}."] if uneven else []
    if settings.pipeline > model.layers:
        problems.append(f"parallel.pipeline ({settings.pipeline}) has more stages than model.layers ({model.layers}).")
    if not problems:
        _check_expert_ranks(model, settings)
        return
    tensors = [ways for ways in range(1, model.heads + 1) if not any(size % ways for size in sizes.values())]
    ranks = settings.tensor * settings.pipeline
    fitting = [(t, p) for t in tensors for p in range(1, model.layers + 1) if ranks % (t * p) == 0]
    layouts = sorted(fitting, key=lambda pair: (-pair[0] * pair[1], abs(pair[0] - settings.tensor)))[:3]
    raise InputError(
        f"{' '.join(problems)} This model takes a tensor of {', '.join(map(str, tensors))} and a pipeline of up to "
        f"{model.layers}. On the same processes, these would work:"
        + "".join(f"\n  parallel.tensor={t} parallel.pipeline={p}" for t, p in layouts)
    )
