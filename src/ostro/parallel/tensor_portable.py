"""Tensor parallelism under the portable arithmetic, with the bits of one process.

Each projection agrees on its grids with the other ranks, and they add their exact parts before anything is rounded.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ostro.model.attention import Attend
from ostro.model.parameters import declaration_of
from ostro.model.transformer import Norm
from ostro.ops.portable import layers
from ostro.ops.portable.scope import refusal
from ostro.ops.portable.sums import ALONE, Peers


class _TensorPeers(Peers):
    def __init__(self, mesh: DeviceMesh) -> None:
        self.ways = mesh.size()
        self.index = mesh.get_local_rank()
        self.group = mesh.get_group()

    def largest(self, values: Tensor) -> Tensor:
        return self._combined(values, dist.ReduceOp.MAX)

    def summed(self, values: Tensor) -> Tensor:
        return self._combined(values, dist.ReduceOp.SUM)

    def _combined(self, values: Tensor, operation: Any) -> Tensor:
        own = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(own, operation, self.group)
        return own


class _DividedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, peers: Peers) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.peers = (peers, ALONE) if declaration_of(linear, "weight").split == "inputs" else (ALONE, peers)

    def forward(self, x: Tensor) -> Tensor:
        return layers.linear(x, self.weight, self.bias, *self.peers)


def split_exactly(region: nn.Module, mesh: DeviceMesh) -> None:
    """The region's input must reach its output only through its projections, which sum its gradient."""
    peers = _TensorPeers(mesh)
    for name, module in list(region.named_modules()):
        splits = {declaration_of(module, leaf).split for leaf, _ in module.named_parameters(recurse=False)}
        if isinstance(module, Attend):
            module.share = peers.index
        if isinstance(module, nn.Linear) and splits & {"inputs", "outputs"}:
            region.set_submodule(name, _DividedLinear(module, peers))
        elif isinstance(module, Norm) and splits == {"shared"}:
            vars(module)["forward"] = layers.rows_shared_with(peers)(module.forward)
        elif splits:
            raise refusal(f"Under parallel.tensor, the module {type(module).__name__}")
