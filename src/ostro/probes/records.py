"""Reads the lines of probes.jsonl. Imports no torch."""

from collections.abc import Iterator
from typing import Any

COLLAPSED = 0.75  # of the way from an even load to the same k experts for every token


def scale_in(line: dict[str, Any], kind: str) -> float:
    """Return the factor that a kind of probed tensor carries: for activations' gradients in fp16, the loss scale."""
    return (line.get("loss_scale") or 1.0) if kind == "activation_gradient" else 1.0


def collapsed_routers(line: dict[str, Any], per_token: int) -> Iterator[dict[str, Any]]:
    """Yield the routers in a line of probes that send nearly all tokens to the same few experts."""
    for name, statistics in line.get("activation", {}).items():
        if not name.endswith(".router") or "expert_load" not in statistics:
            continue
        load = statistics["expert_load"]["tokens"]
        if per_token < len(load) and sum(load):
            busiest = sorted(range(len(load)), key=lambda expert: -load[expert])[:per_token]
            taken, even = sum(load[expert] for expert in busiest) / sum(load), per_token / len(load)
            if taken - even >= COLLAPSED * (1 - even):
                yield {"name": name, "experts": sorted(busiest), "share": taken, "dead": load.count(0)}
