import functools
import http.server
import json
import os
import random
import shutil
import signal
import struct
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from ostro import api
from ostro.api import InputError
from ostro.config.data import DataSection
from ostro.data import build
from ostro.data import pieces as long_documents
from ostro.data.corpus import open_corpus
from ostro.data.record import begin_corpus
from ostro.data.tokenizer import Tokenizer, load_tokenizer, train_bpe
from ostro.progress import Progress
from tests.support import documents, start_ostro, wait_until, write_jsonl


def opened(source, tokenizer, share=0):
    source = source if isinstance(source, dict) else str(source)
    return open_corpus(DataSection(train=source, validation_fraction=share), tokenizer)


def tokens_of(source, tokenizer):
    stream = opened(source, tokenizer).train[0].stream
    return stream.read(0, stream.size).tolist()


def expected(texts, tokenizer):
    return [token for text in texts for token in [*tokenizer.prefix, *tokenizer.encode(text), tokenizer.eos_id]]


def shard_files(cache):
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*.train")}


def word_tokenizer(folder, vocabulary, template=None):
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.enable_truncation(3)
    backend.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.mark.parametrize("template", [None, "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("bos", [None, False, "<s>"])
def test_each_document_gets_the_configured_bos_and_one_eos(tmp_path, template, bos):
    tokenizer = load_tokenizer(word_tokenizer(tmp_path, {"a": 0, "<s>": 1, "</s>": 2}, template), bos=bos)
    first = [1] if bos or (bos is None and template) else []
    assert tokens_of(write_jsonl(tmp_path / "a.jsonl", ["a a a a", "a"]), tokenizer) == [
        *first,
        0,
        0,
        0,
        0,
        2,
        *first,
        0,
        2,
    ]


def test_no_known_eos_names_the_setting(tmp_path):
    with pytest.raises(InputError, match=r"tokenizer\.eos"):
        load_tokenizer(word_tokenizer(tmp_path, {"a": 0}))


def test_text_that_spells_eos_stays_text(tmp_path, tokenizer):
    tokens = tokens_of(write_jsonl(tmp_path / "a.jsonl", ["a<|endoftext|>b"]), tokenizer)
    assert tokens.count(tokenizer.eos_id) == 1
    assert tokenizer.decode(tokens[:-1]) == "a<|endoftext|>b"


@pytest.mark.parametrize("largest", [65535, 65536, 255999])
def test_large_ids_survive(tmp_path, largest):
    tokenizer = load_tokenizer(word_tokenizer(tmp_path, {"a": 0, "</s>": 1, "z": largest}))
    assert tokens_of(write_jsonl(tmp_path / "a.jsonl", ["z a"]), tokenizer) == [largest, 0, 1]


def sentencepiece_like(texts):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=200, special_tokens=["</s>"], show_progress=False)
    )
    return Tokenizer(backend, "</s>")


@pytest.mark.parametrize("make", [sentencepiece_like, lambda texts: train_bpe(texts, 400, None, None)])
def test_a_long_document_in_pieces_has_the_tokens_of_the_whole(tmp_path, cache, monkeypatch, make):
    monkeypatch.setattr(long_documents, "PIECE", 1500)
    draw = random.Random(0)
    parts = [*documents(200), *["  \n\n" * 500, "a" * 3000, "".join(draw.choices("水火木金土", k=4000))] * 2]
    draw.shuffle(parts)
    text, tokenizer = " ".join(parts), make(parts)
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    assert len(list(long_documents.pieces([text], tokenizer))) > 10
    assert tokens_of(tmp_path / "long.txt", tokenizer) == expected([text], tokenizer)


def test_memory_does_not_grow_with_a_document(tmp_path, cache, tokenizer, monkeypatch):
    monkeypatch.setattr(build, "BATCH_CHARACTERS", 2**16)
    monkeypatch.setattr("ostro.data.readers.text.PART", 2**16)
    peaks = []
    for copies in (20, 80):
        (tmp_path / "a.txt").write_text(" ".join(documents(300)) * copies)
        tracemalloc.start()
        opened(tmp_path / "a.txt", tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_only_what_is_new_or_changed_is_tokenized(tmp_path, cache, tokenizer):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "a.jsonl", ["one"])
    identity, first = opened(folder, tokenizer).identity()[0]["digest"], shard_files(cache)
    assert opened(shutil.copytree(folder, tmp_path / "moved"), tokenizer).identity()[0]["digest"] == identity
    write_jsonl(folder / "b.jsonl", ["two"])
    assert tokens_of(folder, tokenizer) == expected(["one", "two"], tokenizer)
    assert len(shard_files(cache)) == 2 and first.items() <= shard_files(cache).items()
    other = train_bpe(["one one one"], 260, None, None)
    assert tokens_of(folder, other) == expected(["one", "two"], other)


