"""Evaluation tasks: the built-in perplexity, WikiText and LAMBADA, and the way to lm-eval's and a plug-in's."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from ostro.config.data import Source
from ostro.config.recipe import EvalTask
from ostro.data.downloads import Commits, commit_of
from ostro.data.pieces import encode_in_pieces
from ostro.data.readers import Reader
from ostro.data.readers.conversations import with_kind
from ostro.data.sources import File, locate
from ostro.errors import InputError
from ostro.evals import scoring
from ostro.evals.scoring import Request, Scorer, perplexity, score_conversations
from ostro.evals.statistics import PER_ITEM, standard_errors
from ostro.model.plugin_modules import seeded
from ostro.plugins.registry import bound, takes

_BEFORE_A_TITLE = re.compile(r"\n(?= *= [^=\n].* = *$)", re.MULTILINE)
_MARKS = [(r"\(", r"\)"), (r"\[", r"\]"), (r"\{", r"\}"), ('"', '"'), ("'", "'")]
Result = dict[str, Any]
Evaluate = Callable[[Scorer], Result]
DOCUMENTS_AT_ONCE = 4096
_RESERVED = ("task", "name", "window", "step", "tokens", "flops", "flops_non_embedding", "crc")


def prepare_task(task: EvalTask, usual_window: int, context: int, commits: Commits = commit_of) -> Evaluate:
    """Find the task's data now, so that a mistake shows before any model is run."""
    window = task.window or usual_window
    if window > context:
        raise InputError(f"{task.label}: a window of {window} exceeds the model's context of {context}.")
    if (task.stride or 0) > window:
        raise InputError(f"{task.label}: a stride of {task.stride} would skip tokens; the window is {window}.")
    if task.task.startswith("lm-eval:"):
        from ostro.evals.harness import prepare_harness_task

        evaluate = prepare_harness_task(task, window, commits)
    elif task.task in _TASKS:
        evaluate = _TASKS[task.task](task, commits)
    else:
        evaluate = _plugins_task(task)
    labels = {"task": task.task, "name": task.label, "window": window}

    def with_errors(scorer: Scorer) -> Result:
        result = evaluate(replace(scorer, window=window))
        items = result.pop(PER_ITEM, [])
        if task.per_item and not items:
            raise InputError(f"{task.label} has no score for each item. Leave per_item out.")
        return labels | result | standard_errors(items) | ({PER_ITEM: items} if task.per_item else {})

    return with_errors


def _located(task: EvalTask, commits: Commits, dataset: str = "", config: str = "") -> tuple[Source, list[File]]:
    if task.data:
        source = Source(path=task.data, field=task.field)
    else:
        source = Source(dataset=dataset, config=config, split="test", field=task.field)
        source = source.model_copy(update={"revision": commits(source)})
    return source, locate(source, "test")


def _texts(task: EvalTask, source: Source, files: list[File]) -> Callable[[], Iterator[tuple[str, bool]]]:
    """Return a function that reads the task's documents, each with whether it is an entire text file."""

    def read() -> Iterator[tuple[str, bool]]:
        for file in files:
            yield from (("".join(parts), file.format == "text") for _, parts in Reader(file, source))

    if next(read(), None) is None:
        raise InputError(f"{task.label}: there is no text in {source.location}.")
    return read


def _rolling(scorer: Scorer, texts: Iterator[tuple[str, str]], task: EvalTask, as_lm_eval: bool = False) -> Result:
    """Score the second text of each pair, and count words and bytes in the first."""
    nats, items = 0.0, []
    counts = dict.fromkeys(("items", "targets", "words", "bytes"), 0)
    start = scoring.start_token(scorer.tokenizer) if as_lm_eval else None
    while some := list(islice(texts, DOCUMENTS_AT_ONCE)):
        if as_lm_eval:
            documents = [scoring.encode(scorer.tokenizer, shown) for _, shown in some]
        else:
            documents = [encode_in_pieces(shown, scorer.tokenizer) for _, shown in some]
        likelihoods = scorer.rolling_log_likelihoods(documents, task.label, task.stride, start)
        nats -= sum(likelihoods)
        for each, tokens, (original, _) in zip(likelihoods, documents, some):
            size = len(original.encode())
            means = {"loss": -each / max(1, len(tokens)), "bits_per_byte": -each / max(1, size) / math.log(2)}
            items.append(means | {"targets": len(tokens), "bytes": size})
        counts["items"] += len(some)
        counts["targets"] += sum(map(len, documents))
        counts["words"] += sum(len(re.split(r"\s+", original)) for original, _ in some)
        counts["bytes"] += sum(len(original.encode()) for original, _ in some)
    loss = nats / max(1, counts["targets"])
    return {
        "loss": loss,
        "perplexity": perplexity(loss),
        "word_perplexity": perplexity(nats / counts["words"]),
        "bits_per_byte": nats / counts["bytes"] / math.log(2),
        **counts,
        PER_ITEM: items,
    }


