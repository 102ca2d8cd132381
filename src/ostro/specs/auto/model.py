"""Adapts a model of transformers to Ostro's interface: its blocks, its experts and its loss."""

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from inspect import signature
from typing import Any, NamedTuple, Self
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import grouped_mm_experts_forward

from ostro.config.architecture import Architecture, Findings
from ostro.config.data import IGNORED
from ostro.errors import InputError
from ostro.model.attention import KVCache, positions_of
from ostro.model.auxiliary import Auxiliary, Emitted, collecting, log_routing, real_tokens, set_current_step
from ostro.model.loss import LossSettings, leaves_of
from ostro.model.objective import Batch, ModelView
from ostro.model.parameters import assign, declare
from ostro.model.transformer import Transformer, generator_of
from ostro.ops.cross_entropy import Head
from ostro.specs.auto.classes import HFModel, build_hf_model, draw, paths_in, refusal

BY_LAYER = "router_aux_loss_by_layer"  # a config key of Ostro's, set where it turns the balancing loss on
_BIASES = ("e_score_correction_bias", "expert_bias")
ALIGNMENT = 8  # elements: grouped matmuls want strides of 16 bytes


class Pass(NamedTuple):
    output: Any  # transformers' own
    hidden: Tensor | None  # what the head was given, if it was left out
    parameters: list[Tensor]  # as they were in the pass, which under FSDP are not those that the modules show later


