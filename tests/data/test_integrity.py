import os
import random
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ostro.api import RunError
from ostro.config.data import DataSection, TokenizerSection
from ostro.data import build, storage, tokens
from ostro.data import tokens as mapping
from ostro.data.build import trained_tokenizer
from ostro.data.corpus import open_corpus
from tests.data.helpers import everything_in, stream_of
from tests.support import documents, flip_a_byte, write_jsonl


@pytest.fixture
def data(tmp_path, cache, monkeypatch):
    """Three shards of a few blocks each, with held-out documents."""
    monkeypatch.setattr(build, "SHARD_DOCUMENTS", 100)
    return DataSection(train=str(write_jsonl(tmp_path / "a.jsonl", documents(300))), validation_fraction=0.1)


def test_any_flipped_byte_in_the_cache_is_harmless_or_mended(data, cache, monkeypatch):
    monkeypatch.setattr(storage, "ALWAYS_HASHED", 0)
    section = TokenizerSection(train={"vocab_size": 280})

    def outcome():
        tokenizer = trained_tokenizer(section, data)
        corpus = open_corpus(data, tokenizer)
        return tokenizer.digest, corpus.identity(), everything_in(corpus)

    clean, draw = outcome(), random.Random(0)
    files = sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size)
    assert {path.parts[len(cache.parts)] for path in files} == {"hashes", "tokenizers-v1", "tokens-v2"}
    assert {path.suffix for path in files} == {".json", ".train", ".held", ".crc"}
    for path in files * 2:
        content = bytearray(whole := path.read_bytes())
        place = draw.randrange(len(content))
        content[place] ^= 1 << draw.randrange(8)
        path.write_bytes(content)
        assert outcome() == clean, (path, place)
        assert path.suffix == ".json" or path.read_bytes() == whole, (path, place)
        path.write_bytes(whole)


def test_without_its_checksums_a_flipped_byte_would_be_read(data, cache, tokenizer):
    part = open_corpus(data, tokenizer).train[0].stream.parts[0]
    clean = part.tokens.read(0, 4).tolist()
    flip_a_byte(part.tokens.path, 0)
    assert part.tokens.array()[:4].tolist() != clean == part.tokens.read(0, 4).tolist()


def test_a_damaged_table_of_documents_never_misleads_a_search(tmp_path, cache, tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "BLOCK", 64)  # so that a search passes through blocks that it does not return
    stream, draw = stream_of(write_jsonl(tmp_path / "a.jsonl", documents(100)), tokenizer), random.Random(0)
    starts, clean = stream.parts[0].starts, stream.beginnings(0, stream.size)
    for place in (50, 25, 75, 12, 88):
        with starts.path.open("r+b") as file:
            file.seek(starts.offset + 8 * place)
            file.write(np.array(draw.choice([0, 2**40]), "<i8").tobytes())
        for start in draw.sample(range(stream.size - 90), 20):
            assert stream.beginnings(start, 90) == [each - start for each in clean if start <= each < start + 90]


@pytest.mark.parametrize("harm", ["zeros", "another shard", "deleted", "cut off", "no checksums"])
def test_a_shard_that_is_harmed_while_it_is_open_is_built_again_alone(data, cache, tokenizer, caplog, harm):
    clean, corpus = everything_in(open_corpus(data, tokenizer)), open_corpus(data, tokenizer)
    first, shard, _ = sorted(cache.rglob("*.train"))
    others = {path: path.stat().st_mtime_ns for path in cache.rglob("*.[th]*") if shard.name not in path.name}
    mapping.forget_maps()
    if harm == "zeros":
        shard.write_bytes(bytes(shard.stat().st_size))
    elif harm == "another shard":
        shard.write_bytes(first.read_bytes().ljust(shard.stat().st_size)[: shard.stat().st_size])
        shutil.copy(f"{first}.crc", f"{shard}.crc")
    elif harm == "cut off":
        os.truncate(shard, 100)
    else:
        os.unlink(shard if harm == "deleted" else f"{shard}.crc")  # noqa: PTH108
    assert everything_in(corpus) == clean and caplog.text.count(shard.name) == 1
    assert others == {path: path.stat().st_mtime_ns for path in others}


def test_threads_that_meet_the_same_damage_mend_it_once(data, cache, tokenizer, caplog):
    stream, together = open_corpus(data, tokenizer).train[0].stream, threading.Barrier(4)
    clean = stream.read(0, stream.size).tolist()
    flip_a_byte(stream.parts[1].tokens.path, 0)

    def read(_):
        together.wait()
        return stream.read(0, stream.size).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [clean] * 4
    assert caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("obstacle", ["has changed", "No such file", "cannot be written"])
def test_damage_that_cannot_be_mended_is_named(data, cache, tmp_path, tokenizer, monkeypatch, obstacle):
    stream = open_corpus(data, tokenizer).train[0].stream
    flip_a_byte(shard := stream.parts[0].tokens.path, 0)
    if obstacle == "has changed":
        write_jsonl(tmp_path / "a.jsonl", documents(300, seed=1))
    elif obstacle == "No such file":
        (tmp_path / "a.jsonl").unlink()
    else:  # root can write anywhere, but not below a file
        monkeypatch.setenv("OSTRO_CACHE", str(tmp_path / "a.jsonl"))
    with pytest.raises(RunError, match=f"damaged, and cannot be built again.*{obstacle}") as caught:
        stream.read(0, 10)
    assert obstacle == "cannot be written" or shard.name in str(caught.value)


def test_1800_shards_are_mapped_once_and_hold_no_descriptors(tmp_path, tokenizer):
    for number in range(1800):
        np.full(2, number, np.uint16).tofile(tmp_path / f"{number:04}.bin")
    stream, draw = stream_of({"path": str(tmp_path), "dtype": "uint16"}, tokenizer), random.Random(0)
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), mapping.mapped.cache_info().misses
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 64, limits[1]))
    try:
        places = draw.sample(range(stream.size), stream.size)
        assert [int(stream.read(place, 1)[0]) for place in places] == [place // 2 for place in places]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert mapping.mapped.cache_info().misses - before == 1800


def test_a_map_lasts_as_long_as_an_array_of_it(tmp_path):
    def is_mapped():
        return str(tmp_path / "a") in {each.path for each in psutil.Process().memory_maps()}

    (tmp_path / "a").write_bytes(b"abc")
    array = np.frombuffer(mapping.mapped(tmp_path / "a", ""), np.uint8)
    mapping.forget_maps()
    assert is_mapped() and array.tobytes() == b"abc" and not array.flags.writeable
    del array
    assert not is_mapped()


def test_a_token_file_that_is_written_to_while_it_is_open_is_named(tmp_path, tokenizer):
    np.arange(1, 9, dtype=np.uint16).tofile(path := tmp_path / "a.bin")
    os.utime(path, (0, 0))
    stream = stream_of({"path": str(path), "dtype": "uint16"}, tokenizer)
    assert stream.read(0, 2).tolist() == [1, 2]
    flip_a_byte(path, 0)
    with pytest.raises(RunError, match=r"a\.bin has been written to"):
        stream.read(0, 2)
