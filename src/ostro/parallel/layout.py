"""The `Layout`, through which the trainer sees any parallelism as this rank's rows of each parameter.

Also what the layouts share: the model's buffers, the device mesh and a differentiable all-to-all.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.hooks import RemovableHandle

from ostro.config.recipe import ParallelSection
from ostro.errors import InputError
from ostro.model.parameters import ParameterSpec, assign
from ostro.model.transformer import Transformer
from ostro.model.weights import WeightSource, read_like
from ostro.ops.cross_entropy import Workspace
from ostro.runtime.world import World
from ostro.seeds import derive_seed
from ostro.torch_private import each

Sizes = list[int] | None
Passes = list[tuple[int, bool]]  # (micro-batch, whether it is real)
Forward = Callable[[int, bool], Tensor]  # (micro-batch, whether it is real) -> what to differentiate


@dataclass
class Shard:
    """Some rows of one parameter, as plain fp32 tensors. Every rank has a shard of each, if only an empty one."""

    name: str
    shape: tuple[int, ...]  # of the unsharded parameter
    rows: range
    weight: Tensor
    gradient: Tensor  # the last step's sum
    counted: range  # of its rows; of the ranks that hold an element, exactly one counts, probes and saves it
    columns: range | None = None  # None is all
    copy: Tensor | None = None  # of the weight, which the passes use, if the layout keeps one in a lower precision

    def part_of(self, source: WeightSource) -> Tensor:
        """Read this shard's rows and columns from a source of weights."""
        rows = source(self.name, self.rows)
        return rows if self.columns is None else rows[:, self.columns.start : self.columns.stop]

    @property
    def counted_places(self) -> range:
        """The positions of the counted rows in the shard's own tensors."""
        return range(self.counted.start - self.rows.start, self.counted.stop - self.rows.start)

    def counted_part(self, tensor: Tensor) -> Tensor:
        """Return the counted rows of a tensor that is shaped like the shard, or empty."""
        return tensor if self.counted == self.rows else tensor[self.counted_places.start :][: len(self.counted)]


class Buffers:
    """The model's buffers. Every rank has all of them, on its device."""

    def __init__(self, model: nn.Module, world: World, device: torch.device) -> None:
        self.world = world
        self.device = device
        self.tensors = dict(model.named_buffers())
        self.on_host: dict[str, Tensor] = {}
        self.checksum = 0

    def load(self, source: WeightSource, model: Transformer) -> None:
        model.auxiliary.clear()  # loads that other weights left behind must move no bias
        values = {name: read_like(source, name, old).to(old.dtype, copy=True) for name, old in self.tensors.items()}
        self.replace(values, model)

    def replace(self, values: dict[str, Tensor], model: nn.Module) -> None:
        """Set some buffers between steps, from tensors on the host that are the same on every rank."""
        self.on_host |= values
        hashes = {name: hashlib.sha256(_bytes(value).numpy().data).hexdigest() for name, value in self.on_host.items()}
        self.checksum = sum(derive_seed("buffer", *pair) for pair in hashes.items())
        self.tensors = self.tensors | {name: value.to(self.device) for name, value in values.items()}
        if not self.tensors:
            return
        for name, own in model.named_buffers():
            if own.is_meta:
                assign(model, {name: self.tensors[name].clone()})
            else:
                own.copy_(self.tensors[name])

    def refuse_changes(self, model: nn.Module) -> None:
        """Raise if a pass has written to a buffer.

        What a pass wrote would depend on which micro-batches a rank had, and on recomputation.
        """
        if not self.tensors:
            return
        own = dict(model.named_buffers())
        unchanged = torch.zeros((), dtype=torch.bool, device=self.device)
        flags = [_differs(own[name], kept) if name in own else unchanged for name, kept in self.tensors.items()]
        changed = self.world.reduce(torch.stack(flags).int(), "max").tolist()
        if name := next((name for name, flag in zip(self.tensors, changed) if flag), None):
            raise InputError(
                f"A pass has changed the buffer {name}, so the run would depend on the number of ranks. Keep buffers "
                "constant: learn the value by its gradient, compute it from the micro-batch or the step, or report "
                "it with `extend.log`. For weight norm, use torch.nn.utils.parametrizations."
            )


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _differs(one: Tensor, other: Tensor) -> Tensor:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return other.new_ones((), dtype=torch.bool)
    return (_bytes(one) != _bytes(other)).any()


