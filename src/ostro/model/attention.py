"""Attention masks, rotary positions (RoPE), the KV cache, and attention itself."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostro.config.architecture import Architecture, Rope, RopeScaling, yarn_gain
from ostro.ops.attention import AttentionMask, Mask, Settings, dense_mask, scores
from ostro.ops.kernels import PLAIN, Computing, Kernels

PROBED_QUERIES = 512  # at a time


class SequenceShard:
    """This rank's span of each sequence: here all of it. Context parallelism has a subclass that divides it."""

    def local_chunk(self, values: Tensor) -> Tensor:
        """Return this context-parallel rank's slice of the sequence, from values [B, T, ...]."""
        return values

    def averaged(self, counts: Tensor) -> Tensor:
        """Average counts over the context-parallel ranks."""
        return counts


WHOLE_SEQUENCE = SequenceShard()


class KVCache:
    """The KV cache of one layer, for generation: what its modules keep of the tokens so far, such as keys and values.

    Row b begins with `padding[b]` places that no token sees. A cache that outgrows its `capacity` is copied.
    """

    def __init__(self, capacity: int = 0, padding: Tensor | None = None) -> None:
        self.capacity = capacity
        self.padding = padding
        self.length = 0  # before the pass that is under way
        self._held: list[Tensor] = []
        self._used = 0  # of those, in this pass
        self.head: Tensor | None = None  # the head's weight in the passes' precision, in the first layer's cache

    def extend(self, *new: Tensor) -> list[Tensor]:
        """Append tensors [B, T, ...] of the new tokens, and return each with all before it. Every pass does so."""
        return list(map(self._extended, new))

    def holds(self, values: Tensor) -> bool:
        return any(values.data_ptr() == each.data_ptr() for each in self._held)

    def _extended(self, new: Tensor) -> Tensor:
        end, slot = self.length + new.shape[1], self._used
        self._used += 1
        if slot == len(self._held):
            self._held.append(new[:, :0])
        if (held := self._held[slot]).shape[1] < end:
            size = self.capacity if end <= self.capacity else 2 * end
            before = 2 if new.dim() == 4 else 1  # each head's keys lie together
            room = new.new_empty(len(new), *new.shape[2 : before + 1], size, *new.shape[before + 1 :]).movedim(
                before, 1
            )
            room[:, : self.length] = held[:, : self.length]
            self._held[slot] = held = room
        held[:, self.length : end] = new
        return held[:, :end]

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self._used = 0

    def select(self, rows: Tensor) -> None:
        """Keep some rows, in any order and any number of times."""
        self._held = [each[rows, : self.length] for each in self._held]
        self.padding = None if self.padding is None else self.padding[rows]


class CachedMask(NamedTuple):
    """A mask in generation. It takes the KV cache to `Attend`, so that any attention which is built on that has one."""

    mask: AttentionMask
    cache: KVCache


class Context(NamedTuple):
    """All that a block needs to know of its layer and of its tokens' places."""

    rotation: tuple[Tensor, Tensor] | None  # cosines and sines [B or 1, T, 1, rotary size / 2]
    mask: Any  # for `Attend`
    query_scale: Tensor | None  # 1 / the layer's number
    cache: KVCache | None
    ids: Tensor  # the tokens [B, T]
    carry: dict[str, Tensor]  # what earlier layers have left for later ones, each [B, T, ...]
    positions: Tensor  # [B or 1, T], which start from 0 in each masked document


def positions_of(ids: Tensor, starts: Tensor | None, cache: list[KVCache] | None) -> Tensor:
    """Return each token's position [B or 1, T]. Positions restart with each document, or go on from the cache."""
    places = torch.arange(ids.shape[1], device=ids.device)[None]
    if starts is not None:
        return places - (places * starts).cummax(1).values
    places = places + cache[0].length if cache else places
    if cache and (padding := cache[0].padding) is not None:  # which is a document of its own
        return torch.where(places < padding[:, None], places, places - padding[:, None])
    return places


def contexts(
    config: Architecture,
    positions: Tensor,
    starts: Tensor | None,
    cache: list[KVCache] | None,
    kernels: Kernels = PLAIN,
    ids: Tensor | None = None,
    sequence: SequenceShard = WHOLE_SEQUENCE,
) -> list[Context]:
    """Return each layer's context. Without `ids`, the positions stand in for the tokens.

    Rotations are those of the `sequence`'s own tokens, and masks those of all.
    """
    ropes = [config.rope_of(layer) for layer in range(config.layers)]
    own = sequence.local_chunk(positions)
    rotations = {rope: rotation_at(config, own, rope) if rope else None for rope in dict.fromkeys(ropes)}
    windows = [config.window_of(layer) for layer in range(config.layers)]
    past = cache[0].length if cache else 0
    prepare, settings = kernels.attention.prepare, settings_of(config)
    ids = positions % max(1, config.vocab_size) if ids is None else ids
    starts = cache[0].padding if cache and starts is None else starts
    own_ids, carry = sequence.local_chunk(ids), dict[str, Tensor]()
    masks = {window: prepare(mask_of(positions, past, window, starts), len(ids), settings) for window in set(windows)}
    return [
        Context(
            rotations[ropes[layer]],
            CachedMask(masks[window], cache[layer]) if cache else masks[window],
            torch.full((), 1 / (layer + 1), device=positions.device) if config.scale_by_inverse_layer else None,
            cache[layer] if cache else None,
            own_ids,
            carry,
            own,
        )
        for layer, window in enumerate(windows)
    ]


