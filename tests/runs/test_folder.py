"""Whatever happens to a run folder's files is harmless, mended or named."""

import errno
import fcntl
import json
import logging
import os
import random
import resource
import shutil
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from ostro import api
from ostro.api import InputError, OstroError, RunError
from ostro.runs import folder as lock
from ostro.runs.journal import Journal
from tests.ranks import _CONTEXT, train_on
from tests.release import begin_runs
from tests.support import RunFolder, bits, documents, events, flip_a_byte, write_jsonl

SETTINGS = {"train.steps": 3, "eval.every": 1, "probes.every": 2, "model.layers": 1, "eval.sample_tokens": 0}


@pytest.fixture(scope="module")
def stopped(tiny, tmp_path_factory):
    return train_on(1, tiny, tmp_path_factory.mktemp("stopped") / "run", SETTINGS, stop_at=2)


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return train_on(1, tiny, tmp_path_factory.mktemp("whole") / "run", SETTINGS)


@pytest.fixture
def run(stopped, tmp_path):
    """A copy of a run that stopped at step 2 of 3, where `train` goes on with it."""
    return RunFolder(shutil.copytree(stopped.path, tmp_path / "run"))


@pytest.fixture
def old_run(tmp_path):
    """A run of format 1, and the overrides that resume it."""
    begin_runs.write_texts(tmp_path)
    shutil.copytree(Path(begin_runs.__file__).parent / "format-1/run", tmp_path / "old")
    return RunFolder(tmp_path / "old"), {"data.train.0.path": str(tmp_path / "first.jsonl")}


def contents(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file() and path.parent.name != "logs"}


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_an_edited_recipe_is_refused_and_nothing_is_overwritten(run, train, tmp_path):
    replace_in(run.path / "recipe.yaml", "lr: 0.003", "lr: 0.05")
    before = contents(run)
    for attempt in (
        lambda: api.train(run.path, nproc=1),
        lambda: train(overrides=SETTINGS),
        lambda: train("fork", SETTINGS | {"fork.from": str(run.path)}),
    ):
        with pytest.raises(InputError, match=r"optim\.lr: 0\.003 -> 0\.05"):
            attempt()
    assert contents(run) == before and api.replay(run.path, 2, nproc=1).reproduced


def test_a_harmless_edit_to_the_recipe_takes_effect(run):
    replace_in(run.path / "recipe.yaml", "keep: 3", "keep: 7")
    assert RunFolder(api.train(run.path, nproc=1)).recipe.checkpoint.keep == 7


def test_a_deleted_recipe_lets_in_no_other_data_and_is_written_again(run, whole, train, tmp_path):
    (run.path / "recipe.yaml").unlink()
    before, other = contents(run), {"data.train": str(write_jsonl(tmp_path / "other.jsonl", documents(50, seed=3)))}
    with pytest.raises(InputError, match="training data has changed"):
        train(overrides=SETTINGS | other)
    with pytest.raises(InputError, match="tokenizer is not the one"):
        train(overrides=SETTINGS | other | {"tokenizer": {"train": {"vocab_size": 290}}})
    assert contents(run) == before
    api.train(run.path, nproc=1)
    assert bits(run) == bits(whole) and "lr: 0.003" in (run.path / "recipe.yaml").read_text()


