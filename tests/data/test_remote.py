"""Downloads and the hub, against a server on the loopback interface."""

import http.server
import json
import shutil
import threading
import time
from contextlib import nullcontext

import fsspec
import pytest

from ostro.api import InputError
from ostro.config.data import DataSection, Source
from ostro.data import downloads
from ostro.data.record import DataRecord, begin_corpus, pin_revisions, record_of, reopen_corpus
from ostro.data.sources import locate
from tests.data.helpers import everything_in, read_source
from tests.support import documents, flip_a_byte, wait_until, write_jsonl

TEXTS = documents(100)
BODY = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.body` at any path. Each GET takes the next of `server.faults`."""

    def do_HEAD(self):
        self.server.requests += 1
        self.begin(200, len(self.server.body))

    def do_GET(self):
        server, fault = self.server, self.server.faults.pop(0) if self.server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests += self.path.startswith(("/a.jsonl", "/api/datasets/"))
        server.starts.append(start)
        if fault == "busy":
            self.send_error(503)
            return
        body = server.body if fault == "no ranges" else server.body[start:]
        self.begin(200 if len(body) == len(server.body) else 206, len(body))
        for place in range(0, 2000 if fault in ("drop", "stall") else len(body), 1000):
            self.wfile.write(body[place : place + 1000])
            time.sleep(0.15 if fault == "slow" else 0)
        if fault == "drop":  # once the client has stored what it was sent
            wait_until(lambda: next(server.cache.rglob("*.part")).stat().st_size == start + 2000)
        elif fault == "stall":  # until the client gives up
            self.rfile.read()

    def begin(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", '"1"')
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(cache, monkeypatch):
    monkeypatch.setattr(downloads, "RETRY_WAITS", (0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.faults, server.starts, server.requests = BODY, [], [], 0
        server.cache = cache
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["drop"] * 3, [0, 2000, 4000, 6000]),  # more failures than retries, but each try gets further
        (["drop", "busy"], [0, 2000, 2000]),
        (["drop", "no ranges"], [0, 2000]),
        (["stall"], [0, 2000]),
        (["slow"], [0]),  # longer than the timeout in all
    ],
)
def test_a_download_goes_on_from_where_it_broke_off(server, monkeypatch, faults, starts):
    if faults in (["stall"], ["slow"]):
        monkeypatch.setattr(downloads, "TIMEOUT", 1.0)
    server.faults = faults
    assert read_source(f"{server.url}/a.jsonl")[0] == TEXTS and server.starts == starts


def test_a_download_has_no_total_timeout():
    assert downloads._file_system("http://127.0.0.1/a.jsonl")[0].client_kwargs["timeout"].total is None


def test_a_download_that_gave_up_goes_on_at_the_next_launch(server):
    server.faults = ["drop", "busy", "busy"]
    with pytest.raises(InputError, match=r"a\.jsonl failed.*503"):
        read_source(f"{server.url}/a.jsonl")
    assert read_source(f"{server.url}/a.jsonl")[0] == TEXTS and server.starts[-1] == 2000


def test_a_damaged_download_is_fetched_again_or_named(server, cache):
    url = f"{server.url}/a.jsonl"
    read_source(url)
    files = [path for path in cache.rglob("*.json*") if path.is_file()]
    assert len(files) == 3
    for path in files:
        flip_a_byte(path, 20)
        assert read_source(url)[0] == TEXTS
    server.shutdown()
    server.server_close()
    assert read_source(url)[0] == TEXTS
    flip_a_byte(next(cache.rglob("a.jsonl")), 20)
    with pytest.raises(InputError, match=r"a\.jsonl, is damaged"):
        read_source(url)


def test_a_remote_folder_is_chosen_from_as_a_local_one(tmp_path, cache):
    root = f"memory://{tmp_path.name}"
    for name in ("train.txt", "test.txt", "LICENSE.txt", ".hidden/a.txt"):
        fsspec.filesystem("memory").pipe(f"{root}/{name}", name.encode())
    for url in (root, f"{root}/*.txt"):
        assert (read_source(url)[0], read_source(url, "validation")[0]) == (["train.txt"], ["test.txt"])


def test_a_run_goes_on_from_its_own_copy_and_does_not_ask_the_server(server, tokenizer, tmp_path):
    data = DataSection(train=f"{server.url}/a.jsonl")
    record = DataRecord(**record_of(corpus := begin_corpus(data, tokenizer, None)))
    asked, clean = server.requests, everything_in(corpus)
    assert everything_in(reopen_corpus(data, tokenizer, record, "run", relist=False)) == clean
    server.body = BODY[: len(BODY) // 2]
    assert everything_in(reopen_corpus(data, tokenizer, record, "run")) == clean and server.requests == asked
    server.body = BODY
    shutil.rmtree(tmp_path / "cache")  # as on a machine that does not share it
    assert everything_in(reopen_corpus(data, tokenizer, record, "run", relist=False)) == clean


@pytest.mark.parametrize("status", [403, 404, 503])
def test_an_old_copy_stands_in_only_for_a_server_that_gives_no_answer(server, monkeypatch, status):
    read_source(url := f"{server.url}/a.jsonl")
    for method in ("do_HEAD", "do_GET"):
        monkeypatch.setattr(Handler, method, lambda self: self.send_error(status))
    with nullcontext() if status == 503 else pytest.raises(InputError, match="Cannot open"):
        assert read_source(url)[0] == TEXTS


def test_a_cached_data_set_of_another_commit_is_not_taken_for_the_pinned_one(tmp_path, cache, monkeypatch):
    import datasets

    def load_the_cached_one(name, config, split, revision, **_):  # as the library does when the hub is away
        datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / ("a" * 40))
        return datasets.load_from_disk(tmp_path / ("a" * 40))

    monkeypatch.setattr(datasets, "load_dataset", load_the_cached_one)
    with pytest.raises(InputError, match="is of the commit aaaa"):
        locate(Source(dataset="someone/notes", revision="b" * 40))
    assert locate(Source(dataset="someone/notes", revision="a" * 40))


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The server tells the newest commit, and `datasets` loads a commit from a local folder."""
    import datasets

    def publish(commit, texts):
        (tmp_path / commit).mkdir()
        write_jsonl(tmp_path / commit / "train.jsonl", texts)
        server.body = json.dumps({"id": "owner/set", "sha": commit}).encode()

    def load_commit(name, config, revision, **options):
        server.loads.append(revision)
        return load(str(tmp_path / revision), config, **options)

    load, server.publish, server.loads = datasets.load_dataset, publish, []
    monkeypatch.setattr(datasets, "load_dataset", load_commit)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    return server


def test_a_run_keeps_the_commit_that_it_began_with_and_loads_it_once(hub, train):
    first, second, source = "1" * 40, "2" * 40, {"data.train": {"dataset": "owner/set"}}
    hub.publish(first, TEXTS)
    run = train(overrides=source, stop_at=1)
    assert run.recipe.data.train[0].revision == first and (hub.requests, hub.loads) == (1, [first])
    hub.publish(second, TEXTS[::-1])
    assert train(overrides=source, stop_at=2).recipe.data.train[0].revision == first
    assert (hub.requests, hub.loads) == (1, [first])
    assert pin_revisions(DataSection(train=source["data.train"]), None).train[0].revision == second
    with pytest.raises(InputError, match="training data has changed"):
        train(overrides={"data.train": {"dataset": "owner/set", "revision": "main"}})


def test_a_cached_data_set_needs_no_hub(hub, tokenizer, caplog):
    hub.publish("1" * 40, TEXTS)
    data = DataSection(train={"dataset": "owner/set"})
    identity = begin_corpus(pin_revisions(data, None), tokenizer, None).identity()
    hub.body = b"down"
    assert begin_corpus(pin_revisions(data, None), tokenizer, None).identity() == identity
    assert len(hub.loads) == 1 and "last known commit" in caplog.text
