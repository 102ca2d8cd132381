"""How a plug-in's code is found, checked, kept and trusted."""

import json
import shutil
import sys

import pytest

from ostro import api, extend
from ostro.api import InputError
from ostro.cli.main import main
from ostro.model import transformer
from tests.plugins.test_examples import FOLDER
from tests.support import RunFolder, bits

SCHEDULE = """
@extend.schedule("flat")
def flat(step, steps, level: float = 1.0, anything=None):
    return level * (anything or 1)
"""
FLAT = {"optim.schedule": "flat"}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optim.schedule=flta"], "registers the schedule flta. Did you mean flat"),
        (["optim.schedule.levle=2"], "optim.schedule.levle is no option of the schedule flat. Did you mean level"),
        (["optim.schedule.level=high"], "optim.schedule.level: 'high' should be a valid number"),
        (["optim.schedule.level=-1"], "gives -1.0 at step 1"),
        (["model.mlp=flat"], r'Register it with @extend.mlp\("flat"\)'),
        (["optim.schedule={name: cosine, level: 1}"], "cosine, which takes none"),
        (["optim.final_lr_fraction=0.5"], "no effect"),
        (["plugins=[]"], "or a name that a file in `plugins` registers"),
        (["plugins=[missing.py]"], "Cannot read the plug-in .*missing.py"),
        (["plugins=[no_such.module]"], "neither a .py file nor an installed module"),
    ],
)
def test_names_and_options_are_validated_like_other_keys(tiny, plugin, tmp_path, overrides, words):
    recipe = tiny | plugin(SCHEDULE) | {"optim": {"schedule": "flat"}, "run_dir": tmp_path / "run"}
    with pytest.raises(InputError, match=words):
        api.train(recipe, overrides, nproc=1)
    assert not (tmp_path / "run").exists()


def test_an_overrides_text_becomes_the_options_type(tiny, plugin, tmp_path):
    overrides = ["optim.schedule.level=0.5", "optim.schedule.anything=3", f"run_dir={tmp_path / 'run'}"]
    api.train(tiny | plugin(SCHEDULE) | {"optim": {"schedule": "flat", "lr": 0.01}}, overrides, nproc=1, stop_at=1)
    assert RunFolder(tmp_path / "run").metrics.last()["lr"] == 0.015
    written = {"optim": {"schedule": {"name": "flat", "level": 0.5, "anything": 3}, "lr": 0.01}}
    assert api.train(tiny | plugin(SCHEDULE) | written, overrides[2:], nproc=1, stop_at=2).step == 2


def test_text_within_an_option_becomes_a_number_too(tiny, plugin, tmp_path):
    code = "@extend.schedule('by')\ndef by(step, steps, shares={'x': 1.0}):\n    return shares['x'] * 2"
    overrides = ["optim.schedule.shares.x=2", f"run_dir={tmp_path / 'run'}"]
    api.train(tiny | plugin(code) | {"optim": {"schedule": "by", "lr": 0.01}}, overrides, nproc=1, stop_at=1)
    assert RunFolder(tmp_path / "run").metrics.last()["lr"] == 0.04


def test_a_sweep_keeps_the_code_that_it_began_with(tiny, plugin, tmp_path):
    edits_itself = f"def flat(step, steps):\n    open({str(tmp_path / 'ideas.py')!r}, 'a').write('#')\n    return 1"
    recipe = tiny | plugin(f"@extend.schedule('flat')\n{edits_itself}") | {"optim": {"schedule": "flat"}}
    result = api.sweep(recipe, ["seed=0,1", "train.steps=1", f"run_dir={tmp_path / 'sweep'}"], nproc=1, jobs=1)
    assert [run.state for run in result.runs] == ["finished"] * 2
    assert len({RunFolder(run.run_dir).recipe.plugins[0].sha256 for run in result.runs}) == 1


@pytest.mark.parametrize("code", ["x = (", "x = 1 / 0", "@extend.mlp\nclass A: ...", "extend.optimizer('adamw')"])
def test_an_error_on_import_shows_the_line(train, plugin, code):
    with pytest.raises(InputError, match=r'ideas\.py", line 5'):
        train("run", plugin(code))


