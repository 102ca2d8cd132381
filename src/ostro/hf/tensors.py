"""Maps Ostro's parameters to a Hugging Face model's tensors, and reads them from its files."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.errors import InputError
from ostro.files import read_json
from ostro.hf.families import Family
from ostro.model.weights import WeightSource, parameter_shapes

WEIGHT_FILES = ["model.safetensors", "model-*[0-9]-of-[0-9]*.safetensors", "model.safetensors.index.json"]
ADAPTER = "adapter_config.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# Masks and frequencies that old versions saved, though they are no parameters.
OLD_BUFFERS = re.compile(r".*\.(attn|attention)\.(bias|masked_bias)|.*\.inv_freq")


@dataclass(frozen=True)
class Naming:
    """A Hugging Face family's names and layout for Ostro's modules."""

    body: str  # the prefix of all but the head, which some old checkpoints leave out
    blocks: str
    outer: dict[str, str]
    inner: dict[str, str]  # module within a block -> theirs
    transposed: bool = False  # GPT-2 stores a block's matrices as [in, out]
    fused_by_head: bool = False  # fused rows go q, k, v within each head, not all q, all k, all v
    # How transformers 5 holds a mixture in memory, and may save it: all of a layer's experts in two tensors.
    fused_experts: "Naming | None" = None

    @property
    def in_memory(self) -> "Naming":
        return self.fused_experts or self

    def module(self, ours: str) -> str:
        """Return the Hugging Face name of one of our modules, or of a parameter outside the blocks."""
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
_OLMO2_INNER = {
    ours: theirs
    for ours, theirs in (_LLAMA_INNER | _GEMMA2_NORMS).items()
    if ours not in ("attention_norm", "mlp_norm")
}


def _mixture(mlp: str, router: str, gate: str, up: str, down: str, fused: Naming | None = None) -> Naming:
    """Build the naming of a mixture of experts. `{}` stands for an expert's number."""
    names = {"router": router, "experts.gate": gate, "experts.up": up, "experts.down": down}
    names |= {f"shared.{part}": f"shared_expert.{part}_proj" for part in ("gate", "up", "down")}
    names |= {"shared_gate": "shared_expert_gate"}
    inner = _LLAMA_INNER | {"mlp": mlp} | {f"mlp.{ours}": f"{mlp}.{theirs}" for ours, theirs in names.items()}
    return Naming("model", "layers", _LLAMA_OUTER, inner, fused_experts=fused)


