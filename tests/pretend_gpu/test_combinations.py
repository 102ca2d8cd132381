"""Those combinations of features whose layout the pretend GPU can run."""

import pytest

from tests.combinations.covering import covering
from tests.combinations.features import COSTLY, FEATURES, REFUSED
from tests.combinations.trial import Trial

RUNS = [run for run in covering(FEATURES, REFUSED, COSTLY)[0] if {"ddp", "zero"} & set(run) and COSTLY.isdisjoint(run)]


@pytest.mark.slow
@pytest.mark.parametrize("choices", RUNS, ids=", ".join)
def test_a_combination_keeps_the_promise(on_gpu, tiny, tmp_path, choices):
    on_gpu(Trial(tiny, choices, tmp_path, {"runtime.device": "cuda", "runtime.compile": False}).check)
