"""The table of kernels, and the plan that it gives a run: a back end's name for each operation. Imports no torch.

A plan follows from the recipe and the hardware, and never from a timing or the number of ranks, since it decides the
bits. To add a back end, write it beside its operation's reference, and give it a line in `BACKENDS`.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

from ostro.config.recipe import OPERATIONS, Operation, Recipe, ResolvedRecipe

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**29}  # at a time, in the cross-entropy
MAX_DENSE = 512  # tokens, up to which a mask of flags is small
MAX_CUDNN_WORKSPACE = 2**33  # bytes. Before cuDNN 9.25 its deterministic backward pass keeps all the scores.

Plan = dict[Operation, str]

# The grid of the exact gradient sum, and when a new run takes that sum.
GRID_BITS = 48  # a gradient is rounded to a multiple of 2 to the minus this
RANGE_BITS = 14  # and a step's may reach 2 to this, which leaves an int64 a bit to spare
MIN_EPS = 1e-11  # Adam divides by no less than its eps, so rounding then moves an update by about a ten-thousandth
MIN_MICRO_BATCHES = {"cpu": 8, "cuda": 9}  # on GPUs, more than one machine has ranks
MIN_CPU_TOKENS = 2048  # in a micro-batch, for the rounding to take about a hundredth of its time


@dataclass(frozen=True)
class Hardware:
    device: str
    memory: int
    capability: tuple[int, int] | None = None  # of an NVIDIA GPU
    cpu_flags: frozenset[str] = frozenset()


def cxx_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "g++"))


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of a package that it lies in
        return False


class Need(NamedTuple):
    what: str
    is_met: Callable[[ResolvedRecipe, Hardware], object]


class Backend(NamedTuple):
    target: str  # in `ostro.ops`, as `module:name`, with () if that is a function which makes the kernel
    needs: tuple[Need, ...] = ()
    is_best: Callable[[ResolvedRecipe, Hardware], object] = lambda *_: True  # whether `auto` takes it, where it can run
    is_plain: bool = False  # made of torch's own operators: it needs no check on a CPU, and can be made portable


def _package(module: str, name: str) -> Need:
    return Need(f"the package {name}", lambda *_: is_installed(module))


def _gpu(what: str, first: tuple[int, int], last: tuple[int, int] = (99, 9)) -> Need:
    return Need(what, lambda _, hardware: hardware.capability and first <= hardware.capability <= last)


def _head_size(multiple: int, least: int, most: int) -> Need:
    sizes = range(least, most + 1, multiple)
    return Need(f"a head size of {least} to {most} in steps of {multiple}", lambda r, _: r.model.head_size in sizes)


def _expert_widths(multiple: int) -> Need:
    return Need(
        f"a width and an expert width that are multiples of {multiple}",
        lambda r, _: r.model.experts and r.model.width % multiple == r.model.expert_width % multiple == 0,
    )


def has_plain_attention(recipe: ResolvedRecipe) -> bool:
    """Return whether every layer is only causal, which SDPA does without a mask."""
    model, length = recipe.model, recipe.data.seq_len
    windowed = any((model.window_of(layer) or length) < length for layer in range(model.layers))
    return not (windowed or recipe.data.has_document_masks or model.attention_cap)


def is_long_and_masked(recipe: ResolvedRecipe, _: object = None) -> bool:
    return recipe.data.seq_len > MAX_DENSE and not has_plain_attention(recipe)


def _cudnn_workspace(recipe: ResolvedRecipe) -> int:
    return 2 * recipe.train.micro_batch_size * recipe.model.heads * recipe.data.seq_len**2


def gains_from_a_compiled_loss(recipe: ResolvedRecipe, _: object = None) -> bool:
    """Return whether a compiled loss is faster. On a CPU it beats torch's softmax only with a cast or a cap to fuse."""
    return recipe.runtime.device == "cuda" or recipe.train.precision != "fp32" or bool(recipe.model.logit_cap)


def logit_cap(recipe: ResolvedRecipe) -> float | None:
    hf_model = recipe.model.stock
    return hf_model.findings.logit_cap if hf_model and hf_model.findings else recipe.model.logit_cap


def _groups_in_one_kernel(_: ResolvedRecipe, hardware: Hardware) -> bool:
    """Return whether torch's grouped matmul is one kernel here. On other GPUs it waits for the offsets, and loops."""
    return hardware.capability is not None and hardware.capability[0] in (9, 10)


def _never(*_: object) -> bool:
    return False


