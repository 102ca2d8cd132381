"""Tensor, pipeline and context parallelism as a layout: any data-parallel layout of each part, seen as one model."""

import torch.distributed as dist
from torch import Tensor

from ostro.model.parameters import ParameterSpec
from ostro.ops.cross_entropy import Workspace
from ostro.parallel.division import share
from ostro.parallel.layout import Forward, Layout, Shard
from ostro.parallel.pipeline import Pipeline
from ostro.parallel.stage import ModelStage
from ostro.parallel.tensor import gathered
from ostro.runtime.world import World

TABLE = "embedding.tokens"


class ModelParallel(Layout):
    def __init__(
        self,
        model: ModelStage,
        inner: Layout,
        world: World,
        specs: dict[str, ParameterSpec],
        micro_batch: tuple[int, int],
    ) -> None:
        super().__init__(model, world, inner.device)
        self.specs = specs
        self._split_outputs = model.split_outputs
        self.data = model.mesh.data
        self._inner = inner
        self._mesh = model.mesh
        self._tensor_rank = model.mesh.tensor.get_local_rank()
        self._ways = model.mesh.tensor.size()
        self._pipeline = Pipeline(model, self.device, micro_batch) if model.mesh.pipeline.size() > 1 else None
        held = {shard.name: shard for shard in inner.shards}
        nothing = inner.shards[0].weight.new_empty(0)
        absent = range(0), nothing, nothing, range(0)
        self.shards = [
            self._placed(held[name], spec) if name in held else Shard(name, spec.shape, *absent)
            for name, spec in specs.items()
        ]

    def _placed(self, shard: Shard, spec: ParameterSpec) -> Shard:
        """Turn a shard of this rank's slice into one of the whole parameter."""
        shape = shard.shape = spec.shape
        dimension = spec.split_dimension if self._ways > 1 else None
        if dimension == 0:
            held = share(shape[0], self._ways, self._tensor_rank)
            shard.rows, shard.counted = (held[rows.start : rows.stop] for rows in (shard.rows, shard.counted))
        elif dimension == 1:
            shard.columns = share(shape[1], self._ways, self._tensor_rank)
        is_copy = (dimension is None and self._tensor_rank > 0) or (shard.name == TABLE and not self._mesh.is_first)
        if is_copy:
            shard.counted = shard.rows[:0]
        return shard

    def run(self, micro_batches: int, forward: Forward, watched: bool = False, loss_scale: float = 1.0) -> None:
        if self._pipeline is None:
            super().run(micro_batches, forward, watched, loss_scale)
            return
        self.begin_step(micro_batches, loss_scale)
        assigned = self.data.accumulation_steps(micro_batches)
        if watched:
            for one in assigned:
                self._pipeline.run([one], self.begin_backward, forward)
        else:
            self._pipeline.run(assigned, self.begin_backward, forward)
        self.end_step()

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        stretches = self._inner.world.size // self.data.size  # of a sequence, each with a gradient of its own
        self._inner.begin_step(micro_batches * stretches, loss_scale)

    def begin_backward(self) -> None:
        self._inner.begin_backward()

    def end_step(self) -> None:
        self._inner.end_step()
        for shard in self.shards:
            if shard.rows and self._ways > 1 and self.specs[shard.name].split == "shared":
                dist.all_reduce(shard.gradient, group=self._mesh.tensor.get_group())
            # A sum of two terms is the same at both ends, so the two tables never part.
            if shard.rows and self._pipeline and shard.name == TABLE and self.model.config.tie_embeddings:
                dist.all_reduce(shard.gradient, group=self._mesh.ends)

    def distribute(self) -> None:
        self._inner.distribute()

    def close(self) -> None:
        self._inner.close()

    def workspace(self) -> Workspace:
        return Workspace() if self._pipeline else self._inner.workspace()  # a stage has several passes under way

    def whole_rows(self, shard: Shard, tensor: Tensor) -> Tensor:
        tensor = shard.counted_part(tensor)
        if shard.columns is None or not tensor.numel():
            return tensor
        return self._on_one_rank(gathered(tensor.to(self.device), self._mesh.tensor, 1)).cpu()

    def whole_output(self, module: str, rows: Tensor) -> Tensor:
        split = module in self._split_outputs
        return self._on_one_rank(gathered(rows, self._mesh.tensor, 1) if split else rows)

    def _on_one_rank(self, rows: Tensor) -> Tensor:
        return rows[:0] if self._tensor_rank else rows
