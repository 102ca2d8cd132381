"""Tensor parallelism: attention by head, the MLP by hidden unit, and the tables by vocabulary.

A rank's parameters are plain slices, which sharding, compilation and the optimizer treat as a smaller model's.
Activations become DTensors where they pass between replicated, partial and split, and DTensor moves them.
"""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ostro.model.embedding import Embedding, look_up
from ostro.model.loss import VocabShard, Workspace
from ostro.model.transformer import Block
from ostro.parallel.division import share

_SPLIT_OUTPUT = re.compile(r"blocks\.\d+\.(attention\.(q|k|v|q_norm|k_norm|attend)|mlp\.(gate|up|activation))")
_BY_ROWS = re.compile(r".*\.(q|k|v|gate|up)\.(weight|bias)|embedding\.tokens|head")
_BY_COLUMNS = re.compile(r".*\.(out|down)\.weight")


def split_dimension(parameter: str) -> int | None:
    return 0 if _BY_ROWS.fullmatch(parameter) else 1 if _BY_COLUMNS.fullmatch(parameter) else None


def has_split_output(module: str) -> bool:
    return bool(_SPLIT_OUTPUT.fullmatch(module))


def has_partial_gradient(parameter: str) -> bool:
    """A norm of queries or keys is whole on every rank, but sees only that rank's heads."""
    return ".q_norm." in parameter or ".k_norm." in parameter


def gathered(part: Tensor, mesh: DeviceMesh, dimension: int) -> Tensor:
    return _local(DTensor.from_local(part.contiguous(), mesh, [Shard(dimension)]))


def _summed(partial: Tensor, mesh: DeviceMesh) -> Tensor:
    return _local(DTensor.from_local(partial, mesh, [Partial()]))


def _local(spread: DTensor) -> Tensor:
    return spread.redistribute(placements=[Replicate()]).to_local()


class SplitVocabulary(VocabShard):
    def __init__(self, vocabulary: int, mesh: DeviceMesh) -> None:
        self.mesh, self.shares = mesh, [share(vocabulary, mesh.size(), rank) for rank in range(mesh.size())]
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


class _SummedLinear(nn.Module):
    """A projection of this rank's features, summed over the ranks. The bias is added once."""

    def __init__(self, linear: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight, self.bias, self.mesh = linear.weight, linear.bias, mesh

    def forward(self, x: Tensor) -> Tensor:
        y = _summed(F.linear(x, self.weight), self.mesh)
        return y if self.bias is None else y + self.bias


def split_block(block: Block, mesh: DeviceMesh) -> None:
    """One sum in each direction for attention, and one for the MLP."""

    def sum_input_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return DTensor.from_local(inputs[0], mesh, [Replicate()]).to_local(grad_placements=[Partial()]), *inputs[1:]

    for module, last in ((block.attention, "out"), (block.mlp, "down")):
        module.register_forward_pre_hook(sum_input_gradient)
        setattr(module, last, _SummedLinear(getattr(module, last), mesh))


def slice_parameters(model: nn.Module, mesh: DeviceMesh) -> None:
    for name, parameter in list(model.named_parameters()):
        if (dimension := split_dimension(name)) is not None:
            kept, (owner, _, leaf) = (
                share(parameter.shape[dimension], mesh.size(), mesh.get_local_rank()),
                name.rpartition("."),
            )
            part = torch.empty_like(parameter.narrow(dimension, kept.start, len(kept)))
            setattr(model.get_submodule(owner), leaf, nn.Parameter(part))
