import json
import logging
import re
import shutil

import pytest

from ostro import api
from ostro.api import InputError
from tests.ranks import train_on
from tests.support import RunFolder, bits, documents, targets_of, write_jsonl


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
    (link,) = cooled.metadata.lineage
    assert (link["run"], link["step"], link["changes"]) == (str(parent.path), 5, ["train.steps: 50 -> 8"])
    wider = train("wider", {"fork.from": str(parent.path), "train.batch_size": 20, "train.steps": 7})
    assert [line["tokens"] for line in wider.metrics] == [800 + 320, 800 + 640]
    with pytest.raises(InputError, match=r"model\.layers is 3"):
        train("deeper", {"fork.from": str(parent.path), "model.layers": 3})


def test_a_fork_of_a_fork_starts_at_its_end_and_outlives_its_parent(train, tmp_path):
    first = train("first", {"fork.from": str(train("root", stop_at=2).path)}, stop_at=4)
    command = first.path, [f"run_dir={tmp_path / 'second'}", f"fork.from={first.path}"]
    api.train(*command, nproc=1, stop_at=5)
    assert [link["step"] for link in RunFolder(tmp_path / "second").metadata.lineage] == [2, 4]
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


def seen_by(run, last):
    return targets_of(run.batches(), range(run.timeline.origin.step + 1, last + 1))


def as_format_1(run):
    """Leaves out of a run's record what format 1 does not have."""
    keys = ("tokenizer", "data", "origin", "lineage", "inherited_rollbacks", "draw_offsets")
    (run.path / "run.json").write_text(json.dumps({key: getattr(run.metadata, key) for key in keys} | {"format": 1}))
    (run.path / "run.backup.json").unlink()
    return RunFolder(run.path)


@pytest.fixture
def shards(tmp_path):
    """A folder of training files, of which `b` and `d` are there to begin with."""
    (tmp_path / "shards").mkdir()

    def add(name):
        return write_jsonl(tmp_path / "shards" / f"{name}.jsonl", documents(30, seed=ord(name)))

    add("b"), add("d")
    return add


@pytest.mark.parametrize("old_format", [False, True])
def test_a_fork_on_more_files_goes_on_with_unseen_text_and_says_so(train, shards, tmp_path, caplog, old_format):
    data = {"data.train": str(tmp_path / "shards"), "train.steps": 9}
    parent = train("parent", data, stop_at=3)
    seen = seen_by(parent, 3)
    if old_format:
        as_format_1(parent)
    shards("a"), shards("c")
    with caplog.at_level(logging.INFO):
        fork = train("fork", data | {"fork.from": str(parent.path)}, stop_at=5)
        seen += seen_by(fork, 5)
        (tmp_path / "shards/b.jsonl").unlink()
        second = train("second", data | {"fork.from": str(fork.path), "seed": 1})
    seen += seen_by(second, 9)
    assert len(set(seen)) == len(seen) > 1000 and len({file for file, _, _ in seen}) == 4
    assert set(seen) & set(seen_by(train("anew", data, stop_at=0), 3))
    changes = [link["changes"] for link in second.metadata.lineage]
    assert changes[0][0] == "training files added: a.jsonl, c.jsonl"
    assert changes[1][:2] == ["seed: 0 -> 1", "training files removed: b.jsonl"]
    assert f"That is a fork of {parent.path} at step 3, with training files added" in caplog.text
    assert "may repeat" not in caplog.text


