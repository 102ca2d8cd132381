"""The ranks as one mesh: stages x copies x shards x tensor ranks. Neighbours, who talk the most, come last."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from ostro.config.recipe import ParallelSection
from ostro.runtime.world import TIMEOUT, World


class Mesh:
    def __init__(self, world: World, device: str, settings: ParallelSection) -> None:
        data_ranks = world.size // settings.ranks_per_model
        shape = settings.pipeline, settings.replicas, data_ranks // settings.replicas, settings.tensor
        whole = init_device_mesh(device, shape, mesh_dim_names=("pipeline", "copy", "shard", "tensor"))
        self.tensor, self.pipeline = whole["tensor"], whole["pipeline"]
        self.sharding = whole["copy", "shard"] if settings.replicas > 1 else whole["shard"]
        self.stage = self.pipeline.get_local_rank()
        self.is_first, self.is_last = self.stage == 0, self.stage == settings.pipeline - 1

        group = own_group(whole.mesh.flatten(1, 2).movedim(1, -1))
        # The ranks that hold the same part of the model, and share out the micro-batches.
        self.data = replace(world, rank=group.rank(), size=data_ranks, host=group, patient=group, group=group)
        # The first and the last stage, if this rank is in one of the two.
        self.ends = own_group(whole.mesh[[0, -1]].movedim(0, -1)) if settings.pipeline > 1 else None


def own_group(ranks: Tensor) -> Any:
    """Make a group of each row of ranks."""
    return dist.new_subgroups_by_enumeration(ranks.flatten(0, -2).tolist(), timeout=TIMEOUT)[0]