def mask_of(positions: Tensor, past: int, window: int | None, starts: Tensor | None) -> Mask:
    keys = past + positions.shape[1]
    # A token's position is also the distance to its document's start.
    first = torch.arange(past, keys, device=positions.device) - positions.clamp(max=(window or keys) - 1)
    return Mask(first, keys, window if window and window < keys else None, starts is not None)


def settings_of(config: Architecture) -> Settings:
    return Settings(config.attention_scale, config.attention_cap, config.dropout_of("attention"))


def rotation_at(config: Architecture, positions: Tensor, rope: Rope | None = None) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines, always in fp32: bf16 cannot tell position 256 from 257."""
    size = config.rotary_size
    base, scaling = rope or Rope(config.rope_base, config.rope_scaling)
    frequencies = 1 / base ** (torch.arange(0, size, 2, device=positions.device).float() / size)
    if scaling is not None:
        kept = torch.zeros_like(frequencies)
        if scaling.kind == "llama3":
            rotations = scaling.original_context / (2 * math.pi / frequencies)
            span = scaling.high_freq_factor - scaling.low_freq_factor
            kept = ((rotations - scaling.low_freq_factor) / span).clamp(0, 1)
        elif scaling.kind == "yarn":
            first, last = _yarn_ramp(scaling, base, size)
            kept = 1 - ((torch.arange(size // 2, device=positions.device) - first) / (last - first)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    angles = positions[:, :, None, None].float() * frequencies
    if scaling is None or scaling.kind != "yarn":
        return angles.cos(), angles.sin()
    gain = scaling.attention_factor or yarn_gain(scaling.factor)
    return angles.cos() * gain, angles.sin() * gain


def _yarn_ramp(scaling: RopeScaling, base: float, size: int) -> tuple[float, float]:
    """Return YaRN's ramp: the last pair of elements whose frequency is kept, and the first that is slowed fully."""
    first, last = (
        size * math.log(scaling.original_context / (2 * math.pi * rotations)) / (2 * math.log(base))
        for rotations in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    return float(first), last + 0.001 if first == last else last


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE. Element i turns with element i + half, which is how Hugging Face weights pair them."""
    half = cos.shape[-1]
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)


class Attend(Computing):
    """softmax(q k) v on tensors [B, T, H, head]. Scores and softmax are fp32 on every path."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.scale, self.cap, self.dropout, self.share = settings_of(config)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask | CachedMask) -> Tensor:
        if isinstance(mask, CachedMask):
            k, v = (k, v) if mask.cache.holds(k) else mask.cache.extend(k, v)
            mask = mask.mask
        if not torch.is_autocast_enabled(q.device.type):
            return self._attend(q, k, v, mask)
        low = torch.get_autocast_dtype(q.device.type)
        with torch.autocast(q.device.type, enabled=False):  # which would lower the scores too
            return self._attend(q.to(low), k.to(low), v.to(low), mask)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
        settings = Settings(self.scale, self.cap, self.dropout if self.training else 0.0, self.share)
        return self.kernels.attention.attend(q, k, v, mask, settings)

    def scores(self, q: Tensor, k: Tensor, mask: AttentionMask) -> Tensor:
        """Return what goes into the softmax [B, H, T, keys]."""
        return scores(q, k, mask, Settings(self.scale, self.cap))

    def largest_scores(self, q: Tensor, k: Tensor, mask: AttentionMask) -> Tensor:
        """Return the largest attention logit of each query and head [B, T, H].

        It takes a few queries and one key head at a time, to bound the memory.
        """
        found = []
        for start in range(0, q.shape[1], PROBED_QUERIES):
            rows = slice(start, min(start + PROBED_QUERIES, q.shape[1]))
            seen = k.shape[1] - q.shape[1] + rows.stop
            if isinstance(mask, Tensor):
                flags = mask[:, :, rows, :seen]
            else:
                first = q.new_zeros(1, q.shape[1], dtype=torch.long) if mask is None else mask.first
                flags = dense_mask(first[:, rows], seen)
            groups = zip(q[:, rows].chunk(k.shape[2], 2), k[:, :seen].split(1, 2))
            found.append(torch.cat([self.scores(queries, keys, flags).amax(-1) for queries, keys in groups], 1).mT)
        return torch.cat(found, 1)