_FUSED_EXPERTS = "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"
_FUSED_MLP = _mixture("mlp", "gate", *_FUSED_EXPERTS)
NAMINGS = {
    "mixtral": _mixture(
        "block_sparse_moe", "gate", "experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight", _FUSED_MLP
    ),
    "qwen_moe": _mixture(
        "mlp",
        "gate",
        "experts.{}.gate_proj.weight",
        "experts.{}.up_proj.weight",
        "experts.{}.down_proj.weight",
        _FUSED_MLP,
    ),
    "granite_moe": _mixture(
        "block_sparse_moe",
        "router.layer",
        "input_linear.weight",
        "input_linear.weight",
        "output_linear.weight",
        _mixture("block_sparse_moe", "router", *_FUSED_EXPERTS),
    ),
    "olmo2": Naming("model", "layers", _LLAMA_OUTER, _OLMO2_INNER),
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
    """A Hugging Face tensor and the parameters of ours that it holds: one, q, k and v, or experts' gate and up."""

    ours: list[str]
    transposed: bool
    groups: int  # fused parts alternate this many times
    rows: range  # of each of ours: all, or one expert's
    stacked: bool = False  # the groups are experts, along a first dimension of their own

    def shape(self, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
        rows = len(self.rows) * len(self.ours)
        rest = shapes[self.ours[0]][1:]
        shape = (self.groups, rows // self.groups, *rest) if self.stacked else (rows, *rest)
        return shape[::-1] if self.transposed else shape

    def pack(self, parts: list[Tensor]) -> Tensor:
        if len(parts) > 1:
            parts = [torch.stack([part.unflatten(0, (self.groups, -1)) for part in parts], 1).flatten(0, 2)]
        if self.stacked:
            return parts[0].unflatten(0, (self.groups, -1)).contiguous()
        return (parts[0].T if self.transposed else parts[0]).contiguous()

    def unpack(self, tensor: Tensor, name: str) -> Tensor:
        """Extract our parameter `name` from the stored tensor, or from any span of a stacked tensor's experts."""
        if self.stacked:
            parts = tensor.unflatten(1, (len(self.ours), -1))
        else:
            parts = (tensor.T if self.transposed else tensor).unflatten(0, (self.groups, len(self.ours), -1))
        return parts[:, self.ours.index(name)].flatten(0, 1)


def places(naming: Naming, shapes: dict[str, tuple[int, ...]], heads: int) -> dict[str, Place]:
    """Map each Hugging Face tensor's name to its `Place`, in the model's order."""
    held: dict[str, list[str]] = {}
    for name in shapes:
        module, _, kind = name.rpartition(".") if name.endswith((".weight", ".bias")) else (name, "", "weight")
        theirs = naming.module(name) if ".experts." in name else f"{naming.module(module)}.{kind}"
        held.setdefault(theirs, []).append(name)
    found = {}
    for theirs, ours in held.items():
        mixture, of_experts, _ = ours[0].partition(".experts.")
        rows = range(shapes[ours[0]][0])
        if not of_experts:
            transposed = naming.transposed and ours[0].startswith("blocks.") and len(shapes[ours[0]]) == 2
            found[theirs] = Place(ours, transposed, heads if naming.fused_by_head and len(ours) > 1 else 1, rows)
            continue
        experts = shapes[f"{mixture}.router.weight"][0]
        if "{}" in theirs:
            each = len(rows) // experts
            found |= {theirs.format(n): Place(ours, False, 1, rows[n * each :][:each]) for n in range(experts)}
        else:
            found[theirs] = Place(ours, False, experts, rows, stacked=True)
    return found


class FileTensors(NamedTuple):
    """A model as its Hugging Face files hold it."""

    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], Tensor]
    stays_fp32: Callable[[str, torch.dtype], bool] = lambda *_: False


class FolderWeights(Protocol):
    """A `WeightSource` on a Hugging Face folder."""

    dtype: torch.dtype

    def __call__(self, name: str, rows: range) -> Tensor: ...


def file_tensors(family: Family, model: Architecture, weights: WeightSource) -> FileTensors:
    shapes = parameter_shapes(model)
    layout = places(NAMINGS[family.naming], shapes, model.heads)

    def read(name: str) -> Tensor:
        return layout[name].pack([weights(ours, layout[name].rows) for ours in layout[name].ours])

    return FileTensors({name: place.shape(shapes) for name, place in layout.items()}, read)


class StoredWeights:
    """A `WeightSource` on a Hugging Face folder, which reads only the rows that are asked for.

    The files' names and shapes are checked against the config at once.
    """

    def __init__(self, folder: Path, family: Family, model: Architecture) -> None:
        naming = NAMINGS[family.naming]
        shapes = parameter_shapes(model)
        stored = list_tensors(folder)
        if any(key.endswith(".experts.gate_up_proj") for key in stored):
            naming = naming.in_memory
        self._found: dict[str, list[tuple[Path, str, Place]]] = {name: [] for name in shapes}
        dtypes = set()
        heads = [f"{naming.module('head')}.weight", "lm_head.weight"]
        for name, place in places(naming, shapes, model.heads).items():
            spellings = [name, name.removeprefix(f"{naming.body}.")]
            is_tied = place.ours == ["embedding.tokens"] and model.tie_embeddings
            if place.ours == ["head"] or is_tied:  # either of a tied pair may be the one saved
                spellings += heads
            key = next((spelling for spelling in spellings if spelling in stored), None)
            if key is None:
                raise InputError(f"{folder} has no tensor {name}, which its config calls for.")
            file, shape, dtype = stored.pop(key)
            if shape != place.shape(shapes) or dtype not in DTYPES:
                raise InputError(
                    f"{file}: {key} is {dtype} {shape}, but the config calls for floats {place.shape(shapes)}."
                )
            for ours in place.ours:
                self._found[ours].append((file, key, place))
            dtypes.add(DTYPES[dtype])
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if model.tie_embeddings and (head := next((key for key in heads if key in stored), None)):
            self._check_tied(stored.pop(head)[0], head, model.vocab_size)
        if unused := [key for key in stored if not OLD_BUFFERS.fullmatch(key)]:
            raise InputError(f"{folder} holds {unused[0]}, for which its config has no place.")

    def __call__(self, name: str, rows: range) -> Tensor:
        parts = []
        for path, key, place in self._found[name]:
            start, stop = (min(max(edge - place.rows.start, 0), len(place.rows)) for edge in (rows.start, rows.stop))
            if start < stop:
                parts.append(_read_rows(path, key, place, name, range(start, stop)))
        if not parts:
            return _read_rows(*self._found[name][0], name, range(1))[:0]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _check_tied(self, path: Path, key: str, vocab_size: int) -> None:
        with safe_open(path, "pt") as file:
            if not torch.equal(file.get_tensor(key), self("embedding.tokens", range(vocab_size))):
                raise InputError(f"{path}: {key} differs from the embedding. Set tie_word_embeddings to false.")


def _read_rows(path: Path, key: str, place: Place, name: str, rows: range) -> Tensor:
    with safe_open(path, "pt") as file:
        if place.stacked:
            each = len(place.rows) // place.groups
            experts = file.get_slice(key)[rows.start // each : -(-rows.stop // each)]
            return place.unpack(experts, name)[rows.start % each :][: len(rows)]
        if len(place.ours) == 1 and not place.transposed:
            return file.get_slice(key)[rows.start : rows.stop]
        return place.unpack(file.get_tensor(key), name)[rows.start : rows.stop]


def list_tensors(folder: Path) -> dict[str, tuple[Path, tuple[int, ...], str]]:
    if (folder / ADAPTER).exists():
        raise InputError(
            f"{folder} has an {ADAPTER}, and Ostro applies no adapter. Merge it with PEFT's merge_and_unload, "
            "or remove that file to use the weights without it."
        )
    index = folder / WEIGHT_FILES[2]
    names = {WEIGHT_FILES[0]}
    if not (folder / WEIGHT_FILES[0]).exists():
        if not index.exists():
            raise InputError(
                f"{folder} has no model.safetensors. Ostro never unpickles a pytorch_model.bin; if you trust "
                "one, load it with transformers and call save_pretrained."
            )
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise InputError(f"{index} has no weight_map from tensors to files. Fetch it again.")
        names = {Path(name).name for name in shards.values()}
    stored: dict[str, tuple[Path, tuple[int, ...], str]] = {}
    for path in sorted(folder / name for name in names):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    if key in stored:
                        raise InputError(f"{key} is in both {stored[key][0]} and {path}. Fetch the model again.")
                    view = file.get_slice(key)
                    stored[key] = path, tuple(view.get_shape()), view.get_dtype()
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}. Fetch it again.") from None
    return stored
