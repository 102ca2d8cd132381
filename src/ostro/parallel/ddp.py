"""`shard: none`, and any single process: each rank holds the whole model."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ostro.model.loss import Workspace
from ostro.model.transformer import Transformer
from ostro.parallel.division import share
from ostro.parallel.layout import Layout, Shard
from ostro.parallel.reducers import OrderedExchange
from ostro.runtime.world import World
from ostro.torch_private import each


class _Bucket:
    """The summed gradients of some parameters, flat, in one equal slice for each rank."""

    def __init__(self, parameters: list[nn.Parameter], ranks: int) -> None:
        self.parameters = parameters
        self.sizes = [parameter.numel() for parameter in parameters]
        self.total = torch.zeros(ranks, -(-sum(self.sizes) // ranks), device=parameters[0].device)
        self.gradients = self.views(self.total)

    def views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.view(-1)[: sum(self.sizes)].split(self.sizes)
        return [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters)]


def _counted_rows(weights: dict[str, Tensor], world: World) -> dict[str, range]:
    """The blocks' parameters are dealt out whole, so that a restore opens few files. The tables are split."""
    counted = {name: share(len(weight), world.size, world.rank) for name, weight in weights.items()}
    loads = [0] * world.size
    for name in sorted((name for name in weights if name.startswith("blocks.")), key=lambda n: -weights[n].numel()):
        owner = loads.index(min(loads))
        loads[owner] += weights[name].numel()
        counted[name] = range(len(weights[name]) if owner == world.rank else 0)
    return counted


class DDP(Layout):
    """In an ordered sum each rank adds up one slice of every micro-batch's gradient, and the slices are
    gathered at the end. Otherwise ranks sum their own micro-batches, and all-reduce once a step."""

    def __init__(self, model: Transformer, world: World, device: torch.device, ordered: bool) -> None:
        super().__init__(model, world, device)
        self._exchanges = ordered and world.size > 1
        self._workspace = Workspace()
        self._exchange = OrderedExchange()

        masters = {name: torch.empty(parameter.shape, device=device) for name, parameter in model.named_parameters()}
        lowered = {n: w.to(model.precision) if n.startswith("blocks.") else w for n, w in masters.items()}
        model.load_state_dict(lowered, assign=True)
        named = dict(model.named_parameters())
        self._copies = [(lowered[n], masters[n]) for n in named if lowered[n] is not masters[n]]

        groups = [list(block.parameters()) for block in model.layers]
        groups += [[parameter] for name, parameter in named.items() if not name.startswith("blocks.")]
        self._buckets = [_Bucket(group, world.size) for group in groups]
        gradients, self._hooks = {}, []
        for bucket in self._buckets:
            for parameter, gradient in zip(bucket.parameters, bucket.gradients):
                gradients[parameter] = gradient
                hook = partial(self._send, bucket) if self._exchanges else partial(self._add, gradient)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
        counted = _counted_rows(masters, world)
        self.shards = [
            Shard(name, tuple(p.shape), range(len(p)), masters[name], gradients[p], counted[name])
            for name, p in named.items()
        ]

    def workspace(self) -> Workspace:
        return self._workspace  # safe, since the hooks take each gradient away as it appears

    def rounds(self, micro_batches: int) -> Iterator[tuple[int, bool]]:
        for number, turn in enumerate(self.world.turns(micro_batches)):
            self._exchange.begin_round(number, micro_batches, self.world.size)
            yield turn
        self._exchange.finish()
        if self._exchanges:
            works = [
                dist.all_gather(list(b.total), b.total[self.world.rank].clone(), self.world.group, async_op=True)
                for b in self._buckets
            ]
        else:
            works = [
                dist.all_reduce(b.total, group=self.world.group, async_op=True)
                for b in self._buckets
                if self.world.size > 1
            ]
        for work in works:
            work.wait()

    def publish(self) -> None:
        if self._copies:
            each.copy_(*zip(*self._copies))

    def close(self) -> None:
        for hook in self._hooks:  # they close a cycle that the garbage collector cannot see through
            hook.remove()

    def _add(self, total: Tensor, parameter: Tensor) -> None:
        assert parameter.grad is not None
        total.copy_(parameter.grad) if self._exchange.first else total.add_(parameter.grad)
        parameter.grad = None

    def _send(self, bucket: _Bucket, _: Tensor) -> None:
        """Start a bucket's exchange once it is complete, so that it overlaps the rest of the pass."""
        if any(parameter.grad is None for parameter in bucket.parameters):
            return
        outgoing = self._exchange.buffer(bucket.total.numel(), self.device)
        for view, parameter in zip(bucket.views(outgoing), bucket.parameters):
            assert parameter.grad is not None
            view.copy_(parameter.grad)
            parameter.grad = None
        self._exchange.send(outgoing, bucket.total[self.world.rank], self.world.group)
