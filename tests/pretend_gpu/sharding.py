"""Lets FSDP take the pretend GPU's tensors for the plain ones that a GPU's are."""

from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from tests.pretend_gpu.tensor import GpuTensor


def install() -> None:
    """FSDP sees that a shard is padded already only if its type is `Tensor`. Any other it pads again, into a copy."""
    reset = FSDPParam.reset_sharded_param

    def reset_as_plain(parameter: Any) -> None:
        padded = parameter._sharded_param_data
        if not isinstance(padded, GpuTensor):
            reset(parameter)
            return
        parameter._sharded_param_data = padded.held
        reset(parameter)
        if parameter._sharded_param_data is padded.held:
            parameter._sharded_param_data = padded

    FSDPParam.reset_sharded_param = reset_as_plain  # type: ignore[method-assign]
