"""Element-wise arithmetic with the same bits on any hardware: elementary functions and random numbers.

Elementary functions are polynomials in single IEEE operations. Those of activations and softmax work in fp32, for
speed, and the others in fp64. `alpha=` may or may not be fused with the addition, so it is used only where its product
is exact.

Random numbers are a function of a key and a place: SplitMix64 (Steele et al. 2014), in wrapping int64. torch's
generators differ among devices, so only their seeds are used. All of this runs on torch's own kernels.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps

import torch
from torch import Tensor

from ostro.errors import InputError
from ostro.seeds import derive_seed
from ostro.torch_private import DispatchMode, without_mode

STRIDE = 0x9E3779B97F4A7C15 - 2**64  # with _ROUNDS, SplitMix64's constants
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)

CPU_TILE = 2**18  # elements, so that a function's temporaries stay in the cache. It does not decide the bits.

LN2 = 0.6931471805599453
LOG2E = 1.4426950408889634
LN2_PARTS_32 = 45426 / 2**16, 49087 / 2**35  # of 16 bits each, whose products with an exponent are exact
LN2_PARTS_64 = 2977044471 / 2**32, 1.9082149292705877e-10
HALF_PI_PARTS = 13176794 / 2**23, 10625384 / 2**47, 5.390302858158119e-15
# (exp(r) - 1) / r within ln(2) / 2 of zero, and log(erfc(z) / t) + z^2 in 2t - 1, where t = 2 / (2 + z).
# The lowest power comes first. Both are fitted at Chebyshev's points.
EXPM1_32 = [1.0, 0.5, 0.16666576, 0.041666552, 0.008363233, 0.001392625]
ERFC_32 = [
    -0.67179406,
    0.6726422,
    0.047343526,
    -0.04687427,
    -0.009877244,
    0.008701601,
    0.0017864968,
    -0.002045806,
    -0.00021942689,
    0.00033244072,
    4.6578625e-06,
]
EXPM1_64 = [1 / math.factorial(n) for n in range(1, 15)]
ATANH = [1 / n for n in range(1, 24, 2)]
SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
COS = [(-1) ** n / math.factorial(2 * n) for n in range(10)]
ERF = [(-1) ** n * 1.1283791670955126 / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
ROOT_HALF = math.sqrt(0.5)
NORMAL_PEAK = 0.3989422804014327
GELU_LINEAR = 4 * NORMAL_PEAK
GELU_CUBIC = 4 * NORMAL_PEAK * 0.044715


class Interception(DispatchMode):
    """The mode that imposes the arithmetic."""


def natively() -> AbstractContextManager[None]:
    """Suspend the portable arithmetic, for the portable forms themselves and for code that only watches."""
    return without_mode(Interception)


class NotPortable(InputError):
    """An operator, or a use of one, whose bits would depend on the machine."""


def refusal(what: str) -> NotPortable:
    return NotPortable(
        f"{what} has no portable form, so runtime.arithmetic=portable cannot run it. Write it with the operators that "
        "docs/portable.md describes, or use runtime.arithmetic=native."
    )


def tiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make an element-wise function run in cache-sized tiles on a CPU. Tensors broadcast, and integers become fp32."""

    @wraps(function)
    def in_tiles(*given: Tensor) -> Tensor:
        tensors = [floating(each) for each in given]
        if len(tensors) > 1:
            tensors = torch.broadcast_tensors(*tensors)
        first = tensors[0]
        if not first.is_cpu or first.numel() <= CPU_TILE:
            return function(*tensors)
        out = first.new_empty(first.shape)
        for piece, *parts in zip(*(each.reshape(-1).split(CPU_TILE) for each in (out, *tensors))):
            piece.copy_(function(*parts))
        return out

    return in_tiles


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def moved(x: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, since torch lets an index or a single number on the host meet a GPU's tensor."""
    return x if x.device == device else x.to(device)


def divide(x: Tensor, by: Tensor | float) -> Tensor:
    """Divide by true division. Given a number from the host, a GPU would multiply by its reciprocal."""
    if not isinstance(by, Tensor) or by.device != x.device:
        by = torch.full((), float(by), dtype=floating(x).dtype, device=x.device)
    return x / by


def reciprocal(x: Tensor) -> Tensor:
    return floating(x).new_ones(()) / x


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result.add_(coefficient).mul_(x)
    return result.add_(coefficients[0])


def _exp_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split exp(x) into (1 + fraction) x a power of two. Beyond the normal range that power is 0 or infinity."""
    if x.dtype == torch.float32:
        rest = x.clamp(-88.0, 89.0)
        shift = 1.5 * 2**23 + 127
        biased = (rest * LOG2E).add_(shift)
        count = biased - shift
        rest.sub_(count, alpha=LN2_PARTS_32[0]).sub_(count, alpha=LN2_PARTS_32[1])
        return polynomial(rest, EXPM1_32).mul_(rest), biased.view(torch.int32).mul_(2**23).view(torch.float32)
    rest = x.clamp(-709.0, 710.0)
    shift = 1.5 * 2**52 + 1023
    biased = (rest * LOG2E).add_(shift)
    count = biased - shift
    rest.sub_(count * LN2_PARTS_64[0]).sub_(count * LN2_PARTS_64[1])
    return polynomial(rest, EXPM1_64).mul_(rest), biased.view(torch.int64).mul_(2**52).view(torch.float64)


@tiled
def exp(x: Tensor) -> Tensor:
    fraction, scale = _exp_parts(x)
    return fraction.add_(1).mul_(scale)


@tiled
def log(x: Tensor) -> Tensor:
    wide = x.double()
    mantissa, exponent = wide.frexp()
    is_low = mantissa < ROOT_HALF
    mantissa = torch.where(is_low, mantissa * 2, mantissa)
    count = (exponent - is_low.int()).double()
    ratio = (mantissa - 1).div_(mantissa + 1)
    result = polynomial(ratio * ratio, ATANH).mul_(ratio).mul_(2).add_(count.mul_(LN2))
    result = result.where(wide < math.inf, wide).masked_fill_(wide == 0, -math.inf)
    return result.masked_fill_(wide < 0, math.nan).to(x.dtype)


def exp_(x: Tensor) -> Tensor:
    """Exponentiate in place, for a caller with tiles of its own."""
    fraction, scale = _exp_parts(x)
    return torch.mul(fraction.add_(1), scale, out=x)


@tiled
def expm1(x: Tensor) -> Tensor:
    fraction, scale = _exp_parts(x)
    overflows = scale.isinf() & ~x.isnan()  # a NaN's scale follows from its payload, which differs among devices
    return torch.where(overflows, scale, fraction.mul_(scale).add_(scale - 1))


@tiled
def tanh(x: Tensor) -> Tensor:
    fraction, scale = _exp_parts(x.clamp(-20.0, 20.0).mul_(2))
    rise = fraction.mul_(scale).add_(scale.sub_(1))
    return rise.div_(rise + 2)


@tiled
def sigmoid(x: Tensor) -> Tensor:
    return reciprocal(exp(-x).add_(1))


@tiled
def log1p(x: Tensor) -> Tensor:
    wide = x.double()
    whole = wide + 1
    result = log(whole).mul_(wide / (whole - 1))  # which makes up for the rounding of the sum
    return result.where((whole != 1) & (whole != math.inf), wide).to(x.dtype)


@tiled
def sqrt(x: Tensor) -> Tensor:
    """Return the square root, with the same bits on any library.

    Some libraries' roots are a bit off. In fp64 that is too little to change an fp32 root, which is then refined.
    """
    if x.dtype == torch.float32:
        return x.double().sqrt_().float()
    mantissa, exponent = x.frexp()
    mantissa = mantissa * ((exponent & 1) + 1)
    root = sqrt(mantissa.float()).double()
    for _ in range(2):
        root = (root + mantissa / root).mul_(0.5)
    scale = (((exponent.long() >> 1) + 1023) << 52).view(torch.float64)
    return root.mul_(scale).where((x != 0) & (x != math.inf), x)


def rsqrt(x: Tensor) -> Tensor:
    return reciprocal(sqrt(x))


def _sine(x: Tensor, quarter_turns: int) -> Tensor:
    """Return the sine of x plus so many right angles. Above 2^29 the remainder loses digits, alike everywhere."""
    rest = x.to(torch.float64, copy=True)
    shift = 1.5 * 2**52
    biased = (rest * (2 / math.pi)).add_(shift)
    count = biased - shift
    quadrant = biased.view(torch.int64) + quarter_turns
    for part in HALF_PI_PARTS:
        rest.sub_(count * part)
    square = rest.clamp_(-1.0, 1.0) * rest
    result = torch.where((quadrant & 1) == 0, polynomial(square, SIN).mul_(rest), polynomial(square, COS))
    return result.mul_(1 - (quadrant & 2)).to(x.dtype)


@tiled
def sin(x: Tensor) -> Tensor:
    return _sine(x, 0)


@tiled
def cos(x: Tensor) -> Tensor:
    return _sine(x, 1)


def power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor):
        base = floating(base)
        if abs(exponent) == 0.5:
            return sqrt(base) if exponent > 0 else rsqrt(base)
        if exponent in (1, 2, 3, 4, -1, -2):
            result = base.clone() if abs(exponent) == 1 else base * base
            for _ in range(abs(int(exponent)) - 2):
                result.mul_(base)
            return result if exponent > 0 else reciprocal(result)
    dtype = torch.promote_types(torch.result_type(base, exponent), torch.float32)
    device = max((each for each in (base, exponent) if isinstance(each, Tensor)), key=Tensor.dim).device
    # A number is rounded to the result's type first, which hides how the C library computed it.
    tensors = [x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device) for x in (base, exponent)]
    wide, times = (moved(each, device).to(dtype).double() for each in tensors)
    size = exp(log(wide.abs()) * times)
    signed = torch.where(times * 0.5 == (times * 0.5).floor(), size, -size).where(times == times.floor(), math.nan)
    return signed.where(wide < 0, size).masked_fill_((times == 0) | (wide == 1), 1.0).to(dtype)


@tiled
def erfc(x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        raise refusal("The error function in fp64")
    size = x.abs()
    t = reciprocal((size * 0.5).add_(1))
    tail = exp(polynomial((t * 2).sub_(1), ERFC_32).sub_(size.mul_(size))).mul_(t)
    return torch.where(x < 0, 2 - tail, tail)


@tiled
def erf(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.5, polynomial(x * x, ERF).mul_(x), (1 - erfc(x.abs())).mul_(x.sign()))


@tiled
def silu(x: Tensor) -> Tensor:
    return x / exp(-x).add_(1)


@tiled
def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return (1 - gate).mul_(x).add_(1).mul_(gate).mul_(gradient)


@tiled
def gelu(x: Tensor) -> Tensor:
    return erfc(x * -ROOT_HALF).mul_(0.5).mul_(x)


@tiled
def gelu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    density = exp((x * x).mul_(-0.5)).mul_(NORMAL_PEAK)
    return erfc(x * -ROOT_HALF).mul_(0.5).add_(density.mul_(x)).mul_(gradient)


@tiled
def gelu_tanh(x: Tensor) -> Tensor:
    return x / exp((x * x).mul_(-GELU_CUBIC).sub_(GELU_LINEAR).mul_(x)).add_(1)


@tiled
def gelu_tanh_backward(gradient: Tensor, x: Tensor) -> Tensor:
    square = x * x
    gate = reciprocal(exp((square * -GELU_CUBIC).sub_(GELU_LINEAR).mul_(x)).add_(1))
    slope = square.mul_(3 * GELU_CUBIC).add_(GELU_LINEAR)
    return (1 - gate).mul_(gate).mul_(x).mul_(slope).add_(gate).mul_(gradient)


def next_key(device: torch.device, generator: torch.Generator | None = None) -> int:
    """Derive the key of one draw from a generator's seed, and leave the generator another seed.

    So whatever seeds, saves or restores a generator, as activation checkpointing does, governs these draws too.
    """
    if generator is None:
        generator = torch.default_generator
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[index]
    seed = generator.initial_seed()
    generator.manual_seed(derive_seed(seed, "next"))
    return derive_seed(seed, "draw")


def mixed(states: Tensor) -> Tensor:
    """Apply SplitMix64's mixing function, in place."""
    for shift, factor in _ROUNDS:
        states.bitwise_xor_((states >> shift).bitwise_and_(2 ** (64 - shift) - 1))
        if factor != 1:
            states.mul_(factor)
    return states


def integers(key: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Draw integers uniformly from all of int64."""
    states = torch.arange(1, math.prod(shape) + 1, device=device)
    for piece in states.split(CPU_TILE) if states.is_cpu else [states]:
        mixed(piece.mul_(STRIDE).add_(key))
    return states.view(list(shape))


def below(drawn: Tensor, chance: float) -> Tensor:
    """Turn the results of `integers` into booleans, each true with this chance."""
    return (drawn >> 32) < round(chance * 2**32) - 2**31


def uniform(key: int, shape: Sequence[int], device: torch.device, bits: int = 53) -> Tensor:
    """Draw multiples of 2^-bits in [0, 1), in fp64."""
    return (integers(key, shape, device) >> (64 - bits)).double().mul_(math.ldexp(1, -bits)).add_(0.5)


def exponential(key: int, shape: Sequence[int], device: torch.device) -> Tensor:
    return log(uniform(key, shape, device, 52).add_(math.ldexp(1, -53))).neg_()


def normal(key: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Draw standard normal numbers in fp64, by the Box-Muller method."""
    radius = sqrt(exponential(key, shape, device).mul_(2))
    return radius.mul_(cos(uniform(derive_seed(key, "angle"), shape, device).mul_(2 * math.pi)))
