"""The data order down a line of forks, with real files and no model."""

import random
import struct
from dataclasses import dataclass

import numpy as np
import pytest

from ostro.api import load_recipe
from ostro.config.timeline import Timeline, Totals
from ostro.data import fork_order
from ostro.data.batches import TrainingBatches
from ostro.data.corpus import open_corpus
from ostro.data.fork_order import Extent, Order, Reading, continue_order, layout_of
from tests.data.test_order import window_of
from tests.support import documents, targets_of, write_jsonl


@dataclass
class Run:
    batches: TrainingBatches
    reading: Reading
    order: Order
    step: int  # of one sequence each
    repeated: list[float]

    def go_on(self, steps, epoch=1):
        """The targets of so many steps, or of those before a source goes beyond an epoch."""
        first = self.step
        while self.step < first + steps and max(self.batches.epochs(self.step + 1)) <= epoch:
            self.step += 1
        return targets_of(self.batches, range(first + 1, self.step + 1))

    def rest_of_epoch(self, source):
        found = []
        while self.batches.epochs(self.step + 1)[source] <= 1:
            self.step += 1
            if self.batches.sequences(self.step)[0].source == source:
                found += targets_of(self.batches, [self.step])
        return found


def begin(sources, tokenizer, seed, seq_len, share=0.0, parent=None):
    recipe = load_recipe(
        {"data": {"train": sources, "seq_len": seq_len, "validation_fraction": share}, "train": {"batch_size": 1}}
    )
    corpus, timeline = open_corpus(recipe.data, tokenizer), Timeline(recipe.train, Totals(sequences=1), Totals())
    reading = Reading(seed, seq_len, [layout_of(source) for source in corpus.train])
    order, draws, repeated = Order.plain(len(sources)), None, []
    if parent:
        counts = parent.batches.mixture.counts(parent.step)
        result = continue_order(parent.reading, parent.order, counts, reading, parent.step, {})
        order, draws, repeated = (
            Order.model_validate_json(result.order.model_dump_json()),
            result.draws,
            result.repeated,
        )
    return Run(TrainingBatches(corpus, recipe.data, timeline, seed, draws, order), reading, order, 0, repeated)


def write_tokens(path, tokens):
    path.write_bytes(struct.pack("<iii", 20240520, 1, len(tokens)).ljust(1024) + np.array(tokens, "<u2").tobytes())
    return path


def dealt_out(files, folder, draw):
    """Some of the files, in any order, among up to three sources of any weights."""
    chosen, count = draw.sample(files, draw.randint(3, len(files))), draw.randint(1, 3)
    for index, file in enumerate(chosen):
        (folder / str(index % count)).mkdir(parents=True, exist_ok=True)
        (folder / str(index % count) / f"{index}{file.suffix}").write_bytes(file.read_bytes())
    return [{"path": str(folder / str(index)), "weight": draw.randint(1, 3)} for index in range(count)]


def by_content(run, targets):
    contents = {file.name: file.digest for source in run.batches.corpus.train for file in source.files}
    return [(contents[origin], place) for origin, _, place in targets]


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(n, marks=pytest.mark.slow) for n in range(16, 400))])
def test_a_line_of_forks_reads_every_target_once_in_an_epoch(tmp_path, tokenizer, monkeypatch, seed):
    """Files come, go and come back, and move within and between sources. The end of token files is held out."""
    monkeypatch.setattr(fork_order, "MIN_BLOCK_SIZE", 5)
    draw = random.Random(seed)
    if seed % 2:
        lists = [draw.choices(range(1, 301), k=draw.randint(4, 90)) for _ in range(6)]
        files, share = [write_tokens(tmp_path / f"{n}.bin", each) for n, each in enumerate(lists)], 0.1
    else:
        texts = [[f"{n} {text}" for text in documents(draw.randint(1, 3), seed + n)] for n in range(6)]
        files, share = [write_jsonl(tmp_path / f"{n}.jsonl", each) for n, each in enumerate(texts)], 0
    seq_len, run, seen = draw.choice([3, 8, 16]), None, []
    for generation in range(4):
        if not generation or draw.random() < 0.8:
            sources = dealt_out(files, tmp_path / f"run-{generation}", draw)
        run = begin(draw.sample(sources, len(sources)), tokenizer, draw.randrange(2), seq_len, share, run)
        seen += by_content(run, run.go_on(draw.randint(1, 8)))
        assert not any(run.repeated)
    last = run.step
    for source, stream in enumerate(run.batches.streams):
        run.step = last
        seen += by_content(run, run.rest_of_epoch(source))
        whole = [(part.origin, None, place) for part in stream.parts for place in part.span]
        assert set(by_content(run, whole)) <= set(seen)
    assert len(seen) == len(set(seen))


