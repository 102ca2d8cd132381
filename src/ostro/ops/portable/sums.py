"""Exact sums and matmuls.

The terms are rounded to a grid, a power of two taken from the largest of them, that is just coarse enough for every
partial sum to fit in fp64's 53 bits. No order of additions, fused or not, on any number of threads or ranks, can then
change the result. All of this runs on torch's own kernels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ostro.ops.portable import functions

DIGITS = 53
MAX_TERM_BITS = 50  # of one term; `snapped` needs some room above it
MAX_DEPTH = 4096  # terms in one exact product of `matmul`, which leaves each factor 20 bits or more
# These keep a CPU's fp64 copies in memory that the allocator reuses. They do not decide the bits.
CPU_PIECE = 2**21
CPU_SIDE = 1024


class Peers:
    """The ranks among which the terms of a sum are divided equally: here one. Tensor parallelism has a subclass."""

    ways = 1
    index = 0

    def largest(self, values: Tensor) -> Tensor:
        return values

    def summed(self, values: Tensor) -> Tensor:
        return values


ALONE = Peers()


def room_for(terms: int) -> int:
    """Return the bits that each of so many terms may have, for their sum to be exact in fp64."""
    return DIGITS - max(terms - 1, 0).bit_length()


def exponents(peaks: Tensor) -> Tensor:
    """Return fp64's exponents, as integers in their place among its bits. What is not finite has the highest."""
    return peaks.double().view(torch.int64) & (0x7FF << 52)


def peak_exponents(x: Tensor, dims: int | list[int]) -> Tensor:
    if x.numel() <= functions.CPU_TILE:  # where an operator's cost is its call, and not its memory
        return exponents(x.abs().amax(dims, keepdim=True))
    return exponents(torch.maximum(x.amax(dims, keepdim=True), x.amin(dims, keepdim=True).neg_()))


def rounder(exponent: Tensor, bits: int) -> Tensor:
    """Return the number that, added and taken away again, leaves `bits` bits below the power of two above a peak."""
    rise = DIGITS - bits
    return exponent.clamp(max=(2045 - rise) << 52).add_((rise << 52) + (1 << 51)).view(torch.float64)


def fixed_rounder(bits: int) -> float:
    """Return the number that, added and taken away again, rounds to a multiple of 2^-bits."""
    return math.ldexp(1.5, DIGITS - 1 - bits)


def snapped(x: Tensor, by: Tensor | float) -> Tensor:
    """Return a copy in fp64, rounded to a rounder's grid."""
    return x.to(torch.float64, copy=True).add_(by).sub_(by)


def on_grid(x: Tensor, dims: int, bits: int) -> Tensor:
    return snapped(x, rounder(peak_exponents(x, dims), bits))


