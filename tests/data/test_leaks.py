"""Validation text is never a target, whatever file it comes in."""

import csv
import gzip
import random

import numpy as np
import pytest

from ostro import api
from ostro.api import InputError
from ostro.config.data import IGNORED
from ostro.data import leaks
from tests.data.helpers import stream_of
from tests.data.test_continuation import write_tokens
from tests.support import bits, write_jsonl

OWN = [f"own text number {n} " * 2 for n in range(30)]
HELD = [f"Q{n} QUIZ Q{n * n} " * 3 for n in range(12)]  # only these have a Q


def as_csv(path, texts):
    with path.open("w") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])


def as_one_text(path, texts):
    path.write_text("".join(texts))


def gzipped(path, texts):
    path.write_bytes(gzip.compress(write_jsonl(path, texts).read_bytes()))


def trains_on_a_q(run):
    batches, (q,) = run.batches(), run.tokenizer.encode("Q")
    targets = np.concatenate([batches.read(batches.sequences(step)).targets for step in range(1, 40)])
    assert (targets != IGNORED).any()
    return bool((targets == q).any())


@pytest.mark.parametrize(("name", "write"), [("b.jsonl.gz", gzipped), ("b.csv", as_csv), ("b.txt", as_one_text)])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_copy_in_another_form_is_never_a_target(train, tiny, tmp_path, name, write, mixed):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/a.jsonl", OWN)
    write(tmp_path / "data" / name, [*OWN[:9], *HELD, *OWN[9:]] if mixed else HELD)
    held = tmp_path / ("held.txt" if write is as_one_text else "held.jsonl")
    (write if write is as_one_text else write_jsonl)(held, HELD)
    settings = {"data.train": str(tmp_path / "data"), "data.validation": str(held)}
    train("run", settings, stop_at=2)
    run = train("run", settings)
    assert not trains_on_a_q(run) and api.prepare(tiny, settings).sources[0].files == 1 + mixed
    assert bits(run) == bits(train("unbroken", settings))
    assert trains_on_a_q(train("control", {"data.train": settings["data.train"]}, stop_at=0))


def test_a_source_of_nothing_else_is_refused_and_so_is_a_late_set_of_trained_text(train, tmp_path):
    own, held = (str(write_jsonl(tmp_path / f"{n}.jsonl", texts)) for n, texts in enumerate((OWN, HELD)))
    with pytest.raises(InputError, match=r"All of .* is validation data"):
        train("run", {"data.train": [own, held], "data.validation": held})
    train("run", {"data.train": own, "data.validation": held}, stop_at=1)
    with pytest.raises(InputError, match="100% of the validation set"):
        train("run", {"data.train": own, "data.validation": str(write_jsonl(tmp_path / "late.jsonl", OWN[:5]))})


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_planted_passages_are_found(tmp_path, tokenizer, monkeypatch, seed):
    monkeypatch.setattr(leaks, "CHUNK", 5 * leaks.BLOCK)
    draw = random.Random(seed)
    held, licence = (draw.choices(range(1, 150), k=length) for length in (2000, 200))
    tokens, planted = [], []
    for number in range(12):
        first = draw.randrange(1700)
        passage = held[first : first + draw.randint(127, 300)] if number % 2 else []
        planted += [[len(tokens), len(tokens) + len(passage)]] if passage else []
        tokens += [*passage, 200, *licence, *draw.choices(range(150, 300), k=draw.randint(1, 99))]
    tokens += [*licence, 200] * 600
    streams = [
        stream_of(write_tokens(tmp_path / f"{n}.bin", each), tokenizer)
        for n, each in enumerate((tokens, [*held, *licence]))
    ]
    assert leaks.find_leaks(streams[:1], {"held": streams[1]}, tokenizer).spans[0].tolist() == planted


def test_one_text_under_one_name_in_two_formats_is_refused(tiny, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", OWN)
    as_csv(tmp_path / "a.csv", HELD)
    assert api.prepare(tiny, {"data.train": str(tmp_path)}).documents == len(OWN + HELD)
    as_csv(tmp_path / "a.csv", OWN)
    with pytest.raises(InputError, match="one text in two formats"):
        api.prepare(tiny, {"data.train": str(tmp_path)})


SHORT = [f"Q{n} is a QUIZ of Q{n * n}" for n in range(12)]


@pytest.mark.parametrize(
    "texts",
    [
        pytest.param(["\n".join([*OWN[:9], *SHORT, *OWN[9:]])], id="lines of one text"),
        pytest.param([*OWN, *(text + "\n" for text in SHORT)], id="another ending"),
        pytest.param([*OWN, *(f"{n} {''.join(HELD)}" for n in range(24))], id="many copies"),
    ],
)
def test_short_documents_and_many_copies_are_found(train, tmp_path, texts):
    held = [*SHORT] if len(texts) < 50 else ["".join(HELD)]
    files = {"data.train": texts, "data.validation": held}
    settings = {key: str(write_jsonl(tmp_path / f"{key}.jsonl", each)) for key, each in files.items()}
    assert not trains_on_a_q(train("run", settings, stop_at=0))


def test_a_fork_cannot_validate_on_its_parents_text(train, tmp_path):
    own, held = (str(write_jsonl(tmp_path / f"{n}.jsonl", texts)) for n, texts in enumerate((OWN, HELD)))
    parent = train("parent", {"data.train": own})
    with pytest.raises(InputError, match="100% of the validation set"):
        train("fork", {"fork.from": str(parent.path), "data.train": held, "data.validation": own, "train.steps": 9})
