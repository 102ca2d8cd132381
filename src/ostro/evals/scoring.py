"""Scores tokens with a model, shared out over the ranks: log-likelihoods, validation loss and conversations.

Batches never depend on the number of ranks, and exactly one rank computes each result, so totals are bitwise identical
on any number.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ostro.config.data import IGNORED, Source
from ostro.config.recipe import EvalTask, ResolvedRecipe
from ostro.data.batches import Batch
from ostro.data.chat.encoding import ChatEncoder, Rendered
from ostro.data.checks import MAX_TOO_LONG
from ostro.data.corpus import Corpus
from ostro.data.readers.conversations import ChatReader
from ostro.data.sources import File
from ostro.data.tokenizer import Tokenizer
from ostro.data.validation import read_validation, windows_of
from ostro.errors import InputError
from ostro.evals.statistics import PER_ITEM
from ostro.model.transformer import Transformer
from ostro.ops.arithmetic import arithmetic
from ostro.progress import Progress
from ostro.runtime.world import World, on_device

log = logging.getLogger("ostro")


BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
WINDOWS_AT_ONCE = 4096
CONVERSATIONS_AT_ONCE = 1024


def perplexity(loss: float) -> float:
    return math.exp(loss) if not loss > 700 else math.inf


class Request(NamedTuple):
    tokens: list[int]
    scored: int  # how many of the last tokens are targets


@dataclass(frozen=True)
class Scorer:
    model: Transformer
    tokenizer: Tokenizer
    world: World
    device: torch.device
    window: int  # the most tokens that the model is shown at once
    spare_rows: bool = False  # whether lm-eval may draw rows that have no token, as it does from an imported model
    source: Any = None  # what `api.load` has opened

    def __fspath__(self) -> str:
        return self.source.name

    def check_ids(self, ids: list[int]) -> None:
        if (highest := max(ids, default=0)) >= (rows := self.model.config.vocab_size):
            raise InputError(
                f"The text has the token {self.tokenizer.decode([highest])!r}, number {highest}, but the model has "
                f"a vocabulary of {rows:,}. Check that the tokenizer is the model's own."
            )

    @torch.no_grad()
    def score_batches(
        self,
        label: str,
        sizes: list[int],
        batch_at: Callable[[int], Batch],
        watcher: Callable[[Batch], None] | None = None,
    ) -> Tensor:
        """Return [rows, 3] over all batches: each row's summed loss, target count and count of greedy hits."""
        edges = np.cumsum([0, *sizes])
        progress = Progress(label, len(sizes), quiet=True)
        totals = torch.zeros(int(edges[-1]), 3, dtype=torch.float64, device=self.device)
        for index, real in self.world.accumulation_steps(len(sizes)):
            batch = batch_at(index) if real else batch_at(index).as_dummy()
            if watcher:
                watcher(batch)
            inputs, targets, starts = on_device(batch, self.device)
            losses, likeliest = self.model.score(inputs, targets, starts)
            if real:
                columns = [each.sum(1, dtype=torch.float64) for each in (losses, targets != IGNORED, likeliest)]
                totals[edges[index] : edges[index + 1]] = torch.stack(columns, 1)
            progress.update(min(index + self.world.size, len(sizes)))
        return self.world.reduce(totals)

    def log_likelihoods(self, requests: list[Request], label: str) -> list[tuple[float, bool]]:
        """Return each request's log-likelihood, and whether greedy decoding gives its targets.

        A request that is too long loses its first tokens. Requests are batched by length.
        """
        if (longest := max((request.scored for request in requests), default=0)) > self.window:
            raise InputError(f"{label} has a target of {longest} tokens, and the window is only {self.window}.")
        if not all(0 <= scored < len(tokens) for tokens, scored in requests):
            raise InputError(f"{label} has a request with no token before its targets. Begin it with a start token.")
        requests = [Request(tokens[-self.window - 1 :], scored) for tokens, scored in requests]
        self.check_ids([max(request.tokens) for request in requests])
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].tokens))
        budget = BATCH_TOKENS[arithmetic().sizes_for(self.device.type)]
        groups = list(_grouped([requests[index] for index in order], budget))
        totals = self.score_batches(label, [len(group) for group in groups], lambda index: _padded(groups[index]))
        results: list[Any] = [None] * len(requests)
        for index, (loss, targets, likeliest) in zip(order, totals.tolist()):
            results[index] = -loss, likeliest == targets
        return results

    @torch.no_grad()
    def token_logprobs(self, documents: list[list[int]]) -> list[list[float]]:
        """Return the log-probability of each token of each document, after a start token and in rolling windows."""
        self.check_ids([max(each, default=0) for each in documents])
        start, found = self.tokenizer.start_id, [list[float]() for _ in documents]
        requests = [
            (owner, each) for owner, tokens in enumerate(documents) for each in self._windows(start, tokens, None)
        ]
        # A document's windows are of one length, and so stay in order.
        requests.sort(key=lambda pair: -len(pair[1].tokens))
        owners = iter(owner for owner, _ in requests)
        for group in _grouped([each for _, each in requests], BATCH_TOKENS[self.device.type]):
            inputs, targets, _ = on_device(_padded(group), self.device)
            for losses, row in zip(self.model.score(inputs, targets)[0], targets):
                found[next(owners)] += (-losses[row != IGNORED]).tolist()
        return found

    def rolling_log_likelihoods(
        self, documents: list[list[int]], label: str, stride: int | None = None, start: int | None = None
    ) -> list[float]:
        """Return each document's log-likelihood by rolling windows, after one start token that is not scored.

        The first window scores all that it holds. Each later one scores `stride` more tokens, and is
        filled up with those before them.
        """
        start = self.tokenizer.start_id if start is None else start
        windows = (
            (owner, request) for owner, each in enumerate(documents) for request in self._windows(start, each, stride)
        )
        totals = [0.0] * len(documents)
        while some := list(islice(windows, WINDOWS_AT_ONCE)):
            for (owner, _), (likelihood, _) in zip(some, self.log_likelihoods([pair[1] for pair in some], label)):
                totals[owner] += likelihood
        return totals

    def _windows(self, start: int, document: list[int], stride: int | None) -> Iterator[Request]:
        tokens = [start, *document]
        done = 0
        while done < len(document):
            end = min(len(document), done + (stride if stride and done else self.window))
            yield Request(tokens[max(0, end - self.window) : end + 1], end - done)
            done = end


