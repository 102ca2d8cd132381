"""Generates text: prompts and chats in, samples out."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ostro.data.chat.conversations import Conversation, Unusable
from ostro.data.chat.encoding import ChatEncoder, template_ends
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError
from ostro.evals.sampler import Sampling, Sequence, sample_all
from ostro.evals.scoring import Scorer
from ostro.hf.config import as_list, generation_settings
from ostro.seeds import derive_seed

log = logging.getLogger("ostro")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CLOSED_UP_LENGTH = len(" n't")
_DECODED_BEFORE = 16  # tokens of a prompt, which is more than any decoder looks back


@dataclass(frozen=True)
class Sample:
    text: str  # without the token that ended it
    tokens: list[int]  # with that token
    logprobs: list[float]  # of each token, by the model itself, before any temperature or filter


class Prompt(NamedTuple):
    ids: list[int]
    ends: set[int]  # the tokens that end its continuation
    is_empty: bool = False

    def text_of(self, tokenizer: Tokenizer, new: list[int]) -> str:
        """Decode a continuation after the prompt, which keeps the space that some tokenizers drop from a first word."""
        shown = [] if self.is_empty else self.ids[-_DECODED_BEFORE:]
        new = new[:-1] if new and new[-1] in self.ends else new
        known, whole = tokenizer.decode(shown), tokenizer.decode(shown + new)
        return whole[len(known) :] if whole.startswith(known) else tokenizer.decode(new)


def end_tokens(tokenizer: Tokenizer) -> set[int]:
    return {tokenizer.eos_id, *as_list(generation_settings(tokenizer).get("eos_token_id"))}


def prompt_of(scorer: Scorer, asked: str | Conversation) -> Prompt:
    tokenizer = scorer.tokenizer
    if isinstance(asked, str):
        ids = tokenizer.prefix + tokenizer.encode_prompt(asked) or [tokenizer.eos_id]
        return Prompt(ids, end_tokens(tokenizer), not asked)
    ids, end_of_turn = _chat_prompt(scorer, asked)
    return Prompt(ids, end_tokens(tokenizer) | end_of_turn)


def continuations(
    scorer: Scorer, prompts: list[Prompt], keys: list[int], max_tokens: list[int], sampling: Sampling
) -> list[Sequence]:
    """Sample a continuation of each prompt. Rows of the model that have no token are never drawn."""
    sequences = list(map(Sequence, [each.ids for each in prompts], keys, max_tokens))
    ends = {id(sequence): prompt.ends for sequence, prompt in zip(sequences, prompts)}
    sample_all(scorer, sequences, sampling, scorer.tokenizer.size, lambda each: each.tokens[-1] in ends[id(each)])
    return sequences


def sample(
    scorer: Scorer, asked: list[str | Conversation], samples: int, max_tokens: int, sampling: Sampling, seed: int
) -> list[list[Sample]]:
    prompts = [prompt for each in asked for prompt in [prompt_of(scorer, each)] * samples]
    keys = [derive_seed(seed, "sample", *divmod(row, samples)) for row in range(len(prompts))]
    sequences = continuations(scorer, prompts, keys, [max_tokens] * len(prompts), sampling)
    found = [
        Sample(prompt.text_of(scorer.tokenizer, each.tokens), each.tokens, each.logprobs)
        for prompt, each in zip(prompts, sequences)
    ]
    return [found[first : first + samples] for first in range(0, len(found), samples)]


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
    tokenizer, own = scorer.tokenizer, generation_settings(scorer.tokenizer)
    settings = {key: own.get(key) for key in ("repetition_penalty", "suppress_tokens")}
    sampling = Sampling.of(settings | {"temperature": temperature, "top_k": top_k})
    start, sent = prompt_of(scorer, prompt), 0

    def has_ended(sequence: Sequence) -> bool:
        nonlocal sent
        if stream and (piece := _stable_text(tokenizer, start, sequence.tokens)[sent:]):
            stream(piece)
            sent += len(piece)
        return sequence.tokens[-1] in start.ends

    sequence = Sequence(start.ids, derive_seed(seed, "sample", 0, 0), max_tokens)
    sample_all(scorer, [sequence], sampling, tokenizer.size, has_ended)
    text = start.text_of(tokenizer, sequence.tokens)
    if stream and text[sent:]:
        stream(text[sent:])
    return text


def _chat_prompt(scorer: Scorer, chat: Conversation) -> tuple[list[int], set[int]]:
    """Return a chat's tokens up to the assistant's next turn, and the token that ends a turn, if there is one."""
    encoder = ChatEncoder.as_trained(scorer.tokenizer)
    try:
        ids = encoder.encode_prompt(chat)
    except Unusable as error:
        raise InputError(f"The chat cannot be rendered: {error}.") from None
    if not ids:
        raise InputError("The chat template gives no text for this chat.")
    if len(ids) > scorer.window:
        log.warning("The chat has %d tokens, and the model sees only the last %d.", len(ids), scorer.window)
    return ids, template_ends(encoder)


def _stable_text(tokenizer: Tokenizer, prompt: Prompt, new: list[int]) -> str:
    """Return the part of the continuation that no later token can change.

    That leaves out a character that lacks bytes, a run of byte tokens, and a space that a clean-up may yet remove.
    """
    if _BYTE_TOKEN.fullmatch(tokenizer.backend.id_to_token(new[-1]) or ""):
        return ""
    text = prompt.text_of(tokenizer, new).rstrip("\N{REPLACEMENT CHARACTER}")
    return text[:-_CLOSED_UP_LENGTH] if tokenizer.settings.get("clean_up_tokenization_spaces") else text
