"""Sampling, with a key-value cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from ostro.evals.scoring import Scorer
from ostro.model.attention import KeyValues


@torch.no_grad()
def generate(
    scorer: Scorer,
    prompt: str,
    max_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    is_enough: Callable[[str], bool] | None = None,
) -> str:
    """What follows `prompt`, up to an EOS. At temperature 0 each token is the likeliest.

    When the window is full, its later half is read again and generation goes on from there.
    """
    tokenizer, generator = scorer.tokenizer, torch.Generator().manual_seed(seed)
    ids = tokenizer.prefix + tokenizer.encode(prompt) or [tokenizer.eos_id]
    # Decoding from just before the new tokens keeps the space that some tokenizers drop from a first word.
    context = len(ids) - 1 if prompt else len(ids)
    known = len(tokenizer.decode(ids[context:]))
    cache, unread = [KeyValues() for _ in scorer.model.blocks], ids[-scorer.window :]
    for _ in range(max_tokens):
        if cache[0].length + len(unread) > scorer.window:
            cache, unread = [KeyValues() for _ in cache], ids[-scorer.window // 2 :]
        logits = scorer.model(torch.tensor([unread], device=scorer.device), cache=cache, last_only=True)
        # A model may have more rows than its tokenizer has tokens; those are never drawn.
        token = _draw(logits[0, 0, : tokenizer.size].cpu(), temperature, top_k, generator)
        unread = [scorer.world.from_leader(token)]
        if unread == [tokenizer.eos_id]:
            break
        ids = ids + unread
        if is_enough and is_enough(tokenizer.decode(ids[context:])[known:]):
            break
    return tokenizer.decode(ids[context:])[known:]


def _draw(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator) -> int:
    if temperature == 0 or not logits.isfinite().all():
        return int(logits.argmax())
    if top_k is not None and top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    return int(torch.multinomial(((logits - logits.max()).double() / temperature).softmax(0), 1, generator=generator))
