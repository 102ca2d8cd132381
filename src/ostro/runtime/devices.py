"""The device that a process computes on: its types, the way to it, and its description."""

import platform
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ostro import __version__
from ostro.data.batches import Batch
from ostro.ops.arithmetic import arithmetic
from ostro.runtime import machine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def on_device(batch: Batch, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    def moved(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    return moved(batch.inputs), moved(batch.targets), None if batch.starts is None else moved(batch.starts)


def environment(device: torch.device) -> dict[str, Any]:
    """The versions and the hardware that the bits depend on."""
    versions = {"ostro": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {package: version(package) for package in ("numpy", "tokenizers")}
    portable = {"portable": arithmetic().version} if arithmetic().is_portable else {}
    return {"versions": versions, "hardware": _hardware(device), "host": platform.node(), **portable}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = machine.cpu_info().get("model name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
