"""`prepare` and `batch`: what is in the data, and what a step saw of it."""

import os
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ostro.config.architecture import MODEL_KINDS
from ostro.config.loader import Overrides, RecipeLike
from ostro.config.recipe import Recipe, ResolvedRecipe
from ostro.config.timeline import Timeline, Totals
from ostro.data.batches import TrainingBatches
from ostro.data.corpus import Corpus
from ostro.data.record import begin_corpus
from ostro.data.storage import cache_home
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError
from ostro.model.cost import sequence_cost
from ostro.plugins import loading
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.setup.forking import data_order, fork_point
from ostro.setup.models import PathLike
from ostro.setup.new_tokens import starting_tokenizer
from ostro.setup.opening import check_paths
from ostro.setup.resolving import pin_hub_models, resolve, resolve_model, resolve_objective, with_absolute_paths
from ostro.setup.trusting import load_trusted, plugins_for
from ostro.setup.tuning import local_hardware
from ostro.tools.text import Lines, place_in, table


@dataclass(frozen=True)
class PreparedSource:
    name: str
    files: int
    fields: list[str]
    documents: int | None  # None for token files that keep no table of them
    tokens: int
    epochs: float  # that the run will see in all
    skipped: int
    empty: int


@dataclass(frozen=True)
class Prepared:
    documents: int | None  # of the training data, as are the next two
    tokens: int
    skipped: int
    sources: list[PreparedSource]
    validation: dict[str, int]  # tokens in each set
    vocab_size: int
    cache: str


@dataclass(frozen=True)
class Passage:
    file: str
    record: int | None  # the document's first line, or its row or item, from 1
    text: str
    tokens: list[int]
    targets: list[bool]  # whether the step predicts each of the tokens
    parts: list[str] | None  # of a conversation: its text, cut so that every second part, from the second, is targets


@dataclass(frozen=True)
class SeenSequence:
    source: str
    documents: list[Passage]  # their tokens, end to end, are the first input and then every target


@dataclass(frozen=True)
class SeenBatch:
    step: int
    sequences: list[SeenSequence]
    samples: list[dict[str, Any]] = field(default_factory=list)  # for each prompt, as in samples.jsonl, once it has run


def prepare(recipe: RecipeLike, overrides: Overrides = (), *, trust_code: bool = False) -> Prepared:
    """Tokenize a recipe's data into the cache."""
    loaded = load_trusted(recipe, overrides, trust_code, trains=False, needs=(*MODEL_KINDS, "objective", "reader"))
    with loading.loaded(loaded.plugins):
        loaded, corpus, start = open_data(with_absolute_paths(loaded))
        origin = start[1].ledger if start else Totals()
        offsets = data_order(loaded, corpus, *start)[0] if start else None
        timeline = Timeline(loaded.train, sequence_cost(loaded.model, loaded.data.seq_len), origin)
        epochs = TrainingBatches(corpus, loaded.data, timeline, loaded.data_seed, offsets).epochs(loaded.train.steps)
    sources = [
        PreparedSource(
            name=each.name,
            files=len(each.files),
            fields=each.fields,
            documents=each.stream.documents,
            tokens=each.stream.size,
            epochs=seen,
            skipped=each.skipped,
            empty=each.empty,
        )
        for each, seen in zip(corpus.train, epochs)
    ]
    counts = [source.documents for source in sources]
    return Prepared(
        documents=None if None in counts else sum(filter(None, counts)),
        tokens=sum(source.tokens for source in sources),
        skipped=sum(source.skipped for source in sources),
        sources=sources,
        validation={name: stream.size for name, stream in corpus.validation.items()},
        vocab_size=corpus.tokenizer.size,
        cache=str(cache_home()),
    )


