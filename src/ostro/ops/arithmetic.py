"""The arithmetic in force in this process: what Ostro computes outside torch's operators, and so must ask for.

This one is the machine's own. `ostro.ops.portable` has the other. Imports no torch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np


class Arithmetic:
    version: int | None = None  # of the portable arithmetic

    @property
    def is_portable(self) -> bool:
        return self.version is not None

    def sizes_for(self, device: str) -> str:
        """Return the kind of device whose sizes of chunks and batches apply. They decide the order of sums."""
        return "cpu" if self.is_portable else device

    def cos(self, x: float) -> float:
        return math.cos(x)

    def log(self, x: float) -> float:
        return math.log(x)

    def norm(self, values: Sequence[float]) -> float:
        return math.hypot(*values)

    def interpolate(self, x: float, points: Sequence[tuple[float, float]]) -> float:
        """Interpolate linearly between the points, and hold the end values beyond them."""
        return float(np.interp(x, [at for at, _ in points], [value for _, value in points]))


_in_force = [Arithmetic()]


def arithmetic() -> Arithmetic:
    return _in_force[-1]


@contextmanager
def using(chosen: Arithmetic) -> Iterator[None]:
    _in_force.append(chosen)
    try:
        yield
    finally:
        _in_force.pop()