def test_an_edited_plugin_is_a_changed_recipe_and_the_run_keeps_its_own(train, plugin, tmp_path):
    (tmp_path / "helper.py").write_text("LEVEL = 0.5\n")
    settings = plugin("import helper\nextend.schedule('flat')(lambda step, steps: helper.LEVEL)") | FLAT
    whole, run = train("whole", settings), train("run", settings, stop_at=3)
    (tmp_path / "helper.py").write_text("LEVEL = 0.25\n")
    with pytest.raises(InputError, match=r"(?s)plugins\.0: its code.*With its own copy"):
        train("run", settings)
    assert any("plugins.0" in cause for cause in api.compare(whole.path, train("other", settings).path).likely_causes)
    fork = train("fork", settings | {"fork.from": str(run.path)})
    assert fork.metrics.last()["lr"] == whole.metrics.last()["lr"] / 2
    assert any("its code" in change for change in fork.metadata.lineage[-1]["changes"])
    (tmp_path / "ideas.py").unlink()
    moved = shutil.move(run.path, tmp_path / "moved")
    api.train({"fork": {"from": moved}, "run_dir": tmp_path / "heir"}, nproc=1)
    api.train(moved, nproc=1)
    assert bits(RunFolder(moved)) == bits(whole) and bits(RunFolder(tmp_path / "heir")) == bits(whole)[3:]
    (moved / "plugins/helper.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="has been edited, damaged or removed"):
        api.replay(moved, 2, nproc=1, trust_code=True)
    assert "helper" not in sys.modules


def test_a_folder_of_helpers_is_hashed_and_a_late_import_is_refused(train, plugin, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/levels.py").write_text("LEVEL = 0.5")
    settings = plugin("from lib.levels import LEVEL\nextend.schedule('flat')(lambda step, steps: LEVEL)") | FLAT
    assert (train("run", settings, stop_at=1).path / "plugins/lib/levels.py").exists()
    with pytest.raises(InputError, match="line 6: import lib at the top"):
        train("late", plugin("def late():\n    import lib.levels"))


def test_a_file_of_watchers_may_be_mended_but_may_not_steer_the_model(train, plugin):
    def with_callback(body):
        code = f"import ideas\n@extend.callback('c')\nclass C(extend.Callback):\n    def on_step(self, step): {body}"
        return {"plugins": [*ideas["plugins"], *plugin(code, "watch.py")["plugins"]], "callbacks": ["c"]} | FLAT

    ideas = plugin("LEVEL = 1\nextend.schedule('flat')(lambda step, steps: LEVEL)")
    train("run", with_callback("pass"), stop_at=2)
    with pytest.raises(InputError, match=r"A callback has changed ideas\.LEVEL"):
        train("run", with_callback("ideas.LEVEL = 2"))
    assert train("run", with_callback("step.log(x=1)")).metrics.last()["x"] == 1


def test_a_run_whose_checkpoints_are_gone_does_not_begin_again(train, plugin):
    run = train("run", plugin(SCHEDULE) | FLAT)
    shutil.rmtree(run.checkpoints.at(6).path)
    with pytest.raises(InputError):
        train("run", plugin(SCHEDULE + "# edited") | FLAT)
    assert len(bits(run)) == 6


@pytest.mark.slow
def test_an_installed_package_is_copied_whole_and_reaches_new_processes(tiny, train, tmp_path, monkeypatch):
    (package := tmp_path / "site/my_lab").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "parts.py").write_text("from . import sine\n")
    shutil.copy(FOLDER / "sine_mlp.py", package / "sine.py")
    monkeypatch.syspath_prepend(package.parent)
    settings = {"plugins": ["my_lab.parts"], "model.mlp": "sine"}
    whole, run = train("whole", settings), train("run", settings, stop_at=2)
    shutil.rmtree(package)
    api.train(run.path, nproc=2)
    assert bits(run) == bits(whole)


def test_a_plugin_may_lie_beside_its_recipe_and_be_named_like_a_library(recipe_file, plugin, tmp_path):
    plugin("import statistics\nextend.schedule('flat')(lambda step, steps: statistics.mean([0, 1]))", "statistics.py")
    recipe_file.write_text(recipe_file.read_text() + "plugins: [statistics.py]\n")
    assert api.train(recipe_file, FLAT, nproc=1).finished and sys.modules["statistics"].median


def test_what_a_script_registers_is_refused(train, plugin):
    extend.schedule("the scripts")(lambda step, steps: 1)
    with pytest.raises(InputError, match="registered outside the recipe's plug-ins"):
        train("run", plugin("") | {"optim.schedule": "the scripts"})


@pytest.mark.parametrize("key", ["plugins", "probes.plugins"])
@pytest.mark.parametrize("patch", ["extend.MLP.forward = lambda self, x: x", "F.gelu = torch.sin"])
def test_a_monkeypatch_in_a_plugin_is_refused_and_undone(train, plugin, key, patch):
    before = transformer.MLP.forward, transformer.F.gelu
    with pytest.raises(InputError, match=r"ideas(\.py)? replaces .*(MLP\.forward|gelu)"):
        train("run", {key: plugin(patch)["plugins"]})
    assert (transformer.MLP.forward, transformer.F.gelu) == before


def test_a_scripts_monkeypatch_neither_vanishes_on_two_processes_nor_is_exported(tiny, train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        forward = transformer.MLP.forward
        patch.setattr(transformer.MLP, "forward", lambda self, x: 2 * forward(self, x))
        with pytest.raises(InputError, match=r"has replaced ostro\.model\.transformer\.MLP\.forward"):
            api.train(tiny, {"run_dir": tmp_path / "two"}, nproc=2)
        run = train("one", stop_at=1)
    with pytest.raises(InputError, match="the script that trained it replaced"):
        api.export(run.path, tmp_path / "out")


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """Become another user, and return the file that any plug-in below leaves when it is run."""

    def become():
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
        (tmp_path / "ran").unlink()
        return tmp_path / "ran"

    return become


def leaving_a_mark(tmp_path):
    return f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"


def test_a_strangers_model_is_run_only_when_trusted(train, plugin, stranger, tmp_path, corpus, capsys):
    run = train("run", plugin(leaving_a_mark(tmp_path) + "extend.mlp('m')(extend.MLP)") | {"model.mlp": "m"}, stop_at=3)
    fork = {"fork": {"from": run.path}, "run_dir": tmp_path / "fork"}
    start = {"model": {"from": run.path}, "data": {"train": corpus}, "run_dir": tmp_path / "start"}
    commands = [
        lambda **trust: api.load(run.path, **trust),
        lambda **trust: api.generate(run.path, max_tokens=1, **trust),
        lambda **trust: api.evaluate(run.path, data=corpus, limit=1, nproc=1, **trust),
        lambda **trust: api.replay(run.path, 1, nproc=1, **trust),
        lambda **trust: api.plan(run.path, **trust),
        lambda **trust: api.plan(run.checkpoints.at(3).path, **trust),
        lambda **trust: api.prepare(run.path, **trust),
        lambda **trust: api.launch_slurm(run.path, nproc=1, **trust),
    ]
    training = [
        lambda **trust: api.train(fork, nproc=1, **trust),
        lambda **trust: api.train(api.load_recipe(fork), nproc=1, **trust),
        lambda **trust: api.train(run.path, {"fork.from": run.path, "run_dir": tmp_path / "fork"}, nproc=1, **trust),
        lambda **trust: api.train(start, nproc=1, stop_at=1, **trust),
    ]
    commands[1]()  # whoever trained it is not asked
    mark = stranger()
    for command in [*commands, *training, lambda: api.doctor(run.path)]:
        with pytest.raises(InputError, match="--trust-code"):
            command()
    assert api.report(run.path) and api.batch(run.path, 1) and api.compare(run.path, run.path).identical
    assert not mark.exists()
    for command in commands:
        command(trust_code=True)
    with pytest.raises(InputError, match="--trust-code"):
        commands[0]()
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(run.path), "--max-tokens=1", "--trust-code", "--json"])
    assert "completion" in json.loads(capsys.readouterr().out)
    training[0](trust_code=True)
    for command in training[1:] + commands[:1]:  # now that it has been trained with
        command()


