"""Has Inductor write its CUDA code, and Triton build it for an H100, with no GPU. Nothing that is built is run.

The tensors are torch's fake ones, which have shapes and no values, so this needs a process of its own.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils import _triton

from tests.pretend_gpu import cuda_api, h100


@dataclass
class Graph:
    function: str  # the name of what was given to `torch.compile`
    backward: bool
    kernels: list[tuple[str, str, int]] = field(default_factory=list)  # name, PTX, and bytes of machine code
    timed: list[str] = field(default_factory=list)  # the kernels with several forms, which a GPU would race


def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any, dropout_p: float, is_causal: bool, scale: float, enable_gqa: bool
) -> Tensor:
    """The kernels that a CUDA build chooses under determinism. A CPU build would spell the softmax out."""
    if attn_mask is None and q.dtype != torch.float32:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    bias = None
    if attn_mask is not None:
        bias = q.new_zeros(*q.shape[:3], k.shape[2]).masked_fill(~attn_mask, -torch.inf)
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]


GRAPHS: list[Graph] = []


def _build_kernel(kernel: CachingAutotuner, *_: Any, **__: Any) -> None:
    """The first half of `precompile`. The second would load the kernel onto the device."""
    kernel._precompile_worker()
    GRAPHS[-1].timed += [kernel.fn.__name__] * (len(kernel.compile_results) > 1)
    for result in kernel.compile_results:
        code = result.kernel.asm
        GRAPHS[-1].kernels.append((kernel.fn.__name__, code["ptx"], len(code["cubin"])))


def _build_graph(function: str, graph: Any, inputs: Any, **options: Any) -> Any:
    GRAPHS.append(Graph(function, options.get("is_backward", False)))
    compile_fx.compile_fx_inner(copy.deepcopy(graph), inputs, **options)
    return make_boxed_func(graph)  # which works out the shapes of the results


@cache  # another backend would be a reason to recompile
def _backend(function: str) -> Any:
    def backend(graph: Any, inputs: list[Any], options: Any = None) -> Any:
        """torch hides no size of a fake tensor from the compiler. So meta tensors may stand for the GPU's."""
        build = partial(compile_fx.compile_fx, inner_compile=partial(_build_graph, function), config_patches=options)
        if not any(isinstance(each, Tensor) and each.is_meta for each in inputs):
            return build(graph, inputs)
        traced = [node.meta["example_value"] for node in graph.graph.nodes if node.op == "placeholder"]
        with cast(Any, torch._guards.detect_fake_mode(traced)):
            build(graph, [_on_gpu(each) if isinstance(each, Tensor) else each for each in traced])
        return graph

    return backend


def _on_gpu(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")


def install() -> None:
    """After `shim.load`, and before anything is given to `torch.compile`."""
    cuda_api.install()
    for interface in (CudaInterface, CudaInterface.Worker):
        for name in h100.ANSWERS.keys() & vars(interface).keys():
            setattr(interface, name, staticmethod(getattr(torch.cuda, name)))
    _triton.triton_hash_with_backend = lambda: "pretend"  # type: ignore[assignment]
    triton_helpers.set_driver_to_gpu = lambda: None
    torch._C._cuda_getCurrentRawStream = None  # type: ignore[assignment]  # the generated modules import it
    CachingAutotuner.precompile = _build_kernel  # type: ignore[method-assign, assignment]
    torch.nn.functional.scaled_dot_product_attention = _fused_attention  # type: ignore[assignment]

    settings = torch._inductor.config
    settings.compile_threads = 1
    settings.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    settings.use_static_cuda_launcher = False  # it keeps no PTX
    # These two compute on the device. The second looks for spelt-out attention, and times padded matmuls.
    settings.joint_graph_constant_folding = False
    joint_graph.lazy_init = lambda *_: None

    original = torch.compile

    def building_only(function: Any, **options: Any) -> Any:
        return original(function, backend=_backend(function.__name__), **options)

    torch.compile = building_only  # type: ignore[assignment]


@contextmanager
def building() -> Iterator[list[Graph]]:
    """Tensors made inside are fake. The list grows by each graph that is compiled."""
    torch.compiler.reset()
    GRAPHS.clear()
    # The settings above are this thread's, and gradients are summed within the backward pass.
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.set_multithreading_enabled(False):
        yield GRAPHS
