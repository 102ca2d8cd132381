"""FSDP for the weights alone. The exact reducer takes each gradient from the gathered parameter, before FSDP can."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ostro.config.recipe import ParallelSection
from ostro.model.transformer import Transformer
from ostro.parallel.exact import ExactReducer
from ostro.parallel.fsdp import FSDP
from ostro.parallel.reducers import Bucket
from ostro.runtime.world import World


class ExactFSDP(FSDP):
    def __init__(
        self,
        model: Transformer,
        world: World,
        device: torch.device,
        settings: ParallelSection,
        reducer: ExactReducer,
        mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__(model, world, device, settings, reducer, mesh)
        self._reduces_once = False
        mesh = cast(DTensor, self._parameters[0]).device_mesh
        reducer.divide(mesh.get_group(mesh.ndim - 1), mesh.get_group(0) if mesh.ndim > 1 else None)
        names = {parameter: name for name, parameter in model.named_parameters()}
        # The root's parameters have been gathered by the time that its embedding runs.
        units: dict[nn.Module, list[str]] = {block: [names[p] for p in block.parameters()] for block in model.layers}
        units[model.embedding] = [name for name in names.values() if not name.startswith("blocks.")]
        self._buckets = []
        self._hooks = []
        self._summed = dict[str, Tensor]()
        for module, members in units.items():
            if members:
                bucket = reducer.bucket(list(map(model.get_parameter, members)), device)
                self._buckets.append(bucket)
                self._summed |= zip(members, bucket.gradients)
                self._hooks.append(module.register_forward_pre_hook(partial(self._on_gathered, bucket, members)))

    def end_step(self) -> None:
        self._reducer.finish(self._buckets)
        for shard in self.shards:
            shard.gradient = self._summed[shard.name].to(shard.weight.device)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_gathered(self, bucket: Bucket, members: list[str], *_: object) -> None:
        """FSDP keeps one gathered parameter for each, and only frees and refills its memory."""
        if self.model.get_parameter(members[0]) is bucket.parameters[0]:
            return
        bucket.parameters = list(map(self.model.get_parameter, members))
        for index, parameter in enumerate(bucket.parameters):
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._take, bucket, index)))

    def _take(self, bucket: Bucket, index: int, _: Tensor) -> None:
        self._reducer.take(bucket, index)
