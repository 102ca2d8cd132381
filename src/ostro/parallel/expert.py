"""Mixtures of experts (MoE) across ranks: expert parallelism and load balancing.

A rank holds some of a layer's experts, and tokens travel to them and back. Each micro-batch's tokens stay in matmuls of
their own, and its gradient goes to a reducer by itself, in the order of the micro-batches. So the bits are those of one
process.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ostro.config.recipe import ParallelSection
from ostro.errors import InputError
from ostro.model.experts import Experts
from ostro.model.transformer import Transformer
from ostro.ops.grouped_matmul import combine, dispatch, mix, routes_of, sort_pairs
from ostro.parallel.estimate import share
from ostro.parallel.layout import Buffers, Exchange, Layout, Shard, group_among
from ostro.parallel.reducers import reducer_for
from ostro.runtime.world import World, all_gather_flat


class ExpertGroups(NamedTuple):
    peers: dist.ProcessGroup  # the ranks that have all the experts between them
    copies: World  # the ranks that hold the same experts


def expert_groups(world: World, device: str, settings: ParallelSection) -> ExpertGroups:
    """Make the process groups of expert parallelism.

    Copies are neighbours. What they get from their first peers, then from their second, and so on, is then the
    micro-batches in order.
    """
    if world.size % (settings.expert * settings.ranks_per_model):
        raise InputError(f"parallel.expert ({settings.expert}) must divide the ranks that share out the micro-batches.")
    ranks = torch.arange(world.size).view(settings.pipeline, settings.expert, -1, settings.tensor)
    peers = group_among(world, device, ranks.movedim(1, -1))
    copies = world.within(group_among(world, device, ranks.movedim(2, -1)))
    return ExpertGroups(peers, copies)


class DividedExperts:
    """This rank's experts of one layer. Under sharding, their copies divide the fp32 weights among them.

    It moves their parameters out of the model, whose layout then knows nothing of them.
    """

    def __init__(
        self,
        name: str,
        module: Experts,
        groups: ExpertGroups,
        device: torch.device,
        model: Transformer,
        settings: ParallelSection,
    ) -> None:
        self._peers, self._copies = groups
        self._reducer = reducer_for(settings, self._copies, model.planned.gradient_sum)
        precision = model.block_precision
        self._module = module
        self._experts = len(module.held)
        self._ways = self._peers.size()
        self._sharded = settings.shard != "none"
        self._matrices: list[nn.Parameter] = []  # in the precision of the passes
        self._places: list[slice] = []  # of each shard in its matrix
        self._padded: list[Tensor] = []  # each matrix's memory [copies, rows, columns]
        self.shards: list[Shard] = []
        for leaf in module.names:
            shape = tuple(getattr(module, leaf).shape)
            delattr(module, leaf)
            held = share(shape[0], self._ways, self._peers.rank())
            height = -(-len(held) // self._copies.size)
            counted = held[self._copies.rank * height :][:height]
            rows = counted if self._sharded else held
            self._padded.append(torch.empty(self._copies.size, height, shape[1], dtype=precision, device=device))
            matrix = self._padded[-1].flatten(0, 1)[: len(held)]
            self._matrices.append(nn.Parameter(matrix))
            self._places.append(slice(rows.start - held.start, rows.stop - held.start))
            weight = matrix[self._places[-1]].to("cpu" if settings.offload else device, torch.float32)
            self.shards.append(Shard(f"{name}.{leaf}", shape, rows, weight, torch.empty(0), counted))
        self._bucket = self._reducer.bucket(self._matrices, device)
        self._left = 0  # of the step's micro-batches
        module.dispatcher = self.mix

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Send each token to its experts' ranks by all-to-all, run the experts, and combine what comes back."""
        routes = routes_of(chosen, self._experts)
        outgoing = routes.ends.diff(prepend=routes.ends.new_zeros(1))
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self._peers)
        loads = torch.stack([outgoing, incoming]).view(2, self._ways, -1).cpu()  # [2, peers, a peer's experts]
        sent, received = loads.sum(2).tolist()
        rows, shares = (
            Exchange.apply(pairs[: sum(sent)], self._peers, sent, received).split(received)
            for pairs in (dispatch(x, routes), sort_pairs(weights, routes))
        )
        matrices = _Lend.apply(x, self)
        count = len(self._matrices)
        outputs = []
        for peer, load in enumerate(loads[1]):
            experts = torch.arange(len(load)).repeat_interleave(load).to(x.device)
            own = [each.to(x.dtype).unflatten(0, (len(load), -1)) for each in matrices[peer * count :][:count]]
            kernel, activation = self._module.kernels.grouped_matmul, self._module.activation
            outputs.append(mix(kernel, rows[peer], shares[peer], experts[:, None], own, activation))
        returned = Exchange.apply(torch.cat(outputs), self._peers, received, sent)
        if elsewhere := chosen.numel() - len(returned):  # pairs whose experts are another tensor rank's
            returned = F.pad(returned, (0, 0, 0, elsewhere))
        return combine(returned, routes)

    def weights_per_peer(self) -> tuple[Tensor, ...]:
        """Alias the expert weights for each source rank, to keep their gradients apart."""
        return tuple(matrix.detach() for _ in range(self._ways) for matrix in self._matrices)

    def take(self, gradients: tuple[Tensor, ...]) -> None:
        """Hand each peer's gradients to the reducer, as a pass of their own."""
        remaining = iter(gradients)
        for _ in range(self._ways):
            if self._left > 0:
                self._reducer.begin_backward()
                for index, matrix in enumerate(self._matrices):
                    matrix.grad = next(remaining)
                    self._reducer.take(self._bucket, index)
            self._left -= self._copies.size

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        self._left = micro_batches
        self._reducer.begin_step(micro_batches, loss_scale)

    def end_step(self) -> None:
        self._reducer.finish([self._bucket])
        for shard, gradient, place in zip(self.shards, self._bucket.gradients, self._places):
            shard.gradient = gradient[place].to(shard.weight.device)

    def distribute(self) -> None:
        for shard, padded, place in zip(self.shards, self._padded, self._places):
            padded.flatten(0, 1)[place].copy_(shard.weight)
            if self._sharded and self._copies.size > 1:
                all_gather_flat(padded.flatten(0, 1), padded[self._copies.rank], self._copies.group)


