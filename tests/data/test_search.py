"""Finding texts in token files, and the data order's maps backwards."""

import random
from itertools import pairwise

import numpy as np
import pytest

from ostro.data.order import Mixture, permute_all, unpermute_all
from ostro.data.tokenizer import Tokenizer, load_tokenizer
from ostro.tools.trace import search
from ostro.tools.trace.search import Patterns, Scanner, Spelling
from tests.data.helpers import stream_of
from tests.data.test_cache import write_megatron
from tests.data.test_continuation import write_tokens
from tests.data.test_tokenizer import KINDS, backend_of
from tests.support import documents, flip_a_byte, write_jsonl


def hits_in(stream, texts, tokenizer):
    (part,) = stream.parts
    found = Scanner(texts, Spelling(tokenizer)).scan(part, lambda _: None)
    return sorted(row for hits in found for row in zip(*(column.tolist() for column in hits[:3])))


def records_with(stream, text, tokenizer):
    return {stream.parts[0].record_at(start) for _, start, _ in hits_in(stream, [text], tokenizer)}


def places_of(part, whole):
    return [place for place in range(len(whole)) if whole.startswith(part, place)]


@pytest.mark.parametrize("seed", range(4))
def test_many_patterns_are_found_as_each_alone_is(seed):
    draw = random.Random(seed)
    content = bytes(draw.choices(b"ab\0", [8, 2, 1], k=3001))
    starts = [0, 2999, 2960, *(draw.randrange(3000) for _ in range(80))]
    patterns = [content[start : start + draw.choice([1, 2, 4, 5, 10, 11, 22, 23, 41])] for start in starts]
    patterns += [each[:-1] + b"c" for each in patterns] + [content[-30:], content[-30:] + b"a"]
    expected = [(number, place) for number, pattern in enumerate(patterns) for place in places_of(pattern, content)]
    assert sorted(zip(*(column.tolist() for column in Patterns(patterns).find(content)))) == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_text_is_found_in_any_tokens_that_spell_it(tokenizer, tmp_path, monkeypatch, seed):
    """The file's tokens come from cutting its text at random, so that few are the tokenizer's own choice."""
    monkeypatch.setattr(search, "CHUNK", 64)
    monkeypatch.setattr(search, "MAX_HITS", 7)
    draw, text = random.Random(seed), " ".join(documents(40, seed))
    cuts = [0, *sorted(draw.sample(range(1, len(text)), len(text) // 9)), len(text)]
    tokens, spans = [], []
    for start, stop in pairwise(cuts):
        encoding = tokenizer.backend.encode(text[start:stop], add_special_tokens=False)
        tokens += encoding.ids
        spans += [(start + low, start + high) for low, high in encoding.offsets]
    assert tokens != tokenizer.encode(text)
    stream = stream_of(write_tokens(tmp_path / "tokens.bin", tokens), tokenizer)
    starts = draw.sample(range(len(text) - 60), 24)
    texts = [text[start : start + draw.choice([1, 2, 3, 7, 20, 60])] for start in starts] + ["é", "é sees", "heroin"]

    def covering(start, stop):
        places = [place for place, (low, high) in enumerate(spans) if low < stop and start < high]
        return places[0], places[-1] + 1

    expected = [sorted({covering(at, at + len(each)) for at in places_of(each, text)}) for each in texts]
    assert [[hit[1:] for hit in hits_in(stream, [each], tokenizer)] for each in texts] == expected
    assert hits_in(stream, texts, tokenizer) == [(n, *span) for n, each in enumerate(expected) for span in each]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tokenizer_finds_parts_of_words_and_no_text_in_a_special_token(kind, tmp_path):
    tokenizer = Tokenizer(backend_of(kind), "</s>")
    texts = ["the cat sat", "that cat", "a cathead", "he sat"]
    stream = stream_of(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer)
    for text in ("the", "cat", "he cat s", "at", "cat sat", "s", "satthat"):
        assert records_with(stream, text, tokenizer) == {n for n, each in enumerate(texts, 1) if text in each}, text
    assert records_with(stream, "cat</s>", tokenizer) == {2}


def test_a_text_that_begins_with_a_line_break_is_found_though_the_tokenizer_puts_a_space_before_it(tmp_path):
    tokenizer = Tokenizer(backend_of("fallback"), "</s>")
    texts = ["the\ncat", "the cat", "the \ncat", "the\u3000cat"]
    stream = stream_of(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer)
    for text in ("\ncat", " \ncat", " cat", "\u3000cat", "the\n"):
        assert records_with(stream, text, tokenizer) == {n for n, each in enumerate(texts, 1) if text in each}, text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
def test_published_tokenizers_find_what_a_search_of_the_text_does(name, tmp_path):
    tokenizer, draw = load_tokenizer(name), random.Random(0)
    texts = [f"{text} It cost ${n * 1379:,}, unbelievably (said Müller)." for n, text in enumerate(documents(60))]
    stream = stream_of(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer)
    parts = [text[(start := draw.randrange(len(text) - 2)) : start + draw.randint(2, 40)].strip() for text in texts]
    found = {(n, stream.parts[0].record_at(start)) for n, start, _ in hits_in(stream, parts, tokenizer)}
    assert found == {(n, m) for n, part in enumerate(parts) for m, text in enumerate(texts, 1) if part in text}


def test_a_text_is_not_made_of_two_documents(tokenizer, tmp_path):
    write_megatron(tmp_path / "corpus", tokenizer.encode_batch(["the cat", " sees", "the cat sees"]), "<i4")
    assert records_with(stream_of(tmp_path / "corpus", tokenizer), "cat sees", tokenizer) == {3}


def test_a_damaged_cache_is_built_again_and_hides_nothing(tokenizer, tmp_path, cache, caplog):
    stream = stream_of(write_jsonl(tmp_path / "a.jsonl", ["needle", *documents(400)]), tokenizer)
    flip_a_byte(stream.parts[0].tokens.path, 2)
    assert records_with(stream, "needle", tokenizer) == {1} and "damaged" in caplog.text


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000, 10**12])
def test_a_shuffle_is_undone(size):
    indices = np.random.default_rng(size).integers(size, size=50)
    shuffled = permute_all(indices, size, 2**62 + size)
    assert (unpermute_all(shuffled, size, 2**62 + size) == indices).all()
    assert size < 64 or (unpermute_all(shuffled, size, size) != indices).any()


@pytest.mark.parametrize("seed", range(8))
def test_a_mixture_is_undone(seed):
    draw = random.Random(seed)
    count, first = draw.randint(1, 6), draw.choice([0, 10**13])
    phases = [(at, [draw.choice([0, 1, 3, draw.random()]) for _ in range(count - 1)] + [0.5]) for at in (0, 40, 40, 90)]
    mixture = Mixture([(at, draw.sample(each, count)) for at, each in phases], draw.choices(range(-9, 9), k=count))
    sources, draws = mixture.draws(range(first, first + 200)).T
    for source in range(count):
        assert (mixture.positions(source, draws[sources == source]) == first + np.flatnonzero(sources == source)).all()