def test_an_edited_tokenizer_is_refused_in_both_formats(run, old_run, train, tmp_path):
    for folder, overrides in ((run, {}), old_run):
        file = folder.path / "tokenizer/tokenizer.json"
        edited = json.loads(file.read_text())
        vocab = edited["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
        file.write_text(json.dumps(edited))
        with pytest.raises(InputError, match=r"tokenizer\S* is not as the run left it"):
            api.train(folder.path, overrides, nproc=1)
        with pytest.raises(InputError, match=r"tokenizer\S* is not as the run left it"):
            api.export(folder.path, tmp_path / "out", verify=False)
        with pytest.raises(InputError, match=r"tokenizer\S* is not as the run left it"):
            train("continued", {"model.from": str(folder.path)})


def test_a_run_of_format_1_is_held_to_its_metrics_and_then_to_format_2(old_run, train):
    run, overrides = old_run
    recipe = (run.path / "recipe.yaml").read_text()
    replace_in(run.path / "recipe.yaml", "lr: 0.003", "lr: 0.05")
    with pytest.raises(InputError, match=r"recipe\.yaml has been edited: step 1 had lr 0\.0015"):
        api.train(run.path, overrides, nproc=1)
    (run.path / "recipe.yaml").unlink()
    before = (run.path / "run.json").read_text()
    for attempt in (lambda: api.train(run.path, nproc=1), lambda: train("old")):
        with pytest.raises(InputError, match=r"old/recipe\.yaml"):
            attempt()
    assert (run.path / "run.json").read_text() == before
    (run.path / "recipe.yaml").write_text(recipe)
    api.train(run.path, overrides, nproc=1, stop_at=3)
    replace_in(run.path / "recipe.yaml", "seed: 0", "seed: 1")
    with pytest.raises(InputError, match="seed: 0 -> 1"):
        api.train(run.path, nproc=1)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("{}"), lambda path: path.write_text("")])
def test_a_lost_run_json_is_mended_or_named_and_the_checkpoints_stay_usable(run, whole, train, caplog, harm):
    harm(run.path / "run.json")
    api.train(run.path, nproc=1)
    assert "run.backup.json in its place" in caplog.text and bits(run) == bits(whole)
    assert (run.path / "run.json").read_bytes() == (run.path / "run.backup.json").read_bytes()
    harm(run.path / "run.json"), harm(run.path / "run.backup.json")
    with pytest.raises(InputError, match=r"run/run\.json.*Restore it"):
        api.train(run.path, nproc=1)
    assert api.load(run.path).model.config.layers == api.load(run.checkpoints.at(2).path).model.config.layers == 1
    assert train("continued", {"model.from": str(run.path)}, stop_at=0).recipe.model.layers == 1
    assert api.export(run.path, run.path.with_name("export"), verify=False)


def test_blank_lines_are_harmless_and_an_empty_record_is_named(run, whole):
    journals = [each for each in (run.events, *run.step_journals) if each.path.exists()]
    for journal in journals:
        journal.path.write_text("\n" + journal.path.read_text().replace("\n", "\r\n \n").rstrip())
    api.train(run.path, nproc=1)
    assert bits(run) == bits(whole) and list(run.evals) == list(whole.evals)
    for journal in journals:
        text = journal.path.read_text()
        journal.path.write_text("{}\n" + text)
        with pytest.raises(InputError, match=rf"{journal.path.name}, line 1, is damaged"):
            api.report(run.path)
        journal.path.write_text(text)


def test_cut_metrics_are_told_and_training_goes_on(run, whole, caplog):
    os.truncate(run.metrics.path, run.metrics.path.stat().st_size - 30)
    assert api.train(run.path, nproc=1, stop_at=2).loss is None
    assert api.train(run.path, nproc=1).fingerprint == whole.metrics.last()["fingerprint"]
    assert "metrics.jsonl has been cut or damaged, and lacks 1 step(s) from 2 to 2" in caplog.text
    assert [(event["first"], event["last"]) for event in events(run, "missing metrics")] == [(2, 2)]


def test_every_flipped_bit_of_a_journal_is_harmless_mended_or_named(tmp_path):
    records = [{"step": step, "loss": 1.25 * step} for step in (1, 2, 3)]
    journal, named = Journal(tmp_path / "journal.jsonl"), 0
    journal.append(*records)
    sound = journal.path.read_bytes()
    for place in range(len(sound)):
        for bit in range(8):
            journal.path.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << bit]) + sound[place + 1 :])
            journal.cut_after(3)
            journal.append({"step": 4, "loss": 5.0})
            try:
                assert [(line["step"], line["loss"]) for line in journal] == [(n, 1.25 * n) for n in (1, 2, 3, 4)]
            except InputError as error:
                named += "journal.jsonl, line" in str(error)
    assert named > 7 * len(sound)


