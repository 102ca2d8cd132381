"""A probe's histogram, for an axis that is logarithmic on both sides of zero.

There the four bins of an octave have unequal widths, from 0.32 of it down to 0.19. Their shares would make a saw of
the smoothest distribution, so each is divided by its width.
"""

import math
from typing import Any

from ostro.bins import BINS, bin_edge

SMALLEST = 2.0**-14  # sizes below this have no place on the axis, and are told as one share
_PER_SIGN = BINS // 2
_FIRST_NON_FINITE = BINS // 2 - 4


def densities(bins: list[int], counts: list[int]) -> dict[str, Any]:
    """For each bin that is drawn, its share of all values for each octave of its width."""
    total = sum(counts) or 1
    drawn = {}
    near_zero = 0
    non_finite = 0
    for index, count in zip(bins, counts):
        size = index % _PER_SIGN
        if size >= _FIRST_NON_FINITE:
            non_finite += count
        elif bin_edge(size) < SMALLEST:
            near_zero += count
        else:
            octaves = math.log2((5 + size % 4) / (4 + size % 4))
            drawn[index] = float(f"{count / total / octaves:.4g}")
    shares = {"near_zero": near_zero / total, "non_finite": non_finite / total}
    return {"bins": list(drawn), "densities": list(drawn.values()), **shares}