def test_a_strangers_watchers_are_left_out(train, plugin, stranger, tmp_path, corpus, caplog):
    mark = leaving_a_mark(tmp_path)
    statistic = "extend.statistic('one')(lambda x: {'n': extend.Sum(1)})"
    (tmp_path / "utils.py").write_text(mark + "def text(doc): return doc['text']")
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(corpus)}}}
    task |= {"test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": ""}
    lines = [f"{key}: {json.dumps(value)}" for key, value in task.items()]
    (tmp_path / "task.yaml").write_text("\n".join([*lines, "doc_to_target: !function utils.text"]))
    settings = {
        "probes.plugins": plugin(mark + statistic, "probes.py")["plugins"],
        "probes.parameters": {"**": ["one"]},
    }
    settings |= plugin(mark + "extend.callback('c')(extend.Callback)") | {"callbacks": ["c"]}
    settings["eval.tasks"] = [{"task": f"lm-eval:{tmp_path / 'task.yaml'}", "limit": 1}]
    run = train("run", settings, stop_at=3)
    assert train("own", {"fork.from": str(run.path)}, stop_at=3).recipe.eval.tasks and "Leaving out" not in caplog.text
    mark = stranger()
    assert api.replay(run.path, 2, nproc=1).reproduced and api.generate(run.path, max_tokens=1) is not None
    fork = train("fork", {"fork.from": str(run.path)})
    assert api.plan(run.path) and not mark.exists() and bits(fork) == bits(train("plain"))[3:]
    assert caplog.text.count("Leaving out code that only watches") == 3
    assert not train("named", {"fork.from": str(run.path), "probes.plugins": settings["probes.plugins"]}).recipe.plugins
    assert mark.exists()


@pytest.mark.slow
def test_the_doctor_tells_whether_a_plugin_keeps_the_bits(recipe_file, plugin):
    code = """
    @extend.mlp("counting")
    class Counting(extend.MLP):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return super().forward(x) * (1 + self.calls / 100)
    """
    found = api.doctor(recipe_file, plugin(code) | {"model.mlp": "counting"}, nproc=1)
    failed = {check.name: check for check in found.checks if check.status == "failed"}
    assert failed.keys() == {"resume", "rank count"} and "ideas.py" in failed["resume"].advice
