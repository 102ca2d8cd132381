"""Tensor parallelism: attention by head, the MLP by hidden unit, and the tables by vocabulary.

A rank's parameters are plain slices, which sharding, compilation and the optimizer treat as a smaller model's.
Activations become DTensors where they pass between replicated, partial and split, and DTensor moves them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ostro.model.embedding import Embedding, look_up
from ostro.ops.arithmetic import arithmetic
from ostro.ops.cross_entropy import VocabShard, Workspace
from ostro.ops.kernels import Computing
from ostro.parallel.division import share
from ostro.parallel.splits import split_regions
from ostro.parallel.tensor_portable import split_exactly


def gathered(part: Tensor, mesh: DeviceMesh, dimension: int) -> Tensor:
    return _local(DTensor.from_local(part.contiguous(), mesh, [Shard(dimension)]))


def _summed(partial: Tensor, mesh: DeviceMesh) -> Tensor:
    return _local(DTensor.from_local(partial, mesh, [Partial()]))


def _local(spread: DTensor) -> Tensor:
    return spread.redistribute(placements=[Replicate()]).to_local()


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

    def of_each(self, values: Tensor) -> Tensor:
        return gathered(values[None], self.mesh, 0)

    def summed(self, values: Tensor) -> Tensor:
        return _summed(values, self.mesh)

    def joined(self, logits: Tensor) -> Tensor:
        each = self.of_each(F.pad(logits, (0, len(self.shares[-1]) - len(self.rows))))
        return torch.cat([part[..., : len(rows)] for part, rows in zip(each, self.shares)], -1)


class SplitEmbedding(Embedding):
    """Each rank looks up the ids that it has rows for, and the sum is the whole."""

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


def split_modules(model: nn.Module, mesh: DeviceMesh) -> set[str]:
    """One sum in each direction for each region. Returns the modules whose outputs are split."""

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