def test_a_fork_finishes_a_later_epoch_too_and_a_new_run_would_not(tmp_path, tokenizer):
    old = str(write_jsonl(tmp_path / "b.jsonl", documents(20)))
    parent = begin([old], tokenizer, 0, 8)
    parent.go_on(10**6, epoch=2)
    seen = parent.go_on(20, epoch=3)
    write_jsonl(tmp_path / "a.jsonl", documents(20, seed=1))
    fork, anew = (begin([str(tmp_path)], tokenizer, 0, 8, parent=each) for each in (parent, None))
    rest, size = fork.go_on(10**6, epoch=3), fork.batches.streams[0].size
    assert len(set(seen + rest)) == len(seen + rest) == size
    assert {origin for origin, _, _ in rest[:32]} == {old, str(tmp_path / "a.jsonl")}
    following = fork.go_on(10**6, epoch=4)
    assert len(set(following)) == len(following) == size
    assert set(seen) & set(anew.go_on(20))


def test_another_seed_shuffles_the_unseen_text_anew(tmp_path, tokenizer):
    source = [str(write_jsonl(tmp_path / "a.jsonl", documents(20)))]
    parent = begin(source, tokenizer, 0, 8)
    parent.go_on(20)
    same, other = (begin(source, tokenizer, seed, 8, parent=parent).go_on(10**6) for seed in (0, 1))
    assert same == parent.go_on(10**6) != other and sorted(same) == sorted(other)


def test_text_that_was_cut_anew_stays_counted_as_seen(tmp_path, tokenizer):
    source = [str(write_jsonl(tmp_path / "a.jsonl", documents(200)))]
    run, seen = begin(source, tokenizer, 0, 8), set()
    for seq_len in (16, 8):
        seen |= set(run.go_on(100))
        run = begin(source, tokenizer, 0, seq_len, parent=run)
        assert run.repeated == [pytest.approx(len(seen) / run.batches.streams[0].size, abs=0.03)]


@pytest.mark.parametrize("seed", range(6))
def test_forks_with_other_lengths_first_read_what_no_ancestor_has(tmp_path, tokenizer, monkeypatch, seed):
    monkeypatch.setattr(fork_order, "MIN_BLOCK_SIZE", 5)
    draw, run, seen = random.Random(seed), None, []
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [f"{n} {text}" for text in documents(25, n)]) for n in range(5)]
    for generation, seq_len in enumerate([8, *draw.choices([3, 8, 16, 21], k=2), 32]):
        sources = dealt_out(files, tmp_path / f"run-{generation}", draw)
        run = begin(sources, tokenizer, draw.randrange(2), seq_len, parent=run)
        seen += by_content(run, run.go_on(12))
        assert run.step > 1
    for source in range(len(sources)):
        run.step = 12
        seen += by_content(run, run.rest_of_epoch(source))
    assert len(seen) == len(set(seen)) > 1000


def test_adding_a_file_to_trillions_of_tokens_needs_no_pass_over_them():
    size, old = 10**13, Extent("old", 10**13, 0, 10**13, 0)
    fork = Reading(0, 4096, [[Extent("new", 4096, 0, 4096, 0), old._replace(place=4096)]])
    result = continue_order(Reading(0, 4096, [[old]]), Order.plain(1), [10**9], fork, 1, {})
    (draw,), (order,) = result.draws, result.order.sources
    theirs = [window_of(0, 0, size, 4096, 10**9 + n)._replace(inherited=0) for n in range(20)]
    assert [window for window in order.inherited_windows(0, range(draw, draw + 21)) if not window.inherited] == theirs
