"""What `export`, `verify`, `load` and `evaluate` add to the packages under them."""

import shutil

import pytest
import torch

from ostro import api
from ostro.api import InputError
from ostro.model.transformer import MLP
from ostro.runs.store import Store
from tests.support import RunFolder


def test_an_export_to_a_url_replaces_the_earlier_model_and_keeps_a_users_files(trained, corpus, tmp_path):
    store = Store(f"file://{tmp_path}/bucket")
    api.export(trained.path, store.url, step=2, verify=False)
    exported = store.files()
    own = ["results.json", "quantized/model.safetensors", "LICENSE"]
    for name in [*own, "merges.txt", "model-00001-of-00002.safetensors", "additional_chat_templates/old.jinja"]:
        store.upload(corpus, name)
    api.export(trained.path, store.url, verify=False)
    assert store.files() == sorted(exported + own)


def test_a_card_shows_an_accuracy_of_zero(trained, tmp_path):
    run = RunFolder(shutil.copytree(trained.path, tmp_path / "run"))
    run.evals.append({"step": 4, "task": "lambada", "name": "lambada", "loss": 9.5, "accuracy": 0.0})
    api.export(run.path, tmp_path / "out", verify=False)
    assert "lambada accuracy: 0.0000" in (tmp_path / "out/README.md").read_text()


def test_the_callers_autocast_reaches_neither_verify_nor_export(trained, tmp_path):
    with torch.autocast("cpu"):
        verified = api.verify(trained.path)
        (exported,) = api.export(trained.path, tmp_path / "out")
    assert verified.passed and max(verified.max_abs_diff, exported.max_abs_diff) < 1e-4


def test_a_model_that_was_trained_with_a_patch_is_refused_where_the_patch_is_missing(train, corpus):
    words = "was trained by a script that replaced ostro.model.transformer.MLP.forward"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MLP, "forward", lambda self, x: self.down(self.up(x).sin()))
        run = train(overrides={"train.steps": 1})
        api.load(run.path)
    for use in (api.load, lambda path: api.evaluate_checkpoints(path, data=corpus, limit=1, nproc=1)):
        with pytest.raises(InputError, match=words):
            use(run.path)


def test_a_plug_ins_task_is_found_however_the_run_is_named(train, plugin, tmp_path, monkeypatch):
    code = """
    @extend.task("rows")
    def rows(scorer):
        return {"rows": scorer.model.config.vocab_size}
    """
    mirror = f"file://{tmp_path}/mirror"
    run = train(overrides=plugin(code) | {"train.steps": 1, "checkpoint.mirror": mirror})
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("~/run", mirror):
        assert api.evaluate(name, "rows", nproc=1)["rows"] == run.recipe.model.vocab_size
