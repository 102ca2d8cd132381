import json
import shutil
from collections import Counter

import pytest

from ostro import api
from ostro.api import InputError, RunError
from ostro.config.data import IGNORED
from ostro.files import digest
from tests.support import bits, documents, events, saved_steps, write_jsonl


def test_a_resume_anywhere_gives_the_same_bits_and_each_token_three_times(train, tmp_path, tokenizer):
    texts = documents(4)
    stream = [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    length = -(-len(stream) // 10)
    assert -(-len(stream) // length) == 10  # steps in an epoch
    settings = {"data.train": str(write_jsonl(tmp_path / "few.jsonl", texts)), "data.seq_len": length}
    settings |= {"train": {"steps": 30, "batch_size": 1, "micro_batch_size": 1}, "model.dropout": 0.2}
    for stop in (0, 1, 7, 9, 10, 25, None):
        run = train("broken", settings, stop_at=stop)
    whole = train("whole", settings)
    assert bits(run) == bits(whole) != bits(train("other", settings | {"model.dropout": 0.3}))
    assert run.checkpoints.at(30).manifest == whole.checkpoints.at(30).manifest
    batches = run.batches()
    targets = Counter(int(t) for step in range(1, 31) for t in batches.read(batches.sequences(step)).targets[0])
    del targets[IGNORED]
    assert targets == Counter(stream * 3)


def test_stopping_at_a_step_that_has_passed_does_nothing(train):
    before = [bits(run := train(stop_at=4)), list(run.events)]
    train(stop_at=2)
    assert [bits(run), list(run.events)] == before and saved_steps(run) == [0, 4]


def test_the_resolved_recipe_repeats_the_run(train, tmp_path):
    run = train(overrides={"train.micro_batch_size": "auto", "optim.warmup_steps": "auto", "runtime.threads": "auto"})
    assert (run.recipe.train.precision, run.recipe.runtime.compile, run.recipe.model.vocab_size) == ("fp32", False, 301)
    api.train(run.path / "recipe.yaml", [f"run_dir={tmp_path / 'again'}"], nproc=1)
    assert api.compare(run.path, tmp_path / "again").identical


def test_lines_past_the_checkpoint_and_torn_ones_are_redone(train):
    run = train(overrides={"checkpoint.every": 2, "eval.every": 1}, stop_at=5)
    shutil.rmtree(run.checkpoints.at(5).path)
    for journal in (run.metrics, run.events):
        with journal.path.open("a") as file:
            file.write('{"step": 6, "lo')
    train(overrides={"eval.every": 1})
    whole = train("whole", {"eval.every": 1})
    assert bits(run) == bits(whole) and list(run.evals) == list(whole.evals) and len(events(run, "start")) == 2


@pytest.mark.parametrize(
    ("key", "value"),
    [("optim.lr", 0.5), ("seed", 3), ("train.micro_batch_size", 5), ("runtime.threads", 2), ("model.layers", 3)],
)
def test_a_change_to_the_bits_is_refused_and_shown(train, key, value):
    recipe = (train(stop_at=2).path / "recipe.yaml").read_text()
    with pytest.raises(InputError, match=rf"{key}: \S+ -> {value}"):
        train(overrides={key: value})
    assert (train().path / "recipe.yaml").read_text() == recipe


def test_a_smaller_micro_batch_is_accepted_until_a_step_is_kept(train, monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Out of memory"):
        patch.setattr("ostro.train.trainer.Trainer.next_batch", out_of_memory)
        train(overrides={"train.micro_batch_size": 10})
    assert bits(train()) == bits(train("whole")) != bits(train("large", {"train.micro_batch_size": 10}))


def test_a_step_to_skip_is_accepted_while_it_is_to_come(train):
    train(overrides={"guard.skip_steps": [[2, 6]]}, stop_at=3)
    with pytest.raises(InputError, match=r"guard\.skip_steps"):
        train(overrides={"guard.skip_steps": [2, 5]})
    listed = {"guard.skip_steps": [2, 3, 5]}
    run = train(overrides=listed)
    assert [line["step"] for line in run.metrics if "skipped" in line] == [2, 3, 5]
    assert bits(run) == bits(train("whole", listed))


def test_a_warm_up_that_outlasts_the_run_is_warned_of(train, caplog):
    train("sound", stop_at=0)
    assert "warm-up" not in caplog.text
    train(overrides={"optim.warmup_steps": 12}, stop_at=0)
    assert "warm-up lasts until step 12 and the run ends at step 6, so the learning rate rises to 0.0015" in caplog.text


@pytest.mark.parametrize("key", ["data.validation", "eval.tasks"])
def test_evaluation_text_that_was_replaced_is_told_once(train, tmp_path, caplog, key):
    file = str(write_jsonl(tmp_path / "scored.jsonl", documents(3, seed=7)))
    settings = {key: file if key == "data.validation" else [{"task": "perplexity", "data": file}]}
    train(overrides=settings, stop_at=1)
    run = train(overrides=settings, stop_at=2)
    assert not events(run, "evaluation data changed")
    write_jsonl(tmp_path / "scored.jsonl", documents(3, seed=8))
    for stop in (3, 4):
        train(overrides=settings, stop_at=stop)
    assert [event["step"] for event in events(run, "evaluation data changed")] == [2]
    assert caplog.text.count("Its results up to step 2 cannot be compared") == 1


def test_a_harmless_change_takes_effect(train):
    train(stop_at=2)
    run = train(overrides={"checkpoint": {"every": 1, "keep": 9}, "eval.every": 4})
    assert saved_steps(run) == [0, 2, 3, 4, 5, 6] and [line["step"] for line in run.evals] == [4, 6, 6]
    assert run.recipe.eval.every == 4 and len(list((run.path / "logs").iterdir())) == 2


def test_moved_data_is_the_same_data_and_edited_data_is_not(train, corpus, tmp_path, tokenizer_folder):
    first, tokenizer = shutil.copy(corpus, tmp_path / "a.jsonl"), shutil.copytree(tokenizer_folder, tmp_path / "t")
    train(overrides={"data.train": str(first), "tokenizer": str(tokenizer)}, stop_at=2)
    shutil.rmtree(tokenizer)
    moved = {"data.train": str(first.rename(tmp_path / "b.jsonl")), "tokenizer": str(tokenizer)}
    train(overrides=moved, stop_at=4)
    write_jsonl(tmp_path / "b.jsonl", documents(299))
    with pytest.raises(InputError, match=r"b\.jsonl is new or was edited"):
        train(overrides=moved)
    assert bits(train()) == bits(train("whole"))


def test_another_tokenizer_is_refused(train):
    train(stop_at=1)
    with pytest.raises(InputError, match="tokenizer is not the one"):
        train(overrides={"tokenizer": {"train": {"vocab_size": 301}, "bos": True}})


def test_more_steps_are_taken_if_the_past_stays_and_explained_if_not(train, tmp_path):
    constant = {"optim.schedule": "constant"}
    train("grown", constant)
    assert bits(train("grown", constant | {"train.steps": 9})) == bits(train("whole", constant | {"train.steps": 9}))
    train()
    with pytest.raises(InputError, match="reshapes the cosine schedule from step 3") as caught:
        train(overrides={"train.steps": 9})
    _, _, recipe, *overrides = str(caught.value).splitlines()[-1].split()
    assert api.train(recipe, overrides, nproc=1).step == 9


def test_a_mistake_leaves_no_folder_and_a_strangers_folder_is_not_taken(train, tmp_path):
    with pytest.raises(InputError, match="No data file matches"):
        train("deep/run", {"data.train": "nowhere/*.txt"})
    assert not (tmp_path / "deep").exists()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/recipe.yaml").write_text("mine")
    with pytest.raises(InputError, match="no run of Ostro's"):
        train()
    assert (tmp_path / "run/recipe.yaml").read_text() == "mine"


def test_a_newer_format_is_refused_by_name(train):
    run = train(stop_at=1)
    newer = vars(run.metadata) | {"format": 99}
    (run.path / "run.json").write_text(json.dumps(newer | {"sha256": digest(newer)}))
    with pytest.raises(InputError, match="format 99"):
        train()


def test_a_moved_run_goes_on_where_it_now_lies(train, tmp_path):
    old = train(stop_at=3).path
    result = api.train(old.rename(tmp_path / "moved"), nproc=1)
    assert (result.run_dir, result.step, old.exists()) == (str(tmp_path / "moved"), 6, False)


def test_a_record_with_no_checkpoints_is_never_wiped(train):
    before = bits(run := train())
    shutil.rmtree(run.checkpoints.path)
    with pytest.raises(InputError, match="no checkpoints"):
        train()
    assert bits(run) == before


def test_a_failing_evaluation_costs_no_step_and_is_done_on_the_resume(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ostro.train.evaluator.generate", lambda *arguments: 1 / 0)
        train()
    run = train()
    assert len(events(run, "start")) == 1 == len(events(run, "finish"))
    assert list(run.evals) == list(train("whole").evals)


def test_a_mistake_found_late_on_a_resume_does_not_stay_in_the_recipe(train):
    run = train(stop_at=2)
    with pytest.raises(InputError, match="matches nothing"):
        train(overrides={"probes.activations": {"blocks.*.mpl": ["moments"]}})
    assert api.train(run.path, nproc=1).finished


def test_an_evaluation_that_a_resume_catches_up_on_has_no_dropout(train):
    settings = {"model.dropout": 0.5, "eval.every": 2}
    train("late", settings | {"eval.every": 0}, stop_at=2)
    assert list(train("late", settings).evals) == list(train("whole", settings).evals)


def test_a_damaged_last_line_is_named(train):
    run = train(stop_at=1)
    with run.metrics.path.open("a") as file:
        file.write("{oops\n")
    with pytest.raises(InputError, match="line 2, is damaged"):
        run.metrics.last()


def test_a_key_that_an_auto_leaves_idle_is_explained(train):
    with pytest.raises(InputError, match=r"loss_scale.*fp16"):
        train(overrides={"train.loss_scale": 1024})