def test_an_edit_that_keeps_size_and_date_is_noticed(tmp_path, cache, tokenizer, monkeypatch):
    monkeypatch.setattr("ostro.data.storage.ALWAYS_HASHED", 0)
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    tokens_of(path, tokenizer)
    before = path.stat()
    wait_until(lambda: write_jsonl(path, ["two"]).stat().st_ctime_ns != before.st_ctime_ns)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens_of(path, tokenizer) == expected(["two"], tokenizer)


def test_a_build_goes_on_from_its_last_whole_shard(tmp_path, cache, tokenizer, monkeypatch):
    monkeypatch.setattr(build, "SHARD_DOCUMENTS", 7)
    texts = documents(50)
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    opened(path, tokenizer)
    shards = sorted(shard_files(cache).items())
    os.truncate(shards[3][0], 10)
    assert tokens_of(path, tokenizer) == expected(texts, tokenizer)
    after = sorted(shard_files(cache).items())
    assert after[:3] == shards[:3] and after[3] != shards[3]


def test_a_killed_build_is_never_read(tmp_path, cache, recipe_file, tokenizer):
    texts = documents(300) * 200
    path = write_jsonl(tmp_path / "big.jsonl", texts)
    overrides = f"data.train={path}", "data.validation=null", "data.validation_fraction=0"
    with start_ostro("prepare", recipe_file, *overrides) as process:
        wait_until(lambda: process.poll() is not None or any(map(os.path.getsize, cache.rglob("*.train.*.tmp"))))
        process.kill()
    assert process.returncode == -signal.SIGKILL and len(list(cache.rglob("*.train.*.tmp"))) == 1
    assert tokens_of(path, tokenizer) == 200 * expected(texts[:300], tokenizer)
    assert not any(cache.rglob("*.train.*.tmp"))


def test_builders_that_overlap_tokenize_once_and_agree(tmp_path, cache, tokenizer, monkeypatch):
    texts, waiting, built = documents(300), threading.Semaphore(0), []
    data = DataSection(train=str(write_jsonl(tmp_path / "a.jsonl", texts)), validation_fraction=0)

    def progress(name, total, **options):
        if name == "tokenizing" and total:  # the first builder keeps the lock until both others wait for it
            built.append([waiting.acquire(timeout=20) for _ in range(2)])
        return Progress(name, total, **options)

    monkeypatch.setattr("ostro.data.storage.note", lambda _: waiting.release())
    monkeypatch.setattr("ostro.data.build.Progress", progress)
    with ThreadPoolExecutor(3) as pool:
        streams = list(pool.map(lambda _: open_corpus(data, tokenizer).train[0].stream, range(3)))
    assert built == [[True, True]]
    assert [stream.read(0, stream.size).tolist() for stream in streams] == [expected(texts, tokenizer)] * 3


def test_the_cache_obeys_the_umask_and_is_read_without_writing(tmp_path, cache, tokenizer):
    path, umask = write_jsonl(tmp_path / "a.jsonl", ["one"]), os.umask(0o002)
    try:
        opened(path, tokenizer)
    finally:
        os.umask(umask)
    state = {path: (path.stat().st_mode & 0o777, path.stat().st_mtime_ns) for path in cache.rglob("*")}
    assert {mode for mode, _ in state.values()} == {0o664, 0o775}
    opened(path, tokenizer)
    assert state == {path: (path.stat().st_mode & 0o777, path.stat().st_mtime_ns) for path in cache.rglob("*")}


def split_texts(stream, tokenizer):
    return tokenizer.decode(stream.read(0, stream.size).tolist()).split(tokenizer.eos)[:-1]


def test_documents_are_held_out_by_their_text_alone(tmp_path, tokenizer):
    texts, found = [f"document {n}" for n in range(500)], []
    for order in (texts, texts[::-1]):
        source = opened(write_jsonl(tmp_path / "a.jsonl", order), tokenizer, 0.1).train[0]
        kept, held = split_texts(source.stream, tokenizer), split_texts(source.held, tokenizer)
        assert sorted(kept + held) == sorted(texts) and 30 < len(held) < 70
        found.append(set(held))
    assert found[0] == found[1]


@pytest.mark.parametrize("texts", [[" ".join(documents(40))], documents(20)])
def test_too_few_documents_still_give_a_validation_set(tmp_path, tokenizer, texts):
    source = opened(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer, 0.001).train[0]
    assert 0 < source.held.size < source.stream.size / 4
    assert [*source.stream.read(0, source.stream.size), *source.held.read(0, source.held.size)] == expected(
        texts, tokenizer
    )
    assert len(texts) == 1 or source.stream.read(-1, 1) == tokenizer.eos_id