def _grouped(longest_first: list[Request], budget: int) -> Iterator[list[Request]]:
    start = 0
    while start < len(longest_first):
        rows = max(1, budget // len(longest_first[start].tokens))
        yield longest_first[start : start + rows]
        start += rows


def _padded(group: list[Request]) -> Batch:
    """Batch requests with padding on the right, where causal attention never looks."""
    shape = len(group), max(1, len(group[0].tokens) - 1)
    inputs = np.zeros(shape, np.int64)
    targets = np.full(shape, IGNORED, np.int64)
    for row, (tokens, scored) in enumerate(group):
        length = len(tokens) - 1
        inputs[row, :length] = tokens[:-1]
        targets[row, length - scored : length] = tokens[len(tokens) - scored :]
    return Batch(inputs, targets, None)


def validate(
    scorer: Scorer, recipe: ResolvedRecipe, corpus: Corpus, name: str, watcher: Callable[[Batch], None] | None = None
) -> dict[str, Any]:
    """Compute the loss on a validation set, packed as in training."""
    stream = corpus.validation[name]
    is_packed, windows = recipe.data.packs(stream.is_chat), windows_of(recipe, stream)
    size = recipe.train.micro_batch_size
    groups = [windows[start : start + size] for start in range(0, len(windows), size)]

    def batch_at(index: int) -> Batch:
        return read_validation(recipe, corpus, name, groups[index])

    rows = scorer.score_batches(f"validating {name}", [len(group) for group in groups], batch_at, watcher).tolist()
    targets = int(sum(row[1] for row in rows))
    loss = sum(row[0] for row in rows) / max(targets, 1)
    unit = "conversations" if stream.is_chat else "documents"
    scored = "the assistant's turns are scored" if stream.is_chat else "EOS is scored and BOS is not"
    protocol = f"{'whole ' if is_packed else ''}{unit} packed into windows of {recipe.data.seq_len}; {scored}"
    return {
        "task": "validation",
        "name": name,
        "protocol": protocol,
        "loss": loss,
        "perplexity": perplexity(loss),
        "targets": targets,
    }


def score_conversations(task: EvalTask, source: Source, files: list[File], scorer: Scorer) -> dict[str, Any]:
    """Compute the loss on the assistant's turns, with each conversation scored alone.

    One that is longer than the window is counted and left out, as in training.
    """
    encoder = ChatEncoder.as_trained(scorer.tokenizer)
    records = (parts for file in files for _, parts in ChatReader(file, source, encoder))
    rendered = islice((parts for parts in records if isinstance(parts, Rendered)), task.limit)
    nats, items, too_long = 0.0, [], 0
    while some := list(islice(rendered, CONVERSATIONS_AT_ONCE)):
        fitting = [_batch(*each) for each in encoder.encode_batch(some) if len(each[0]) <= scorer.window + 1]
        for loss, targets, _ in scorer.score_batches(task.label, [1] * len(fitting), fitting.__getitem__).tolist():
            nats += loss
            items.append({"loss": loss / max(1, targets), "targets": int(targets)})
        too_long += len(some) - len(fitting)
    counts = {"items": len(items), "targets": sum(item["targets"] for item in items), "too_long": too_long}
    if not counts["targets"]:
        raise InputError(f"{task.label}: no conversation in {source.location} has an answer and fits the window.")
    if too_long > MAX_TOO_LONG * (len(items) + too_long) and source.on_error == "stop":
        raise InputError(f"{task.label}: {too_long} conversation(s) exceed the window. Raise that, or leave them out.")
    if too_long:
        log.warning("%d conversation(s) are longer than the window, and are left out.", too_long)
    date = f"; the template's date is {encoder.template.date}" if encoder.template.date else ""
    protocol = f"each conversation alone; the assistant's turns are scored{date}"
    loss = nats / counts["targets"]
    return {"protocol": protocol, "loss": loss, "perplexity": perplexity(loss), **counts, PER_ITEM: items}


def _batch(ids: list[int], mask: bytearray) -> Batch:
    tokens = np.array([ids], np.int64)
    return Batch(tokens[:, :-1], np.where(np.array(mask, np.bool_), tokens, IGNORED)[:, 1:], None)


def start_token(tokenizer: Tokenizer) -> int:
    """Return the token that lm-eval puts before a text with no context: the BOS, even if never added, or the EOS."""
    return tokenizer.backend.token_to_id(tokenizer.named_bos or tokenizer.eos)


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool | None = None) -> list[int]:
    """Tokenize as lm-eval's transformers back end does, which the built-in copies of its tasks follow."""
    if add_special_tokens is None:
        add_special_tokens = not text.startswith(tokenizer.named_bos or tokenizer.eos)
    ids = tokenizer.encode_prompt(text)
    return tokenizer.prefix + ids + tokenizer.suffix if add_special_tokens else ids
