import random
from collections import Counter

import numpy as np
import pytest

from ostro import api
from ostro.api import InputError, load_recipe
from ostro.config.data import IGNORED
from ostro.config.timeline import Timeline, Totals
from ostro.data.batches import TrainingBatches
from ostro.data.corpus import open_corpus
from ostro.data.order import Mixture, SequenceRef, cut_windows, permute, permute_all
from ostro.seeds import derive_seed
from tests.support import documents, events, write_jsonl


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(permute(index, size, 12345) for index in range(size)) == list(range(size))


@pytest.mark.parametrize("seed", range(25))
def test_each_sources_every_token_is_a_target_once_an_epoch(tmp_path, tokenizer, seed):
    draw = random.Random(seed)
    sources = [
        {
            "path": str(write_jsonl(tmp_path / f"{n}.jsonl", documents(draw.randint(1, 8), seed + n))),
            "weight": draw.randint(1, 4),
        }
        for n in range(draw.randint(1, 3))
    ]
    data = {"train": sources, "seq_len": draw.choice([1, 2, 7, 16, 64, 500]), "validation_fraction": 0}
    recipe = load_recipe({"data": data, "train": {"batch_size": draw.randint(1, 9)}})
    timeline = Timeline(recipe.train, Totals(sequences=1), Totals())
    batches, drawn, step = TrainingBatches(open_corpus(recipe.data, tokenizer), recipe.data, timeline, seed), [], 0
    while min(batches.epochs(step)) < 2:
        drawn += batches.sequences(step := step + 1)
    for source, tokens in enumerate(batches.streams):
        stream, count = tokens.read(0, tokens.size).tolist(), -(-tokens.size // recipe.data.seq_len)
        own = [window for window in drawn if window.source == source]
        for epoch in (own[:count], own[count : 2 * count]):
            places = [(window.start + 1 + n) % tokens.size for window in epoch for n in range(window.targets)]
            assert sorted(places) == list(range(tokens.size))
            batch = batches.read(epoch)
            assert batch.targets[batch.targets != IGNORED].tolist() == [stream[place] for place in places]
            assert batch.inputs[batch.targets != IGNORED].tolist() == [stream[place - 1] for place in places]


def test_windows_cut_together_are_those_cut_one_by_one():
    draw = random.Random(0)
    rows = [(draw.randrange(3), draw.randint(1, 10 ** draw.randint(0, 14)), draw.randrange(10**10)) for _ in range(500)]

    def one_by_one(seed):
        for source, tokens, drawn in rows:
            epoch, place = divmod(drawn, count := -(-tokens // 64))
            first = permute(place, count, derive_seed(seed, "order", source, epoch)) * 64
            yield (derive_seed(seed, "offset", source, epoch) + first) % tokens, min(64, tokens - first)

    sources, tokens, draws = np.array(rows).T
    assert list(zip(*cut_windows(7, sources, tokens, 64, draws))) == list(one_by_one(7)) != list(one_by_one(8))
    assert permute_all(range(1000), 1000, 2**63 - 1).tolist() == [permute(n, 1000, 2**63 - 1) for n in range(1000)]


def window_of(seed, source, tokens, seq_len, draw):
    """A source's `draw`-th window."""
    starts, targets = cut_windows(seed, np.array([source]), np.array([tokens]), seq_len, np.array([draw]))
    return SequenceRef(source, starts.item(), targets.item())


def test_each_epoch_has_new_cuts_and_a_new_order():
    first, second = ([window_of(0, 0, 6400, 64, draw).start for draw in range(at, at + 100)] for at in (0, 100))
    assert set(first).isdisjoint(second)
    assert sorted(range(100), key=first.__getitem__) != sorted(range(100), key=second.__getitem__)


def test_shares_are_exact_and_change_where_asked():
    mixture = Mixture([(0, [0.001, 0.999]), (2000, [1, 0]), (2010, [1, 3])])
    assert [mixture.counts(n) for n in (1000, 2000, 2010, 2010 + 4 * 10**15)] == [
        [1, 999],
        [2, 1998],
        [12, 1998],
        [12 + 10**15, 1998 + 3 * 10**15],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_drawing_one_by_one_agrees_with_counting(seed):
    weights = random.Random(seed).choices([0, 0.1, 1, 2.5, 7, 1 / 3, 1e-30], k=6)
    mixture, seen = Mixture([(0, [1, *weights]), (77, [*weights, 1])]), Counter()
    for position, (source, before) in enumerate(mixture.draws(range(200))):
        assert before == seen[source] and [seen[n] for n in range(7)] == mixture.counts(position)
        seen[source] += 1
    assert mixture.draws(range(70, 90)).tolist() == mixture.draws(range(200))[70:90].tolist()


def test_a_mixture_is_trained_logged_and_shown(train, corpus, tmp_path, tokenizer):
    small = write_jsonl(tmp_path / "small.jsonl", ["first", "", "third"])
    sources = [{"path": str(corpus), "weight": 4}, {"path": str(small), "weight": [[0, 2], [1, 6]]}]
    sets = [{"path": str(write_jsonl(tmp_path / f"{name}.jsonl", [name])), "name": name} for name in ("one", "other")]
    run = train(overrides={"data.train": sources, "data.validation": sets, "data.mask_documents": True})
    lines = list(run.metrics)
    assert [set(line["source_losses"]) for line in lines] == [{"train"}] * 2 + [{"train", "small"}] * 4
    assert min(lines[-1]["source_losses"].values()) < lines[-1]["loss"] < max(lines[-1]["source_losses"].values())
    assert events(run, "epoch")[0]["source"] == "small"
    assert [line["name"] for line in run.evals] == ["one", "other", "sample"]

    shown, batches = api.batch(run.path, 5), run.batches()
    batch, texts = batches.read(batches.sequences(5)), documents(300)
    for sequence, inputs, targets, starts in zip(shown.sequences, batch.inputs, batch.targets, batch.starts):
        tokens = [token for passage in sequence.documents for token in passage.tokens]
        assert tokens == [inputs[0], *targets[targets != IGNORED]]
        assert starts[1 : len(tokens) - 1].tolist() == [token == tokenizer.eos_id for token in tokens[:-2]]
        for passage in sequence.documents:
            whole = (["first", "", "third"] if passage.file == str(small) else texts)[passage.record - 1]
            assert passage.text.strip("\ufffd") in whole + tokenizer.eos
    with pytest.raises(InputError, match="no step 7"):
        api.batch(run.path, 7)
