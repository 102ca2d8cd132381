"""Compares the probes of one step with those of a run's healthy past. Imports no torch."""

import math
import re
from statistics import median
from typing import Any, NamedTuple

from ostro.probes.records import scale_in
from ostro.runs.journal import Record

MAX_SHOWN = 5


class Growth(NamedTuple):
    name: str
    value: float
    usual: float


def furthest(seen: Record, usual: list[Record], kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    """By the ratio of a tensor's root mean square to its median in earlier probes."""
    found = []
    for kind in kinds:
        for name, statistics in seen.get(kind, {}).items():
            earlier = [rms for line in usual if (rms := _moment(line, kind, name, "rms")) and math.isfinite(rms)]
            if earlier and "moments" in statistics:
                value = _moment(seen, kind, name, "rms")
                typical = median(earlier)
                distance = abs(math.log(value / typical)) if 0 < value < math.inf else math.inf
                found.append((distance, {"name": name, "kind": kind, "value": value, "usual": typical}))
    finite = [pair for pair in found if math.isfinite(pair[0])]  # what is not finite has been named already
    return [entry for _, entry in sorted(finite or found, key=lambda pair: -pair[0])[:MAX_SHOWN]]


def attention_logits(seen: Record, usual: list[Record]) -> Growth | None:
    """The largest of any layer, then and now."""
    return _largest(seen, usual, r".*\.attend", "max")


def residual_stream(seen: Record, usual: list[Record]) -> Growth | None:
    """Its root mean square, after the block where that is largest."""
    return _largest(seen, usual, r"blocks\.\d+", "rms")


def weights_ratio(seen: Record, usual: list[Record]) -> float | None:
    """Of the norm of all the weights to its value in the last healthy probe."""
    now, *earlier = (
        math.hypot(*(_moment(line, "weight", name, "norm") or 0.0 for name in line.get("weight", {})))
        for line in (seen, *usual[-1:])
    )
    return now / earlier[0] if earlier and earlier[0] else None


def is_out_of_range(seen: Record) -> bool:
    """Whether some value is so large that its square overflows fp32."""
    tensors = [each for kind in ("activation", "activation_gradient") for each in seen.get(kind, {}).values()]
    return any(abs(each["moments"][key]) > 2.0**63 for each in tensors if "moments" in each for key in ("min", "max"))


def _largest(seen: Record, usual: list[Record], pattern: str, key: str) -> Growth | None:
    def peak(line: Record) -> tuple[float, str] | None:
        names = [name for name in line.get("activation", {}) if re.fullmatch(pattern, name)]
        values = [(_moment(line, "activation", name, key), name) for name in names]
        return max((pair for pair in values if pair[0] is not None and math.isfinite(pair[0])), default=None)

    now = peak(seen)
    earlier = [found[0] for found in map(peak, usual) if found]
    return Growth(now[1], now[0], median(earlier)) if now and earlier else None


def _moment(line: Record, kind: str, name: str, key: str) -> Any:
    value = line.get(kind, {}).get(name, {}).get("moments", {}).get(key)
    return value and value / scale_in(line, kind)
