"""Every way to divide a model, on pretend GPUs. They talk over gloo, which takes host memory in place of theirs."""

from unittest.mock import patch

import pytest

from ostro.tools import train as training
from tests.pretend_gpu.test_runs import COMMON, losses
from tests.ranks import on_ranks
from tests.support import LLAMA, RunFolder

MODEL = COMMON | LLAMA | {"model.layers": 2, "model.kv_heads": 2, "train.precision": "fp32", "train.steps": 3}
MODEL |= {"runtime.compile": False, "optim.name": "muon", "probes.every": 2}
LAYOUTS = {
    "tensor": (2, {"parallel.tensor": 2}),
    "pipeline": (2, {"parallel.pipeline": 2}),
    "context": (2, {"parallel.context": 2}),
    "expert": (4, {"parallel.expert": 2, "parallel.shard": "full", "model.experts": 4, "model.expert_width": 16}),
    "offload": (2, {"parallel.offload": True, "parallel.shard": "full"}),
    "hybrid": (4, {"parallel.replicas": 2, "parallel.shard": "full", "parallel.reduce": "exact"}),
}


def train_on_one_card(world, recipe, overrides):
    with patch.object(training, "judge_ranks"):  # which wants a card for each rank of a divided model
        training.train_as_rank(world, recipe, overrides)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_follows_the_cpu(on_gpu, tiny, train, tmp_path, name):
    ranks, layout = LAYOUTS[name]
    on_gpu(on_ranks, ranks, train_on_one_card, tiny, MODEL | layout | {"run_dir": str(tmp_path / "gpu")})
    run = RunFolder(tmp_path / "gpu")
    plain = {key: value for key, value in (MODEL | layout).items() if not key.startswith("parallel.")}
    assert run.recipe.runtime.device == "cuda"
    assert losses(run) == pytest.approx(losses(train("cpu", plain | {"runtime.device": "cpu"})), rel=1e-3)
