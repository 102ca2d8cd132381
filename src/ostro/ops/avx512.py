"""Back ends for a CPU with AVX512-BF16, on the kernels of avx512.cpp, which each process builds in about a second.

There torch's bf16 attention reaches a seventh of the matmuls' speed, and its experts spend their time in calls.
"""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ostro.config.data import IGNORED
from ostro.errors import RunError
from ostro.ops import attention
from ostro.ops.cross_entropy import WHOLE, Compiled, Gradients, Head, padded_size, token_chunks
from ostro.ops.grouped_matmul import grouped
from ostro.ops.plan import CHUNK_LOGITS, cxx_compiler

FLAGS = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
FLAGS += [f"-mavx512{part}" for part in ("f", "bw", "vl", "dq", "bf16")]
HEAD_TILE = 2048  # rows of the head in one matmul


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="ostro-") as folder:
        command = [str(cxx_compiler()), *FLAGS, str(Path(__file__).with_suffix(".cpp")), "-o", f"{folder}/avx512.so"]
        built = subprocess.run(command, capture_output=True, text=True, check=False)
        if built.returncode:
            raise RunError(f"{command[0]} cannot build the avx512 kernels. Set CXX to g++ 10 or later.\n{built.stderr}")
        return ctypes.CDLL(f"{folder}/avx512.so")


def _as_c(value: Any) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_long(value)


def _call(name: str, *arguments: Any) -> None:
    getattr(_library(), name)(*map(_as_c, (*arguments, torch.get_num_threads())))


def _heads(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, scale: float) -> list[Any]:
    """Return the arguments that both passes begin with. Slices of one projection are read where they lie."""
    rows, length, heads, size = q.shape
    tensors = [
        x if x.stride() == (length * x.stride(1), x.stride(1), size, 1) and x.stride(1) % 2 == 0 else x.contiguous()
        for x in (q, k, v)
    ]
    first = q.new_zeros(1, length) if first is None else first
    sizes = torch.tensor([*(x.stride(1) for x in tensors), rows, length, heads, k.shape[2], size])
    return [*tensors, first.int().expand(rows, -1).contiguous(), sizes, float(scale)]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, _: Any, scale: float, __: Any
) -> tuple[Tensor, Tensor]:
    out, normalisers = q.new_empty(q.shape), attention.empty_normalisers(q)
    _call("attention_forward", *_heads(q, k, v, first, scale), out, normalisers)
    return out, normalisers


def _attend_backward(d_out: Tensor, out: Tensor, normalisers: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    q, k, v, first, _, scale, _ = inputs
    d_q, d_shared = q.new_empty(q.shape), q.new_empty(2, *q.transpose(1, 2).shape, dtype=torch.float32)
    known = out.contiguous(), d_out.contiguous(), normalisers.contiguous()
    _call("attention_backward", *_heads(q, k, v, first, scale), *known, d_q, *d_shared)
    if k.shape[2] < q.shape[2]:
        d_shared = d_shared.unflatten(2, (k.shape[2], -1)).sum(3)
    return d_q, *(k.new_empty(k.shape).copy_(each.transpose(1, 2)) for each in d_shared)


class _CrossEntropy(Compiled):
    """Cross-entropy by tiles of the vocabulary, each cast as it is used, so that little leaves the cache."""

    def gradients(self, x: Tensor, weight: Tensor, targets: Tensor, head: Head) -> Gradients:
        if head.vocab is not WHOLE:
            return super().gradients(x, weight, targets, head)
        take = partial(head.workspace.take, dtype=torch.bfloat16, device=x.device)
        padded = padded_size(len(weight))
        normalisers, chosen = x.new_empty(2, len(x), 1)
        d_x, d_weight = torch.zeros_like(x), take("head gradient", weight.shape, dtype=weight.dtype)

        def lowered(rows: Tensor) -> Tensor:
            tile = take("head", (padded_size(len(rows)), rows.shape[1]))
            tile[: len(rows)] = rows
            tile[len(rows) :] = 0
            return tile

        for some in token_chunks(len(x), 2 * CHUNK_LOGITS["cpu"] // len(weight)):
            inputs, wanted = x[some].bfloat16(), targets[some].contiguous()
            logits = take("logits", (len(inputs) * padded,))
            tiles = [tile.view(len(inputs), -1) for tile in logits.split(len(inputs) * HEAD_TILE)]
            for rows, tile in zip(weight.split(HEAD_TILE), tiles):
                torch.mm(inputs, lowered(rows).T, out=tile)
            sizes = len(inputs), HEAD_TILE, len(weight), padded
            scales = head.weighted((wanted != IGNORED).float() * head.scale, some)
            _call(
                "softmax_gradient", logits, *sizes, wanted, scales, float(head.z_loss), normalisers[some], chosen[some]
            )
            for rows, d_rows, tile in zip(weight.split(HEAD_TILE), d_weight.split(HEAD_TILE), tiles):
                d_x[some] += tile @ lowered(rows)
                (d_rows.add_ if some.start else d_rows.copy_)((tile.T @ inputs)[: len(rows)])
        return Gradients(normalisers, chosen, d_x, d_weight)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        rows, matrices = rows.contiguous(), matrices.contiguous()
        ctx.save_for_backward(rows, matrices, ends)
        groups, outputs, inputs = matrices.shape
        out = rows.new_empty(len(rows), outputs)
        _call("grouped_matmul", rows, matrices, ends, groups, inputs, outputs, True, out)
        return out

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        d_out, (rows, matrices, ends) = outer[0].contiguous(), ctx.saved_tensors
        d_rows, d_matrices = torch.empty_like(rows), torch.empty_like(matrices)
        _call("grouped_matmul", d_out, matrices, ends, *matrices.shape, False, d_rows)
        _call("grouped_outer", d_out, rows, ends, *matrices.shape, d_matrices)
        return d_rows, d_matrices, None


def _takes(q: Tensor, settings: attention.Settings) -> bool:
    return q.dtype == torch.bfloat16 and q.shape[1] % 64 == q.shape[3] % 16 == 0 and not settings.cap


ATTENTION = attention.Kernel(attention.or_sdpa(attention.opaque("avx512_attention", _attend, _attend_backward), _takes))
CROSS_ENTROPY = _CrossEntropy()
experts = partial(grouped, _GroupedMatmul.apply, True)
