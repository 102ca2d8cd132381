import json
import shutil

import pytest

from ostro import api
from ostro.errors import InputError
from ostro.runs.folder import RunFolder
from tests.support import bits, documents, write_jsonl


@pytest.mark.parametrize("step", [0, 4])
def test_a_fork_with_no_change_is_its_parent(train, tmp_path, step):
    parent = train("parent", {"checkpoint.every": 2, "model.dropout": 0.1})
    fork = {"fork": {"from": str(parent.path), "step": step}, "run_dir": str(tmp_path / "run")}
    api.train(fork, nproc=1, stop_at=5)
    api.train(fork, nproc=1)
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["fingerprint"] for line in lines] == [line["fingerprint"] for line in parent.metrics][step:]


def test_a_cool_down_is_forked_with_its_lineage_and_ledger(train):
    stable = {"optim.schedule": "wsd", "optim.decay_steps": 3}
    parent = train("parent", stable | {"train.steps": 50}, stop_at=5)
    cooled = train("cooled", stable | {"train.steps": 8, "fork.from": str(parent.path)}, ranks=2)
    assert bits(cooled) == bits(train("direct", stable | {"train.steps": 8}))[5:]
    (link,) = cooled.facts["lineage"]
    assert (link["run"], link["step"], link["changes"]) == (str(parent.path), 5, ["train.steps: 50 -> 8"])
    wider = train("wider", {"fork.from": str(parent.path), "train.batch_size": 20, "train.steps": 7})
    assert [line["tokens"] for line in wider.metrics] == [800 + 320, 800 + 640]
    with pytest.raises(InputError, match=r"model\.layers is 3"):
        train("deeper", {"fork.from": str(parent.path), "model.layers": 3})


def test_a_fork_of_a_fork_starts_at_its_end_and_outlives_its_parent(train, tmp_path):
    first = train("first", {"fork.from": str(train("root", stop_at=2).path)}, stop_at=4)
    command = first.path, [f"run_dir={tmp_path / 'second'}", f"fork.from={first.path}"]
    api.train(*command, nproc=1, stop_at=5)
    assert [link["step"] for link in RunFolder(tmp_path / "second").facts["lineage"]] == [2, 4]
    shutil.rmtree(first.path)
    api.train({"fork": {"from": str(first.path)}, "run_dir": str(tmp_path / "second")}, nproc=1)
    assert bits(RunFolder(tmp_path / "second")) == bits(train("whole"))[4:]


def test_under_new_weights_each_source_goes_on_where_it_was(train, corpus, tmp_path):
    paths = [str(corpus), str(write_jsonl(tmp_path / "b.jsonl", documents(200, seed=5)))]

    def mixed(*weights):
        return {"data.train": [{"path": path, "weight": weight} for path, weight in zip(paths, weights)]}

    parent = train("parent", mixed(9, 1), stop_at=3)
    fork, staged = train("fork", mixed(1, 1) | {"fork.from": str(parent.path)}), mixed([[9, 3], [1, 6]], 1)
    assert bits(fork) == bits(train("staged", staged))[3:]


def test_a_fork_from_muon_to_adamw_is_refused_before_it_begins(train, tmp_path):
    parent = train("parent", {"optim.name": "muon"}, stop_at=2)
    with pytest.raises(InputError, match=r"second moments.*model\.from"):
        train("fork", {"fork.from": str(parent.path), "optim.name": "adamw"})
    assert not (tmp_path / "fork").exists()


def test_a_fork_may_leave_its_parents_schedule_and_precision(train):
    settings = {"optim.schedule": "wsd", "optim.decay_steps": 2, "train.precision": "fp16", "train.loss_scale": 8}
    changes = {"optim.schedule": "cosine", "train.precision": "fp32"}
    fork = train("fork", changes | {"fork.from": str(train("parent", settings, stop_at=2).path)})
    assert [line["step"] for line in fork.metrics] == [3, 4, 5, 6] and "loss_scale" not in fork.metrics.last()
