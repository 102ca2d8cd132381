from functools import cache

import pytest

from tests.automodel.recipes import model_of
from tests.ranks import train_on


@pytest.fixture(scope="session")
def recipe_of(tiny):
    """Of ten steps. Its 2 micro-batches leave a third rank with a dummy one."""
    rest = {"train": {"steps": 10, "batch_size": 4, "micro_batch_size": 2}, "guard": {"crosscheck_every": 0}}
    return lambda kind, **changes: tiny | rest | model_of(kind, **changes)


@pytest.fixture(scope="session")
def run_of(recipe_of, tmp_path_factory):
    """A finished run on one rank, which tests only read."""
    return cache(lambda kind: train_on(1, recipe_of(kind), tmp_path_factory.mktemp(kind) / "run"))