class Mesh:
    """The ranks as one device mesh: stages x copies x shards x tensor ranks.

    Neighbours, who talk the most, come last. Ranks that divide a sequence hold the same part of the model, so they lie
    side by side among the copies and shards.
    """

    def __init__(self, world: World, device: str, settings: ParallelSection) -> None:
        holders = world.size // settings.model_parts
        shape = settings.pipeline, settings.replicas, holders // settings.replicas, settings.tensor
        mesh = device_mesh(world, device, dict(zip(("pipeline", "copy", "shard", "tensor"), shape)))
        own_group = partial(group_among, world, device)
        self.tensor, self.pipeline = mesh["tensor"], mesh["pipeline"]
        self.sharding = mesh["copy", "shard"] if settings.replicas > 1 else mesh["shard"]
        self.stage = self.pipeline.get_local_rank()
        self.is_first, self.is_last = self.stage == 0, self.stage == settings.pipeline - 1

        ranks = mesh.mesh.flatten(1, 2)
        # The ranks that hold the same part of the model, and sum its gradients.
        self.holders = world.within(own_group(ranks.movedim(1, -1)))
        self.data_ranks = self.holders  # those of them that share out the micro-batches
        if settings.context > 1:
            ranks = ranks.unflatten(1, (-1, settings.context))
            self.data_ranks = world.within(own_group(ranks.movedim(1, -1)))
            self.context = own_group(ranks.movedim(2, -1))
        # The first and the last stage, if this rank is in one of the two.
        self.ends = own_group(mesh.mesh[[0, -1]].movedim(0, -1)) if settings.pipeline > 1 else None


def device_mesh(world: World, device: str, sizes: dict[str, int]) -> DeviceMesh:
    mesh = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for name, size in sizes.items():
        if size > 1:
            world.ready(mesh.get_group(name), device)
    return mesh


def group_among(world: World, device: str, ranks: Tensor) -> Any:
    """Make a group of each row of ranks, and return this rank's, if it is in one."""
    own = dist.new_subgroups_by_enumeration(ranks.flatten(0, -2).tolist())[0]
    return own and world.ready(own, device)


class Exchange(torch.autograd.Function):
    """An all-to-all of rows, whose gradients go back the way that they came.

    `sent` and `received` count the rows for each rank of the group. With None, all have equal parts.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup, sent: Sizes, received: Sizes) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return _all_to_all(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(outer[0], ctx.group, ctx.received, ctx.sent), None, None, None


def _all_to_all(rows: Tensor, group: dist.ProcessGroup, sent: Sizes, received: Sizes) -> Tensor:
    arrived = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


class Layout(ABC):
    """A model as it is divided among the ranks: this rank's shards, and how their gradients are summed.

    A step is `begin_step`, then `begin_backward` before each of this rank's backward passes, then `end_step`.
    """

    shards: list[Shard]
    # These three are of the undivided model, and `parallelize` sets them.
    specs: dict[str, ParameterSpec]
    buffers: Buffers
    modules: list[str]

    def __init__(self, model: Transformer, world: World, device: torch.device) -> None:
        self.model = model
        self.world = world
        self.device = device
        self.data_ranks = world  # the ranks that share out the micro-batches
        self.hooks: list[RemovableHandle] = []
        self.kept_workspace: Workspace | None = None  # if one may serve every pass

    def run(self, passes: Passes, micro_batches: int, forward: Forward, watched: bool, loss_scale: float) -> None:
        """Run this rank's passes of a step's `micro_batches`. If `watched` by hooks, none overlaps another."""
        self.begin_step(micro_batches, loss_scale)
        for micro_batch, real in passes:
            self.begin_backward()
            forward(micro_batch, real).backward()
        self.end_step()

    @abstractmethod
    def begin_step(self, micro_batches: int, loss_scale: float) -> None: ...

    @abstractmethod
    def begin_backward(self) -> None: ...

    @abstractmethod
    def end_step(self) -> None:
        """Finish the reduction, so that every shard has its summed gradient."""

    def sync_compute_weights(self, copied: Container[str] = ()) -> None:
        """Copy the fp32 master weights into those that the forward pass uses. Some may be `copied` already."""
        stale = [shard for shard in self.shards if shard.copy is not None and shard.name not in copied]
        if stale:
            each.copy_([shard.copy for shard in stale], [shard.weight for shard in stale])
        self.distribute()

    def distribute(self) -> None:  # noqa: B027
        """Bring the shards' new weights to the other ranks that compute with them."""

    def gathered(self) -> AbstractContextManager[None]:
        """Hold all the weights on each rank, for forward passes that the ranks need not make together."""
        return nullcontext()

    def close(self) -> None:
        """Remove the layout's hooks, which close a cycle that the garbage collector cannot see through."""
        for hook in self.hooks:
            hook.remove()

    def workspace(self) -> Workspace:
        return self.kept_workspace or Workspace()

    def whole_rows(self, shard: Shard, tensor: Tensor) -> Tensor:
        """Gather a tensor's counted rows, with all their columns. Of ranks that split the columns, one gets them."""
        return shard.counted_part(tensor)

    def whole_output(self, module: str, rows: Tensor) -> Tensor:
        """Gather all columns of a module's output [tokens, features]. Of ranks that split them, one gets them."""
        return rows

    def whole(self, shard: Shard, tensor: Tensor) -> Tensor:
        """Gather a sharded tensor in full, on the host of every rank."""
        whole = torch.zeros(shard.shape)
        rows = self.whole_rows(shard, tensor)
        if len(rows):
            whole[shard.counted.start : shard.counted.stop] = rows.cpu()
        return self.world.reduce(whole)

    def load(self, source: WeightSource) -> None:
        for shard in self.shards:
            if shard.rows:
                shard.weight.copy_(shard.part_of(source))
        self.buffers.load(source, self.model)
        self.sync_compute_weights()
