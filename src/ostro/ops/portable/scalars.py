"""Functions of Python's floats that do not go through the C library, whose last bit differs among machines."""

import math
from collections.abc import Sequence
from decimal import Context, Decimal
from fractions import Fraction
from itertools import pairwise


def cos(x: float) -> float:
    """Return the cosine of an angle of up to a turn, by its series in exact fractions."""
    square = Fraction(x) ** 2
    term = Fraction(1)
    total = Fraction(1)
    for n in range(2, 50, 2):
        term *= -square / (n * (n - 1))
        total += term
    return float(total)


def log(x: float) -> float:
    return float(Context(prec=40).ln(Decimal(x)))


def power(base: float, exponent: int) -> float:
    result = 1.0
    for bit in f"{exponent:b}":
        result *= result
        if bit == "1":
            result *= base
    return result


def norm(values: Sequence[float]) -> float:
    return math.sqrt(math.fsum(value * value for value in values))


def interpolate(x: float, points: Sequence[tuple[float, float]]) -> float:
    for (start, low), (stop, high) in pairwise(points):
        if start <= x < stop:
            return low + (high - low) * ((x - start) / (stop - start))
    return float(points[0][1] if x < points[0][0] else points[-1][1])
