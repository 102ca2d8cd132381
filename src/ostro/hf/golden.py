"""Golden logits in MaxText's format: JSON Lines with `prompt`, `tokens` [T] and `logits` [T][vocabulary]."""

import json
from pathlib import Path

import torch

from ostro.config.architecture import Architecture
from ostro.data.streams import UNPACKING_ERRORS, open_text
from ostro.errors import InputError
from ostro.files import replacing
from ostro.hf.verification import Trace

PROMPTS = ("I love to", "Today is a", "The river that runs through the old town freezes in")


def read_golden(path: Path, model: Architecture) -> list[Trace]:
    try:
        with open_text(path, None) as (lines, _):
            traces = [_parse(line, model, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
    except (*UNPACKING_ERRORS, UnicodeError) as error:
        raise InputError(f"Cannot read the golden file {path}: {error}") from None
    if not traces:
        raise InputError(f"The golden file {path} is empty.")
    return traces


def _parse(line: str, model: Architecture, place: str) -> Trace:
    try:
        record = json.loads(line)
        tokens = list(record["tokens"])
        logits = torch.tensor(record["logits"], dtype=torch.float32)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{place}: expected JSON with `tokens` and `logits` ({type(error).__name__}: {error})."
        ) from None
    # More columns than the vocabulary are padding.
    if logits.dim() != 2 or len(logits) != len(tokens) or logits.shape[1] < model.vocab_size:
        raise InputError(f"{place}: the logits are {tuple(logits.shape)}, not ({len(tokens)}, {model.vocab_size}).")
    if not logits[:, : model.vocab_size].isfinite().all():
        raise InputError(f"{place}: a logit is not finite, so this is no reference. Write the file again.")
    if strange := [token for token in tokens if type(token) is not int]:
        raise InputError(f"{place}: the tokens must be whole numbers, and one is {str(strange[0])[:40]!r}.")
    if not all(0 <= token < model.vocab_size for token in tokens) or len(tokens) > model.context:
        raise InputError(f"{place}: the tokens do not fit this model's vocabulary and context.")
    return Trace(tokens, logits)


def write_golden(path: Path, prompts: list[str], traces: list[Trace]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for prompt, trace in zip(prompts, traces):
            file.write(json.dumps({"prompt": prompt, "tokens": trace.tokens, "logits": trace.logits.tolist()}) + "\n")