def test_a_journal_drops_only_a_line_that_was_cut_short(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.append({"step": 1}, {"step": 2})
    sound = journal.path.read_bytes()
    for length in range(len(sound)):
        journal.path.write_bytes(sound[:length])
        journal.cut_after(None)
        assert len(list(journal)) == sound[: length + 1].count(b"\n")
    journal.path.write_bytes(sound.replace(b"\n", b"\r"))
    journal.cut_after(2)
    with pytest.raises(InputError, match="line 1, is damaged"):
        list(journal)


FILES = [
    *("recipe.yaml", "run.json", "run.backup.json", "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"),
    *("events.jsonl", "metrics.jsonl", "evals.jsonl", "probes.jsonl", "checkpoints/step-00000002/manifest.json"),
    *(f"checkpoints/step-00000002/{slot}-00000.safetensors" for slot in ("weights", "second_moment")),
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 30))])
@pytest.mark.parametrize("name", FILES)
def test_a_flipped_byte_is_harmless_mended_or_named(run, whole, caplog, name, seed):
    file, draw = run.path / name, random.Random(f"{name} {seed}")
    content = bytearray(file.read_bytes())
    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    file.write_bytes(content)
    try:
        with caplog.at_level(logging.INFO):
            api.train(run.path, nproc=1)
        results = bits(run), list(run.evals), list(run.probes)
    except OstroError as error:
        # A recipe that is still valid is refused by the key that differs, or by the path that leads nowhere.
        assert file.name in str(error) or (name == "recipe.yaml" and isinstance(error, InputError))
        return
    assert results[0] == bits(whole)
    assert results[1:] == (list(whole.evals), list(whole.probes)) or "Changed since the last launch" in caplog.text


@pytest.mark.parametrize(("key", "offset"), [(b'"loss": ', 12), (b'"crc": ', 2)])
def test_a_flipped_digit_of_a_loss_or_letter_of_the_checksums_key_is_named(run, key, offset):
    flip_a_byte(run.metrics.path, run.metrics.path.read_bytes().index(key) + offset)
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 1, is damaged"):
        api.compare(run.path, run.path)


@contextmanager
def files_of_at_most(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_at_the_first_launch_is_named_and_costs_nothing(train, whole):
    with files_of_at_most(100), pytest.raises(RunError, match=r"Cannot write .*run\.backup\.json: File too large"):
        train(overrides=SETTINGS)
    assert bits(train(overrides=SETTINGS)) == bits(whole)


def test_a_line_that_does_not_fit_on_the_disk_leaves_nothing(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.append({"step": 1})
    with files_of_at_most(50), pytest.raises(OSError, match=r"journal\.jsonl"):
        journal.append({"step": 2, "text": "x" * 50})
    journal.append({"step": 3})
    assert list(journal) == [{"step": 1}, {"step": 3}]


def no_flock(*arguments):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def hold_from_another_machine(folder, holding):
    fcntl.flock, socket.gethostname, lock.LEASE_SECONDS = no_flock, lambda: "another-machine", 1.0
    with RunFolder(folder).claimed():
        holding.set()
        signal.pause()


def test_without_flock_a_lock_holds_while_its_job_lives_and_then_lapses(run, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    holding = _CONTEXT.Event()
    job = _CONTEXT.Process(target=hold_from_another_machine, args=(run.path, holding))
    job.start()
    try:
        assert holding.wait(120)
        with pytest.raises(InputError, match="Another process is training"), run.claimed():
            pass
    finally:
        job.kill()
        job.join()
    assert "another-machine" in (run.path / ".lease").read_text()
    with run.claimed():
        assert "another-machine" not in (run.path / ".lease").read_text()


def test_an_escape_in_a_name_reaches_neither_the_log_nor_the_sweeps_table(tiny, tmp_path):
    grid = ["train.steps=1", f"run_dir={tmp_path / 'sweep'}", "data.validation.name==1+1,a\x1bcb,-1"]
    api.sweep(tiny, grid, nproc=1)
    rows = (tmp_path / "sweep/sweep.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows[1:]] == ["'=1+1", r"a\x1bcb", "-1"]
    logs = "".join(path.read_text() for path in tmp_path.glob("sweep/*/logs/*.log"))
    assert r"a\x1bcb" in logs and "\x1b" not in logs
