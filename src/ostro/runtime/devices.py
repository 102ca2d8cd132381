"""The device that a process computes on: its types, the way to it, and its description."""

import platform
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ostro import __version__
from ostro.data.batches import Batch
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
    if device.type == "cuda":
        return {"versions": versions, "hardware": torch.cuda.get_device_name(device), "host": platform.node()}
    name = machine.cpu_facts().get("model name") or platform.processor() or platform.machine()
    hardware = f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    return {"versions": versions, "hardware": hardware, "host": platform.node()}
