"""Random numbers as a function of a key and a place: SplitMix64 (Steele et al. 2014), in wrapping int64.

torch's generators differ among devices, so only their seeds are used. All of this runs on torch's own kernels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ostro.ops.portable import functions
from ostro.seeds import derive_seed

STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


def next_key(device: torch.device, generator: torch.Generator | None = None) -> int:
    """A draw takes the generator's seed, and leaves it another. So whatever seeds, saves or restores a generator, as
    activation checkpointing does, governs these draws too."""
    if generator is None:
        generator = torch.default_generator
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[index]
    seed = generator.initial_seed()
    generator.manual_seed(derive_seed(seed, "next"))
    return derive_seed(seed, "draw")


def mixed(states: Tensor) -> Tensor:
    """In place."""
    for shift, factor in _ROUNDS:
        states.bitwise_xor_((states >> shift).bitwise_and_(2 ** (64 - shift) - 1))
        if factor != 1:
            states.mul_(factor)
    return states


def integers(key: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Any int64, each as likely."""
    states = torch.arange(1, math.prod(shape) + 1, device=device)
    for piece in states.split(functions.CPU_TILE) if states.is_cpu else [states]:
        mixed(piece.mul_(STRIDE).add_(key))
    return states.view(list(shape))


def below(drawn: Tensor, chance: float) -> Tensor:
    """Flags from `integers`, each true with this chance."""
    return (drawn >> 32) < round(chance * 2**32) - 2**31


def uniform(key: int, shape: Sequence[int], device: torch.device, bits: int = 53) -> Tensor:
    """Multiples of 2^-bits in [0, 1), in fp64."""
    return (integers(key, shape, device) >> (64 - bits)).double().mul_(math.ldexp(1, -bits)).add_(0.5)


def exponential(key: int, shape: Sequence[int], device: torch.device) -> Tensor:
    return functions.log(uniform(key, shape, device, 52).add_(math.ldexp(1, -53))).neg_()


def normal(key: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """In fp64, by Box and Muller's method."""
    radius = functions.sqrt(exponential(key, shape, device).mul_(2))
    return radius.mul_(functions.cos(uniform(derive_seed(key, "angle"), shape, device).mul_(2 * math.pi)))
