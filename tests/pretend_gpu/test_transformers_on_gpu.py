"""transformers' classes on the pretend GPU. They wait for it in every pass, so their waits are not counted."""

import pytest

from tests.automodel.recipes import model_of, train_each
from tests.ranks import on_ranks, train_on
from tests.support import RunFolder

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["phi3", "gpt_oss"])
def test_a_run_mixes_no_devices_and_agrees_with_the_cpu(on_gpu, tiny, tmp_path, kind):
    recipe, settings = tiny | model_of(kind), {"train.steps": 2, "probes.every": 2, "data.mask_documents": True}
    launch = recipe, settings | {"runtime.device": "auto", "run_dir": str(tmp_path / "gpu")}, None
    on_gpu(on_ranks, 1, train_each, [launch])
    run, on_cpu = RunFolder(tmp_path / "gpu"), train_on(1, recipe, tmp_path / "cpu", settings)
    assert (run.recipe.runtime.device, run.recipe.train.precision, run.recipe.runtime.compile) == (
        "cuda",
        "bf16",
        kind == "phi3",
    )
    assert [line["loss"] for line in run.metrics] == pytest.approx([line["loss"] for line in on_cpu.metrics], rel=1e-2)
