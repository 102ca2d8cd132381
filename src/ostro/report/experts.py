"""A mixture's heat maps: each layer's balance at every step, and each expert's load at the last probe."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ostro.report.heat_maps import ENTROPY, heat_map
from ostro.runs.journal import Record

_TITLES = {"max_load": "Busiest expert's load over the mean", "dead": "Experts with no token", "entropy": ENTROPY}


def expert_maps(metrics: Iterable[Record], probes: Iterable[Record]) -> list[dict[str, Any]]:
    maps: dict[str, dict[str, dict[int, float | None]]] = {key: defaultdict(dict) for key in _TITLES}
    for line in metrics:
        for key, value in line.items():
            if match := re.fullmatch(r"experts/(\d+)/(max_load|dead|entropy)", key):
                maps[match[2]][f"layer {match[1]}"][line["step"]] = value
    return [*(heat_map(_TITLES[key], rows) for key, rows in maps.items() if rows), *_last_loads(probes)]


def _last_loads(probes: Iterable[Record]) -> list[dict[str, Any]]:
    step = 0
    loads = dict[int, list[int]]()
    for line in probes:
        found = {
            int(match[1]): statistics["expert_load"]["tokens"]
            for name, statistics in line.get("activation", {}).items()
            if "expert_load" in statistics and (match := re.fullmatch(r"blocks\.(\d+)\.mlp\.router", name))
        }
        if found:
            step = line["step"]
            loads = dict(sorted(found.items()))
    if not loads:
        return []
    values = [[round(count * len(load) / max(1, sum(load)), 3) for count in load] for load in loads.values()]
    title = f"Each expert's load over the mean, at step {step:,}"
    rows = [f"layer {layer}" for layer in loads]
    return [{"title": title, "rows": rows, "across": "expert", "steps": list(range(len(values[0]))), "values": values}]
