"""Adapts any `torch.optim.Optimizer` to sharded parameters, checkpoints and resumes.

Each parameter is gathered, unsharded, on one rank and updated there. State of any shape is saved as the bytes of a
safetensors file, and nothing is pickled. A dry run on a few small tensors shows how the optimizer must be run, and
whether it can resume.
"""

import copy
import inspect
import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from ostro.config.recipe import OptimSection
from ostro.errors import InputError
from ostro.model.plugin_modules import seeded
from ostro.model.weights import WeightSource
from ostro.ops.arithmetic import arithmetic
from ostro.optim.base import Optimizer, Parameter, Saved, Settings
from ostro.optim.whole_parameters import GatheredParameters
from ostro.plugins.loading import is_a_plugins
from ostro.plugins.registry import bound
from ostro.runtime.world import World
from ostro.seeds import derive_seed

SLOT, TOGETHER = "optimizer", "all parameters"
STEPS, LR = 12, 0.01  # of the dry run
_TORCHS_OWN = ("defaults", "state", "param_groups")


class TorchOptimizer(Optimizer):
    """A torch optimizer on shards. Each parameter has its own instance, so it cannot matter which share a rank.

    An optimizer that couples its parameters, as by a global norm, has one instance, on one rank.
    """

    def __init__(self, parameters: list[Parameter], optim: OptimSection, world: World, seed: int) -> None:
        super().__init__(parameters)
        self.optim = optim
        self.seed = seed
        self._device = parameters[0].shard.weight.device
        together = couples_parameters(optim, {len(shard.shape) for shard, _ in parameters})
        self._gathered = GatheredParameters([shard for shard, _ in parameters], world, on_one_rank=together)
        owned = self._gathered.owned
        self._members = {parameters[index].shard.name: [index] for index in owned}
        if together and owned:
            self._members = {TOGETHER: owned}
        self._weights: dict[int, nn.Parameter] = {}
        self._instances: dict[str, Instance] = {}

    def restore(self, weights: WeightSource, saved: Saved | None) -> None:
        self._weights, self._instances = {}, {}
        for name, members in self._members.items():
            for index in members:
                shard = self.parameters[index].shard
                whole = weights(shard.name, range(shard.shape[0])).to(self._device, torch.float32, copy=True)
                self._weights[index] = nn.Parameter(whole.contiguous())
            own = {self._weights[index]: self.parameters[index].settings for index in members}
            with seeded(derive_seed(self.seed, "optimizer", name), self._device):
                self._instances[name] = Instance(self.optim, own)
            if saved:
                load_state(self._instances[name], saved.whole(SLOT, name), self._device)

    def update(self, number: int, lr: float, gradient_factor: float) -> dict[str, Tensor]:
        def gradient(index: int) -> Tensor:
            return self.parameters[index].shard.gradient * gradient_factor

        for index, whole in self._gathered.gather(gradient):
            self._weights[index].grad = None if self.parameters[index].settings.frozen else whole
        for name, instance in self._instances.items():
            with seeded(derive_seed(self.seed, "optimizer", name, number), self._device):
                instance.step(lr)
        for weight in self._weights.values():
            weight.grad = None
        self._gathered.scatter(
            {index: weight.detach() for index, weight in self._weights.items()},
            [shard.weight for shard, _ in self.parameters],
        )
        return {}

    def other_state(self) -> dict[str, Tensor]:
        return {name: state_as_bytes(instance) for name, instance in self._instances.items()}


def takes_weight_decay(optim: OptimSection) -> bool:
    function = bound("optimizer", optim.optimizer, "optim.options").func
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == "weight_decay" or each.kind is each.VAR_KEYWORD for each in parameters)


