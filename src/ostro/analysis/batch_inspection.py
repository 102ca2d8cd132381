"""Looks into one batch: what goes non-finite first, and which of its documents stand out."""

import math
from typing import Any

import torch
from torch import Tensor

from ostro.analysis.growth import MAX_SHOWN
from ostro.data.order import Window
from ostro.probes.non_finite import NonFiniteTracer
from ostro.train.trainer import Trainer


def inspect_batch(trainer: Trainer, step: int) -> tuple[tuple[str, str] | None, list[dict[str, Any]]]:
    """An eager pass over the step: what went non-finite first, and the documents with the highest loss."""
    tracer = NonFiniteTracer(trainer.model)
    windows = trainer.batches.windows(step)
    shards = trainer.layout.shards
    with tracer.attached():
        losses = trainer.backpropagate(step, windows, watcher=lambda _: tracer.next_micro_batch())
    losses = trainer.world.reduce(losses)
    culprit = tracer.first(trainer.world)
    if not losses.isfinite().all() and (culprit is None or culprit[1] == "backward"):
        culprit = "head", "forward"
    norms = trainer.sums.gradient_norms().tolist()
    overflowed = [shard.name for shard, norm in zip(shards, norms) if math.isinf(norm)]
    if culprit is None and overflowed:
        culprit = overflowed[-1], "backward"
    return culprit, _documents(trainer, windows, losses, usual=0.0)


def odd_documents(trainer: Trainer, step: int, usual: float) -> list[dict[str, Any]]:
    """Those of a step whose loss is furthest from the usual. Text that repeats itself may have a very low one."""
    windows = trainer.batches.windows(step)
    losses = trainer.world.reduce(trainer.backpropagate(step, windows))
    return [{"step": step} | each for each in _documents(trainer, windows, losses, usual)]


def _documents(trainer: Trainer, windows: list[Window], losses: Tensor, usual: float) -> list[dict[str, Any]]:
    documents: list[dict[str, Any]] = []
    for row, window in zip(losses.nan_to_num(torch.inf, torch.inf), windows):
        scored = trainer.batches.scored(window)
        for file, record, places, tokens in trainer.batches.excerpts(window):
            if len(targets := row[[place - 1 for place in places if scored[place]]]):
                documents.append(
                    {
                        "file": file,
                        "record": record,
                        "loss": float(targets.mean()),
                        "targets": len(targets),
                        "text": tokens,
                    }
                )
    # A mean over a few tokens says little, so short scraps come last.
    enough = min(8, trainer.recipe.data.seq_len // 2)
    documents.sort(key=lambda each: (each["targets"] >= enough, abs(each["loss"] - usual)), reverse=True)
    return [each | {"text": trainer.batches.corpus.tokenizer.decode(each["text"])} for each in documents[:MAX_SHOWN]]
