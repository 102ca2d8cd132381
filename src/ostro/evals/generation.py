"""Sampling, with a KV cache."""

import logging
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, ValidationError
from torch import Tensor

from ostro.config.fields import Amount, Natural, Positive, Section, Share
from ostro.data.chat.conversations import Conversation, Unusable
from ostro.data.chat.encoding import ChatEncoder
from ostro.data.chat.template import ChatTemplate
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError
from ostro.evals.scoring import Scorer
from ostro.hf.config import as_list, generation_settings
from ostro.model.attention import KVCache

log = logging.getLogger("ostro")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CLOSED_UP_LENGTH = len(" n't")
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

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Sampling":
        try:
            return cls(**{key: settings[key] for key in cls.model_fields if settings.get(key) is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"The generation setting {first['loc'][0]} is {first['input']!r}: {first['msg']}."
            ) from None


def generate(
    scorer: Scorer,
    prompt: str | Conversation,
    max_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    stream: Callable[[str], None] | None = None,
) -> str:
    """Generate a text's continuation, or the assistant's next turn, up to any EOS. Temperature 0 is greedy.

    `stream` is given the same text in pieces, each as soon as no later token can change it.
    """
    tokenizer = scorer.tokenizer
    own = generation_settings(scorer.tokenizer)
    settings = {key: own.get(key) for key in ("repetition_penalty", "suppress_tokens", "eos_token_id")}
    sampling = Sampling.of(settings | {"temperature": temperature, "top_k": top_k})
    ends = {tokenizer.eos_id, *sampling.eos_token_id}
    if isinstance(prompt, str):
        ids = tokenizer.prefix + tokenizer.encode_prompt(prompt) or [tokenizer.eos_id]
    else:
        ids, end_of_turn = _chat_prompt(scorer, prompt)
        ends |= end_of_turn
    shown = ids if prompt else []
    new = list[int]()
    sent = 0
    # A model may have more rows than its tokenizer has tokens; those are never drawn.
    for token in islice(sample_tokens(scorer, ids, sampling, seed, tokenizer.size), max_tokens):
        if token in ends:
            break
        new.append(token)
        if stream and (piece := _stable_text(tokenizer, shown, new)[sent:]):
            stream(piece)
            sent += len(piece)
    text = _continuation(tokenizer, shown, new)
    if stream and text[sent:]:
        stream(text[sent:])
    return text


def _chat_prompt(scorer: Scorer, chat: Conversation) -> tuple[list[int], set[int]]:
    """Return a chat's tokens up to the assistant's next turn, and the token that ends a turn, if there is one."""
    template = ChatTemplate(scorer.tokenizer)
    try:
        ids = ChatEncoder(template).encode_prompt(chat)
    except Unusable as error:
        raise InputError(f"The chat cannot be rendered: {error}.") from None
    if not ids:
        raise InputError("The chat template gives no text for this chat.")
    if len(ids) > scorer.window:
        log.warning("The chat has %d tokens, and the model sees only the last %d.", len(ids), scorer.window)
    return ids, {scorer.tokenizer.backend.token_to_id(template.end_of_turn)} if template.end_of_turn else set()


def _stable_text(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Return the part of the continuation that no later token can change.

    That leaves out a character that lacks bytes, a run of byte tokens, and a space that a clean-up may yet remove.
    """
    if _BYTE_TOKEN.fullmatch(tokenizer.backend.id_to_token(new[-1]) or ""):
        return ""
    text = _continuation(tokenizer, prompt, new).rstrip("\N{REPLACEMENT CHARACTER}")
    return text[:-_CLOSED_UP_LENGTH] if tokenizer.settings.get("clean_up_tokenization_spaces") else text


def _continuation(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Decode the new tokens after the prompt, which keeps the space that some tokenizers drop from a first word."""
    known, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
    return whole[len(known) :] if whole.startswith(known) else tokenizer.decode(new)


@torch.no_grad()
def sample_tokens(scorer: Scorer, prompt: list[int], sampling: Sampling, seed: int, rows: int) -> Iterator[int]:
    """Yield sampled tokens without end, from the first `rows` of the vocabulary.

    When the window is full, its later half is read again and generation goes on from there.
    """
    scorer.check_ids(prompt)
    ids = list(prompt)
    generator = torch.Generator().manual_seed(seed)
    first = max(0, len(ids) - scorer.window)
    cache = _new_cache(scorer)
    while True:
        if len(ids) - first > scorer.window:
            first = len(ids) - (scorer.window + 1) // 2
            cache = _new_cache(scorer)
        unread = ids[first + (cache[0].length if cache else 0) :]
        logits = scorer.model(torch.tensor([unread], device=scorer.device), cache=cache, last_only=True)[0, 0]
        ids.append(scorer.world.broadcast_json(_draw(logits[:rows].cpu(), ids, sampling, generator)))
        yield ids[-1]


def _new_cache(scorer: Scorer) -> list[KVCache] | None:
    """Return empty KV caches, or None for plug-in parts, which may use earlier tokens in ways that no cache holds."""
    return None if scorer.model.config.plugin_parts else [KVCache() for _ in scorer.model.blocks]


def _draw(logits: Tensor, seen: list[int], sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        return int(logits.argmax())
    if (penalty := sampling.repetition_penalty) != 1:
        lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
        logits = torch.where(_among(seen, len(logits)), lowered, logits)
    if sampling.suppress_tokens:
        logits = logits.masked_fill(_among(sampling.suppress_tokens, len(logits)), -torch.inf)
    if sampling.temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial(chances(logits, sampling), 1, generator=generator))


def _among(ids: list[int], rows: int) -> Tensor:
    return torch.isin(torch.arange(rows), torch.tensor(ids))


def chances(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return each token's sampling weight, after top-k, top-p and min-p in that order."""
    if 0 < sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
    weights = ((logits - logits.max()).double() / sampling.temperature).softmax(0)
    if sampling.top_p < 1:
        falling, order = weights.sort(descending=True)
        weights[order[1:][falling.cumsum(0)[:-1] >= sampling.top_p]] = 0
    return weights.masked_fill(weights < sampling.min_p * weights.max(), 0)
