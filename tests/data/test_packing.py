from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ostro import api
from ostro.config.data import IGNORED
from ostro.data.packing import Packing
from tests.data.test_continuation import write_tokens
from tests.support import bits, documents, write_jsonl

PACKED = {"data.pack": "documents", "data.seq_len": 48}


class Lengths:
    """A stream, as far as planning looks at one."""

    def __init__(self, lengths, is_chat):
        self.size, self.is_chat, self.starts = sum(lengths), is_chat, np.cumsum([0, *lengths[:-1]])
        self.records_are = None

    def document_starts(self):
        return self.starts


def epoch(packing, number, seed=0):
    return packing.windows(seed, 0, 0, np.arange(packing.sequences) + number * packing.sequences)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("is_chat", [False, True])
def test_an_epoch_has_each_target_once_and_no_sequence_overflows(seed, is_chat):
    draw = np.random.default_rng(seed)
    seq_len = int(draw.integers(1, 200))
    lengths = [2, *draw.integers(1, draw.integers(3, 400), draw.integers(1, 300)).tolist()]
    stream = Lengths(lengths, is_chat)
    packing = Packing(stream, seq_len)
    kept = [(start, length) for start, length in zip(stream.starts, lengths) if not is_chat or length <= seq_len + 1]
    assert len(packing.too_long) == sum(length > seq_len + 1 for length in lengths)
    for number in range(2):
        windows = epoch(packing, number)
        assert all(window.targets == sum(length for _, length in window.spans) - 1 <= seq_len for window in windows)
        spans = [span for window in windows for span in window.spans]
        found = sorted(place for start, length in spans for place in range(start + 1, start + length))
        assert found == [place for start, length in kept for place in range(start + 1, start + length)]
        assert {each for each in kept if 1 < each[1] <= seq_len + 1} <= set(spans)


def test_a_sequence_depends_on_the_seed_and_its_number_alone():
    packing = Packing(Lengths(np.random.default_rng(0).integers(20, 60, 2000).tolist(), True), 255)
    first = epoch(packing, 0)
    assert packing.fill > 0.99 and packing.windows(0, 0, 0, np.array([17, 3])) == [first[17], first[3]]
    for other in (epoch(packing, 1), epoch(packing, 0, seed=1)):
        assert len(set(first) & set(other)) < len(first) / 20


def test_the_loss_is_that_of_each_document_alone(train):
    run = train(overrides=PACKED | {"train.steps": 1})
    model, total, count = api.load(run.path, step=0).model, 0.0, 0
    passages = [passage for sequence in api.batch(run.path, 1).sequences for passage in sequence.documents]
    for tokens in (torch.tensor(passage.tokens) for passage in passages):
        total += F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="sum").item()
        count += len(tokens) - 1
    (line,) = run.metrics
    assert len(passages) > 10 and line["targets"] == count and line["loss"] == pytest.approx(total / count, abs=1e-6)
    batch = run.batches().read(run.batches().sequences(1))
    unmasked = F.cross_entropy(model(torch.tensor(batch.inputs)).mT, torch.tensor(batch.targets))
    assert (batch.targets != IGNORED).sum() == count and abs(unmasked.item() - line["loss"]) > 1e-4


@pytest.mark.slow
def test_the_same_bits_on_three_ranks_and_across_a_resume(train):
    train("broken", PACKED, ranks=3, stop_at=3)
    assert bits(train("broken", PACKED)) == bits(train("whole", PACKED))


def test_documents_that_are_too_long_are_told(tiny, caplog):
    caplog.set_level("INFO", "ostro")
    api.prepare(tiny, PACKED | {"data.seq_len": 16})
    assert "of the 300 documents of train are too long for a sequence, and are cut into pieces" in caplog.text


def test_packing_llmcs_documents_is_warned_of(tiny, tmp_path, caplog):
    file = write_tokens(tmp_path / "ids.bin", [0, 5, 6, 7] * 40)
    api.prepare(tiny, PACKED | {"data.train": str(file)})
    assert "will not learn to stop" in caplog.text


def records(run, steps, source):
    sequences = [sequence for step in steps for sequence in api.batch(run.path, step).sequences]
    return [passage.record for each in sequences if each.source == source for passage in each.documents]


def test_a_fork_goes_on_with_a_packed_source_or_says_that_it_cannot(train, corpus, tmp_path, caplog):
    settings = PACKED | {"data.seq_len": 100, "train.steps": 2}
    parent, other = train("parent", settings), write_jsonl(tmp_path / "other.jsonl", documents(300, seed=5))
    settings |= {"fork.from": str(parent.path), "train.steps": 4}
    fork = train("fork", settings | {"data.train": [str(other), str(corpus)]}, stop_at=2)
    seen = Counter(records(parent, [1, 2], "train") + records(fork, [3, 4], "train"))
    assert len(seen) > 60 and max(seen.values()) == 1 and "may repeat" not in caplog.text
    for name, change in {"shorter": {"data.seq_len": 64}, "stream": {"data.pack": "stream"}}.items():
        link = train(name, settings | change, stop_at=2).metadata.lineage[-1]
        assert link["repeated"] == {"train": pytest.approx(20 / parent.metadata.packed[0])}
