"""Tensor parallelism: attention by head, the MLP by hidden unit, and the tables by vocabulary.

A rank's parameters are plain slices, which sharding, compilation and the optimizer treat as a smaller model's.
Activations become DTensors where they pass between replicated, partial and split, and DTensor moves them.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ostro.model.attention import Attend
from ostro.model.experts import Experts
from ostro.model.parameters import declaration_of
from ostro.model.transformer import Attention, Embedding, Norm, look_up
from ostro.ops.arithmetic import arithmetic
from ostro.ops.cross_entropy import VocabShard, Workspace
from ostro.ops.kernels import Computing
from ostro.ops.portable import layers
from ostro.ops.portable.functions import refusal
from ostro.ops.portable.sums import ALONE, Peers
from ostro.parallel.estimate import share
from ostro.parallel.splits import split_regions


def split_modules(model: nn.Module, mesh: DeviceMesh) -> set[str]:
    """Give each split region one all-reduce in each direction, and return the modules whose outputs are split."""

    def sum_input_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return DTensor.from_local(inputs[0], mesh, [Replicate()]).to_local(grad_placements=[Partial()]), *inputs[1:]

    split_outputs = set()
    for name, last in split_regions(model).items():
        region = model.get_submodule(name)
        if arithmetic().is_portable:
            split_exactly(region, mesh)
        else:
            region.register_forward_pre_hook(sum_input_gradient)
            setattr(region, last, _SummedLinear(getattr(region, last), mesh))
        split_outputs |= {f"{name}.{inner}" for inner, _ in region.named_modules() if inner not in ("", last)}
    return split_outputs


def split_across_heads_and_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    """Hook the modules that span the ranks' slices: norms over all heads, and a mixture's experts.

    A norm sees every rank's heads, and gives back its own. A rank runs its own experts on every token.
    """
    ways = mesh.size()
    rank = mesh.get_local_rank()

    def for_a_part(spread: DTensor) -> Tensor:
        return spread.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])

    def all_heads(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return for_a_part(DTensor.from_local(inputs[0].contiguous(), mesh, [Shard(2)]))

    def own_heads(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.chunk(ways, 2)[rank]

    def sum_input_gradients(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, gates, chosen = inputs
        return *(for_a_part(DTensor.from_local(each, mesh, [Replicate()])) for each in (x, gates)), chosen

    def sum_outputs(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return _summed(output, mesh)

    for module in model.modules():
        if isinstance(module, Attention) and module.norms_span_heads:
            for norm in (module.q_norm, module.k_norm):
                norm.register_forward_pre_hook(all_heads)
                norm.register_forward_hook(own_heads)
        elif isinstance(module, Experts):
            module.held = share(len(module.held), ways, rank)
            module.register_forward_pre_hook(sum_input_gradients)
            module.register_forward_hook(sum_outputs)


class SplitVocabulary(VocabShard):
    def __init__(self, vocabulary: int, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.shares = [share(vocabulary, mesh.size(), rank) for rank in range(mesh.size())]
        self.rows = self.shares[mesh.get_local_rank()]

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        rows = (ids - self.rows.start).clamp(0, len(self.rows) - 1)
        return rows, rows + self.rows.start == ids

    def largest(self, rows: int) -> int:
        return len(self.shares[-1])

    def all_gather(self, values: Tensor) -> Tensor:
        return gathered(values[None], self.mesh, 0)

    def summed(self, values: Tensor) -> Tensor:
        return _summed(values, self.mesh)

    def joined(self, logits: Tensor) -> Tensor:
        each = self.all_gather(F.pad(logits, (0, len(self.shares[-1]) - len(self.rows))))
        return torch.cat([part[..., : len(rows)] for part, rows in zip(each, self.shares)], -1)


class SplitEmbedding(Embedding):
    """A vocab-parallel embedding: each rank looks up the ids that it has rows for, and the results are summed."""

    vocab: SplitVocabulary

    def look_up(self, ids: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
        rows, held = self.vocab.find(ids)
        x, table = look_up(self.tokens, rows, workspace)
        return self.vocab.summed(x.where(held[..., None], 0)), table


class _SummedLinear(Computing):
    """A projection of this rank's features, summed over the ranks. The bias is added once."""

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.mesh = mesh

    def forward(self, x: Tensor) -> Tensor:
        y = _summed(self.kernels.linear(x, [self.weight], None), self.mesh)
        return y if self.bias is None else y + self.bias


def gathered(part: Tensor, mesh: DeviceMesh, dimension: int) -> Tensor:
    return _local(DTensor.from_local(part.contiguous(), mesh, [Shard(dimension)]))


def _summed(partial: Tensor, mesh: DeviceMesh) -> Tensor:
    return _local(DTensor.from_local(partial, mesh, [Partial()]))


def _local(spread: DTensor) -> Tensor:
    return spread.redistribute(placements=[Replicate()]).to_local()


def split_exactly(region: nn.Module, mesh: DeviceMesh) -> None:
    """Split a region under the portable arithmetic, with the bits of one process.

    Each projection agrees on its grids with the other ranks, and they add their exact parts before anything is rounded.
    The region's input must reach its output only through its projections, which sum its gradient.
    """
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
