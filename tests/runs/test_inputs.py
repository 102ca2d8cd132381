"""Inputs that change under a run, a folder that is taken from it, and changes that change nothing."""

import shutil

import pytest

from ostro import api, extend
from ostro.api import InputError, load_recipe
from ostro.runs import retention
from ostro.setup.trusting import load_trusted, note_as_trusted
from tests.support import RunFolder, bits, documents, events, saved_steps, start_ostro, write_jsonl


@pytest.mark.parametrize("pin", ["weights", "tokenizer", "data"])
def test_a_repeat_and_a_sweep_notice_an_input_that_has_changed(train, tiny, trained, tmp_path, pin):
    def write(version):
        api.export(trained.path, tmp_path / "base", step=2 * version if pin == "weights" else 0, verify=False)
        (tmp_path / "chat.jinja").write_text(f"{{{{ messages }}}}{version if pin == 'tokenizer' else ''}")
        write_jsonl(tmp_path / "text.jsonl", documents(50, version if pin == "data" else 0))

    settings = {"model.from": tmp_path / "base", "tokenizer.chat_template": tmp_path / "chat.jinja", "train.steps": 2}
    settings |= {"data.train": tmp_path / "text.jsonl"}
    grid = [*(f"{key}={value}" for key, value in settings.items()), f"run_dir={tmp_path}/grid"]

    def repeat(name, **changes):
        return api.train(run.path / "recipe.yaml", {"run_dir": tmp_path / name} | changes, nproc=1).fingerprint

    write(0)
    run, first = train("run", settings), api.sweep(tiny, [*grid, "seed=0,1"], nproc=1)
    assert repeat("same") == run.metrics.last()["fingerprint"]
    write(1)
    with pytest.raises(InputError, match=rf"has changed.*pins\.{pin}=null"):
        repeat("other")
    repeat("other", **{f"pins.{pin}": None})
    if pin == "weights":  # which the runs that have begun need no more
        assert "has changed" in api.sweep(tiny, [*grid, "seed=0,1,2"], nproc=1).runs[2].error
    else:
        with pytest.raises(InputError, match="nothing is trained"):
            api.sweep(tiny, [*grid, "seed=0,1,2"], nproc=1)
    assert api.sweep(first.folder).runs[:2] == first.runs


def test_a_run_and_its_forks_go_on_with_its_own_copy_of_a_template(train, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }} old")
    run = train("run", named := {"tokenizer.chat_template": str(tmp_path / "chat.jinja")}, stop_at=1)
    (tmp_path / "chat.jinja").write_text("{{ messages }} new")
    assert api.train(run.path, nproc=1, stop_at=2).step == 2
    for name, changes, ending in (("kept", {}, "old"), ("named", named, "new")):
        for stop_at in (2, 3):
            fork = train(name, changes | {"fork.from": str(run.path)}, stop_at=stop_at)
        assert fork.tokenizer.chat_templates["default"].endswith(ending)


@pytest.mark.parametrize("key", ["model.from", "fork.from"])
def test_a_start_from_a_url_is_downloaded_again_for_a_repeat(train, trained, tmp_path, cache, key):
    run = train("run", {key: f"file://{trained.path}", "train.steps": 6})
    shutil.rmtree(cache)
    api.train(run.path / "recipe.yaml", {"run_dir": tmp_path / "again"}, nproc=1)
    assert bits(RunFolder(tmp_path / "again")) == bits(run)
    other = train("other", {"seed": 5}, stop_at=4)
    text = (run.path / "recipe.yaml").read_text().replace(str(run.recipe.model.start_from), str(other.path))
    if key == "model.from":  # an edit counts, though the pin still names the URL
        (tmp_path / "edited.yaml").write_text(text)
        api.train(tmp_path / "edited.yaml", {"run_dir": tmp_path / "edited"}, nproc=1)
        assert bits(RunFolder(tmp_path / "edited")) != bits(run)


@pytest.mark.parametrize("key", ["model.from", "fork.from"])
def test_a_resume_notices_that_a_url_names_another_checkpoint(train, trained, key):
    def start(step):
        return {key: f"file://{trained.checkpoints.at(step).path}", "train.steps": 6}

    for stop_at in (3, 4):
        train("run", start(2), stop_at=stop_at)
    with pytest.raises(InputError, match="would change its bits"):
        train("run", start(0))