def _perplexity(task: EvalTask, commits: Commits) -> Evaluate:
    source, files = _located(task, commits)
    if (source := with_kind(source, files)).chat:
        if task.stride:
            raise InputError(f"{task.label}: conversations are scored whole, so a stride has no effect. Leave it out.")
        return partial(score_conversations, task, source, files)
    read = _texts(task, source, files)

    def evaluate(scorer: Scorer) -> Result:
        protocol = f"each document alone, after one start token; stride {task.stride or scorer.window}; no EOS"
        return {"protocol": protocol} | _rolling(scorer, ((text, text) for text, _ in islice(read(), task.limit)), task)

    return evaluate


def _wikitext(task: EvalTask, commits: Commits) -> Evaluate:
    size = 103 if task.task.endswith("103") else 2
    read = _texts(task, *_located(task, commits, "EleutherAI/wikitext_document_level", f"wikitext-{size}-raw-v1"))
    pages = [page for text, whole in read() for page in (wikitext_pages(text) if whole else [text])][: task.limit]
    protocol = "lm-eval wikitext: by page, detokenized, rolling windows; words and bytes counted beforehand"

    def evaluate(scorer: Scorer) -> Result:
        texts = ((page, detokenize(page)) for page in pages)
        return {"protocol": protocol} | _rolling(scorer, texts, task, as_lm_eval=True)

    return evaluate


def wikitext_pages(raw: str) -> list[str]:
    """Split the raw file as the published pages are: at any line like a top-level title, less its line end."""
    return [page for page in _BEFORE_A_TITLE.split(raw) if page.strip()]


def detokenize(page: str) -> str:
    """Undo WikiText's tokenization as lm-eval does. The order of these steps is part of the protocol."""
    page = page.replace("s '", "s'")
    for sign in "-,.":
        page = page.replace(f" @{sign}@ ", sign)
    for sign in ":;.!?,":
        page = page.replace(f" {sign} ", f"{sign} ")
    for opening, closing in _MARKS:
        page = re.sub(rf"({opening})\s*([^{closing}]*?)\s*({closing})", r"\1\2\3", page)
    for depth in (4, 3, 2):
        page = page.replace(" ".join("=" * depth), "=" * depth)
    for spaced, plain in ((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")):
        page = page.replace(spaced, plain)
    return page


def _lambada(task: EvalTask, commits: Commits) -> Evaluate:
    read = _texts(task, *_located(task, commits, "EleutherAI/lambada_openai", "default"))
    lines = (line for text, whole in read() for line in (text.split("\n") if whole else [text]))
    passages = list(islice(filter(None, lines), task.limit))
    if lone := next((text for text in passages if not text.rpartition(" ")[0].strip()), None):
        raise InputError(f"{task.label}: a passage needs a context and a last word, but one is {lone[:60]!r}.")

    def evaluate(scorer: Scorer) -> Result:
        requests = []
        for text in passages:
            context = scoring.encode(scorer.tokenizer, text.rpartition(" ")[0].rstrip())
            word = scoring.encode(scorer.tokenizer, text)[len(context) :]
            if not word:
                raise InputError(f"{task.label}: the last word of a passage gives no token: {text[-60:]!r}.")
            requests.append(Request(context + word, len(word)))
        results = scorer.log_likelihoods(requests, task.label)
        loss = -sum(likelihood for likelihood, _ in results) / len(results)
        return {
            "protocol": "lm-eval lambada_openai: the whole last word, greedy; loss and perplexity per word",
            "accuracy": sum(right for _, right in results) / len(results),
            "loss": loss,
            "perplexity": perplexity(loss),
            "items": len(results),
            PER_ITEM: [{"accuracy": float(right), "loss": -likelihood} for likelihood, right in results],
        }

    return evaluate


def _plugins_task(task: EvalTask) -> Evaluate:
    function = bound("task", task.choice, "eval.tasks.options")
    given = {key: getattr(task, key) for key in ("data", "limit") if getattr(task, key) is not None}
    if unknown := [key for key in given if not takes(function, key)]:
        raise InputError(f"{task.label} has `{unknown[0]}`, but its function has no parameter of that name.")

    def evaluate(scorer: Scorer) -> Result:
        with torch.no_grad(), seeded(0, scorer.device):  # so that every rank asks the model the same
            found = function(scorer, **given)
        if not isinstance(found, dict) or found.keys() & _RESERVED:
            raise InputError(f"{task.label} should return a dictionary of numbers, with no key among {_RESERVED}.")
        values = {str(key): value.item() if hasattr(value, "item") else value for key, value in found.items()}
        return {"protocol": f"the plug-in {task.task}, with the options {task.options}"} | values

    return evaluate


_TASKS: dict[str, Callable[[EvalTask, Commits], Evaluate]] = {
    "perplexity": _perplexity,
    "wikitext": _wikitext,
    "wikitext-2": _wikitext,
    "wikitext-103": _wikitext,
    "lambada": _lambada,
}
