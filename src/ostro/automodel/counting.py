"""Counts a model's parameters, and its FLOPs by a forward pass on the meta device."""

import json
import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AttentionInterface, AttentionMaskInterface

from ostro.automodel.experts import is_experts, stacks_of
from ostro.automodel.idle_keys import idle_keys
from ostro.automodel.model import AutoModel
from ostro.automodel.stock import explaining
from ostro.automodel.thinning import fill, thin_out
from ostro.config.architecture import Architecture, Counts
from ostro.config.measured import StockCounts
from ostro.model.cost import attended_pairs
from ostro.model.plugin_modules import seeded
from ostro.runtime.determinism import torch_defaults
from ostro.torch_private import DispatchMode

COUNTED = "ostro_counted"  # the name of an attention function that only counts


def measure(config: Architecture, length: int) -> Counts:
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
    """transformers asks of its positions whether they are packed, which the meta device cannot say."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype == torch.bool:
            return False
        return func(*args, **kwargs or {})


class _Counter:
    """Attention counts the pairs that its mask allows, and experts those that a token is sent to."""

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
        in_blocks = [_size(block) for block in model.blocks]
        tables = _table_parameters(model)
        return Counts(
            layer_parameters=in_blocks,
            layer_flops=[3 * self.layer_flops[first] for first in firsts],  # going backward takes twice the matmuls
            norm_parameters=_size(model) - sum(in_blocks) - tables,
            stock=StockCounts(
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
        """On tensors [B, H, T, head]."""
        queries = query.shape[2]
        keys = key.shape[2]
        pairs = attended_pairs(queries, options.get("sliding_window")) if queries == keys else queries * keys
        self.other_flops += 2 * pairs * math.prod(query.shape[:2]) * (query.shape[3] + value.shape[3])
        return query.new_zeros(len(query), queries, query.shape[1], value.shape[3]), None

    def _route(self, layer: int, experts: Any, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        chosen = next(each for each in (*args, *kwargs.values()) if not each.is_floating_point())  # [tokens, k]
        count = len(stacks_of(experts)[0])
        self.other_flops += 2 * chosen.numel() * sum(stack.numel() for stack in stacks_of(experts)) // count
        own = sum(parameter.numel() for parameter in experts.parameters(recurse=False))
        self.idle_parameters[layer] += own * max(0, count - chosen.shape[-1]) // count
        return torch.zeros_like(x)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _table_parameters(model: AutoModel) -> int:
    """A tied weight counts once."""
    return sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if name in ("embedding.weight", "head.weight")
        or (not name.startswith("blocks.") and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding))
    )
