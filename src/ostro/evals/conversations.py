"""The loss on the assistant's turns of conversations, each scored alone."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from ostro.config.data import IGNORED, Source
from ostro.config.recipe import EvalTask
from ostro.data.batches import Batch
from ostro.data.chat.encoding import ChatEncoder, Rendered
from ostro.data.chat.template import ChatTemplate
from ostro.data.locate import File
from ostro.data.readers.conversations import ChatReader
from ostro.errors import InputError
from ostro.evals.scoring import Scorer, perplexity

log = logging.getLogger("ostro")
CONVERSATIONS_AT_ONCE = 1024


def score_conversations(task: EvalTask, source: Source, files: list[File], scorer: Scorer) -> dict[str, Any]:
    """One that is longer than the window is counted and left out, as in training."""
    encoder = ChatEncoder(ChatTemplate(scorer.tokenizer))
    rendered = islice(_rendered(source, files, encoder), task.limit)
    nats = 0.0
    counts = dict.fromkeys(("items", "targets", "too_long"), 0)
    while some := list(islice(rendered, CONVERSATIONS_AT_ONCE)):
        fitting = [_batch(*each) for each in encoder.encode_batch(some) if len(each[0]) <= scorer.window + 1]
        for loss, targets, _ in scorer.score_batches(task.label, [1] * len(fitting), fitting.__getitem__).tolist():
            nats += loss
            counts["targets"] += int(targets)
        counts["items"] += len(fitting)
        counts["too_long"] += len(some) - len(fitting)
    if not counts["targets"]:
        raise InputError(f"{task.label}: no conversation in {source.location} has an answer and fits the window.")
    if counts["too_long"]:
        log.warning("%d conversation(s) are longer than the window, and are left out.", counts["too_long"])
    date = f"; the template's date is {encoder.template.date}" if encoder.template.date else ""
    protocol = f"each conversation alone; the assistant's turns are scored{date}"
    loss = nats / counts["targets"]
    return {"protocol": protocol, "loss": loss, "perplexity": perplexity(loss), **counts}


def _rendered(source: Source, files: list[File], encoder: ChatEncoder) -> Iterator[Rendered]:
    for file in files:
        yield from (parts for _, parts in ChatReader(file, source, encoder) if isinstance(parts, Rendered))


def _batch(ids: list[int], mask: bytearray) -> Batch:
    tokens = np.array([ids], np.int64)
    return Batch(tokens[:, :-1], np.where(np.array(mask, np.bool_), tokens, IGNORED)[:, 1:], None)