class AutoModel(Transformer):
    """A transformers model behind Ostro's interface, so that layouts, probes and evaluation need not know.

    Its embedding, its layers and its head go by Ostro's names: `embedding`, `blocks.N` and `head`. All else keeps its
    own. The weights are fp32, and a pass runs under autocast.
    """

    stock: HFModel

    def __init__(self, config: Architecture, precision: torch.dtype = torch.float32) -> None:
        nn.Module.__init__(self)
        assert isinstance(config.config, dict)
        self.config = config
        self.precision = precision
        self.values = config.config
        self.findings = (config.stock and config.stock.findings) or Findings()
        self.block_precision = torch.float32
        self.step = self.objective = None
        self.auxiliary = Auxiliary()
        vars(self)["stock"] = hf_model = build_hf_model(self.values)  # no submodule, so that its parts keep their names
        self.name = type(hf_model).__name__
        self.paths = paths_in(hf_model)
        self._derived = _take_out_derived(hf_model)
        self._derived_on = torch.device("meta")
        self._adopt_modules()
        self._declare_parameters()
        self._ran: list[nn.Module] = []
        self._used: list[Tensor] = []
        self._caches: WeakKeyDictionary[KVCache, Any] = WeakKeyDictionary()
        hf_model.loss_type = hf_model.loss_type or "ForCausalLM"  # its default, of which it would warn
        self.own_loss_function, hf_model.loss_function = hf_model.loss_function, _no_loss
        self.logs_values = self.findings.auxiliary_loss
        for module in filter(is_experts, hf_model.modules()):
            choose_kernel(module, self.values.get("experts_implementation"))
            module.register_forward_pre_hook(_log_load)
            self.logs_values = True
        for block in self.blocks:
            kind: Any = type(block)
            block.__class__ = as_block(kind)
            block.register_forward_pre_hook(self._on_block)

    def _adopt_modules(self) -> None:
        """Register the model's modules, under Ostro's names first. A module that has two names goes by the first."""
        hf_model = self.stock
        parts = {ours: path for ours, path in self.paths._asdict().items() if path}
        modules = {ours: hf_model.get_submodule(path) for ours, path in parts.items()}
        for name, module in [*modules.items(), *hf_model.named_children()]:
            if modules.setdefault(name, module) is not module:
                raise refusal(self.name, f"it has a module of its own named {name}")
            self.add_module(name, module)
        if strays := [*hf_model.named_parameters(recurse=False), *hf_model.named_buffers(recurse=False)]:
            raise refusal(self.name, f"its {strays[0][0]} belongs to no module")
        in_blocks = [id(parameter) for block in self.blocks for parameter in block.parameters()]
        named = hf_model.named_parameters(remove_duplicate=False)
        outer = {id(each) for name, each in named if not name.startswith(f"{self.paths.blocks}.")}
        if len(set(in_blocks) - outer) < len(in_blocks):
            raise refusal(self.name, "its layers share weights, which cannot be sharded layer by layer")

    def _declare_parameters(self) -> None:
        """Declare the parameters' roles and weight decay. A scalar gets a row, for a shard to hold."""
        if empty := [name for name, parameter in self.named_parameters() if not parameter.numel()]:
            raise refusal(self.name, f"its config leaves {empty[0]} empty")
        if whole := [name for name, parameter in self.named_parameters() if not parameter.is_floating_point()]:
            raise refusal(self.name, f"its parameter {whole[0]} holds integers")
        assign(self, {name: torch.atleast_1d(each.detach().float()) for name, each in self.named_parameters()})
        for name, parameter in self.named_parameters():
            is_bias = "bias" in name.rpartition(".")[2]  # experts' biases have two dimensions
            if is_bias or in_general(name) in self.findings.unused:
                declare(self, name, decays=False, role="other")
            elif name.startswith("head.") and parameter.dim() == 2:
                declare(self, name, role="table")

    @property
    def balancing_biases(self) -> dict[int, str]:
        """A bias with more entries than experts also chooses to compute nothing, so an even load is not its aim."""
        return {
            layer: name
            for layer, block in enumerate(self.blocks if self.findings.moves_bias else [])
            for name, bias in block.named_buffers(f"blocks.{layer}")
            if name.endswith(_BIASES)
            and any(each.num_experts == bias.shape[-1] for each in block.modules() if is_experts(each))
        }

    def stock_name(self, name: str) -> str:
        """Return transformers' name for a parameter, a buffer or a module."""
        first, dot, rest = name.partition(".")
        return f"{self.paths._asdict().get(first) or first}{dot}{rest}"

    def train(self, mode: bool = True) -> Self:
        self.stock.training = mode
        return super().train(mode)

    def forward(
        self, ids: Tensor, starts: Tensor | None = None, cache: list[KVCache] | None = None, last_only: bool = False
    ) -> Tensor:
        can_skip = last_only and "logits_to_keep" in signature(self.stock.forward).parameters
        only = {"logits_to_keep": 1} if can_skip else {}
        logits = self._continue(ids, cache[0], only) if cache else self.run(ids, starts, False, **only).output.logits
        return (logits[:, -1:] if last_only else logits).float()

    def loss(
        self,
        ids: Tensor,
        targets: Tensor,
        starts: Tensor | None,
        settings: LossSettings,
        seed: int | None = None,
        fields: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        total, each, parameters = self.loss_and_parameters(ids, targets, starts, settings, seed, fields)
        if unused := unused_by(total, parameters):  # which get zero gradients, as those of a plug-in do
            total = self.auxiliary.attach(total, [], nn.Identity(), others=unused)
        return total, each

    def loss_and_parameters(
        self,
        ids: Tensor,
        targets: Tensor,
        starts: Tensor | None,
        settings: LossSettings,
        seed: int | None = None,
        fields: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        if seed is not None:
            generator_of(ids.device).manual_seed(seed)
        passes = list[Pass]()

        def trunk(batch: Batch, _: object = None) -> tuple[Any, Tensor]:
            labels = {"labels": batch.inputs} if self.findings.auxiliary_loss else {}
            passes.append(self.run(batch.inputs, batch.starts, self.findings.chunked_loss, **labels))
            return passes[0].hidden, self._head.weight if self.findings.chunked_loss else ids

        batch = Batch(ids, targets, starts, fields or {})
        if self.findings.chunked_loss:
            view = ModelView(self.config, trunk, self.kernels, self.head_settings, settings)
            total, each = view.run(self.objective, batch)
        else:
            trunk(batch)
            total, each = logits_loss(passes[0].output.logits, targets, settings)
        if self.findings.auxiliary_loss:  # with `_no_loss` for its cross-entropy, the model's loss is its other terms
            others = Emitted("aux_loss", passes[0].output.loss.float().reshape(()), True)
            total = self.auxiliary.attach(total, [others], None)
        return total, each, passes[0].parameters

    def trunk(self, ids: Tensor, starts: Tensor | None, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.findings.chunked_loss:
            raise InputError(f"{self.name} has no plain head, so an objective cannot take its hidden states.")
        hidden = self.run(ids, starts, True).hidden
        assert hidden is not None
        return hidden, self._head.weight

    def select_rows(self, cache: list[KVCache], rows: Tensor) -> None:
        cache[0].select(rows)
        if self.findings.cache:
            self._caches[cache[0]].reorder_cache(rows)

    def score(self, ids: Tensor, targets: Tensor, starts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, hidden, _ = self.run(ids, starts, self.findings.chunked_loss)
        if hidden is not None:
            return self.kernels.any_shape.cross_entropy.score(hidden, self._head.weight, targets, self.head_settings)
        return cross_entropies(output.logits, targets), (output.logits.argmax(2) == targets) & (targets != IGNORED)

    def run(self, ids: Tensor, starts: Tensor | None = None, headless: bool = False, **arguments: Any) -> Pass:
        """Call the model once. If `headless`, skip the head and return its input."""
        if self.step is not None:
            set_current_step(self.step)
        if starts is not None and not self.findings.masks_documents:
            raise InputError(f"{self.name} cannot mask documents. Set data.mask_documents=false and data.pack=stream.")
        if starts is not None:  # transformers masks between documents whose positions restart
            arguments["position_ids"] = positions_of(ids, starts, None)
        if self.values.get("output_router_logits") and "labels" not in arguments:
            arguments["output_router_logits"] = False
        self._place_derived(ids.device)
        self._ran = []
        self._used = []
        given = list[Tensor]()
        lowered = self.precision != torch.float32

        def take(x: Tensor) -> Tensor:
            given.append(x)
            return x.new_zeros(len(x), 0, len(self._head.weight))

        with (
            torch.autocast(ids.device.type, self.precision, cache_enabled=False) if lowered else nullcontext(),
            self.head_as(take) if headless else nullcontext(),
            self._balancing_only(real_tokens(ids)),
        ):
            output, _ = collecting(partial(self.stock, input_ids=ids, **{"use_cache": False} | arguments))
        if self._ran != self.layers:
            raise refusal(self.name, "it does not run each of its layers once and in order, as sharding needs")
        outer = [each for name, each in self.named_parameters() if not name.startswith("blocks.")]
        hidden = given[0].float() * self.findings.logit_scale if headless else None
        return Pass(output, hidden, [*outer, *self._used])

    def _balancing_only(self, real: Tensor | None) -> AbstractContextManager[Any]:
        """Keep padding out of the class's balancing loss. As an attention mask, it would undo the document masks.

        That loss pools the layers, so one layer's busy experts may hide behind another's idle ones, unless `BY_LAYER`.
        """
        home, by_layer = sys.modules[type(self.stock).__module__], self.values.get(BY_LAYER)
        if (real is None and not by_layer) or not (own := getattr(home, "load_balancing_loss_func", None)):
            return nullcontext()

        def loss(logits: Any, *sizes: Any, **_: Any) -> Any:
            parts = [(each,) for each in logits] if by_layer and isinstance(logits, tuple) and logits else [logits]
            mask = None if real is None else real.long()
            return sum(own(part, *sizes[:2], attention_mask=mask) for part in parts) / len(parts)

        return patch.object(home, own.__name__, loss)

    def head_as(self, forward: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        return patch.object(self._head, "forward", forward)

    @property
    def _head(self) -> Any:
        return self.get_submodule("head")

    @property
    def head_settings(self) -> Head:
        return Head(self.precision, self.findings.logit_cap)

    def _on_block(self, block: nn.Module, _: object) -> None:
        self._ran.append(block)
        self._used += block.parameters()

    def _continue(self, ids: Tensor, cache: KVCache, arguments: dict[str, Any]) -> Tensor:
        """Return the logits of new tokens. Ostro's cache holds the tokens so far, and stands for transformers' own."""
        (so_far,) = cache.extend(ids)
        argument = self.findings.cache
        if cache.padding is not None:
            is_real = torch.arange(so_far.shape[1], device=ids.device) >= cache.padding[:, None]
            positions = (is_real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] if argument else 0 :]
            arguments = arguments | {"attention_mask": is_real.long(), "position_ids": positions}
        cache.advance(ids.shape[1])
        if argument is None:
            return self.run(so_far, **arguments).output.logits[:, -ids.shape[1] :]
        output = self.run(ids, None, False, **arguments | {"use_cache": True, argument: self._caches.get(cache)}).output
        self._caches[cache] = getattr(output, argument)
        return output.logits

    def _place_derived(self, device: torch.device) -> None:
        if self._derived and device != self._derived_on:
            for name, value in draw(build_hf_model(self.values), self.values, self._derived, seed=0).items():
                path, _, leaf = name.rpartition(".")
                setattr(self.stock.get_submodule(path), leaf, value.to(device))
        self._derived_on = device


def in_general(name: str) -> str:
    return re.sub(r"^blocks\.\d+", "blocks.*", name)


def _take_out_derived(hf_model: HFModel) -> list[str]:
    """Turn the buffers that transformers does not save into plain attributes, and return their names.

    Like RoPE's frequencies, they follow from the config. So no checkpoint holds them, and a fork that changes the
    config gets new ones.
    """
    saved = hf_model.state_dict().keys()
    derived = {name: buffer for name, buffer in hf_model.named_buffers(remove_duplicate=False) if name not in saved}
    for name, buffer in derived.items():
        path, _, leaf = name.rpartition(".")
        delattr(hf_model.get_submodule(path), leaf)
        vars(hf_model.get_submodule(path))[leaf] = buffer.as_subclass(Tensor)
    return list(derived)


def _no_loss(logits: Tensor, *_: object, **__: object) -> Tensor:
    return logits.new_zeros((), dtype=torch.float32)


class Arguments:
    """All that a layer is given beside the stream. It is no tuple, so that FSDP neither copies nor hooks its items."""

    def __init__(self, stream: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.stream, self.args, self.kwargs = stream, args, kwargs  # `stream` is its keyword, if it was passed by one


@cache
def as_block(kind: type[nn.Module]) -> type[nn.Module]:
    """Subclass a transformers layer so that its `forward` takes the residual stream and one `Arguments`."""

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stream = None if args else next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        x = args[0] if stream is None else kwargs.pop(stream)
        # FSDP adds up a block's gradients for `x` before any others join them. With a view, every layout does.
        return kind.__call__(self, x.view_as(x), Arguments(stream, args[1:], kwargs))

    def forward(self: nn.Module, x: Tensor, rest: Arguments) -> Any:
        if rest.stream is None:
            output = kind.forward(self, x, *rest.args, **rest.kwargs)
        else:
            output = kind.forward(self, **{rest.stream: x}, **rest.kwargs)
        # A view that was then changed in place would lose FSDP's hook.
        return output.clone() if isinstance(output, Tensor) else output

    return type(kind.__name__, (kind,), {"__call__": call, "forward": forward, "__module__": kind.__module__})


def is_experts(module: nn.Module) -> bool:
    """Tell whether a module is a mixture's experts, with transformers' shared interface for them."""
    return hasattr(module, "is_transposed") and hasattr(module, "num_experts") and bool(stacks_of(module))


def _log_load(experts: Any, given: tuple[Any, ...]) -> None:
    """Count the tokens that each expert is sent, from the choices [tokens, k] in transformers' shared interface."""
    if experts.training and given[1:] and not given[1].is_floating_point() and not given[1].is_meta:
        numbers = torch.arange(experts.num_experts, device=given[1].device)
        is_chosen = (given[1][..., None] == numbers).any(-2).flatten(0, -2)
        real = real_tokens(is_chosen)
        log_routing((is_chosen if real is None else is_chosen & real.reshape(-1, 1)).sum(0))


def stacks_of(experts: nn.Module) -> list[nn.Parameter]:
    """List the experts' stacked matrices [experts, ., .]."""
    return [parameter for parameter in experts.parameters(recurse=False) if parameter.dim() == 3]


def choose_kernel(experts: Any, asked: str | None) -> None:
    """Choose the experts' kernel by shapes alone. Left to itself, transformers would choose by each batch's size."""
    aligned = all(size % ALIGNMENT == 0 for stack in stacks_of(experts) for size in stack.shape[1:])
    experts.config._experts_implementation = "eager"
    if aligned and asked != "eager":
        experts.forward = partial(_grouped, experts)


def _grouped(experts: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    device = x.device.type
    weights = _Lowered(experts, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else experts
    return grouped_mm_experts_forward(weights, x, *args, **kwargs)


class _Lowered:
    """A view of experts with their weights in low precision, since autocast does not cover grouped matmuls."""

    def __init__(self, experts: nn.Module, precision: torch.dtype) -> None:
        self._experts = experts
        self._precision = precision

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to(self._precision) if isinstance(value, Tensor) and value.dim() == 3 else value


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    flat = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return flat.view(targets.shape)


def logits_loss(logits: Tensor, targets: Tensor, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """Compute the objective and each token's cross-entropy as `head_loss` does, but from logits [B, T, V]."""
    logits = logits.float()
    scored = targets != IGNORED
    losses = each = cross_entropies(logits, targets)
    if settings.function:
        losses, emitted = collecting(settings.function, logits.flatten(0, 1), targets.flatten().clamp(min=0))
        is_sound = isinstance(losses, Tensor) and losses.shape == (targets.numel(),) and losses.requires_grad
        if not is_sound or any(term.is_loss for term in emitted):
            raise InputError(
                "train.loss should return its whole loss for each token, as a tensor [tokens] that depends on the "
                "logits."
            )
        for name, value, _ in emitted:
            settings.auxiliary.keep(name, value, summed=False)
        losses = losses.view(targets.shape).where(scored, 0)
        settings.auxiliary.keep_total("objective", losses.sum())
    if settings.z_loss:
        losses = losses + settings.z_loss * logits.logsumexp(2).square().where(scored, 0)
    return losses.sum() * settings.scale, each.detach()


def unused_by(total: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """List the parameters that the backward pass of `total` would not reach."""
    reached = {id(leaf) for _, leaf in leaves_of(total)}
    return [parameter for parameter in parameters if id(parameter) not in reached]