def test_bad_records_can_be_skipped_and_are_counted(tmp_path, tiny):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{broken\n{"text": 3}\n{"text": ""}\n{"text": "b"}')
    result = api.prepare(tiny, {"data.train": {"path": str(tmp_path / "a.jsonl"), "on_error": "skip"}})
    assert (result.documents, result.tokens, result.skipped, result.sources[0].empty) == (2, 4, 2, 1)


def test_a_corpus_with_no_tokens_is_named(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(" \n")
    with pytest.raises(InputError, match=r"a\.txt yields no tokens"):
        opened(tmp_path / "a.txt", tokenizer)


def write_megatron(prefix, sequences, dtype):
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<i4": 4, "<u2": 8}[dtype], len(lengths), len(lengths) + 1)
    edges = np.arange(len(lengths) + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + edges.tobytes())
    prefix.with_suffix(".bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_megatron_files_are_mapped_in_place(tmp_path, cache, tokenizer, dtype):
    write_megatron(tmp_path / "corpus", [[5, 6, 0], [7, 0], [8, 9, 10, 0]], dtype)
    stream = opened(tmp_path / "corpus", tokenizer).train[0].stream
    assert (stream.read(0, 9).tolist(), stream.documents, stream.beginnings(1, 8)) == (
        [5, 6, 0, 7, 0, 8, 9, 10, 0],
        3,
        [2, 4],
    )
    assert stream.parts[0].record_at(4) == 2 and not cache.exists()
    os.truncate(tmp_path / "corpus.bin", 8)
    with pytest.raises(InputError, match="should have"):
        opened(tmp_path / "corpus.bin", tokenizer)


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llmc_files_are_mapped_in_place(tmp_path, tokenizer, magic, version, dtype):
    header = np.array([magic, version, 5] + [0] * 253, "<i4")
    (tmp_path / "a.bin").write_bytes(header.tobytes() + np.array([0, 5, 6, 0, 7], dtype).tobytes())
    stream = opened(tmp_path / "a.bin", tokenizer).train[0].stream
    assert (stream.read(0, 5).tolist(), stream.beginnings(0, 5)) == ([0, 5, 6, 0, 7], [0, 3])


@pytest.mark.parametrize(("name", "dtype"), [("train.bin", "uint16"), ("part-0.npy", "uint32"), ("saved.npy", None)])
def test_arrays_of_tokens_are_mapped_in_place(tmp_path, cache, tokenizer, name, dtype):
    tokens = np.array([5, 6, tokenizer.eos_id, 7, tokenizer.eos_id, 300], dtype or ">i8")
    if dtype:
        tokens.tofile(tmp_path / name)
        with pytest.raises(InputError, match="set the source's `dtype`"):
            opened(tmp_path / name, tokenizer)
    else:
        np.save(tmp_path / name, tokens)
    stream = opened({"path": str(tmp_path), "dtype": dtype}, tokenizer).train[0].stream
    assert stream.read(0, stream.size).tolist() == tokens.tolist() and not cache.exists()
    assert (stream.beginnings(0, 6), stream.beginnings(3, 2), stream.beginnings(0, 1)) == ([0, 3, 5], [0], [0])


def test_nanogpts_folder_gives_its_training_and_validation_tokens(tmp_path, tokenizer):
    np.array([1, 2, 3], np.uint16).tofile(tmp_path / "train.bin")
    np.array([4, 5], np.uint16).tofile(tmp_path / "val.bin")
    for name in ("input.txt", "meta.pkl", "prepare.py"):
        (tmp_path / name).write_text("beside")
    source = {"path": str(tmp_path), "dtype": "uint16"}
    corpus = open_corpus(DataSection(train=source, validation=source), tokenizer)
    streams = corpus.train[0].stream, *corpus.validation.values()
    assert [stream.read(0, stream.size).tolist() for stream in streams] == [[1, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (np.arange(1, 300, dtype=np.uint32).tofile, "uint16", "`dtype` is wider than uint16"),
        (np.arange(3, dtype=np.uint16).tofile, "uint32", "no whole number of uint32"),
        (lambda path: np.save(path, np.arange(3, dtype=np.int32)), "uint16", "says that it holds int32"),
        (lambda path: np.save(path, np.ones(3)), None, "holds float64"),
        (lambda path: np.save(path, np.ones((2, 3), int)), None, r"shape \(2, 3\)"),
        (lambda path: np.save(path, np.array([[1], "a"], object)), None, "no NumPy array of token ids"),
    ],
)
def test_an_array_that_is_not_what_it_is_said_to_be_is_refused(tmp_path, tokenizer, write, dtype, message):
    write(tmp_path / "a.npy")
    with pytest.raises(InputError, match=message):
        opened({"path": str(tmp_path / "a.npy"), "dtype": dtype}, tokenizer)


def test_a_position_beyond_32_bits(tmp_path, tokenizer):
    write_megatron(tmp_path / "a", [[1]] * 5, "<u2")
    lengths = np.full(5, 2**30, "<i4")
    with (tmp_path / "a.idx").open("r+b") as index, (tmp_path / "a.bin").open("wb") as tokens:
        index.seek(34)
        index.write(lengths.tobytes() + (np.arange(5, dtype="<i8") * 2**31).tobytes())
        tokens.seek(2 * (2**32 + 7))
        tokens.write(struct.pack("<H", 299))
        tokens.truncate(10 * 2**30)
    stream = opened(tmp_path / "a.bin", tokenizer).train[0].stream
    assert stream.read(2**32 + 6, 3).tolist() == [0, 299, 0]
    assert stream.parts[0].record_at(2**32 + 7) == 5


def test_ids_beyond_the_tokenizer_are_refused(tmp_path, train):
    write_megatron(tmp_path / "a", [[999] * 50], "<u2")
    with pytest.raises(InputError, match=r"a\.bin holds token ids beyond"):
        train(overrides={"data.train": str(tmp_path / "a.bin")})


def test_urls_are_downloaded_once_whatever_the_tokenizer(tmp_path, cache, tokenizer):
    (served := tmp_path / "served").mkdir()
    write_jsonl(served / "a.jsonl", ["one"])
    write_jsonl(served / "b é.jsonl", ["two"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert tokens_of(f"{url}/*.jsonl", tokenizer) == expected(["one", "two"], tokenizer)
            copies = {path: path.stat().st_mtime_ns for path in cache.glob("downloads/*/*")}
            other = train_bpe(["one"], 260, None, None)
            assert tokens_of(f"{url}/*.jsonl", other) == expected(["one", "two"], other)
            assert len(copies) == 2 and copies == {
                path: path.stat().st_mtime_ns for path in cache.glob("downloads/*/*")
            }
            write_jsonl(served / "a.jsonl", ["edited"])
            assert tokens_of(f"{url}/a.jsonl", tokenizer) == expected(["edited"], tokenizer)
            with pytest.raises(InputError, match=r"missing\.jsonl"):
                opened(f"{url}/missing.jsonl", tokenizer)
        finally:
            server.shutdown()
    assert tokens_of(f"{url}/a.jsonl", tokenizer) == expected(["edited"], tokenizer)


def test_a_hugging_face_data_set_by_configuration_and_split(tmp_path, tokenizer):
    (folder := tmp_path / "set").mkdir()
    for name in ("a-train", "b-train", "b-test"):
        write_jsonl(folder / f"{name}.jsonl", [name, "more"])
    configs = [
        {"config_name": "a", "data_files": "a-train.jsonl"},
        {"config_name": "b", "data_files": [{"split": s, "path": f"b-{s}.jsonl"} for s in ("train", "test")]},
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    source = {"dataset": str(folder), "config": "b", "split": "test"}
    assert tokens_of(source, tokenizer) == expected(["b-test", "more"], tokenizer)
    with pytest.raises(InputError, match="nowhere"):
        opened(source | {"split": "nowhere"}, tokenizer)

    both = [{"dataset": str(folder), "config": name} for name in "ab"]
    data = DataSection(train=both, validation_fraction=0, exclude=[{"file": "b/train/00000", "record": 1}])
    corpus = begin_corpus(data, tokenizer, None)
    parts = [source.stream.parts[0] for source in corpus.train]
    assert [corpus.exclusions.in_part(part, part.span).any() for part in parts] == [False, True]


def test_a_validation_file_in_the_training_folder_is_not_trained_on(corpus, tokenizer):
    data = DataSection(train=str(corpus.parent), validation=str(corpus.with_name("validation.jsonl")))
    assert open_corpus(data, tokenizer).train[0].stream.documents == 300


def test_an_endless_word_is_cut_without_harming_its_text(monkeypatch):
    monkeypatch.setattr(long_documents, "PIECE", 1000)
    text, tokenizer = "a" * 100_001, train_bpe(["a" * 64], 262, None, None)
    assert max(len(piece) for piece, _ in long_documents.pieces([text], tokenizer)) < 25_000
    assert tokenizer.decode(long_documents.encode_in_pieces(text, tokenizer)) == text
