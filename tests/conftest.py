import os
import textwrap

import pytest

from tests.support import documents, tiny_recipe, write_corpus

os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # S3 is a server of the tests' own, with dummy keys
if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, gloo's thread wakes, takes the core from the holder of a lock, and spins on that lock.
    # Under this policy, which children inherit, a thread that wakes takes no core.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
PLUGIN_HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\nfrom ostro import extend\n"


@pytest.fixture(scope="session", autouse=True)
def _shared_cache(tmp_path_factory):
    os.environ["OSTRO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty token cache."""
    monkeypatch.setenv("OSTRO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    from ostro.data.tokenizer import train_bpe

    folder = tmp_path_factory.mktemp("tokenizer")
    train_bpe(documents(300), 301, None, None).save(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    from ostro.data.tokenizer import load_tokenizer

    return load_tokenizer(tokenizer_folder)


@pytest.fixture(scope="session")
def tiny(corpus, tokenizer_folder):
    return tiny_recipe(corpus, tokenizer_folder)


@pytest.fixture
def train(tiny, tmp_path):
    """Train the tiny recipe into a named folder, with overrides, and return the folder."""
    from tests.ranks import train_on

    def run(name="run", overrides=None, ranks=1, stop_at=None):
        return train_on(ranks, tiny, tmp_path / name, overrides, stop_at)

    return run


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A finished run, with checkpoints at steps 0, 2 and 4, that tests only read."""
    from tests.ranks import train_on

    overrides = {"train.steps": 4, "checkpoint.every": 2, "eval.every": 2, "optim.lr": 0.02, "eval.max_tokens": 10**6}
    return train_on(1, tiny, tmp_path_factory.mktemp("trained") / "run", overrides)


@pytest.fixture
def recipe_file(tiny, tmp_path):
    from ostro.config.yaml_text import dump_yaml

    (tmp_path / "tiny.yaml").write_text(dump_yaml(tiny | {"run_dir": str(tmp_path / "run")}))
    return tmp_path / "tiny.yaml"


@pytest.fixture
def plugin(tmp_path):
    """Writes a plug-in, whose own code begins on line 5, and returns the override that lists it."""

    def write(code, name="ideas.py"):
        (tmp_path / name).write_text(PLUGIN_HEADER + textwrap.dedent(code).lstrip("\n"))
        return {"plugins": [str(tmp_path / name)]}

    return write
