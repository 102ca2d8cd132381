"""The bytes that a rank sends in a step, on paper. Ranks lie on the nodes in order, as torchrun places them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ostro.config.architecture import Architecture
from ostro.config.recipe import ParallelSection, Recipe, settled
from ostro.model import cost

Hiding = Literal["passes", "last pass", "nothing"]  # what it can run beside


class Traffic(NamedTuple):
    inside_node: float
    between_nodes: float
    hides: Hiding


@dataclass(frozen=True)
class _Group:
    size: int
    stride: int  # between its ranks
    node: int  # ranks on each

    @property
    def neighbours(self) -> int:
        """Its ranks on one node."""
        return max(1, min(self.size, self.node // self.stride))

    def ring(self, size: float, hides: Hiding) -> Traffic:
        """An all-gather or a reduce-scatter. An all-reduce is one of each. One link of the ring leaves each node."""
        sent = size * (self.size - 1) / self.size
        leaving = sent / self.neighbours if self.neighbours < self.size else 0
        return Traffic(sent - leaving, leaving, hides)

    def all_to_all(self, size: float, hides: Hiding) -> Traffic:
        return Traffic(size * (self.neighbours - 1) / self.size, size * (1 - self.neighbours / self.size), hides)


def traffic(recipe: Recipe, layout: ParallelSection, ranks: int, node: int, passes: int) -> Iterator[Traffic]:
    """For a layout with nothing left `auto`, and `passes` gradient accumulation steps on each rank."""
    yield from _of_data_parallelism(recipe, layout, ranks // layout.model_parts, node, passes)
    element = 4 if recipe.train.precision == "fp32" else 2
    tokens = passes * settled(recipe.train.micro_batch_size) * recipe.data.seq_len // layout.context
    hidden = tokens * recipe.model.width
    all_reduces = 4 * recipe.model.layers / layout.pipeline
    yield _Group(layout.tensor, 1, node).ring(2 * all_reduces * hidden * element, hides="nothing")
    if layout.pipeline > 1:
        stages = _Group(layout.pipeline, ranks // layout.pipeline, node)
        yield stages.ring(2 * 4 * hidden, hides="passes")
    if layout.context > 1:
        yield _of_context(recipe.model, layout, node, tokens * element)


def _of_context(model: Architecture, layout: ParallelSection, node: int, size: int) -> Traffic:
    """Queries, keys, values and outputs, in each direction and in a recomputation. `size` is that of one feature."""
    heads = 2 * model.heads // layout.tensor + 2 * math.lcm(model.kv_heads // layout.tensor, layout.context)
    layers = -(-model.layers // layout.pipeline)
    trades = 2 * layers + layout.recomputed_blocks(layers)
    return _Group(layout.context, layout.tensor, node).all_to_all(trades * heads * model.head_size * size, "nothing")


def _of_experts(recipe: Recipe, layout: ParallelSection, ranks: int, node: int, passes: int) -> Iterator[Traffic]:
    """Tokens go to their experts and back, in both directions. Each peer's micro-batch is then summed by itself."""
    model = recipe.model
    element = 4 if recipe.train.precision == "fp32" else 2
    copies = _Group(ranks // layout.expert, layout.tensor, node)
    tokens = passes * settled(recipe.train.micro_batch_size) * recipe.data.seq_len
    rows = tokens * model.experts_per_token * len(model.expert_layers) / layout.ranks_per_model
    yield _Group(layout.expert, copies.size * layout.tensor, node).all_to_all(
        4 * rows * model.width * element, "nothing"
    )
    held = _divided_experts(recipe, layout) / layout.expert
    if layout.reduce == "ordered" and layout.replicas == 1:
        yield copies.all_to_all(passes * layout.expert * 4 * held, hides="passes")
    yield copies.ring({"exact": 16, "native": 8}.get(layout.reduce, 4) * held, hides="nothing")
    if layout.shard != "none":
        yield copies.ring(element * held, hides="nothing")


def _divided_experts(recipe: Recipe, layout: ParallelSection) -> float:
    """The parameters of one stage's and tensor rank's experts, if they are apart from the rest."""
    total = sum(cost.expert_parameters(recipe.model, layer) for layer in range(recipe.model.layers))
    return total / layout.model_parts if layout.expert > 1 else 0


def _of_data_parallelism(
    recipe: Recipe, layout: ParallelSection, ranks: int, node: int, passes: int
) -> Iterator[Traffic]:
    model = recipe.model
    ways = layout.model_parts
    apart = _divided_experts(recipe, layout)
    if apart:
        yield from _of_experts(recipe, layout, ranks, node, passes)
    everything = cost.parameters(model) / ways - apart
    blocks = (cost.non_embedding_parameters(model) - cost.last_norm_parameters(model)) / ways - apart
    element = 4 if recipe.train.precision == "fp32" or model.plugin_parts or model.stock else 2
    as_computed = element * blocks + 4 * (everything - blocks)  # the weights, and their gradients
    size = 1 if layout.shard == "none" else ranks // layout.replicas
    shards, copies = _Group(size, layout.tensor, node), _Group(ranks // size, size * layout.tensor, node)

    yield shards.ring(as_computed, hides="passes")
    if layout.shard == "full":
        yield shards.ring((2 * passes - 1) * element * blocks, hides="passes")
    if layout.reduce == "exact":
        yield shards.all_to_all(passes * as_computed, hides="passes")
        yield copies.ring(2 * 8 * everything / size, hides="last pass")
    elif layout.reduce == "ordered" and layout.replicas == 1:
        yield (copies if size == 1 else shards).all_to_all(passes * 4 * everything, hides="passes")
        yield copies.ring(4 * everything, hides="nothing")
    else:
        yield shards.ring(
            (passes if layout.shard == "full" else 1) * 4 * everything,
            hides="passes" if layout.shard == "full" else "last pass",
        )
        yield copies.ring(2 * 4 * everything / size, hides="last pass" if size > 1 else "nothing")
    if recipe.optim.name != "adamw":  # whole parameters go to their owners, and the results to all who hold them
        updated = blocks if recipe.optim.name == "muon" else everything
        share = 1 / size + 1 / ranks if size > 1 else 1
        yield _Group(ranks, layout.tensor, node).all_to_all(4 * updated * share, hides="nothing")
