"""A secret in a URL reaches its server, and no byte that Ostro writes."""

import base64
import gzip
import http.server
import os
import shutil
import threading
from functools import partial

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from ostro import api, urls
from ostro.api import InputError
from tests.support import RunFolder, bits, start_ostro, unseen_documents, write_jsonl

SECRET = "pl4nted/s3cret"


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        login = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
        is_known = self.server.secret in self.path or self.server.secret in login
        return super().send_head() if is_known else self.send_error(403)

    def log_message(self, *_):
        pass


class Vault(LocalFileSystem):
    """A store that wants a password, and is careless with it."""

    protocol = "vault"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).rpartition("@host")[2])

    @staticmethod
    def _get_kwargs_from_urls(url):
        if SECRET not in url or "broken" in url:
            raise OSError(f"cannot log in to {url}")
        return {}


@pytest.fixture
def server(corpus, tmp_path, cache, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    fsspec.register_implementation("vault", Vault, clobber=True)
    shutil.copytree(corpus.parent, tmp_path / "served")
    write_jsonl(tmp_path / "served/task.jsonl", unseen_documents(3, 5))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        server.secret, server.address = SECRET[-6:], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    forget_secrets()


def forget_secrets():
    for variable in urls.known_secrets():
        del os.environ[variable]


def leaks(folder, *texts):
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    files |= {path: gzip.decompress(content) for path, content in files.items() if path.suffix == ".gz"}
    found = [str(path) for path, content in files.items() if SECRET[-6:].encode() in content + bytes(path)]
    return found + [text for text in map(str, texts) if SECRET[-6:] in text]


def test_no_place_that_takes_a_url_writes_its_secret(server, train, tiny, plugin, tmp_path, caplog):
    caplog.set_level("INFO", "ostro")
    signed, store = f"http://{server.address}/{{}}.jsonl?a=b&sig={SECRET}".format, f"vault://me:{SECRET}@host{tmp_path}"
    settings = plugin("""
        @extend.callback("hook")
        class Hook(extend.Callback):
            def __init__(self, url: str):
                assert len(url) > 40 and "hidden" not in url
    """) | {
        "callbacks": [{"name": "hook", "url": signed("hook")}],
        "trackers.report": True,
        "trackers.tensorboard": True,
    }
    settings |= {
        "data.train": signed("train"),
        "data.validation": f"http://me:{SECRET[-6:]}@{server.address}/validation.jsonl",
    }
    settings |= {"eval.tasks": [{"task": "perplexity", "data": signed("task")}], "checkpoint.mirror": f"{store}/mirror"}
    run = train("run", settings)
    results = [api.export(f"{store}/mirror", f"{store}/model", verify=False), api.trace(run.path, "heron")]
    results += [api.evaluate(f"{store}/model", "perplexity", signed("task"), nproc=1), api.plan(tiny, settings)]
    fork = train("fork", {"fork.from": f"{store}/mirror", "train.steps": 8, "data.train": signed("task")})
    results += [api.export(fork.path, tmp_path / "forked", verify=False)]
    train("tuned", {"model.from": f"{store}/model", "train.steps": 1})
    grid = [f"run_dir={tmp_path}/grid", "train.steps=1", f"data.train={signed('train')},{signed('train')}&c=d"]
    results += [api.sweep(tiny, grid, nproc=1), api.report(tmp_path / "grid", out=tmp_path / "page.html")]
    results += [api.launch_slurm(tiny, [*grid, "runtime.device=cpu"], nproc=1, sweep=True)]
    results += [api.launch_slurm(tiny, settings | {"run_dir": tmp_path / "job"}, nproc=1)]
    for wrong in ({"data.train": signed("none")}, {"model.from": f"{store}/broken"}, {"seed": signed("train")}):
        with pytest.raises(InputError) as failure:
            train("failed", wrong)
        results.append(failure.value)
    assert leaks(tmp_path, caplog.text, *results) == []
    (tmp_path / "control").write_text(signed("train"))
    assert leaks(tmp_path) == [str(tmp_path / "control")]


def test_the_command_line_reaches_neither_wandb_nor_the_terminal(server, recipe_file, tmp_path):
    homes = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path / "wandb-home"))
    keys = f"data.train=http://{server.address}/train.jsonl?sig={SECRET}", "trackers.wandb.mode=offline"
    job = start_ostro(
        "train", recipe_file, *keys, "--nproc", 1, env=os.environ | homes | {"WANDB_ERROR_REPORTING": "false"}
    )
    assert leaks(tmp_path, *job.communicate()) == [] and job.returncode == 0
    assert list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))


def test_a_run_goes_on_when_its_url_has_expired_or_been_renewed(server, train, tmp_path):
    url = f"http://{server.address}/train.jsonl?sig="
    exclude = {"data.exclude": [{"file": "train.jsonl", "record": 2}]}
    train("run", exclude | {"data.train": url + SECRET}, stop_at=1)
    server.secret = "renewed"
    train("run", exclude | {"data.train": url + SECRET}, stop_at=2)
    forget_secrets()
    api.train(tmp_path / "run", nproc=1, stop_at=3)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(InputError, match="Give the whole URL again"):
        api.train(tmp_path / "run", nproc=1)
    api.train(tmp_path / "run", {"data.train": url + "renewed"}, nproc=1)
    assert bits(RunFolder(tmp_path / "run")) == bits(train("local", exclude))


@pytest.mark.parametrize(
    ("url", "bare"),
    [
        ("https://h/a.jsonl?X-Amz-Signature=S&b=c", "https://h/a.jsonl"),
        ("https://S@h:8080/a@b", "https://h:8080/a@b"),
        ("https://h/my file?S", "https://h/my file"),
        ("https://h/a?download&token=S", "https://h/a"),
        ("https://h/a?auth[token]=S", "https://h/a"),
        ("https://h/a#token=S", "https://h/a"),
        ("s3://key:S/S@bucket/a", "s3://bucket/a"),
        ("sftp://me:p@S@h/a", "sftp://h/a"),
        ("az://c/a?sv=1&sig=S", "az://c/a"),
        ("zip://*.jsonl::https://me:S@h/a.zip?sig=S", "zip://*.jsonl::https://h/a.zip"),
        *[(url, url) for url in ("s3://b/part-?/day=1/*", "hf://datasets/a/b@main/c", "abfs://c@account.net/a")],
        *[(url, url) for url in ("https://h/a?download=true", "http://[::1]:80/a@b", "/local/a?b=S")],
    ],
)
def test_what_counts_as_a_secret(url, bare):
    hidden = urls.hide(url)
    assert urls.bare(url) == bare and urls.hide(hidden) == hidden and urls.reveal(hidden) == url
    assert hidden == url if url == bare else "S" not in hidden
    forget_secrets()