def narrowed(exact: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Cast an exact sum to `dtype`. A zero is made positive, since its sign depends on where the kernel began."""
    return exact.to(dtype).add_(0.0)


def total(x: Tensor, dims: Sequence[int], peers: Peers = ALONE) -> Tensor:
    """Sum exactly, in fp64, with the dimensions kept."""
    if not x.numel():
        return x.double().sum(list(dims), keepdim=True)
    bits = min(MAX_TERM_BITS, room_for(math.prod(x.shape[dim] for dim in dims) * peers.ways))
    by = rounder(peers.largest(peak_exponents(x, list(dims))), bits)
    if not x.is_cpu or x.numel() <= CPU_PIECE or x.dim() != 2 or len(dims) != 1:
        return peers.summed(snapped(x, by).sum(list(dims), keepdim=True))
    kept = 1 - dims[0] % 2
    size = max(16, CPU_PIECE // x.shape[dims[0]])
    parts = [snapped(*pair).sum(list(dims), keepdim=True) for pair in zip(x.split(size, kept), by.split(size, kept))]
    return peers.summed(torch.cat(parts, kept))


def running_total(x: Tensor, dim: int) -> Tensor:
    """Return the exact cumulative sum, in fp64. Integers add it up: a GPU has no deterministic kernel for floats."""
    finite = x.nan_to_num(0.0, 0.0, 0.0)
    by = rounder(peak_exponents(finite, dim), min(MAX_TERM_BITS, room_for(x.shape[dim])))
    units = (finite.double() + by).view(torch.int64) - by.view(torch.int64)
    sums = units.cumsum(dim).double() * ((by.view(torch.int64) + 1).view(torch.float64) - by)
    rises, falls = ((x == infinity) | x.isnan() for infinity in (math.inf, -math.inf))
    for seen, infinity in ((rises, math.inf), (falls, -math.inf)):
        sums = sums.where(seen.cumsum(dim) == 0, sums + infinity)
    return sums


def add_rows(target: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """Add each of `terms` [n, width] to its row of `target`, in place. Each row has a grid of its own."""
    if not terms.numel():
        return target
    distinct, places = rows.unique(return_inverse=True)
    peaks = peak_exponents(terms, 1)[:, 0]
    shared = peaks.new_zeros(len(distinct)).scatter_reduce_(0, places, peaks, "amax")
    exact = snapped(terms, rounder(shared, min(MAX_TERM_BITS, room_for(len(rows))))[places, None])
    sums = exact.new_zeros(len(distinct), terms.shape[1]).index_add_(0, places, exact)
    return target.index_copy_(0, distinct.long(), target.index_select(0, distinct) + narrowed(sums, target.dtype))


def factor_bits(depth: int) -> tuple[int, int]:
    """Return the bits that the left and the right factors may have, in a sum of so many products."""
    room = room_for(depth)
    return room - room // 2, room // 2


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply matrices that are on their grids. A CPU is faster when each thread has a product of its own."""
    ways = torch.get_num_threads()
    if a.is_cpu and a.dim() == 2 and ways > 1 and len(a) % ways == 0 and len(a) >= 128 * ways:
        return torch.bmm(a.unflatten(0, (ways, -1)), b.expand(ways, -1, -1)).flatten(0, 1)
    return a @ b


def product(a: Tensor, b: Tensor, peers: Peers = ALONE) -> Tensor:
    """Return a @ b in fp32, rounded once. Each row of `a` and each column of `b` has a grid of its own."""
    shape = *a.shape[:-1], b.shape[-1]
    if not a.numel() or not b.numel():
        return a.new_zeros(shape)
    depth = a.shape[-1]
    left_bits, right_bits = factor_bits(depth * peers.ways)
    left_by = rounder(peers.largest(peak_exponents(a, -1)), left_bits)
    right_by = rounder(peers.largest(peak_exponents(b, -2)), right_bits)
    side = max(256, min(CPU_SIDE, CPU_PIECE // depth // 64 * 64))
    if not a.is_cpu or max(shape[-2:]) <= side:
        return narrowed(peers.summed(exact_product(snapped(a, left_by), snapped(b, right_by))))
    out = a.new_empty(shape)
    rights = [snapped(*pair) for pair in zip(b.split(side, -1), right_by.split(side, -1))]
    for rows, by, outs in zip(a.split(side, -2), left_by.split(side, -2), out.split(side, -2)):
        left = snapped(rows, by)
        for right, piece in zip(rights, outs.split(side, -1)):
            piece.copy_(peers.summed(exact_product(left, right))).add_(0.0)
    return out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply as `product` does, where no ranks divide the sum. A long sum goes in spans, which are added in order."""
    if a.shape[-1] <= MAX_DEPTH:
        return product(a, b)
    result = product(a[..., :MAX_DEPTH], b[..., :MAX_DEPTH, :])
    for start in range(MAX_DEPTH, a.shape[-1], MAX_DEPTH):
        result += product(a[..., start : start + MAX_DEPTH], b[..., start : start + MAX_DEPTH, :])
    return result
