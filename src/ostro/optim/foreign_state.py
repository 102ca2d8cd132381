"""A plug-in optimizer's state, of any shape, as the bytes of a safetensors file. Nothing is pickled."""

import json
from collections import deque
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from ostro.errors import InputError
from ostro.optim.instance import Instance

_SEQUENCES = {"list": list, "tuple": tuple}


def state_as_bytes(instance: Instance) -> Tensor:
    """Its `state_dict`, and the numbers and tensors that it keeps as attributes, which that leaves out."""
    optimizer, tensors = instance.optimizer, dict[str, Tensor]()
    kinds = (int, float, Tensor)
    attributes = {key: value for key, value in vars(optimizer).items() if isinstance(value, kinds)}
    tree = _encode([optimizer.state_dict(), attributes, instance.first_settings], tensors)
    tensors["tree"] = _as_tensor(json.dumps(tree).encode())
    return _as_tensor(save(tensors))


def load_state(instance: Instance, stored: Tensor, device: torch.device) -> None:
    optimizer, tensors = instance.optimizer, load(stored.numpy().tobytes())
    state_dict, attributes, first_settings = _decode(json.loads(tensors["tree"].numpy().tobytes()), tensors, device)
    optimizer.load_state_dict(state_dict)
    for group, now, then in zip(optimizer.param_groups, instance.first_settings, first_settings):
        group.update({key: value for key, value in now.items() if value != then.get(key)})  # as a fork changed them
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for key, state in state_dict.get("state", {}).items():  # torch casts every tensor to its parameter's type
        if isinstance(key, int):
            optimizer.state[parameters[key]] = state
    vars(optimizer).update(attributes)


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        order = sorted(range(value.dim()), key=lambda axis: -value.stride()[axis])  # a layout can decide a kernel
        tensors[name := str(len(tensors))] = value.detach().permute(order).to("cpu", copy=True).contiguous()
        return {"tensor": [name, order, value.is_cpu]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, deque):
        return {"deque": [_encode(list(value), tensors), value.maxlen]}
    if type(value) in _SEQUENCES.values() or isinstance(value, torch.Size):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, tensors) for item in value]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(
        f"The optimizer's state holds a {type(value).__name__}, which cannot be saved. Keep it to tensors, numbers and "
        "text, in lists and dictionaries."
    )


def _decode(tree: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        name, order, on_host = content
        return tensors[name].to("cpu" if on_host else device, copy=True).permute(np.argsort(order).tolist())
    if kind == "dict":
        return {_decode(key, tensors, device): _decode(item, tensors, device) for key, item in content}
    if kind == "deque":
        return deque(_decode(content[0], tensors, device), content[1])
    if kind == "dtype":
        return getattr(torch, content)
    return _SEQUENCES[kind](_decode(item, tensors, device) for item in content)