def test_a_model_is_not_taken_for_the_one_in_a_folder_within_it(train, trained, tmp_path):
    """transformers' Trainer leaves its checkpoints inside the folder of its last model."""
    outer = api.export(trained.path, tmp_path / "out", verify=False)[0].path
    inner = shutil.move(api.export(trained.path, tmp_path / "early", step=0, verify=False)[0].path, outer)
    train("run", {"model.from": inner}, stop_at=1)
    with pytest.raises(InputError, match=r"model\.from: "):
        train("run", {"model.from": outer})
    parent = train("parent", {"train.objective": {"name": "distill", "teacher": inner}}, stop_at=1)
    fork = train("fork", {"fork.from": str(parent.path), "train.objective.teacher": outer}, stop_at=1)
    assert fork.recipe.train.objective["teacher"] == outer and fork.recipe.pins.frozen != parent.recipe.pins.frozen


def test_a_run_goes_on_when_the_run_that_it_names_by_a_relative_path_is_gone(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = train("runs/base", stop_at=1)
    train("runs/tuned", {"model.from": "runs/base"}, stop_at=1)
    shutil.rmtree(base.path)
    assert train("runs/tuned", {"model.from": "runs/base"}).status() == "finish"


def test_a_resolved_recipe_does_not_overrule_other_weights_settings(train, trained, tmp_path):
    run, other = (
        train("run", {"model.from": str(trained.path)}, stop_at=0),
        train("b", {"model.norm_eps": 0.1}, stop_at=0),
    )
    changes = {"model.from": other.path, "run_dir": tmp_path / "new"}
    with pytest.raises(InputError, match=r"model\.norm_eps=0\.1"):
        api.train(run.path, changes, nproc=1, stop_at=0)
    api.train(run.path, changes | {"model.norm_eps": 0.1}, nproc=1, stop_at=0)
    assert RunFolder(tmp_path / "new").recipe.model.norm_eps == 0.1 != run.recipe.model.norm_eps


@pytest.mark.parametrize(
    ("code", "is_free"),
    [
        ("import ideas\nideas.SHARE[0] = {}", False),
        ("from ideas import SHARE\n_ = SHARE.insert(0, {})", False),
        ("import ideas\nclass A:\n    ideas.SHARE[0] = {}", False),
        ("import ideas\nif __name__ == '__main__':\n    print({})", True),
        ("import os\nos.environ['SHARE_OF_A_TEST'] = '{}'", False),
        ("from ideas import SHARE\nEVERY = {}\n@extend.callback('w')\nclass W(extend.Callback): ...", True),
    ],
)
def test_a_second_plugin_may_change_only_if_it_leaves_the_first_alone(train, plugin, monkeypatch, code, is_free):
    monkeypatch.setenv("SHARE_OF_A_TEST", "")
    ideas = plugin("SHARE = [1]\nextend.schedule('flat')(lambda step, steps: SHARE[0])")["plugins"]
    settings = {"plugins": ideas + plugin(code.format(0.5), "second.py")["plugins"], "optim.schedule": "flat"}
    train("run", settings, stop_at=1)
    plugin(code.format(0.1), "second.py")
    if is_free:
        train("run", settings, stop_at=2)
    else:
        with pytest.raises(InputError, match=r"plugins\.1: its code"):
            train("run", settings)


@pytest.mark.parametrize("included", ["base.yaml", "base.yml"])
def test_an_inherited_task_needs_trust_again_once_a_file_that_it_includes_is_edited(trained, tmp_path, included):
    (tmp_path / "task.yaml").write_text(f"include: {included}")
    (tmp_path / included).write_text("task: first")
    fork = load_recipe({"fork": {"from": trained.path}, "eval": {"tasks": [f"lm-eval:{tmp_path}/task.yaml"]}})
    note_as_trusted(fork)
    assert load_trusted(fork, (), trust_code=False).eval.tasks
    (tmp_path / included).write_text("task: second")
    assert not load_trusted(fork, (), trust_code=False).eval.tasks


def test_a_trainer_whose_folder_was_deleted_writes_nothing_into_the_new_one(recipe_file):
    run, written = RunFolder(recipe_file.with_name("run")), {}

    def contents():
        return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file() and ".live" not in path.parts}

    class Meanwhile(extend.Callback):
        def before_step(self, step):
            if step == 3:
                shutil.rmtree(run.path)
                assert start_ostro("train", recipe_file, "seed=1", "--nproc", 1).wait() == 0
                written.update(contents())

    with pytest.raises(InputError, match="deleted, moved or taken by another launch"):
        api.train(recipe_file, {"trackers.report": True}, nproc=1, callbacks=[Meanwhile()])
    assert contents() == written and run.status() == "finish"