def open_data(loaded: Recipe) -> tuple[ResolvedRecipe, Corpus, tuple[RunFolder, Checkpoint] | None]:
    """Resolve a new run as far as its data goes. Return the recipe, the corpus, and where a fork starts."""
    check_paths(loaded)
    parent, checkpoint = fork_point(loaded) if loaded.fork else (None, None)
    loaded, tokenizer = starting_tokenizer(pin_hub_models(loaded, parent.recipe) if parent else loaded, parent)
    origin = checkpoint.ledger if checkpoint else Totals()
    loaded = resolve_objective(resolve_model(loaded, tokenizer.size, parent.recipe if parent else None), parent, True)
    # The device does not bear on the data, and a cluster's login node has none.
    loaded = loaded.with_values({"runtime.device": "cpu"})
    recipe = resolve(loaded, local_hardware(loaded), origin, parent=parent.recipe if parent else None)
    corpus = begin_corpus(recipe.data, tokenizer, parent.metadata if parent else None)
    start = (parent, checkpoint) if parent and checkpoint else None
    return recipe.with_values({"data": corpus.data.plain()}), corpus, start


def batch(run: PathLike, step: int, *, trust_code: bool = False) -> SeenBatch:
    """Return the text that a step of a run saw, or will see."""
    folder = RunFolder.existing(os.fspath(run))
    first = folder.timeline.origin.step + 1
    last = folder.recipe.train.steps
    if not first <= step <= last:
        raise InputError(f"{run} has the steps {first} to {last}, and no step {step}.")
    with loading.loaded(plugins_for(folder, trust_code, ["reader"])):
        batches = folder.batches()
    sequences = []
    for window in batches.sequences(step):
        scored = batches.scored(window)
        is_chat = batches.stream_of(window).is_chat
        passages = []
        for file, record, places, tokens in batches.excerpts(window):
            targets = scored[places].tolist()
            parts = _parts(folder.tokenizer, tokens, targets) if is_chat else None
            passages.append(Passage(file, record, folder.tokenizer.decode(tokens), tokens, targets, parts))
        sequences.append(SeenSequence(batches.corpus.train[window.source].name, passages))
    return SeenBatch(step, sequences, (folder.samples.at(step) or {}).get("groups", []))


def _parts(tokenizer: Tokenizer, tokens: list[int], targets: list[bool]) -> list[str]:
    """Split the decoded text where targets begin and end.

    Each edge is found by decoding from the beginning, since some tokenizers drop the space before a first word.
    """
    changes = [place for place, pair in enumerate(pairwise([False, *targets])) if pair[0] != pair[1]]
    text = tokenizer.decode(tokens)
    edges = [len(tokenizer.decode(tokens[:place])) for place in changes]
    return [text[start:stop] for start, stop in pairwise([0, *edges, len(text)])]


def describe(result: Prepared | SeenBatch) -> Lines:
    return _describe_prepared(result) if isinstance(result, Prepared) else _describe_batch(result)


def _describe_prepared(result: Prepared) -> Lines:
    yield f"Training data, in a vocabulary of {result.vocab_size:,}:"
    rows = [
        [s.name, s.files, ", ".join(s.fields) or "-", s.documents, s.tokens, s.epochs, s.skipped, s.empty]
        for s in result.sources
    ]
    yield from table([["source", "files", "field", "documents", "tokens", "epochs", "skipped", "empty"], *rows])
    for name, tokens in result.validation.items():
        yield f"Validation ({name}): {tokens:,} tokens"


def _describe_batch(result: SeenBatch) -> Lines:
    for number, sequence in enumerate(result.sequences, 1):
        yield f"=== Step {result.step}, sequence {number} of {len(result.sequences)}, from {sequence.source}"
        for passage in sequence.documents:
            counted = f"; {sum(passage.targets)} of {len(passage.tokens)} tokens are ⟦targets⟧" if passage.parts else ""
            yield f"--- {place_in(passage.file, passage.record)}{counted}"
            parts = enumerate(passage.parts or [passage.text])
            yield "".join(f"⟦{part}⟧" if index % 2 else part for index, part in parts)
        for group in result.samples[number - 1 : number]:
            yield from (f"--- reward {each['reward']:g}: {each['text']!r}" for each in group["samples"])