class _Lend(torch.autograd.Function):
    """Puts the expert weights into the autograd graph, and hands their gradients back. `x` only ties it in."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, experts: DividedExperts) -> tuple[Tensor, ...]:
        ctx.experts = experts
        return experts.weights_per_peer()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[None, None]:
        ctx.experts.take(outer)
        return None, None


def move_biases(model: Transformer, buffers: Buffers) -> None:
    """Balance the load with no auxiliary loss (Wang et al. 2024): move the routers' biases away from busy experts.

    It goes by the last step's loads, which are integers, and so the same on any ranks. Every rank must call it.
    """
    names, own = model.balancing_biases, model.auxiliary.take_loads()
    experts = buffers.on_host[next(iter(names.values()))].shape[-1]
    none = torch.zeros(experts, dtype=torch.long, device=buffers.device)  # for another stage's layer
    loads = buffers.world.reduce(torch.stack([own.get(layer, none) for layer in names]))
    moves = (loads.sum(1, keepdim=True) - experts * loads).sign().float() * model.config.balance_rate
    buffers.replace({name: buffers.on_host[name] + move for name, move in zip(names.values(), moves)}, model)


class WithExperts(Layout):
    """A data-parallel layout, with a mixture's divided experts, and router biases that follow each update."""

    def __init__(self, inner: Layout, divided: list[DividedExperts], buffers: Buffers, names: list[str]) -> None:
        """Merge the shards in the order of `names`, which are all of the model's parameters."""
        super().__init__(inner.model, inner.world, inner.device)
        self._inner = inner
        self._divided = divided
        self.buffers, self.hooks, self.kept_workspace = buffers, inner.hooks, inner.kept_workspace
        shards = {shard.name: shard for part in (inner.shards, *(each.shards for each in divided)) for shard in part}
        self.shards = [shards[name] for name in names]

    def begin_step(self, micro_batches: int, loss_scale: float) -> None:
        self._inner.begin_step(micro_batches, loss_scale)
        for experts in self._divided:
            experts.begin_step(micro_batches, loss_scale)

    def begin_backward(self) -> None:
        self._inner.begin_backward()

    def end_step(self) -> None:
        self._inner.end_step()
        for experts in self._divided:
            experts.end_step()

    def distribute(self) -> None:
        self._inner.distribute()
        for experts in self._divided:
            experts.distribute()
        if self.model.balancing_biases:
            move_biases(self.model, self.buffers)

    def gathered(self) -> AbstractContextManager[None]:
        return self._inner.gathered()
