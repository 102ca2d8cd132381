"""The ranks as one mesh: stages x copies x shards x tensor ranks. Neighbours, who talk the most, come last.

Ranks that divide a sequence hold the same part of the model, so they lie side by side among the copies and shards.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from ostro.config.recipe import ParallelSection
from ostro.runtime.world import TIMEOUT, World


class Mesh:
    def __init__(self, world: World, device: str, settings: ParallelSection) -> None:
        holders = world.size // settings.model_parts
        shape = settings.pipeline, settings.replicas, holders // settings.replicas, settings.tensor
        whole = init_device_mesh(device, shape, mesh_dim_names=("pipeline", "copy", "shard", "tensor"))
        self.tensor, self.pipeline = whole["tensor"], whole["pipeline"]
        self.sharding = whole["copy", "shard"] if settings.replicas > 1 else whole["shard"]
        self.stage = self.pipeline.get_local_rank()
        self.is_first, self.is_last = self.stage == 0, self.stage == settings.pipeline - 1

        ranks = whole.mesh.flatten(1, 2)
        # The ranks that hold the same part of the model, and sum its gradients.
        self.holders = world.within(own_group(ranks.movedim(1, -1)))
        self.data = self.holders  # those of them that share out the micro-batches
        if settings.context > 1:
            ranks = ranks.unflatten(1, (-1, settings.context))
            self.data = world.within(own_group(ranks.movedim(1, -1)))
            self.context = own_group(ranks.movedim(2, -1))
        # The first and the last stage, if this rank is in one of the two.
        self.ends = own_group(whole.mesh[[0, -1]].movedim(0, -1)) if settings.pipeline > 1 else None


def own_group(ranks: Tensor) -> Any:
    """Make a group of each row of ranks, and return this rank's."""
    return dist.new_subgroups_by_enumeration(ranks.flatten(0, -2).tolist(), timeout=TIMEOUT)[0]
