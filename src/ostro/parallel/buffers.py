"""A model's buffers. They are state, which is initialised, saved and fingerprinted, and which no pass may change."""

import hashlib

import torch
from torch import Tensor, nn

from ostro.errors import InputError
from ostro.model.parameters import assign
from ostro.model.transformer import Transformer
from ostro.model.weights import WeightSource, read_like
from ostro.runtime.world import World
from ostro.seeds import derive_seed


class Buffers:
    """Every rank has all of them, on its device."""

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
        """Between steps, with tensors on the host that are the same on every rank."""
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
        """What a pass wrote would depend on which micro-batches a rank had, and on recomputation."""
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
