"""A run pins what it takes from the hub. The hub here is its client's own cache, offline."""

import shutil

import pytest
from huggingface_hub import constants

from ostro import api
from ostro.api import InputError
from ostro.data.tokenizer import DEFAULT, train_bpe
from ostro.hub import pin
from tests.models import edit_json
from tests.support import bits, documents

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def commit(name, folder, sha, branch="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / sha)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(sha)

    return commit


def test_a_model_is_pinned_and_stays_so_when_its_branch_moves(publish, trained, train, tmp_path, caplog):
    old, _, new = (each.path for each in api.export(trained.path, tmp_path / "e", all_checkpoints=True, verify=False))
    publish("me/model", old, OLD, "dev")
    recipe = {"model.from": "me/model@dev", "tokenizer": None, "train.steps": 2}
    whole = train("whole", recipe)
    train("run", recipe, stop_at=1)
    publish("me/model", new, NEW, "dev")
    caplog.set_level("INFO", "ostro")
    run = train("run", recipe)
    assert run.recipe.model.start_from == f"me/model@dev@{OLD}" and "Changed since" not in caplog.text
    repeated = api.train(run.path / "recipe.yaml", {"run_dir": str(tmp_path / "repeated")}, nproc=1)
    assert bits(run) == bits(whole) != bits(train("later", recipe))
    assert repeated.fingerprint == bits(run)[-1]["fingerprint"]
    with pytest.raises(InputError, match=r"model\.from"):
        train("run", recipe | {"model.from": f"me/model@{NEW}"})


@pytest.mark.parametrize("name", ["me/words", None])
def test_a_tokenizer_is_pinned_even_the_default_one(publish, tokenizer_folder, train, tmp_path, caplog, name):
    publish(name or DEFAULT, tokenizer_folder, OLD)
    digest = train("run", {"tokenizer": name}, stop_at=1).tokenizer.digest
    train_bpe(documents(50), 280, None, None).save(tmp_path / "other")
    publish(name or DEFAULT, tmp_path / "other", NEW)
    run = train("run", {"tokenizer": name}, stop_at=2)
    assert (run.recipe.tokenizer.path, run.tokenizer.digest) == (f"{name or DEFAULT}@{OLD}", digest)
    assert train("later", {"tokenizer": name}, stop_at=0).tokenizer.digest != digest
    assert "A new run would read" not in caplog.text
    (config,) = tmp_path.glob(f"hub/*/snapshots/{OLD}/tokenizer_config.json")
    edit_json(config, {"bos_token": "<|endoftext|>", "add_bos_token": True})
    assert train("run", {"tokenizer": name}, stop_at=2).tokenizer.digest == digest
    assert "A new run would read" in caplog.text


def test_a_run_that_began_unpinned_stays_so_and_needs_no_hub(publish):
    assert pin("me/model", "model", earlier="me/model") == "me/model"
    with pytest.raises(InputError, match="hub did not provide"):
        pin("me/model", "model")
