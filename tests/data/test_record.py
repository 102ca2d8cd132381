"""A run finds the data that it began with, also if the released code began it."""

import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from ostro import api
from ostro.config.data import DataSection, TokenizerSection
from ostro.data import build
from ostro.data import build as tokenizer_cache
from ostro.data.build import trained_tokenizer
from ostro.data.corpus import open_corpus
from ostro.data.record import DataRecord, begin_corpus, record_of, reopen_corpus
from ostro.errors import InputError
from tests.data.helpers import everything_in
from tests.support import documents, flip_a_byte, write_jsonl

ROOT = Path(__file__).parents[2]
# Each folder's data, and why a new run refuses it.
CASES = {
    "plain": ({"train": "plain", "validation_fraction": 0.1}, None),
    "splits": ({"train": "splits"}, None),
    "links": ({"train": "links"}, None),
    "copy": ({"train": "plain", "validation": "copy.csv"}, None),
    "spaced": ({"train": "spaced"}, None),
    "scores": ({"train": "scores.csv"}, "no field is plainly the text"),
    "pointer": ({"train": "pointer.txt"}, "Git LFS pointer"),
    "table": ({"train": "table.csv", "validation_fraction": 0}, None),
    "lax": ({"train": "lax.json"}, None),
}
OPEN_ALL = """
import json, sys
from ostro.config.data import DataSection, TokenizerSection
from ostro.data.corpus import Tokenized, open_corpus, trained_tokenizer
from ostro.data.home import Silent
Tokenized.stream = property(lambda source: source.ring)  # its name in the release
cases = {name: DataSection(**data) for name, (data, _) in json.loads(sys.argv[1]).items()}
tokenizer = trained_tokenizer(TokenizerSection(train={"vocab_size": 280}), cases["plain"], Silent())
corpora = {name: open_corpus(data, tokenizer) for name, data in cases.items()}
print(json.dumps({name: [{"data": each.identity()}, everything_in(each)] for name, each in corpora.items()}))
"""


