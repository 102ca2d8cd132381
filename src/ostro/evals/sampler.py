"""The sampler: many sequences at a time, with a KV cache of fixed size.

Prompts are padded on the left, so that every row writes its next key at one place. Each token is drawn by a number
that follows from its sequence's key and its position, whatever else is in the batch.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import BeforeValidator, Field, ValidationError
from torch import Tensor

from ostro.config.fields import Amount, Natural, Positive, Section, Share
from ostro.errors import InputError
from ostro.evals.scoring import Scorer
from ostro.hf.config import as_list
from ostro.model.attention import KVCache
from ostro.model.transformer import Transformer
from ostro.progress import Progress

MAX_ROWS = 128  # in a batch
CACHE_BYTES = {"cpu": 2**29, "cuda": 2**33}  # of a batch
MAX_RESERVED = 1024  # new tokens that a cache has room for at first; beyond them it doubles
CHECKED_LENGTH = 24
TOLERANCE = 1e-4  # of the logits' spread
_Ids = Annotated[list[int], BeforeValidator(as_list), Field(default_factory=list)]


class Sampling(Section):
    """Sampling settings, under transformers' names. Temperature 0 is greedy decoding."""

    temperature: Amount = 0.0
    top_k: Natural = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Positive = 1.0
    suppress_tokens: _Ids
    eos_token_id: _Ids
    as_policy: bool = False  # whether to record entropies too, and all at the temperature

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Sampling":
        try:
            return cls(**{key: settings[key] for key in SETTINGS if settings.get(key) is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"The generation setting {first['loc'][0]} is {first['input']!r}: {first['msg']}."
            ) from None


SETTINGS = Sampling.model_fields.keys() - {"as_policy"}


@dataclass
class Sequence:
    """A prompt, and what has been sampled after it."""

    prompt: list[int]
    key: int  # of its random numbers
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the model's own, before any temperature or filter
    entropy: float = 0.0  # summed over its tokens; only `as_policy`
    first: int = 0  # of its prompt and its tokens, the first that is still in the window

    @property
    def seen(self) -> list[int]:
        return [*self.prompt, *self.tokens][self.first :]


class Abilities(NamedTuple):
    caches: bool
    pads: bool  # and its cache's rows can be chosen anew


@torch.no_grad()
def sample_all(
    scorer: Scorer, sequences: list[Sequence], sampling: Sampling, rows: int, has_ended: Callable[[Sequence], bool]
) -> None:
    """Extend each sequence, from the first `rows` of the vocabulary, until it `has_ended` or has its `max_tokens`."""
    scorer.check_ids([max(each.prompt, default=0) for each in sequences])
    longest = max((len(each.prompt) + each.max_tokens for each in sequences), default=0)
    abilities = abilities_of(scorer.model, scorer.device, min(scorer.window, longest))
    progress, done = Progress("sampling", len(sequences), quiet=True), 0
    for each in sequences:
        each.first = max(0, len(each.prompt) - scorer.window)
    for batch in _batches([each for each in sequences if each.max_tokens], scorer, abilities.pads):
        _sample_batch(scorer, batch, sampling, rows, has_ended, abilities)
        progress.update(done := done + len(batch))


def _batches(sequences: list[Sequence], scorer: Scorer, pads: bool) -> Iterator[list[Sequence]]:
    config = scorer.model.config
    tokens = CACHE_BYTES[scorer.device.type] // (8 * config.layers * config.kv_heads * config.head_size)
    longest_first = sorted(sequences, key=lambda each: -len(each.seen))
    for _, alike in groupby(longest_first, lambda each: pads or len(each.seen)):
        waiting = list(alike)
        while waiting:
            length = min(scorer.window, len(waiting[0].seen) + waiting[0].max_tokens)
            size = max(1, min(MAX_ROWS, tokens // length))
            yield waiting[:size]
            del waiting[:size]


def _sample_batch(
    scorer: Scorer,
    batch: list[Sequence],
    sampling: Sampling,
    rows: int,
    has_ended: Callable[[Sequence], bool],
    abilities: Abilities,
) -> None:
    """Sample a batch to its end. When a row's window is full, its later half is read again."""
    generators = {id(each): np.random.Generator(np.random.Philox(key=each.key)) for each in batch}
    live = set(generators)
    decoder = None
    while live:
        if abilities.pads and decoder and 4 * len(live) <= 3 * len(batch):  # which pays for copying the cache
            decoder.select([row for row, each in enumerate(batch) if id(each) in live])
            batch = [each for each in batch if id(each) in live]
        if decoder and decoder.length >= scorer.window and len(live) < len(batch):  # a row that has ended runs on
            decoder = None
        for each in batch:
            if (length := len(each.prompt) + len(each.tokens)) - each.first > scorer.window:
                each.first, decoder = length - (scorer.window + 1) // 2, None
        if decoder is None or not abilities.caches:
            batch = [each for each in batch if id(each) in live]
            room = min(MAX_RESERVED, scorer.window, max(each.max_tokens - len(each.tokens) for each in batch))
            decoder = _Decoder(scorer.model, scorer.device, abilities)
            logits = decoder.begin([each.seen for each in batch], room)
        else:
            logits = decoder.step([each.tokens[-1] for each in batch])
        logits = logits.cpu()
        chosen = draw(logits[:, :rows], batch, sampling, [generators[id(each)].random() for each in batch])
        logprobs = (logits / sampling.temperature if sampling.as_policy else logits).log_softmax(1)
        entropies = -torch.linalg.vecdot(logprobs.exp(), logprobs) if sampling.as_policy else torch.zeros(len(batch))
        found = [each.tolist() for each in (chosen, logprobs.gather(1, chosen[:, None])[:, 0], entropies)]
        for each, token, logprob, entropy in zip(batch, *scorer.world.broadcast(found)):
            if id(each) in live:
                each.tokens.append(token)
                each.logprobs.append(logprob)
                each.entropy += entropy
                if has_ended(each) or len(each.tokens) == each.max_tokens:
                    live.remove(id(each))


class _Decoder:
    """Gives the next token's logits [rows, V] for a batch of sequences."""

    def __init__(self, model: Transformer, device: torch.device, abilities: Abilities) -> None:
        self.model, self.device, self.abilities = model, device, abilities
        self.cache: list[KVCache] | None = None

    def begin(self, rows: list[list[int]], room: int) -> Tensor:
        """Read the prompts, each distinct one once, with room in the cache for so many more tokens."""
        distinct = list(map(list, dict.fromkeys(map(tuple, rows)))) if self.abilities.pads else rows
        length = max(map(len, distinct))
        lacking = [length - len(row) for row in distinct]
        ids = torch.tensor([[0] * count + row for count, row in zip(lacking, distinct)], device=self.device)
        if self.abilities.caches:
            padding = torch.tensor(lacking, device=self.device) if any(lacking) else None
            self.cache = [KVCache(length + room, padding) for _ in self.model.blocks]
        logits = self.model(ids, cache=self.cache, last_only=True)[:, 0]
        if len(distinct) < len(rows):
            self.select(places := list(map(distinct.index, rows)))
            return logits[places]
        return logits

    @property
    def length(self) -> int:
        return self.cache[0].length if self.cache else 0

    def step(self, tokens: list[int]) -> Tensor:
        return self.model(torch.tensor(tokens, device=self.device)[:, None], cache=self.cache)[:, 0]

    def select(self, rows: list[int]) -> None:
        assert self.cache
        self.model.select_rows(self.cache, torch.tensor(rows, device=self.device))


def abilities_of(model: Transformer, device: torch.device, longest: int) -> Abilities:
    """Find by a dry run whether other people's code gives its own logits with a cache, and with padding too.

    A plug-in may reach back by any distance, so it is also tried on the `longest` sequence.
    """
    if model.config.is_built_in and not model.config.plugin_parts:
        return Abilities(True, True)
    lengths = [min(CHECKED_LENGTH, model.config.context)]
    lengths += [longest] if model.config.plugin_parts and longest > CHECKED_LENGTH else []
    precision, model.precision = model.precision, torch.float32  # or rounding would hide a small fault
    try:
        return min(_tried_abilities(model, device, length) for length in lengths)
    finally:
        model.precision = precision


def _tried_abilities(model: Transformer, device: torch.device, length: int) -> Abilities:
    if length < 8:
        return Abilities(False, False)
    ids = torch.randint(model.config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))

    def last_three(row: list[int]) -> Tensor:
        return torch.cat([model(torch.tensor([row[:end]], device=device), last_only=True) for end in (-2, -1, None)], 1)

    for abilities, skipped in ((Abilities(True, True), length // 3), (Abilities(True, False), 0)):
        rows = [ids[0].tolist(), *[ids[1, skipped:].tolist()] * 2]
        whole = torch.cat([last_three(row) for row in rows[:2]])[[0, 1, 1]]
        with suppress(Exception):
            decoder = _Decoder(model, device, abilities)
            found = [decoder.begin([row[:-2] for row in rows], 2)]
            found += [decoder.step([row[at] for row in rows]) for at in (-2, -1)]
            if (torch.stack(found, 1) - whole).abs().max() <= TOLERANCE * (whole - whole.mean((0, 1))).abs().max():
                return abilities
    return Abilities(False, False)


def draw(logits: Tensor, batch: list[Sequence], sampling: Sampling, uniforms: list[float]) -> Tensor:
    """Choose each row's token, by where its uniform number falls among the cumulative probabilities."""
    broken = ~logits.sum(1).isfinite()
    if (penalty := sampling.repetition_penalty) != 1:
        logits = logits.clone()
        for row, each in zip(logits, batch):
            seen = torch.tensor([token for token in {*each.prompt, *each.tokens} if token < len(row)], dtype=torch.long)
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    if suppressed := [token for token in sampling.suppress_tokens if 0 <= token < logits.shape[1]]:
        logits = logits.index_fill(1, torch.tensor(suppressed), -torch.inf)
    if sampling.temperature == 0:
        return logits.argmax(1)
    totals = chances(logits, sampling).cumsum(1)
    below = torch.tensor(uniforms).clamp(max=1 - 2**-23)[:, None] * totals[:, -1:]
    chosen = torch.searchsorted(totals, below, right=True)[:, 0]
    return chosen.where(~broken, logits.argmax(1)) if broken.any() else chosen


def chances(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return each token's sampling weight, after top-k, top-p and min-p in that order."""
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[..., -1:], -torch.inf)
    if sampling.temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    weights = logits.softmax(-1)
    if sampling.top_p < 1:
        falling, order = weights.sort(descending=True, stable=True)
        falling[..., 1:].masked_fill_(falling.cumsum(-1)[..., :-1] >= sampling.top_p, 0)
        weights = weights.scatter(-1, order, falling)
    return weights.masked_fill(weights < sampling.min_p * weights.amax(-1, True), 0) if sampling.min_p else weights
