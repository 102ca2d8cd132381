"""Data parallelism with an unsharded model on each rank: `shard: none`, and any single process."""

from collections import defaultdict

import torch
from torch import Tensor

from ostro.model.parameters import assign
from ostro.model.transformer import Transformer
from ostro.ops.cross_entropy import Workspace
from ostro.parallel.estimate import share
from ostro.parallel.layout import Layout, Shard
from ostro.parallel.reducers import Reducer
from ostro.runtime.world import World

ALIGNMENT = 256  # elements. A matmul's kernel, and so its bits, may depend on where its operands begin.
MAX_WRITERS = 16  # ranks that save, since every rank reads all their files on a resume


class DDP(Layout):
    def __init__(self, model: Transformer, world: World, device: torch.device, reducer: Reducer) -> None:
        super().__init__(model, world, device)
        self._reducer = reducer
        self.kept_workspace = Workspace()  # safe, since the reducer takes each gradient away as it appears
        in_blocks = [f"blocks.{name}" for name, _ in model.blocks.named_parameters()]
        masters = {name: torch.empty(parameter.shape, device=device) for name, parameter in model.named_parameters()}
        lowered = _lowered({name: masters[name] for name in in_blocks}, model.block_precision)
        assign(model, masters | lowered)

        named = dict(model.named_parameters())
        groups = [list(block.parameters()) for block in model.layers]
        groups += [[parameter] for name, parameter in named.items() if not name.startswith("blocks.")]
        self._buckets = [reducer.bucket(group, device) for group in groups if group]
        self.hooks += [hook for bucket in self._buckets for hook in reducer.watch(bucket)]
        gradients = dict(pair for bucket in self._buckets for pair in zip(bucket.parameters, bucket.gradients))
        counted = _counted_rows(masters, in_blocks, world)
        self.shards = [
            Shard(
                name, tuple(p.shape), range(len(p)), masters[name], gradients[p], counted[name], copy=lowered.get(name)
            )
            for name, p in named.items()
        ]

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        self._reducer.begin_step(micro_batches, loss_scale)

    def begin_backward(self) -> None:
        self._reducer.begin_backward()

    def end_step(self) -> None:
        self._reducer.finish(self._buckets)


def _lowered(weights: dict[str, Tensor], precision: torch.dtype) -> dict[str, Tensor]:
    """Make room for copies in a lower precision. A module's matrices are neighbours, for one matmul to read."""
    copies: dict[str, Tensor] = {}
    by_module = defaultdict(list)
    for name in sorted(weights, key=lambda name: -weights[name].dim()) if precision != torch.float32 else ():
        by_module[name.rsplit(".", 2)[0]].append(name)
    for names in by_module.values():
        sizes = [-(-weights[name].numel() // ALIGNMENT) * ALIGNMENT for name in names]
        parts = weights[names[0]].new_empty(sum(sizes), dtype=precision).split(sizes)
        copies |= {name: part[: weights[name].numel()].view_as(weights[name]) for name, part in zip(names, parts)}
    return copies


def _counted_rows(weights: dict[str, Tensor], in_blocks: list[str], world: World) -> dict[str, range]:
    """Choose the rows of each parameter that this rank counts and saves.

    The blocks' parameters are dealt out unsplit, so that a restore opens few files. The tables are split.
    """
    loads = [0] * min(world.size, MAX_WRITERS)
    counted = {name: share(len(weight), len(loads), world.rank) for name, weight in weights.items()}
    counted = counted if world.rank < len(loads) else dict.fromkeys(weights, range(0))
    for name in sorted(in_blocks, key=lambda name: -weights[name].numel()):
        owner = loads.index(min(loads))
        loads[owner] += weights[name].numel()
        counted[name] = range(len(weights[name]) if owner == world.rank else 0)
    return counted