class Instance:
    """One torch optimizer, made from a plain list of parameters. Its groups are then divided by their settings."""

    def __init__(self, optim: OptimSection, parameters: dict[nn.Parameter, Settings]) -> None:
        self.parameters = parameters
        given = {"lr": optim.lr}
        if takes_weight_decay(optim):
            given["weight_decay"] = max(settings.weight_decay for settings in parameters.values())
        self.optimizer = bound("optimizer", optim.optimizer, "optim.options")(list(parameters), **given)
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise InputError(f"The optimizer {optim.name} should be a torch.optim.Optimizer.")
        if arithmetic().is_portable:
            for group in self.optimizer.param_groups:
                if group.get("foreach", False) is None:  # torch would choose by the device, between different formulas
                    group["foreach"] = False
        groups = list[dict[str, Any]]()
        self._lr_factors = list[float]()
        for group in self.optimizer.param_groups:
            own_factor = float(group.get("lr", optim.lr)) / optim.lr if optim.lr else 1.0
            kinds = [(parameters[each].lr_factor, parameters[each].weight_decay) for each in group["params"]]
            for lr_factor, decay in dict.fromkeys(kinds) or [(1.0, 0.0)]:
                members = [each for each, kind in zip(group["params"], kinds) if kind == (lr_factor, decay)]
                groups.append(group | {"params": members})
                if group.get("weight_decay") and decay != given.get("weight_decay", decay):
                    groups[-1]["weight_decay"] = decay * (group["weight_decay"] / given["weight_decay"])
                self._lr_factors.append(lr_factor * own_factor)
        self.optimizer.param_groups[:] = groups
        self.first_settings = [_plain_values(each) for each in (*groups, vars(self.optimizer))]

    def step(self, lr: float) -> None:
        if all(parameter.grad is None for parameter in self.parameters):
            return
        for group, factor in zip(self.optimizer.param_groups, self._lr_factors, strict=True):
            group["lr"] = lr * factor
        self.optimizer.step()


def _plain_values(values: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str | None)
    )


def state_as_bytes(instance: Instance) -> Tensor:
    """Serialise an optimizer's `state_dict`, and the attributes of the same kinds, which that leaves out."""
    optimizer = instance.optimizer
    tensors: dict[str, Tensor] = {}
    encode = partial(_encode, {id(each): place for place, each in enumerate(instance.parameters)}, tensors)
    attributes = []
    for key, value in vars(optimizer).items():
        if key not in _TORCHS_OWN and not key.endswith("_hooks"):
            with suppress(InputError):  # such as a wrapped optimizer; the dry run tells if it was needed
                attributes.append([key, encode(value)])
    tree = [encode(optimizer.state_dict()), attributes, encode(instance.first_settings)]
    return _as_tensor(save(tensors | {"tree": _as_tensor(json.dumps(tree).encode())}))


def load_state(instance: Instance, stored: Tensor, device: torch.device) -> None:
    """Load what `state_as_bytes` saved. A setting that differs from the saved instance's is a fork's, and stays."""
    optimizer = instance.optimizer
    tensors = load(stored.numpy().tobytes())
    decode = partial(_decode, list(instance.parameters), tensors, device)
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


def _encode(places: dict[int, int], tensors: dict[str, Tensor], value: Any) -> Any:
    """Encode optimizer state as JSON values, and add its `tensors`. A parameter is only referred to, by its place."""
    encode = partial(_encode, places, tensors)
    if id(value) in places:
        return {"parameter": places[id(value)]}
    if isinstance(value, Tensor):
        order = sorted(range(value.dim()), key=lambda axis: -value.stride()[axis])  # a layout can decide a kernel
        name = str(len(tensors))
        tensors[name] = value.detach().permute(order).to("cpu", copy=True).contiguous()
        return {"tensor": [name, order, value.is_cpu]}
    if type(value) in (dict, OrderedDict) or (isinstance(value, defaultdict) and value.default_factory is dict):
        pairs = [[encode(key), encode(item)] for key, item in value.items()]
        return {"defaultdict" if isinstance(value, defaultdict) else "dict": pairs}
    if isinstance(value, deque):
        return {"deque": [encode(list(value)), value.maxlen]}
    if type(value) in (list, tuple, torch.Size):
        return {"list" if isinstance(value, list) else "tuple": list(map(encode, value))}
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


