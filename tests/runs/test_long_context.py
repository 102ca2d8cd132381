"""A fork that raises the length and turns on YaRN."""

import json
import shutil

import pytest
import torch

from ostro import api
from ostro.api import InputError
from tests.models import load_theirs, random_ids
from tests.ranks import train_on
from tests.support import LLAMA, RunFolder, bits


@pytest.fixture(scope="module")
def short(tiny, tmp_path_factory):
    """Its context is 32, but it has seen 16 positions."""
    settings = LLAMA | {"train.steps": 2, "model.init_std": 0.2, "model.rope_base": 10}
    return train_on(1, tiny, tmp_path_factory.mktemp("short") / "run", settings)


def extend(parent, folder, *changes, stop_at=None):
    words = [f"fork.from={parent.path}", f"run_dir={folder}", f"train.steps={parent.recipe.train.steps + 2}", *changes]
    return RunFolder(api.train(parent.path, words, nproc=1, stop_at=stop_at).run_dir)


def scaling_of(run):
    return (
        run.recipe.model.context,
        run.recipe.model.rope_scaling.factor,
        run.recipe.model.rope_scaling.original_context,
    )


def test_one_command_extends_resumes_and_exports(short, tmp_path):
    longer = "data.seq_len=64", "model.rope_scaling=yarn"
    run = extend(short, tmp_path / "long", *longer)
    assert scaling_of(run) == (64, 4, 16)
    extend(short, tmp_path / "stopped", *longer, stop_at=3)
    assert bits(extend(short, tmp_path / "stopped", *longer)) == bits(run)
    assert bits(extend(short, tmp_path / "unscaled", longer[0])) != bits(run)

    api.export(run.path, tmp_path / "export", verify=False)
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert config["rope_scaling"] == {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
    ids = random_ids(1, 64)
    theirs = load_theirs(tmp_path / "export")(ids).logits
    torch.testing.assert_close(api.load(run.path).model(ids), theirs, atol=1e-4, rtol=0)
    assert not torch.allclose(api.load(tmp_path / "unscaled").model(ids), theirs, atol=1e-2)

    assert scaling_of(extend(run, tmp_path / "longer", "data.seq_len=128", longer[1])) == (128, 8, 16)
    assert api.plan(short.path, [f"fork.from={short.path}", "run_dir=none", "train.steps=4", *longer]).seq_len == 64


def test_what_is_given_stays_and_other_weights_extend_too(short, tiny, train, tmp_path):
    given = extend(short, tmp_path / "given", "data.seq_len=48", "model.rope_scaling={kind: yarn, factor: 8}")
    assert scaling_of(given) == (48, 8, 16)
    api.export(short.path, tmp_path / "export", verify=False)
    for name, start in (("imported", tmp_path / "export"), ("continued", short.path)):
        settings = {"model.from": str(start), "model.rope_scaling": "yarn", "data.seq_len": 40, "train.steps": 2}
        train(name, settings, stop_at=1)
        assert scaling_of(train(name, settings)) == (40, 2.5, 16)


def test_what_yarn_cannot_find_is_refused(short, trained, train, tmp_path):
    with pytest.raises(InputError, match="Set that to more than 16"):
        extend(short, tmp_path / "same", "model.rope_scaling=yarn")
    with pytest.raises(InputError, match="a learned table"):
        extend(trained, tmp_path / "learned", "data.seq_len=64", "model.rope_scaling=yarn")
    with pytest.raises(InputError, match="needs a `factor`"):
        train("scratch", LLAMA | {"model.rope_scaling": "yarn"})
    linear = extend(short, tmp_path / "linear", "model.rope_scaling={kind: linear, factor: 2}")
    with pytest.raises(InputError, match="linear scaling, which YaRN would replace"):
        extend(linear, tmp_path / "both", "data.seq_len=64", "model.rope_scaling=yarn")
    with pytest.raises(InputError, match="linear scaling, which YaRN would replace"):
        extend(linear, tmp_path / "both", "data.seq_len=64", "model.rope_scaling={kind: yarn, factor: 4}")


def test_a_factor_may_follow_the_kind_and_the_context_follows_an_imported_models_length(short, train):
    settings = {"model.from": str(short.path), "model.rope_scaling": "yarn", "model.rope_scaling.factor": 8}
    assert scaling_of(train("run", settings | {"data.seq_len": 40}, stop_at=0)) == (40, 8, 16)


def test_a_continued_run_remembers_the_length_that_its_weights_have_learned(short, train, tmp_path):
    source = shutil.copytree(short.path, tmp_path / "source")
    continued = train("continued", {"model.from": str(source), "data.seq_len": 8, "train.steps": 1})
    shutil.rmtree(source)
    fork = extend(continued, tmp_path / "fork", stop_at=1)
    assert (continued.window, fork.window, fork.recipe.model.context) == (16, 16, 32)
    assert scaling_of(extend(fork, tmp_path / "long", "data.seq_len=64", "model.rope_scaling=yarn")) == (64, 4, 16)