def test_such_a_fork_keeps_its_bits_on_two_ranks_across_a_resume_and_in_a_fork(train, shards, tmp_path, tokenizer):
    data = {"data.train": str(tmp_path / "shards"), "data.mask_documents": True, "train.steps": 12}
    data["fork.from"] = str(train("parent", data, stop_at=2).path)
    shards("a").with_name("d.jsonl").unlink()
    whole = train("whole", data)
    train("broken", data, stop_at=4)
    again = train_on(1, {"fork": {"from": str(tmp_path / "broken")}}, tmp_path / "again")
    assert bits(train("broken", data, ranks=2)) == bits(whole) and bits(again) == bits(whole)[2:]
    batches = whole.batches()
    assert batches.sequences(3)[0].inherited is not None and batches.sequences(12)[-1].inherited is None
    assert api.replay(whole.path, 3, nproc=1).reproduced
    passages = [passage for sequence in api.batch(whole.path, 3).sequences for passage in sequence.documents]
    for passage in passages:
        text = documents(30, seed=ord(passage.file[-7]))[passage.record - 1]
        assert passage.text.strip("\ufffd") in text + tokenizer.eos
    assert {passage.file[-7] for passage in passages} == {"a", "b"}


@pytest.mark.parametrize("change", ["shorter sequences", "an edited file"])
def test_a_fork_that_cannot_avoid_seen_text_says_how_much(train, shards, tmp_path, caplog, change):
    data = {"data.train": str(tmp_path / "shards/b.jsonl"), "model.positions": "rope", "model.context": 16}
    parent = train("parent", data, stop_at=2)
    share = len(seen_by(parent, 2)) / parent.metadata.data[0]["tokens"]
    if change == "an edited file":
        write_jsonl(tmp_path / "shards/b.jsonl", [*documents(30, seed=ord("b")), "one more"])
    else:
        data["data.seq_len"] = 8
    fork = train("fork", data | {"fork.from": str(parent.path)}, stop_at=2)
    told = float(re.search(r"The parent has seen about (.*)% of b,", caplog.text)[1]) / 100
    assert 0.2 < share < 0.8 and told == pytest.approx(share, abs=0.02)
    assert fork.metadata.lineage[0]["repeated"] == {"b": pytest.approx(share, abs=0.02)}


def test_a_fork_of_a_decayed_run_warms_up_again(train, tmp_path):
    longer = {"fork.from": str(train("parent").path), "train.steps": 60}
    again = longer | {"optim.warmup_from": "fork", "optim.warmup_steps": 3, "train.steps": 11}
    train("warm", again, stop_at=8)
    warm = train("warm", again)
    assert [line["lr"] for line in warm.metrics] == pytest.approx([1e-3, 2e-3, 3e-3, 1.65e-3, 3e-4])
    assert warm.recipe.optim.warmup_from == 6
    printed = {"run_dir": tmp_path / "printed"} | longer  # the command that a refused resume suggests
    for stop_at in (7, 9):
        api.train(longer["fork.from"], printed, nproc=1, stop_at=stop_at)
    assert [line["lr"] for line in RunFolder(tmp_path / "printed").metrics] == pytest.approx([1.5e-3, 3e-3, 3e-3], 0.01)
    assert train("cold", longer | {"optim.warmup_from": 0}, stop_at=7).metrics.last()["lr"] > 2.9e-3
    with pytest.raises(InputError, match="warmup_from is for a fork"):
        train("no fork", {"optim.warmup_from": "fork"})
    with pytest.raises(InputError, match="the fork starts at step 6"):
        train("late", longer | {"optim.warmup_from": 7})


def test_a_cool_down_decays_over_its_own_steps(train):
    stable = {"optim.schedule": "wsd", "train.steps": 100}
    cooled = stable | {"fork.from": str(train("parent", stable, stop_at=16).path), "train.steps": 18}
    train("inherited", cooled, stop_at=17)
    meant, longer = (train(f"{steps}", cooled | {"optim.decay_steps": steps}) for steps in (2, 10))
    assert bits(train("inherited", cooled)) == bits(meant) != bits(longer)


def test_a_fork_that_warms_up_again_is_not_judged_by_its_parents_losses(train):
    fork = {"fork.from": str(train("parent").path), "train.steps": 12}
    runs = train("warm", fork, stop_at=6), train("on", fork | {"optim.warmup_from": 0}, stop_at=6)
    assert [len(run.checkpoints.at(6).manifest["state"]["guard"]["losses"]) for run in runs] == [0, 6]


