"""The experts of the mixtures that share transformers' interface for them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import grouped_mm_experts_forward

ALIGNMENT = 8  # elements: grouped matmuls want strides of 16 bytes


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "num_experts") and bool(stacks_of(module))


def stacks_of(experts: nn.Module) -> list[nn.Parameter]:
    """Their matrices [experts, ., .]."""
    return [parameter for parameter in experts.parameters(recurse=False) if parameter.dim() == 3]


def choose_kernel(experts: Any, asked: str | None) -> None:
    """By the shapes alone. Left to itself, transformers would choose by the size of each batch."""
    aligned = all(size % ALIGNMENT == 0 for stack in stacks_of(experts) for size in stack.shape[1:])
    experts.config._experts_implementation = "eager"
    if aligned and asked != "eager":
        experts.forward = partial(_grouped, experts)


def _grouped(experts: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    device = x.device.type
    weights = _Lowered(experts, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else experts
    return grouped_mm_experts_forward(weights, x, *args, **kwargs)


class _Lowered:
    """Autocast knows nothing of grouped matmuls, which run in the precision of their weights."""

    def __init__(self, experts: nn.Module, precision: torch.dtype) -> None:
        self._experts = experts
        self._precision = precision

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to(self._precision) if isinstance(value, Tensor) and value.dim() == 3 else value
