"""The portable arithmetic on the pretend GPU. That shows its device logic and its sizes of tiles, and no kernel."""

import pytest

from ostro.tools.replay.replayer import replay_step
from tests.ops.portable.pinned import pinned_after, train_all
from tests.ranks import World
from tests.support import RunFolder

pytestmark = pytest.mark.slow


def test_a_gpus_run_has_the_pinned_bits_and_replays_on_a_cpu(on_gpu, tmp_path):
    settings = {"runtime.device": "cuda", "parallel.activation_checkpointing": "all"}
    assert on_gpu(train_all, tmp_path, settings, 2) == pinned_after(2)
    run = RunFolder(tmp_path / "gpt2")
    assert run.recipe.runtime.device == "cuda"
    assert replay_step(World(), str(run.path), 2, None, run.recipe.plain())["reproduced"]