def test_no_command_writes_over_a_file_that_is_not_its_own(trained, tiny, tmp_path):
    for name, write in (
        ("page.html", lambda out: api.report(trained.path, out=out)),
        ("job.sbatch", lambda out: api.launch_slurm(tiny, {"run_dir": tmp_path / "job"}, nproc=1, out=out)),
        ("grid/sweep.json", lambda out: api.sweep(tiny, [f"run_dir={out.parent}", "train.steps=1", "seed=0,1"])),
    ):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text('{"mine": 1}')
        with pytest.raises(InputError):
            write(path)
        assert path.read_text() == '{"mine": 1}'
        path.unlink()
        for _ in range(2):
            write(path)


def test_a_permanent_checkpoint_outlasts_a_resume_that_forgets_to_say_so(train):
    train("run", {"checkpoint.permanent": 2, "checkpoint.keep": 1}, stop_at=3)
    assert saved_steps(train("run", {"checkpoint.every": 1, "checkpoint.keep": 1})) == [0, 2, 6]


def test_a_save_looks_at_no_checkpoint_that_is_settled(train, monkeypatch):
    asked, is_permanent = [], retention.is_permanent
    monkeypatch.setattr(retention, "is_permanent", lambda run, step: asked.append(step) or is_permanent(run, step))
    train("run", {"train.steps": 12, "checkpoint.permanent": 1, "checkpoint.permanent_weights_only": True})
    assert asked == list(range(1, 10))


def test_a_journal_that_was_cut_is_named(train):
    settings = {"eval.every": 1, "probes.every": 1}
    train("run", settings, stop_at=2)
    run = train("run", settings, stop_at=5)
    assert not events(run, "missing lines")
    for journal in (run.evals, run.probes):
        journal.cut_after(1)
    assert [event["file"] for event in events(train("run", settings), "missing lines")] == [
        "evals.jsonl",
        "probes.jsonl",
    ]


def test_a_resume_may_spell_a_default_out_or_leave_it_out(train):
    spelt = {"data.seed": 0, "data.pack": "stream", "model.attention_dropout": 0.0, "data.train.format": "jsonl"}
    spelt |= {"data.train.field": "text", "data.train.encoding": "utf-8", "data.train.weight": 1}
    for name, first, second in (("a", {}, spelt), ("b", spelt, {})):
        train(name, first, stop_at=2)
        assert bits(train(name, second)) == bits(train("unbroken"))
    with pytest.raises(InputError, match=r"data\.seed"):
        train("a", {"data.seed": 1})


def test_a_run_reads_its_own_recipe_however_long_and_aliases_are_bounded(train, tmp_path):
    run = train("run", {"eval.sample_prompt": "the cat " * 40_000, "eval.sample_tokens": 0}, stop_at=1)
    assert api.train(run.path, nproc=1).finished
    with pytest.raises(InputError, match="over the 256 KiB"):
        load_recipe(shutil.copy(run.path / "recipe.yaml", tmp_path))
    (tmp_path / "bomb.yaml").write_text(f"guard: {{skip_steps: [&s {'a' * 100_000}, {', '.join(['*s'] * 8000)}]}}")
    with pytest.raises(InputError, match="expands to over"):
        load_recipe(tmp_path / "bomb.yaml")


def test_experts_that_were_divided_replay_and_audit_on_one_process(train):
    run = train("run", {"model.experts": 4, "parallel.expert": 2, "train.steps": 2}, ranks=2)
    assert api.replay(run.path, 2, nproc=1, quick=True).reproduced and api.audit(run.path, nproc=1).passed
