"""The loss on a validation set, packed as in training."""

from collections.abc import Callable
from typing import Any

from ostro.config.data import IGNORED
from ostro.config.recipe import Recipe, settled
from ostro.data.batches import Batch, packed_validation_windows, read_batch, validation_windows
from ostro.data.corpus import Corpus
from ostro.evals.scoring import Scorer, perplexity


def validate(
    scorer: Scorer, recipe: Recipe, corpus: Corpus, name: str, watcher: Callable[[Batch], None] | None = None
) -> dict[str, Any]:
    stream = corpus.validation[name]
    tokenizer = corpus.tokenizer
    is_packed = recipe.data.packs(stream.is_chat)
    cut = packed_validation_windows if is_packed else validation_windows
    windows = cut(stream, recipe.data.seq_len, recipe.eval.max_tokens)
    size = settled(recipe.train.micro_batch_size)
    groups = [windows[start : start + size] for start in range(0, len(windows), size)]

    def batch_at(index: int) -> Batch:
        batch = read_batch([stream], groups[index], recipe.data, corpus)
        if tokenizer.bos_id is not None and not stream.is_chat:  # a BOS always follows an EOS, which proves nothing
            batch.targets[(batch.inputs == tokenizer.eos_id) & (batch.targets == tokenizer.bos_id)] = IGNORED
        return batch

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