def _decode(parameters: Sequence[Tensor], tensors: dict[str, Tensor], device: torch.device, tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    decode = partial(_decode, parameters, tensors, device)
    ((kind, content),) = tree.items()
    if kind == "parameter":
        return parameters[content]
    if kind == "tensor":
        name, order, on_host = content
        return tensors[name].to("cpu" if on_host else device, copy=True).permute(np.argsort(order).tolist())
    if kind in ("dict", "defaultdict"):
        items = {decode(key): decode(item) for key, item in content}
        return items if kind == "dict" else defaultdict(dict, items)
    if kind == "deque":
        return deque(decode(content[0]), content[1])
    if kind == "dtype":
        return getattr(torch, content)
    return (list if kind == "list" else tuple)(map(decode, content))


def couples_parameters(optim: OptimSection, dimensions: set[int]) -> bool:
    """Return whether one parameter's update depends on another."""
    if getattr(bound("optimizer", optim.optimizer, "optim.options").func, "couples_parameters", False):
        return True
    return not torch.equal(_dry_run(optim, dimensions, together=True), _dry_run(optim, dimensions, together=False))


def check_optimizer(optim: OptimSection, dimensions: set[int]) -> None:
    """Refuse an optimizer that fails a dry run, does not resume exactly, or ignores the learning rate schedule."""
    try:
        unbroken = _dry_run(optim, dimensions, together=True)
        resumed = _dry_run(optim, dimensions, together=True, resume_at=STEPS // 2 - 1)
        decayed = _dry_run(optim, dimensions, together=True, decay=0.5)
    except Exception as error:
        if isinstance(error, InputError) or is_a_plugins(error):
            raise
        raise InputError(
            f"The optimizer {optim.name} cannot train this model: {type(error).__name__}: {error}. It is given `lr`, "
            "`weight_decay` and optim.options, and parameters of every shape, and steps without a closure."
        ) from error
    if not unbroken.isfinite().all():
        raise InputError(f"The optimizer {optim.name} gives weights that are not finite, from gradients that are.")
    if not torch.equal(unbroken, resumed):
        raise InputError(
            f"The optimizer {optim.name} does not go on after a resume as it would have without one. Keep all that it "
            "remembers in `self.state`, or add it to `state_dict`."
        )
    if torch.equal(unbroken, decayed) and (optim.schedule != "constant" or optim.warmup_steps):
        raise InputError(
            f"The optimizer {optim.name} does not read its groups' `lr` at each step, so the schedule has no effect. "
            "Have it do so, or set optim.schedule=constant and optim.warmup_steps=0."
        )


def _dry_run(
    optim: OptimSection, dimensions: set[int], together: bool, resume_at: int | None = None, decay: float = 1
) -> Tensor:
    """Train a few small tensors for a dry run, and return their weights in one vector."""
    draw = torch.Generator().manual_seed(0)
    settings = Settings(optim.weight_decay)
    shapes = [(rows, *(4, 3, 2, 2, 2, 2, 2)[: each - 1]) for each in sorted(dimensions) for rows in (6, 3)]
    weights = [nn.Parameter(torch.randn(shape, generator=draw)) for shape in shapes]
    slopes = [10.0 ** (1 - index % 4) * torch.randn(shape, generator=draw) for index, shape in enumerate(shapes)]

    def instances() -> list[Instance]:
        sets = [weights] if together else [[weight] for weight in weights]
        with seeded(0):
            return [Instance(optim, dict.fromkeys(each, settings)) for each in sets]

    running = instances()
    for step in range(STEPS):
        if step == resume_at:
            stored = list(map(state_as_bytes, running))
            running = instances()
            for instance, state in zip(running, stored):
                load_state(instance, state, torch.device("cpu"))
        for weight, slope in zip(weights, slopes):
            weight.grad = slope * (1 + torch.randn(slope.shape, generator=draw))
        for instance in running:
            with seeded(step):
                instance.step(LR * decay**step)
    return torch.cat([weight.detach().flatten() for weight in weights])
