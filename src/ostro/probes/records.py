"""Reading the lines of probes.jsonl, with no torch."""

from typing import Any


def scale_in(line: dict[str, Any], kind: str) -> float:
    """Activations' gradients are probed as they are computed: in fp16, times that step's loss scale."""
    return (line.get("loss_scale") or 1.0) if kind == "activation_gradient" else 1.0
