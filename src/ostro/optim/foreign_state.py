"""A plug-in optimizer's state, of any shape, as the bytes of a safetensors file. Nothing is pickled."""

import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from ostro.errors import InputError
from ostro.optim.instance import Instance

_TORCHS_OWN = ("defaults", "state", "param_groups")


def state_as_bytes(instance: Instance) -> Tensor:
    """Its `state_dict`, and whatever of the same kinds it keeps in attributes, which that leaves out."""
    optimizer = instance.optimizer
    encoder = _Encoder(list(instance.parameters))
    attributes = []
    for key, value in vars(optimizer).items():
        if key not in _TORCHS_OWN and not key.endswith("_hooks"):
            with suppress(InputError):  # such as a wrapped optimizer; the trial tells if it was needed
                attributes.append([key, encoder.encode(value)])
    tree = [encoder.encode(optimizer.state_dict()), attributes, encoder.encode(instance.first_settings)]
    return _as_tensor(save(encoder.tensors | {"tree": _as_tensor(json.dumps(tree).encode())}))


def load_state(instance: Instance, stored: Tensor, device: torch.device) -> None:
    """A setting with which this instance was made, unlike the saved one, is a fork's, and stays."""
    optimizer = instance.optimizer
    tensors = load(stored.numpy().tobytes())
    decode = _Decoder(list(instance.parameters), tensors, device).decode
    tree, attributes, first_settings = json.loads(tensors["tree"].numpy().tobytes())
    state_dict, first_settings = decode(tree), decode(first_settings)
    try:
        optimizer.load_state_dict(state_dict)
    except ValueError:
        raise InputError(
            "This optimizer couples its parameters, so a fork cannot divide them into other optim.groups. Keep the "
            "groups, or use model.from."
        ) from None
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for key, state in state_dict.get("state", {}).items():  # torch casts every tensor to its parameter's type
        if isinstance(key, int):
            optimizer.state[parameters[key]] = state
    vars(optimizer).update({key: decode(value) for key, value in attributes})
    for held, now, then in zip([*optimizer.param_groups, vars(optimizer)], instance.first_settings, first_settings):
        held.update({key: value for key, value in now.items() if value != then.get(key)})


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


class _Encoder:
    """To JSON values, with the tensors apart. A parameter is only referred to."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.places = {id(each): place for place, each in enumerate(parameters)}
        self.tensors = dict[str, Tensor]()

    def encode(self, value: Any) -> Any:
        if id(value) in self.places:
            return {"parameter": self.places[id(value)]}
        if isinstance(value, Tensor):
            order = sorted(range(value.dim()), key=lambda axis: -value.stride()[axis])  # a layout can decide a kernel
            name = str(len(self.tensors))
            self.tensors[name] = value.detach().permute(order).to("cpu", copy=True).contiguous()
            return {"tensor": [name, order, value.is_cpu]}
        if type(value) in (dict, OrderedDict) or (isinstance(value, defaultdict) and value.default_factory is dict):
            pairs = [[self.encode(key), self.encode(item)] for key, item in value.items()]
            return {"defaultdict" if isinstance(value, defaultdict) else "dict": pairs}
        if isinstance(value, deque):
            return {"deque": [self.encode(list(value)), value.maxlen]}
        if type(value) in (list, tuple, torch.Size):
            return {"list" if isinstance(value, list) else "tuple": list(map(self.encode, value))}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise InputError(
            f"The optimizer's state holds a {type(value).__name__}, which cannot be saved. Keep it to tensors, numbers "
            "and text, in lists and dictionaries."
        )


class _Decoder:
    def __init__(self, parameters: Sequence[Tensor], tensors: dict[str, Tensor], device: torch.device) -> None:
        self.parameters = parameters
        self.tensors = tensors
        self.device = device

    def decode(self, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        ((kind, content),) = tree.items()
        if kind == "parameter":
            return self.parameters[content]
        if kind == "tensor":
            name, order, on_host = content
            tensor = self.tensors[name].to("cpu" if on_host else self.device, copy=True)
            return tensor.permute(np.argsort(order).tolist())
        if kind in ("dict", "defaultdict"):
            items = {self.decode(key): self.decode(item) for key, item in content}
            return items if kind == "dict" else defaultdict(dict, items)
        if kind == "deque":
            return deque(self.decode(content[0]), content[1])
        if kind == "dtype":
            return getattr(torch, content)
        return (list if kind == "list" else tuple)(map(self.decode, content))