def run_released(folder, program, *arguments):
    own = {"PYTHONPATH": f"{folder / 'src'}{os.pathsep}{ROOT}", "OSTRO_CACHE": str(folder / "cache")}
    command = [sys.executable, "-c", program, *map(json.dumps, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | own, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the cases' files and the released code's cache of them, and what that code read."""
    folder = tmp_path_factory.mktemp("released-data")
    archive = subprocess.run(["git", "archive", "9badb62", "src"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("this clone's history has no commit 9badb62")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for seed, name in enumerate(["splits/train", "splits/test", "links/v1/a"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / f"{name}.jsonl", documents(40, seed))
    (folder / "links/latest").symlink_to("v1")
    (folder / "links/v1/loop").symlink_to(".")
    (folder / "plain").mkdir()
    texts = {
        "plain/b.csv": "id,story\n1,one\n2,two\n",
        "copy.csv": "id,story\n1,one\n2,two\n",
        "splits/LICENSE.txt": "All rights reserved.",
        "spaced": '{ "text": "one" }\n',
        "table.csv": "id, text\n1, one\n",
        "scores.csv": "id,score\n1,0.5\n2,0.25\n",
        "pointer.txt": "version https://git-lfs.github.com/spec/v1\n",
        "lax.json": '[{"text": "one", "n": NaN},, {"text": "two"},]',
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    write_jsonl(folder / "plain/a.jsonl", documents(40), "story")
    read = json.loads(run_released(folder, inspect.getsource(everything_in) + OPEN_ALL, CASES))
    assert (folder / "cache/tokens-v1").exists()
    return folder, read


@pytest.fixture
def old_tokenizer(released, cache, monkeypatch):
    """In the released code's folder, with a copy of its cache: the tokenizer that it trained."""
    shutil.copytree(released[0] / "cache", cache)
    monkeypatch.chdir(released[0])
    monkeypatch.delattr(tokenizer_cache, "train_bpe")
    return trained_tokenizer(TokenizerSection(train={"vocab_size": 280}), DataSection(train="plain"))


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_released_run_keeps_its_data(released, old_tokenizer, cache, name, cached):
    (record, theirs), data = released[1][name], CASES[name][0]
    if not cached:
        shutil.rmtree(cache)
    for relist in (True, True, False):  # two launches, each of which rewrites the record, and a rank
        corpus = reopen_corpus(DataSection(**data), old_tokenizer, DataRecord(**record), "run", relist=relist)
        assert everything_in(corpus) == theirs
        record = json.loads(json.dumps(record_of(corpus)))
    assert any(cache.glob("tokens-v2/*/*/*.train")) != cached


@pytest.mark.parametrize("name", ["scores", "pointer"])
def test_tokens_that_the_released_code_should_not_have_cached_reach_no_new_run(released, old_tokenizer, name):
    data, message = CASES[name]
    reopen_corpus(DataSection(**data), old_tokenizer, DataRecord(**released[1][name][0]), "run")
    with pytest.raises(InputError, match=message):
        open_corpus(DataSection(**data), old_tokenizer)


def test_a_table_that_is_now_read_otherwise_is_tokenized_again(old_tokenizer):
    stream = open_corpus(DataSection(train="table.csv", validation_fraction=0), old_tokenizer).train[0].stream
    assert old_tokenizer.decode(stream.read(0, stream.size - 1).tolist()) == "one"


def test_a_released_cache_serves_a_new_run_and_is_checked_from_then_on(released, old_tokenizer, cache, monkeypatch):
    data, theirs = DataSection(**CASES["plain"][0]), released[1]["plain"][1]
    with monkeypatch.context() as patch:
        patch.delattr(build, "_ShardWriter")
        corpus = open_corpus(data, old_tokenizer)
        assert everything_in(corpus) == theirs
    shard = corpus.train[0].stream.parts[0].tokens.path
    assert "tokens-v1" in shard.parts
    flip_a_byte(shard, 0)
    assert everything_in(open_corpus(data, old_tokenizer)) == theirs
    shutil.rmtree(cache / "tokens-v1")
    assert everything_in(open_corpus(data, old_tokenizer)) == theirs


def test_zeros_in_a_released_cache_are_not_taken_over(released, old_tokenizer, cache, caplog):
    for shard in cache.rglob("*.train"):
        with shard.open("r+b") as file:
            file.write(bytes(4))
    assert everything_in(open_corpus(DataSection(**CASES["plain"][0]), old_tokenizer)) == released[1]["plain"][1]
    assert "are damaged" in caplog.text


def test_a_released_cache_that_cannot_be_written_is_read_with_a_warning(released, old_tokenizer, cache, caplog):
    (cache / "tokens-v2").touch()  # root can write anywhere, but not below a file
    assert everything_in(open_corpus(DataSection(**CASES["plain"][0]), old_tokenizer)) == released[1]["plain"][1]
    assert "read unchecked" in caplog.text


@pytest.mark.slow
def test_a_released_run_on_every_split_ends_on_the_released_bits(released, tiny, tmp_path, cache, caplog):
    recipe = tiny | {"data": {"train": str(released[0] / "splits"), "seq_len": 16}}
    program = "import json, sys; from ostro import api; r, at = map(json.loads, sys.argv[1:]); "
    for name, stop_at in (("whole", None), ("begun", 3)):
        own = recipe | {"run_dir": str(tmp_path / name)}
        run_released(released[0], program + "api.train(r, nproc=1, stop_at=at)", own, stop_at)
    api.train(tmp_path / "begun", nproc=1)
    assert api.compare(tmp_path / "begun", tmp_path / "whole").identical
    assert not api.compare(
        api.train(recipe | {"run_dir": str(tmp_path / "new")}, nproc=1), tmp_path / "whole"
    ).identical


def test_a_token_file_that_is_edited_between_its_samples_is_noticed(tmp_path, cache, tokenizer, caplog):
    np.random.default_rng(0).integers(300, size=2**22, dtype=np.uint16).tofile(path := tmp_path / "a.bin")
    data = DataSection(train={"path": str(path), "dtype": "uint16"})
    record = DataRecord(**record_of(begin_corpus(data, tokenizer, None)))
    moved = DataSection(train={"path": str(shutil.copy(path, tmp_path / "b.bin")), "dtype": "uint16"})
    assert reopen_corpus(moved, tokenizer, record, "run").train[0].stream.size == record.data[0]["tokens"]
    date = path.stat().st_mtime_ns
    flip_a_byte(path, 20_000)
    os.utime(path, ns=(date, date))
    assert begin_corpus(data, tokenizer, record).identity() == record.data  # the samples miss it
    assert "a.bin has been edited since the parent" in caplog.text
    for relist in (True, False):
        with pytest.raises(InputError, match=r"a\.bin was edited"):
            reopen_corpus(data, tokenizer, record, "run", relist=relist)


def test_a_launch_notices_a_new_file_and_the_ranks_keep_to_those_on_record(tmp_path, tokenizer):
    write_jsonl(tmp_path / "a.jsonl", documents(10))
    data = DataSection(train=str(tmp_path))
    record = DataRecord(**record_of(begin_corpus(data, tokenizer, None)))
    write_jsonl(tmp_path / "b.jsonl", ["new"])
    assert reopen_corpus(data, tokenizer, record, "run", relist=False).identity() == record.data
    with pytest.raises(InputError, match=r"b\.jsonl is new"):
        reopen_corpus(data, tokenizer, record, "run")
