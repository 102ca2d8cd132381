"""Where each of Ostro's parameters lies among a Hugging Face model's tensors."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Naming:
    body: str  # the prefix of all but the head, which some old checkpoints leave out
    blocks: str
    outer: dict[str, str]
    inner: dict[str, str]  # module within a block -> theirs
    transposed: bool = False  # GPT-2 stores a block's matrices as [in, out]
    fused_by_head: bool = False  # fused rows go q, k, v within each head, not all q, all k, all v

    def module(self, ours: str) -> str:
        """Their name for one of our modules, or for a parameter outside the blocks."""
        if match := re.fullmatch(r"blocks\.(\d+)(?:\.(.+))?", ours):
            block = f"{self.body}.{self.blocks}.{match[1]}"
            return f"{block}.{self.inner[match[2]]}" if match[2] else block
        return self.outer[ours] if ours == "head" else f"{self.body}.{self.outer[ours]}"


def _fused(name: str) -> dict[str, str]:
    return {f"attention.{part}": name for part in "qkv"}


_LLAMA_OUTER = {"embedding.tokens": "embed_tokens", "norm": "norm", "head": "lm_head"}
_LLAMA_INNER = {
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    **{f"attention.{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attention.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp": "mlp",
    **{f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA2_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
NAMINGS = {
    "llama": Naming("model", "layers", _LLAMA_OUTER, _LLAMA_INNER),
    "gemma2": Naming("model", "layers", _LLAMA_OUTER, _LLAMA_INNER | _GEMMA2_NORMS),
    "gpt2": Naming(
        "transformer",
        "h",
        {"embedding.tokens": "wte", "embedding.positions": "wpe", "norm": "ln_f", "head": "lm_head"},
        {
            "attention_norm": "ln_1",
            "attention": "attn",
            **_fused("attn.c_attn"),
            "attention.out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "mlp": "mlp",
            "mlp.up": "mlp.c_fc",
            "mlp.down": "mlp.c_proj",
        },
        transposed=True,
    ),
    "neox": Naming(
        "gpt_neox",
        "layers",
        {"embedding.tokens": "embed_in", "norm": "final_layer_norm", "head": "embed_out"},
        {
            "attention_norm": "input_layernorm",
            "attention": "attention",
            **_fused("attention.query_key_value"),
            "attention.out": "attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "mlp": "mlp",
            "mlp.up": "mlp.dense_h_to_4h",
            "mlp.down": "mlp.dense_4h_to_h",
        },
        fused_by_head=True,
    ),
}


class Place(NamedTuple):
    """One of their tensors, and the parameters of ours that it holds: one, or q, k and v."""

    ours: list[str]
    transposed: bool
    groups: int  # fused parts alternate this many times

    def shape(self, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
        rows, *rest = shapes[self.ours[0]]
        shape = (rows * len(self.ours), *rest)
        return shape[::-1] if self.transposed else shape

    def pack(self, parts: list[Tensor]) -> Tensor:
        if len(parts) > 1:
            parts = [torch.stack([part.unflatten(0, (self.groups, -1)) for part in parts], 1).flatten(0, 2)]
        return (parts[0].T if self.transposed else parts[0]).contiguous()

    def unpack(self, tensor: Tensor, name: str) -> Tensor:
        parts = (tensor.T if self.transposed else tensor).unflatten(0, (self.groups, len(self.ours), -1))
        return parts[:, self.ours.index(name)].flatten(0, 1)


def places(naming: Naming, shapes: dict[str, tuple[int, ...]], heads: int) -> dict[str, Place]:
    """Their tensors by name, in the model's order."""
    held: dict[str, list[str]] = {}
    for name in shapes:
        module, _, kind = name.rpartition(".") if name.endswith((".weight", ".bias")) else (name, "", "weight")
        held.setdefault(f"{naming.module(module)}.{kind}", []).append(name)
    return {
        theirs: Place(
            ours,
            transposed=naming.transposed and ours[0].startswith("blocks.") and len(shapes[ours[0]]) == 2,
            groups=heads if naming.fused_by_head and len(ours) > 1 else 1,
        )
        for theirs, ours in held.items()
    }
