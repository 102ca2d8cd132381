"""Counts the operators that a thread launches, its backward passes included, and its waits for the pretend GPU."""

import traceback
from collections import Counter
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.tensor import COPIES, INDEXING, aten, tensors_in

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _waits(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """The host waits for a value, for a shape that depends on values, and for a blocking copy in either direction."""
    devices = {tensor.device.type for tensor in tensors_in(args)}
    if operator in COPIES:
        devices |= {kwargs["device"].type} if kwargs.get("device") else set()
        return devices == {"cpu", "cuda"} and not (kwargs.get("non_blocking") or any(args[2:]))
    if "cuda" not in devices:
        return False
    if operator in INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1]))
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return not _NEEDS_VALUES.isdisjoint(operator.tags)


def _caller() -> str:
    """The innermost line that is neither torch's nor the pretend GPU's."""
    own = ("/torch/", "/pretend_gpu/counting.py", "/pretend_gpu/tensor.py", "/pretend_gpu/cuda_api.py")
    frames = [frame for frame in traceback.extract_stack() if not any(part in frame.filename for part in own)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "a backward pass"


class Counts(TorchDispatchMode):
    """`with Counts() as counts:`. The host's operators count too, since launching is what takes the time."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[OpOverload] = Counter()
        self.waits: list[str] = []  # the line of each

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace != "profiler":
            self.operators[operator] += 1
        if _waits(operator, args, kwargs):
            self.waits.append(_caller())
        return operator(*args, **kwargs)