CPU = Need("a CPU", lambda _, hardware: hardware.device == "cpu")
GPU = Need("a GPU", lambda _, hardware: hardware.device == "cuda")
HOPPER = _gpu("a Hopper GPU", (9, 0), (9, 0))
COMPILED = Need(
    "runtime.compile, and on a CPU a C++ compiler",
    lambda r, hardware: r.runtime.compile and (hardware.device == "cuda" or cxx_compiler()),
)
BF16 = Need("bf16", lambda r, _: r.train.precision in ("bf16", "fp8"))
LOW_PRECISION = Need("bf16 or fp16", lambda r, _: r.train.precision != "fp32")
FP8 = Need("train.precision=fp8", lambda r, _: r.train.precision == "fp8")
NOT_FP8 = Need("another precision than fp8", lambda r, _: r.train.precision != "fp8")
NO_DROPOUT = Need("no attention dropout", lambda r, _: not r.model.dropout_of("attention"))
NO_DOCUMENTS = Need("no document masks", lambda r, _: not r.data.has_document_masks)
OFFLOADED = Need("a C++ compiler under parallel.offload", lambda r, _: cxx_compiler() or not r.parallel.offload)
OWN_MODEL = Need("Ostro's own model", lambda r, _: r.model.is_built_in)
PORTABLE = Need("runtime.arithmetic=portable", lambda r, _: r.runtime.arithmetic == "portable")
NATIVE = Need("runtime.arithmetic=native", lambda r, _: r.runtime.arithmetic == "native")
AVX512 = (
    Need("a CPU with AVX512-BF16", lambda _, h: h.device == "cpu" and "avx512_bf16" in h.cpu_flags),
    Need("a C++ compiler", lambda *_: cxx_compiler()),
    BF16,
)
FLASH = LOW_PRECISION, NO_DROPOUT, NO_DOCUMENTS, OWN_MODEL
FLEX = GPU, COMPILED, NO_DROPOUT, OWN_MODEL, _head_size(1, 16, 512)
GROUPED_MM = GPU, Need("a GPU since Ampere", lambda _, h: (h.capability or (8, 0)) >= (8, 0)), BF16, _expert_widths(8)


def _may_read_flags(recipe: ResolvedRecipe) -> bool:
    """Return whether a plug-in is handed a mask that would otherwise be a tensor, which it may pass to SDPA itself."""
    is_own = recipe.model.attention or recipe.model.block
    return bool(is_own) and recipe.data.seq_len <= MAX_DENSE and not has_plain_attention(recipe)


def _beats_amx(recipe: ResolvedRecipe, hardware: Hardware) -> bool:
    """Return whether the AVX512 kernels are worth building.

    With AMX torch has tuned kernels of its own. A run that is not worth compiling is not worth this build.
    """
    return "amx_bf16" not in hardware.cpu_flags and recipe.runtime.compile is True


