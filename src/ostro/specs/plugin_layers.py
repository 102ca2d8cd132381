"""One layer of a model with plug-in parts, as a dry run sees it, and the count of its parameters and FLOPs.

A layer is a block, or a plug-in's embedding or head. It takes and gives the stream and the carry, packed as one.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from ostro.config.architecture import Architecture, Counts
from ostro.errors import InputError
from ostro.model.attention import WHOLE_SEQUENCE, Attend, Context, SequenceShard, contexts, positions_of
from ostro.model.auxiliary import Emitted, collecting, set_current_step
from ostro.model.carry import STREAM, Carry, Shapes, carrying, packed, packed_width, shapes_of, unpacked
from ostro.model.cost import attended_pairs
from ostro.model.experts import Experts, MixtureOfExperts
from ostro.model.plugin_modules import at_layer, construct_seeded, plugin_module, seeded
from ostro.model.transformer import make_block, make_norm
from ostro.ops.kernels import PLAIN, Kernels
from ostro.plugins.registry import bound, takes
from ostro.runtime.determinism import torch_defaults
from ostro.specs.built_in import attention_flops, parameter_count


@dataclass(frozen=True)
class Layer:
    config: Architecture
    index: int  # -1 for the embedding, and `layers` for the head
    arriving: Shapes

    @property
    def is_block(self) -> bool:
        return 0 <= self.index < self.config.layers

    @property
    def kind(self) -> Hashable:
        """A key that is equal for layers that are built alike, and are given the same shapes."""
        config, index = self.config, self.index
        parts = config.plugin_parts.items()
        if not self.is_block or any(takes(bound(kind, choice, f"model.{kind}"), "layer") for kind, choice in parts):
            return index
        return config.window_of(index), bool(config.rope_of(index)), index in config.expert_layers, repr(self.arriving)

    def make(self) -> nn.Module:
        if self.is_block:
            return make_block(self.config, self.index)
        with at_layer(max(0, self.index)):
            return plugin_module("embedding" if self.index < 0 else "head", self.config)

    def build(self, seed: int = 0) -> nn.Module:
        """Make the module on the host, with its first values."""
        return construct_seeded(self.make, seed)

    def draw(self, length: int, rows: int = 2) -> Tensor:
        return torch.randn(rows, length, packed_width(self.arriving), requires_grad=True)

    def context(
        self,
        x: Tensor,
        starts: Tensor | None = None,
        ids: Tensor | None = None,
        kernels: Kernels = PLAIN,
        sequence: SequenceShard = WHOLE_SEQUENCE,
    ) -> Context:
        places = torch.arange(x.shape[:2].numel(), device=x.device).view(x.shape[:2])
        ids = places % self.config.vocab_size if ids is None else ids
        found = contexts(self.config, positions_of(ids, starts, None), starts, None, kernels, ids, sequence)
        return found[min(max(0, self.index), self.config.layers - 1)]

    def run(self, module: nn.Module, x: Tensor, context: Context | None = None) -> Tensor:
        return self.run_with_emitted(module, x, context)[0]

    def run_with_emitted(self, module: nn.Module, x: Tensor, context: Context | None) -> tuple[Tensor, list[Emitted]]:
        (output, carry), emitted = collecting(self.unpacked_pass, module, x, context or self.context(x))
        return packed(output, carry), emitted

    def unpacked_pass(self, module: nn.Module, x: Tensor, context: Context) -> tuple[Tensor, Carry]:
        stream, carry = unpacked(x.clone(), self.arriving)

        def forward(x: Tensor, context: Context) -> Tensor:
            output = module(x, context)
            self._check(output, x)
            shapes_of(output, context.carry)
            return output

        return carrying(forward, stream, context._replace(carry=carry))

    def _check(self, output: Any, x: Tensor) -> None:
        last = [self.config.width] if self.index == self.config.layers else list(x.shape[2:])
        wanted: list[Any] = [*x.shape[:2], *(["..."] if self.index < 0 else last)]
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if not (found == wanted or (self.index < 0 and found[:2] == wanted[:2] and len(found) > 2)):
            like = "like its input " if self.is_block else ""
            raise InputError(f"A plug-in's module should return one tensor shaped {like}{wanted}, not {found}.")


def _indices(config: Architecture) -> range:
    return range(-1 if config.embedding else 0, config.layers + bool(config.head))


def distinct_layers(config: Architecture) -> list[Layer]:
    """List the first layer of each kind, for a model that has been measured."""
    layers = [Layer(config, index, config.stream_at(index)) for index in _indices(config)]
    return sorted({layer.kind: layer for layer in reversed(layers)}.values(), key=lambda layer: layer.index)


def measure(config: Architecture, length: int) -> Counts:
    """Find the parameters, FLOPs and shapes of a model with plug-in parts, by running it on the meta device."""
    plain = shapes = {STREAM: [config.width]}
    known: dict[Hashable, tuple[int, int, Shapes]] = {}
    found, streams = {}, {0: plain}
    set_current_step(1)
    with torch_defaults(), seeded(0):
        for index in _indices(config):
            if (layer := Layer(config, index, shapes)).kind not in known:
                known[layer.kind] = _measure_layer(layer, length)
            *found[index], shapes = known[layer.kind]
            streams[index + 1] = shapes
        with torch.device("meta"), at_layer(config.layers):
            norm = make_norm(config, config.width)
    if shapes[STREAM] != plain[STREAM]:
        raise InputError(f"The stream is {shapes[STREAM]} for a token. Add a model.head that makes it {plain[STREAM]}.")
    embedding, head = (found.get(index, [0, 0]) for index in (-1, config.layers))
    parameters, flops = map(list, zip(*(found[index] for index in range(config.layers))))
    flops[0] += embedding[1]
    flops[-1] += head[1]
    between = [streams[index] for index in range(config.layers + 1)]
    return Counts(
        layer_parameters=parameters,
        layer_flops=flops,
        norm_parameters=parameter_count(norm) + embedding[0] + head[0],
        streams=between if any(each != plain for each in between) else None,
    )


def _measure_layer(layer: Layer, length: int) -> tuple[int, int, Shapes]:
    with torch.device("meta"):
        module = layer.make()
    if layer.index in layer.config.expert_layers and not isinstance(getattr(module, "mlp", None), MixtureOfExperts):
        raise InputError(
            "model.experts needs a block that keeps the `mlp` of `extend.Block`. Leave one of the two out."
        )
    try:
        with torch.device("meta"):
            flops, shapes = _forward_flops(layer, module, length)
    except Exception:  # such as a router, whose shapes depend on values; a real mistake fails again
        flops, shapes = _forward_flops(layer, layer.build(), length)
    return parameter_count(module), 3 * flops, shapes  # the backward pass has twice the forward's matmuls


def _forward_flops(layer: Layer, module: nn.Module, length: int) -> tuple[int, Shapes]:
    config = layer.config
    attention = _CountedAttention(config.window_of(layer.index) if layer.is_block else None)
    x = layer.draw(length, rows=1)
    routed = 0
    for part in module.modules():
        if isinstance(part, Attend):
            part.forward = attention.attend  # type: ignore[method-assign]
        elif isinstance(part, Experts):  # whose kernels pad, and whose shapes depend on values
            part.forward = lambda x, *_: x  # type: ignore[method-assign]
            routed = 2 * length * config.experts_per_token * (parameter_count(part) // config.experts)
    context = layer.context(x)
    with torch.no_grad(), FlopCounterMode(display=False) as counter, attention:
        output, _ = collecting(partial(layer.unpacked_pass, module), x.detach(), context)
    return counter.get_total_flops() + attention.flops + routed, shapes_of(*output)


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
        self.flops += attention_flops(pairs, query, value)
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: object) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return self.fused(q, k, v, attn_mask="the layer's").transpose(1, 2)
