"""A mixture's grouped matmuls and expert parallelism on the pretend GPU. It waits more often than `SCENARIOS` may."""

import pytest

from tests.pretend_gpu.test_runs import COMMON, losses, train_counting
from tests.ranks import on_ranks
from tests.support import LLAMA, RunFolder, bits

pytestmark = pytest.mark.slow
MIXTURE = COMMON | LLAMA | {"model.experts": 4, "model.expert_width": 16, "model.balance": "bias"}
MIXTURE |= {"model.init_std": 0.2, "train.steps": 3, "train.batch_size": 4, "train.precision": "bf16"}


def test_a_mixture_follows_the_cpu_and_keeps_its_bits_under_expert_parallelism(on_gpu, tiny, train, tmp_path):
    waits = on_gpu(on_ranks, 1, train_counting, tiny, MIXTURE | {"run_dir": str(tmp_path / "alone")}, None)
    # The guard, the fingerprint, the metrics, the loads, and each layer's new bias on its way to the GPU.
    assert [len(step) for step in waits[0][1:]] == [4 + 2], waits
    spread = {"run_dir": str(tmp_path / "spread"), "parallel.expert": 2}
    on_gpu(on_ranks, 2, train_counting, tiny, MIXTURE | spread, None)
    alone = RunFolder(tmp_path / "alone")
    assert alone.recipe.runtime.device == "cuda" and bits(RunFolder(tmp_path / "spread")) == bits(alone)
    assert losses(alone) == pytest.approx(losses(train("cpu", MIXTURE | {"runtime.device": "cpu"})), rel=3e-3)
