"""Counts a transformers model's parameters and FLOPs, on a copy that has one block of each kind."""

import json
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AttentionInterface, AttentionMaskInterface

from ostro.config.architecture import Architecture, Counts, TransformersCounts
from ostro.errors import InputError
from ostro.model.cost import attended_pairs
from ostro.model.parameters import assign
from ostro.model.plugin_modules import seeded
from ostro.model.weights import read_like, state_of
from ostro.runtime import machine
from ostro.runtime.determinism import torch_defaults
from ostro.specs.auto.classes import explaining
from ostro.specs.auto.configs import idle_keys
from ostro.specs.auto.model import AutoModel, is_experts, stacks_of
from ostro.specs.auto.weights import fresh_weights, unit_of
from ostro.specs.built_in import attention_flops, parameter_count
from ostro.torch_private import DispatchMode

NOISE = 0.02
HEADROOM = 2  # times the weights: for the gradients of the tables, and copies in low precision
COUNTED = "ostro_counted"  # the name of an attention function that only counts


def measure(config: Architecture, length: int) -> Counts:
    """Count a model's parameters, and its FLOPs by a forward pass on the meta device."""
    return _measure(json.dumps(config.config), length)


@lru_cache(maxsize=8)
def _measure(values: str, length: int) -> Counts:
    config = Architecture(implementation="transformers", config=json.loads(values))
    with torch_defaults(), seeded(0), explaining(f"This {json.loads(values)['model_type']} fails on {length} tokens"):
        try:
            return _Counter(config).of(length, "meta")
        except Exception:  # such as a router, whose shapes depend on values; a real mistake fails again
            return _Counter(config).of(length, "cpu")


class _AnswersNo(DispatchMode):
    """Answers no when transformers asks whether positions are packed, which the meta device cannot say."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype == torch.bool:
            return False
        return func(*args, **kwargs or {})


class _Counter:
    """A FLOP counter that counts attention by the pairs that its mask allows, and only a token's own experts."""

    def __init__(self, config: Architecture) -> None:
        self.model = AutoModel(config).eval()
        self.counter = FlopCounterMode(display=False)
        self.other_flops = 0  # of attention and experts, which the counter does not see
        self.idle_parameters = [0] * len(self.model.blocks)  # of the experts that a token is not sent to
        self.layer_flops = [0] * len(self.model.blocks)

    def of(self, length: int, device: str) -> Counts:
        model = self.model
        firsts = thin_out(self.model)
        if device != "meta":
            fill(model, firsts)
        model.requires_grad_(False)
        AttentionInterface.register(COUNTED, self._attend)
        AttentionMaskInterface.register(COUNTED, AttentionMaskInterface()["eager"])
        if model.stock.is_backend_compatible() or model.stock.config._attn_implementation == "sdpa":
            model.stock.set_attn_implementation(COUNTED)
        for layer, block in enumerate(model.blocks):
            block.register_forward_pre_hook(partial(self._mark, layer, -1))
            block.register_forward_hook(partial(self._mark, layer, 1))
            for experts in filter(is_experts, block.modules()):
                experts.forward = partial(self._route, layer, experts)
        ids = torch.randint(len(model.get_parameter("embedding.weight")), (1, length), device=device)
        with torch.no_grad(), self.counter, _AnswersNo():
            model.run(ids)
        in_blocks = [parameter_count(block) for block in model.blocks]
        tables = _table_parameters(model)
        return Counts(
            layer_parameters=in_blocks,
            layer_flops=[3 * self.layer_flops[first] for first in firsts],  # going backward takes twice the matmuls
            norm_parameters=parameter_count(model) - sum(in_blocks) - tables,
            stock=TransformersCounts(
                class_name=model.name,
                table_parameters=tables,
                idle_parameters=sum(self.idle_parameters[first] for first in firsts),
                outer_flops=3 * (self._flops_so_far() - sum(self.layer_flops)),
                idle_keys=list(idle_keys(model.values)),
            ),
        )

    def _flops_so_far(self) -> int:
        return self.counter.get_total_flops() + self.other_flops

    def _mark(self, layer: int, sign: int, *_: object) -> None:
        self.layer_flops[layer] += sign * self._flops_so_far()

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
    ) -> tuple[Tensor, None]:
        """Count attention's FLOPs on tensors [B, H, T, head], without computing it."""
        queries = query.shape[2]
        keys = key.shape[2]
        pairs = attended_pairs(queries, options.get("sliding_window")) if queries == keys else queries * keys
        self.other_flops += attention_flops(pairs, query, value)
        return query.new_zeros(len(query), queries, query.shape[1], value.shape[3]), None

    def _route(self, layer: int, experts: Any, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        chosen = next(each for each in (*args, *kwargs.values()) if not each.is_floating_point())  # [tokens, k]
        count = len(stacks_of(experts)[0])
        self.other_flops += 2 * chosen.numel() * sum(stack.numel() for stack in stacks_of(experts)) // count
        own = sum(parameter.numel() for parameter in experts.parameters(recurse=False))
        self.idle_parameters[layer] += own * max(0, count - chosen.shape[-1]) // count
        return torch.zeros_like(x)


def _table_parameters(model: AutoModel) -> int:
    """Count the parameters of the embeddings and the head. A tied weight counts once."""
    return sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if name in ("embedding.weight", "head.weight")
        or (not name.startswith("blocks.") and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding))
    )