def test_a_fork_keeps_its_parents_micro_batch_as_far_as_it_divides(train, tmp_path):
    parent = train("parent", {"train.micro_batch_size": 5}, stop_at=2)
    for size, expected in ((20, 5), (3, 1)):
        fork = {"fork.from": parent.path, "run_dir": tmp_path / f"{size}", "train.batch_size": size}
        for stop_at in (2, 3):
            api.train(parent.path, fork, nproc=1, stop_at=stop_at)
        assert RunFolder(fork["run_dir"]).recipe.train.micro_batch_size == expected


def test_a_forks_exclusions_add_to_its_parents_whatever_becomes_of_the_files(train, corpus, tmp_path):
    def excluded(run):
        return sum(len(edges) // 2 for edges in run.batches().corpus.exclusions.edges.values())

    parent = train("parent", {"data.exclude": [{"file": "train.jsonl", "record": 3}]}, stop_at=1)
    fork = {"fork.from": str(parent.path)}
    more = fork | {"data.exclude": [{"file": "train.jsonl", "record": 5}]}
    train("more", more, stop_at=2)
    renamed = {"data.train": str(shutil.copy(corpus, tmp_path / "renamed.jsonl"))}
    other = {"data.train": str(write_jsonl(tmp_path / "other.jsonl", ["something else"] * 9))}
    changes = {"more": more, "cleared": {"data.exclude": []}, "renamed": renamed, "other": other}
    assert [excluded(train(name, fork | each, stop_at=3)) for name, each in changes.items()] == [2, 0, 1, 0]


def test_a_longer_fork_goes_on_with_unread_text_and_trace_finds_it(train, tmp_path, caplog):
    text = write_jsonl(tmp_path / "a.jsonl", [f"<{n}> {each}" for n, each in enumerate(documents(300))])
    parent = train("parent", {"data.train": str(text), "model.context": 32})
    longer = {"data.train": str(text), "fork.from": str(parent.path), "data.seq_len": 32, "train.steps": 12}
    fork = train("fork", longer)
    seen, own = targets_of(parent.batches(), range(1, 7)), targets_of(fork.batches(), range(7, 13))
    assert len(set(seen + own)) == len(seen + own) and "may repeat" not in caplog.text
    sequence = api.batch(fork.path, 9).sequences[4]
    marks = re.findall(r"<\d+>", "".join(each.text for each in sequence.documents))
    assert marks and [(each.step, each.sequence) for each in api.trace(fork.path, marks[-1]).matches] == [(9, 5)]
    train("long", longer | {"train.steps": 60}, stop_at=6)
    assert "may repeat" in caplog.text


def test_a_fork_may_start_where_its_parents_schedule_begins(trained, train):
    settings = {"optim.warmup_from": "fork", "optim.warmup_steps": 0}
    first = train("first", settings | {"fork.from": str(trained.path)}, stop_at=4)
    assert train("second", settings | {"fork.from": str(first.path)}, stop_at=5).metrics.last()["step"] == 5


def test_a_fork_is_not_given_two_steps_to_start_from(trained, train):
    with pytest.raises(InputError, match=r"checkpoint of step 4, but fork\.step is 2"):
        train("fork", {"fork.from": str(trained.checkpoints.at(4).path), "fork.step": 2})


def test_the_command_that_continued_other_weights_also_forks_that_run(trained, tiny, tmp_path):
    recipe = tiny | {"model": {"norm_eps": 0.1}}
    start = {"model.from": str(trained.path)}
    parent = train_on(1, recipe, tmp_path / "parent", start, stop_at=0)
    fork = train_on(1, recipe, tmp_path / "fork", start | {"fork.from": str(parent.path)}, stop_at=0)
    assert fork.recipe.model == parent.recipe.model
