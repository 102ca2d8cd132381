"""Counts the parameters and FLOPs of a model with plug-in parts, by running its blocks on the meta device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from ostro.config.architecture import Architecture, Counts
from ostro.errors import InputError
from ostro.model.attention import Attend, contexts, positions_of
from ostro.model.auxiliary import collecting, set_current_step
from ostro.model.cost import attended_pairs
from ostro.model.experts import Experts, MixtureOfExperts
from ostro.model.plugin_modules import at_layer, construct_seeded, seeded
from ostro.model.transformer import make_block, make_norm
from ostro.runtime.determinism import torch_defaults
from ostro.setup.block_trial import checked_output, layer_kinds


def measure(config: Architecture, length: int) -> Counts:
    kinds = layer_kinds(config)
    set_current_step(1)
    with torch_defaults(), seeded(0):
        found = {kind: _of_block(config, kinds.index(kind), length) for kind in set(kinds)}
        with torch.device("meta"), at_layer(config.layers):
            norm = make_norm(config, config.width)
    return Counts(
        layer_parameters=[found[kind][0] for kind in kinds],
        layer_flops=[found[kind][1] for kind in kinds],
        norm_parameters=_parameters(norm),
    )


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _of_block(config: Architecture, layer: int, length: int) -> tuple[int, int]:
    with torch.device("meta"):
        block = make_block(config, layer)
    if layer in config.expert_layers and not isinstance(getattr(block, "mlp", None), MixtureOfExperts):
        raise InputError(
            "model.experts needs a block that keeps the `mlp` of `extend.Block`. Leave one of the two out."
        )
    try:
        with torch.device("meta"):
            flops = _forward_flops(block, config, layer, length)
    except Exception:  # such as a router, whose shapes depend on values; a real mistake fails again
        flops = _forward_flops(construct_seeded(partial(make_block, config, layer), 0), config, layer, length)
    return _parameters(block), 3 * flops  # the backward pass has twice the forward's matmuls


class _CountedAttention(TorchFunctionMode):
    """Counts attention as for built-in models, by the pairs that the mask allows, without computing it."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.flops = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.fused if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})

    def fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: object = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: object,
    ) -> Tensor:
        queries = query.shape[-2]
        keys = key.shape[-2]
        pairs = attended_pairs(queries, None) if is_causal and queries == keys else queries * keys
        if isinstance(attn_mask, Tensor):  # which the meta device cannot count
            allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -1e4
            pairs = round(queries * keys * float(allowed.double().mean()))
        elif attn_mask is not None:
            pairs = attended_pairs(queries, self.window)
        self.flops += 2 * pairs * math.prod(query.shape[:-2]) * (query.shape[-1] + value.shape[-1])
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: object) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return self.fused(q, k, v, attn_mask="the layer's").transpose(1, 2)


def _forward_flops(block: nn.Module, config: Architecture, layer: int, length: int) -> int:
    attention = _CountedAttention(config.window_of(layer))
    x = torch.randn(1, length, config.width)
    routed = 0
    for module in block.modules():
        if isinstance(module, Attend):
            module.forward = attention.attend  # type: ignore[method-assign]
        elif isinstance(module, Experts):  # whose kernels pad, and whose shapes depend on values
            module.forward = lambda x, *_: x  # type: ignore[method-assign]
            routed = 2 * length * config.experts_per_token * (_parameters(module) // config.experts)
    context = contexts(config, positions_of(x[..., 0], None, None), None, None)[layer]
    with torch.no_grad(), FlopCounterMode(display=False) as counter, attention:
        checked_output(collecting(block, x, context)[0], x)
    return counter.get_total_flops() + attention.flops + routed