def thin_out(model: AutoModel) -> list[int]:
    """Skip all but the first block of each kind. Return, for each block, the index of the first of its kind."""
    types = getattr(model.stock.config, "layer_types", None) or ()
    kinds = [(types[layer : layer + 1], _build_of(block, layer)) for layer, block in enumerate(model.blocks)]
    firsts = list(map(kinds.index, kinds))
    outputs = dict[int, Any]()

    def keep(layer: int, _: nn.Module, __: object, output: Any) -> None:
        outputs[layer] = output

    def pass_on(layer: int, x: Tensor, _: object) -> Any:
        return type(outputs[layer])([x, *outputs[layer][1:]]) if isinstance(outputs[layer], tuple | list) else x

    for layer, block in enumerate(model.blocks):
        if firsts[layer] == layer:
            block.register_forward_hook(partial(keep, layer))
        else:
            block.forward = partial(pass_on, firsts[layer])
    return firsts


def _build_of(block: nn.Module, layer: int) -> list[object]:
    """Return a block's signature: its modules' classes, shapes and settings, but for its own layer number."""
    build: list[object] = [(name, tensor.shape) for name, tensor in state_of(block).items()]
    for module in block.modules():
        plain = {key: value for key, value in vars(module).items() if isinstance(value, int | str | None)}
        build += [type(module), {key: value for key, value in plain.items() if not _is_number(key, value, layer)}]
    return build


def _is_number(key: str, value: object, layer: int) -> bool:
    return "layer" in key and type(value) is int and value in (layer, layer + 1)


def fill(model: AutoModel, firsts: list[int]) -> None:
    """Give the blocks that run fresh weights and some noise, since a gate at zero would hide what lies behind it."""
    source = fresh_weights(model, seed=0)
    generator = torch.Generator().manual_seed(0)
    wanted = {"", *(f"blocks.{layer}" for layer in firsts)}
    state = {name: like for name, like in state_of(model).items() if unit_of(name) in wanted}
    needed = HEADROOM * sum(like.nbytes for like in state.values())
    if needed > machine.memory("cpu"):
        raise InputError(
            f"Ostro tries {model.name} on the host, with its tables and one layer of each kind. That takes about "
            f"{needed / 1e9:.0f} GB, and this machine has {machine.memory('cpu') / 1e9:.0f}. Use a larger one."
        )
    for name, like in state.items():
        values = read_like(source, name, like).to(like.dtype)
        if isinstance(like, nn.Parameter) and not name.startswith(("embedding.", "head.")) and _is_flat(values):
            values = values + NOISE * torch.randn(values.shape, generator=generator)
        assign(model, {name: values})


def _is_flat(values: Tensor) -> bool:
    return bool(values.max() - values.min() < NOISE)
