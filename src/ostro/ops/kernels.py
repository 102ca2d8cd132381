"""A plan's back ends, loaded, and the modules that compute with them."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ostro.ops import attention, attention_blocked, cross_entropy, gradient_sum, grouped_matmul, linear, update
from ostro.ops.plan import BACKENDS, Plan

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def compute_dtype(precision: str) -> torch.dtype:
    """Return the dtype of activations. In FP8 only the projections' operands are lower."""
    return _DTYPES[precision]


@dataclass(frozen=True)
class Kernels:
    """A loaded back end for each operation. The defaults take any shape on any device, and need no compiler."""

    attention: "attention.Kernel" = attention_blocked.ANY_SHAPE
    linear: "linear.Kernel" = linear.reference
    cross_entropy: "cross_entropy.CrossEntropy" = cross_entropy.CHUNKED
    grouped_matmul: "grouped_matmul.Kernel" = grouped_matmul.any_shape
    gradient_sum: "gradient_sum.GradientSum" = gradient_sum.REFERENCE
    update: "type[update.Update]" = update.Fused
    fallback: "Kernels | None" = None  # for evaluation, and for shapes that the plan was not made for
    joins: bool = False  # whether projections of one input take one matmul
    is_fp8: bool = False

    @property
    def any_shape(self) -> "Kernels":
        return self.fallback or self


PLAIN = Kernels()


@cache
def load_backend(operation: str, name: str) -> Any:
    target = BACKENDS[operation][name].target
    found = pkgutil.resolve_name(f"ostro.ops.{target.removesuffix('()')}")
    return found() if target.endswith("()") else found


def portable_kernels() -> Kernels:
    """Load the portable kernels, which take any shape.

    The other operations are made of operators, which the portable arithmetic replaces.
    """
    return Kernels(**{name: load_backend(name, "portable") for name in ("attention", "linear", "cross_entropy")})


def load(plan: Plan) -> Kernels:
    kernels = Kernels(**{operation: load_backend(operation, name) for operation, name in plan.items()})
    if plan["attention"] == "portable":
        return kernels
    is_fp8 = plan["linear"].startswith("fp8")
    return replace(kernels, fallback=PLAIN, joins=is_fp8 or plan["linear"] == "fused", is_fp8=is_fp8)


class Computing(nn.Module):
    """A module that computes with kernels: in training with the run's, and otherwise with those for any shape."""

    planned: Kernels = PLAIN

    @property
    def kernels(self) -> Kernels:
        return self.planned if self.training else self.planned.any_shape


class Linear(nn.Linear, Computing):
    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, [self.weight], self.bias)


def project_all(x: Tensor, layers: Sequence[nn.Module]) -> Sequence[Tensor]:
    """Apply several projections to one input: in one matmul if compiled, and else one by one, for hooks to see."""
    plain = [layer for layer in layers if type(layer) is Linear]
    joins = torch.compiler.is_compiling() and len(plain) == len(layers) and plain[0].kernels.joins
    if not joins or torch.is_autocast_enabled(x.device.type):  # as in a plug-in's block, which may have hooks
        return [layer(x) for layer in layers]
    bias = None if plain[0].bias is None else torch.cat([layer.bias for layer in plain])
    weights: list[Tensor] = [layer.weight for layer in plain]
    return plain[0].kernels.linear(x, weights, bias).split([len(weight) for weight in weights], -1)


def torch_projections(model: nn.Module) -> list[nn.Module]:
    """List other people's `nn.Linear` in the blocks, but for routers, which go by that name or are narrow gates."""
    return [
        module
        for name, module in model.named_modules()
        if type(module) is nn.Linear and name.startswith("blocks.") and "router" not in name
        if not (name.endswith(".gate") and module.out_features < module.in_features)
    ]


def use_kernels(model: nn.Module, kernels: Kernels) -> None:
    """Hand the kernels to every module that takes them. In FP8 that includes the `torch_projections`."""
    if kernels.is_fp8:
        for module in torch_projections(model):
            module.__class__ = Linear
    for module in model.modules():
        if isinstance(module, Computing):
            module.planned = kernels