# The fastest first. The GPU's attention is in the order of the published figures for a deterministic backward pass.
BACKENDS: dict[str, dict[str, Backend]] = {
    "attention": {
        "portable": Backend("portable.attention:KERNEL", (PORTABLE,), is_plain=True),
        "flash3": Backend(
            "attention_libraries:flash3()",
            (HOPPER, *FLASH, _head_size(8, 8, 192), _package("flash_attn_interface", "flash-attn-3")),
        ),
        "flash4": Backend(
            "attention_libraries:flash4()",
            (
                _gpu("a Hopper or Blackwell GPU", (9, 0), (11, 9)),
                *FLASH,
                _head_size(8, 8, 128),
                _package("flash_attn.cute", "flash-attn-4"),
            ),
        ),
        "cudnn": Backend(
            "attention_libraries:cudnn()",
            (
                _gpu("an NVIDIA GPU since Hopper", (9, 0)),
                *FLASH,
                Need("no window or cap", lambda r, _: has_plain_attention(r)),
                _head_size(8, 8, 128),
                _package("cudnn", "nvidia-cudnn-frontend (Ostro's cudnn extra)"),
            ),
            lambda r, _: _cudnn_workspace(r) <= MAX_CUDNN_WORKSPACE,
        ),
        "flex": Backend("attention_flex:KERNEL", FLEX),
        "flex-for-masks": Backend("attention_flex:MASKS_ONLY", FLEX, _never),
        "avx512": Backend(
            "avx512:ATTENTION",
            (
                *AVX512,
                NO_DROPOUT,
                OWN_MODEL,
                _head_size(16, 16, 256),
                Need("no attention cap", lambda r, _: not r.model.attention_cap),
                Need("a sequence length that is a multiple of 64", lambda r, _: r.data.seq_len % 64 == 0),
            ),
            lambda r, hardware: _beats_amx(r, hardware) and not _may_read_flags(r),
        ),
        "blocked": Backend(
            "attention_blocked:KERNEL", (CPU, NATIVE, NO_DROPOUT, OWN_MODEL), is_long_and_masked, is_plain=True
        ),
        "sdpa": Backend("attention:SDPA", (NATIVE,), is_plain=True),
        "reference": Backend("attention:REFERENCE", (NATIVE,), is_plain=True),
    },
    "linear": {
        "portable": Backend("portable.layers:joined_linear", (PORTABLE,), is_plain=True),
        "fp8": Backend("linear:fp8", (FP8,), lambda _, hardware: (hardware.capability or (0, 0)) >= (8, 9)),
        "fp8-reference": Backend("linear:fp8_reference", (FP8,), is_plain=True),
        "fused": Backend(
            "linear:fused",
            (NOT_FP8, COMPILED, OWN_MODEL, Need("no plug-in parts", lambda r, _: not r.model.plugin_parts)),
        ),
        "reference": Backend("linear:reference", (NATIVE, NOT_FP8), is_plain=True),
    },
    "cross_entropy": {
        "portable": Backend("portable.layers:CROSS_ENTROPY", (PORTABLE,), is_plain=True),
        "avx512": Backend(
            "avx512:CROSS_ENTROPY",
            (*AVX512, Need("no logit cap", lambda r, _: not logit_cap(r))),
            lambda r, _: r.runtime.compile and r.parallel.tensor == 1,
        ),
        "compiled": Backend("cross_entropy:COMPILED", (COMPILED,), gains_from_a_compiled_loss),
        "chunked": Backend("cross_entropy:CHUNKED", (NATIVE,), is_plain=True),
        "reference": Backend("cross_entropy:REFERENCE", (NATIVE,), is_plain=True),
    },
    "grouped_matmul": {
        "compiled": Backend("grouped_matmul:torch_compiled", (*GROUPED_MM, COMPILED), _groups_in_one_kernel),
        "torch": Backend("grouped_matmul:torch_grouped", GROUPED_MM, _groups_in_one_kernel),
        "avx512": Backend("avx512:experts", (*AVX512, COMPILED, _expert_widths(16)), _beats_amx),
        "loop": Backend("grouped_matmul:loop", is_plain=True),
        "reference": Backend("grouped_matmul:reference", (NATIVE,), is_plain=True),
    },
    "gradient_sum": {
        "compiled": Backend("gradient_sum:COMPILED", (COMPILED,)),
        "reference": Backend("gradient_sum:REFERENCE", is_plain=True),
    },
    "update": {
        "compiled": Backend("update:Compiled", (COMPILED, OFFLOADED)),
        "fused": Backend("update:Fused", is_plain=True),
        "reference": Backend("update:Update", (NATIVE,), is_plain=True),
    },
}
assert tuple(BACKENDS) == OPERATIONS


def lacking(operation: str, name: str, recipe: ResolvedRecipe, hardware: Hardware) -> str | None:
    """Return the first thing that a back end needs and does not have."""
    if name not in BACKENDS[operation]:
        return f"to exist. There are {', '.join(BACKENDS[operation])}"
    needs = BACKENDS[operation][name].needs
    if not BACKENDS[operation][name].is_plain:
        needs = (NATIVE, *needs)
    return next((need.what for need in needs if not need.is_met(recipe, hardware)), None)


def runnable(operation: str, recipe: ResolvedRecipe, hardware: Hardware) -> list[str]:
    """List the back ends that can run a resolved recipe, from the fastest to the plainest."""
    return [name for name in BACKENDS[operation] if not lacking(operation, name, recipe, hardware)]


def candidates(operation: str, recipe: ResolvedRecipe, hardware: Hardware) -> list[str]:
    """List the back ends that `auto` tries, in order."""
    return [n for n in runnable(operation, recipe, hardware) if BACKENDS[operation][n].is_best(recipe, hardware)]


def automatic_reduce(recipe: Recipe, device: str, micro_batch_size: int, compiled: bool) -> str:
    """Choose `parallel.reduce` for a new run: `exact` where it is no slower, and otherwise `ordered`.

    The number of ranks has no say, since the choice decides the bits.
    """
    if recipe.optim.eps < MIN_EPS:
        return "ordered"
    accumulates = recipe.train.batch_size // micro_batch_size >= MIN_MICRO_BATCHES[device]
    is_cheap = compiled if device == "cuda" else micro_batch_size * recipe.data.seq_len >= MIN_CPU_TOKENS
    return "exact" if recipe.parallel.replicas > 1 or (accumulates and is_cheap) else "ordered"
